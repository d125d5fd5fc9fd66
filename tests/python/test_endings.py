"""G9 in Python: what is saved when a program raises, exits or is signalled."""

import os
import pty
import re
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

import stayline
from support import PATIENCE, PROGRAMS, UNHURRIED, eventually, make_model

# Its weights are the number of steps, and BatchNorm counts them too. The comments are places for a
# test's own lines.
PROGRAM = """
import os, signal, sys, time, torch, stayline
signal.signal(signal.SIGINT, signal.default_int_handler)
manager = stayline.Manager()
model = torch.nn.BatchNorm1d(1)
steps = torch.zeros(())
manager.register(model=model.requires_grad_(False), steps=steps)
# before
for step in manager.steps(int(os.environ["STEPS"])):
    with step:
        model(torch.rand(2, 1))
        # inside
    if step.committed:
        # updating
        steps += 1
        print("step", step.number + 1, flush=True)
        # between
# after
"""
CHECK = "print(step.number, int(steps), int(model.num_batches_tracked), flush=True); os._exit(0)"


def source(**places):
    def fill(match):
        return textwrap.indent(textwrap.dedent(places.get(match[2], "pass")).strip(), match[1])

    return re.sub(r"^( *)# (\w+)$", fill, PROGRAM, flags=re.MULTILINE)


@pytest.fixture
def start(job):
    processes = []

    def start(steps=10, launcher=(), variables=None, output=subprocess.PIPE, **places):
        environment = job.environment | {"STAYLINE_RUN_ID": "run", "STEPS": str(steps)}
        if launcher:
            del environment["STAYLINE_LIGHTHOUSE"]
            launcher = [PROGRAMS / "stayline", "run", *launcher, *UNHURRIED, "--"]
        processes.append(
            subprocess.Popen(
                [*launcher, sys.executable, "-c", source(**places)],
                env=environment | (variables or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def end(process):
    return process.communicate(timeout=PATIENCE)[0], process.returncode


def saved_steps(state_home):
    return [int(path.name[5:15]) for path in state_home.rglob("*.ckpt")]


def assert_resumes_whole(start, at):
    """BatchNorm has counted the step that is open."""
    output, _ = end(start(10**9, inside=CHECK))
    assert output.splitlines()[-1] == f"{at} {at} {at + 1}"


@pytest.mark.parametrize("ending", ["1 / 0", "sys.exit(0)"])
def test_a_program_that_ends_inside_a_step_saves_the_last_commit(start, ending):
    end(start(inside=f"if step.number == 5: {ending}"))
    assert_resumes_whole(start, 5)


@pytest.mark.parametrize(
    "places",
    [
        {"updating": "assert step.number < 5"},
        {"after": "steps.neg_(); 1 / 0"},
        {"between": "steps.neg_(); manager.evaluate(lambda batch: 1 / 0, range(3))"},
    ],
    ids=["half updated", "swapped", "swapped for a validation"],
)
def test_a_state_that_is_not_whole_is_not_saved(start, state_home, places):
    assert end(start(**places))[1] == 1
    assert saved_steps(state_home) == []


@pytest.mark.parametrize("finish", ["manager.finish()", "manager.evaluate(lambda _: {}, range(3))"])
def test_the_last_state_outlasts_a_typo_and_goes_once_the_program_ends_well(
    start, state_home, finish
):
    assert end(start(after=f"{finish}; torch.svae"))[1] == 1
    assert saved_steps(state_home) == [10]
    output, status = end(start(variables={"STAYLINE_LIGHTHOUSE": ""}, launcher=["--replicas=1"]))
    assert (status, "] step " in output) == (0, False), output
    assert not (state_home / "stayline/runs").exists()


def test_a_finish_at_exit_does_not_put_other_weights_in_a_checkpoints_place(start, tmp_path):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(tmp_path)}
    assert end(start(variables=variables, after="steps.neg_()"))[1] == 0
    assert [path.parent.name for path in tmp_path.rglob("*.ckpt")] == ["unverified"]


def test_a_run_has_not_succeeded_if_its_second_job_fails(start, state_home):
    second = """
        manager.finish()
        for step in stayline.Manager(job="tuning").steps(5):
            with step:
                step.number < 3 or sys.exit(0)
    """
    output, status = end(start(launcher=["--replicas=1"], after=second))
    assert status == 1, output
    assert sorted(saved_steps(state_home)) == [3, 10]


def test_a_last_save_that_fails_at_exit_gives_a_status(start, tmp_path):
    folder = tmp_path / "saved"
    spoil = f"os.rmdir('{folder}'); open('{folder}', 'w').close()"
    output, status = end(start(variables={"STAYLINE_CHECKPOINT_DIR": str(folder)}, after=spoil))
    assert status == 1
    assert "not saved as asked" in output


def last_step(output):
    return int(re.findall(r"^step (\d+)", output, re.MULTILINE)[-1])


@pytest.mark.parametrize("place", ["before", "between"])
def test_a_handler_runs_and_its_exit_waits_for_the_drain(start, place):
    install = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('handled')))"
    places = {place: install if place == "before" else f"if step.number == 0: {install}"}
    signalled = "if step.number == 5: os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.01)"
    output, status = end(start(10**9, updating=signalled, **places))
    assert (status, "handled" in output) == (75, True)
    assert_resumes_whole(start, last_step(output))


def test_ctrl_c_in_an_update_drains_and_is_still_a_keyboard_interrupt(start):
    press = "if step.number == 5: " + "signal.raise_signal(signal.SIGINT); " * 2
    seen = """
        def seen(steps):
            try:
                yield from steps
            except KeyboardInterrupt:
                print("interrupted")
                raise
        manager.steps = lambda count, steps=manager.steps: seen(steps(count))
    """
    output, _ = end(start(10**9, before=seen, updating=press))
    assert "interrupted" in output
    assert_resumes_whole(start, last_step(output))


def test_a_second_ctrl_c_ends_a_drain_that_hangs(start):
    process = start(between="time.sleep(600)")
    assert process.stdout.readline() == "step 1\n"

    def pressed_enough():
        process.send_signal(signal.SIGINT)
        return process.poll() is not None

    eventually(pressed_enough)
    assert "KeyboardInterrupt" in end(process)[0]


def test_a_closed_terminal_drains_though_the_program_prints(start, state_home):
    ours, theirs = pty.openpty()
    wait = "while step.number == 0 and not got: time.sleep(0.01)"
    block = "got = []; signal.signal(signal.SIGHUP, lambda *_: got.append(1))"
    process = start(10**9, output=theirs, before=block, between=wait)
    os.close(theirs)
    with open(ours) as terminal:
        assert terminal.readline() == "step 1\n"
    process.send_signal(signal.SIGHUP)
    assert process.wait(PATIENCE) == 75
    assert len(saved_steps(state_home)) == 1


def test_the_programs_own_loader_lasts_through_a_signal_to_all_processes(start):
    loader = "batches = iter(torch.utils.data.DataLoader(torch.ones(10**6), num_workers=2))"
    fetch = """
        if step.number == 5:
            os.system("kill -TERM 0")
        [next(batches) for _ in range(10)]
    """
    output, status = end(start(10**9, before=loader, updating=fetch))
    assert status == 75, output
    assert_resumes_whole(start, last_step(output))


def test_a_name_error_is_shown_once_and_not_tried_again(start, tmp_path):
    # One is restarted if the other is slow to start, and must not fail twice meanwhile.
    typo = f"""
        mark = "{tmp_path}/" + os.environ["STAYLINE_REPLICA"]
        while os.path.exists(mark):
            signal.pause()
        open(mark, "w").close()
        modle.train()
    """
    output, status = end(start(launcher=["--replicas=2"], before=typo))
    assert status == 1
    assert output.count("Traceback") == 1
    assert re.search(r"cause +every replica has failed with NameError: name 'modle'", output)


def test_a_run_goes_on_by_itself_from_what_all_saved_as_they_failed(start, tmp_path, state_home):
    fail_once = f"""
        mark = "{tmp_path}/" + os.environ["STAYLINE_REPLICA"]
        if step.number == 5 and not os.path.exists(mark):
            open(mark, "w").close()
            raise RuntimeError("for once")
    """
    output, status = end(start(launcher=["--replicas=2", "--min_replicas=2"], inside=fail_once))
    assert (status, output.count("] step 1\n")) == (0, 2), output
    assert "rollbacks" not in output
    assert not (state_home / "stayline/runs").exists()


def test_once_is_done_again_by_a_successor_and_by_nobody_else(job):
    done = []

    def script(replica):
        def action():
            done.append(replica.index)
            if replica.index == 0:
                raise OSError("its disk")

        replica.manager.register(model=make_model())
        for step in replica.steps(3):
            with step:
                pass
            if step.committed and step.number == 1:
                try:
                    replica.manager.once(action)
                except OSError:
                    return replica.manager.shutdown(wait=False)
        return replica.manager.is_leader

    assert job.run(script) == [None, True, False]
    assert done == [0, 1]


def test_once_that_fails_on_the_last_replica_raises_only_when_the_state_is_saved(job, tmp_path):
    manager = job.manager(checkpoint_dir=tmp_path)
    manager.register(count=(count := torch.zeros(())))

    def train():
        for step in manager.steps(5):
            with step:
                pass
            manager.once(lambda step=step: 1 / (2 - step.number))
            count.add_(1)

    with pytest.raises(ZeroDivisionError):
        train()
    again = job.manager(checkpoint_dir=tmp_path)
    again.register(count=(count := torch.zeros(())))
    assert (next(again.steps()).number, count) == (3, 3)


def test_an_empty_folder_name_is_refused(job):
    with pytest.raises(stayline.BadArgumentError, match="checkpoint_dir is empty"):
        job.manager(checkpoint_dir="")
