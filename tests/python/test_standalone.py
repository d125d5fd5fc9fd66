"""A program that names no lighthouse, and the bars that show a job's progress."""

import io
import math
import re
import signal
import sys

import pytest
import torch
from tqdm import tqdm

import stayline
from support import (
    PATIENCE,
    assert_near,
    eventually,
    loss_of,
    make_data,
    make_model,
    python,
    weights,
)

DATA = make_data(40)


class Program:
    def __init__(self, manager, model=None):
        self.manager = manager
        self.model = model or stayline.DistributedDataParallel(manager, make_model())
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, 0.9)
        self.loader = stayline.DataLoader(DATA, global_batch=10, shuffle=False)
        manager.register(model=self.model, optimizer=self.optimizer, loader=self.loader)

    def train(self, steps, inside=lambda step: None, after=lambda step: None):
        for step in steps:
            with step:
                inside(step)
                for batch in self.loader:
                    loss_of(self.model, batch).backward()
            if step.committed:
                self.optimizer.step()
            after(step)
        return weights(self.model)


def oracle(steps):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for number in range(steps):
        optimizer.zero_grad()
        loss_of(model, DATA[number % 4 * 10 : number % 4 * 10 + 10]).backward()
        optimizer.step()
    return weights(model)


def test_it_trains_by_itself_and_resumes(tmp_path, caplog):
    for until in (3, 7):
        with stayline.Manager(checkpoint_dir=tmp_path) as manager:
            taken = []
            found = Program(manager).train(manager.steps(until), taken.append)
        assert_near(found, oracle(until))
    assert [step.number for step in taken] == [3, 4, 5, 6]
    eventually(lambda: f"resumed from step 3: {tmp_path}" in caplog.text)


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    # A shell ignores Ctrl-C for what it runs in the background.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_is_as_it_was_once_a_loop_is_left(notebook):
    with stayline.Manager() as manager:
        for step in tqdm(manager.steps(5), file=io.StringIO()):
            with step:
                assert signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            break
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("end", [{"until": 4.0}, {"until": math.inf, "epochs": 1.0}])
def test_a_loop_s_end_may_be_a_float(end):
    with stayline.Manager() as manager:
        assert_near(Program(manager).train(manager.steps(**end)), oracle(4))


def test_a_notebook_s_cell_can_be_interrupted_and_run_again(notebook):
    def interrupt(step):
        if step.number == 2:
            signal.raise_signal(signal.SIGINT)

    first = Program(stayline.Manager())
    with pytest.raises(KeyboardInterrupt):
        first.train(first.manager.steps(6), interrupt)
    assert_near(weights(first.model), oracle(3))
    assert_near(first.train(first.manager.steps(4)), oracle(4))
    with stayline.Manager() as manager:
        assert_near(Program(manager).train(manager.steps(5)), oracle(5))
    with pytest.raises(stayline.BadArgumentError, match="no more steps"):
        next(first.manager.steps())


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"])
def test_one_of_several_processes_does_not_train_apart(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(stayline.BadArgumentError, match=f"{variable}=4.*stayline run"):
        stayline.Manager()
    monkeypatch.setenv(variable, "1")
    stayline.Manager().shutdown()


def test_one_task_of_a_larger_allocation_runs_by_itself(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    with stayline.Manager() as manager:
        assert_near(Program(manager).train(manager.steps(1)), oracle(1))


def test_the_program_s_own_processes_do_not_train_apart():
    source = """
        import stayline, torch.multiprocessing as mp
        mp.start_processes(lambda rank: stayline.Manager(), nprocs=2, start_method="fork")
    """
    with python(source) as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert "as it is process 1 of torch.multiprocessing.spawn" in errors


def counts_in(screen):
    return [(int(n), int(total)) for n, total in re.findall(r"(\d+)/(\d+) \[", screen.getvalue())]


@pytest.mark.parametrize("style", ["iterated", "enumerated", "zipped", "wrapped", "by hand"])
def test_a_bar_shows_the_job_s_step_through_a_retry_and_a_rejoin(job, style):
    def script(replica):
        program, screen, vetoes = Program(replica.manager, replica.model()), io.StringIO(), [1]
        steps = replica.manager.steps(epochs=2)
        options = {"file": screen, "mininterval": 0, "miniters": 1}
        if style == "by hand":
            # All replicas are in this process, and each is to find its own bar.
            steps = replica.manager.steps(8)
            bar = tqdm(total=8, disable=replica.life == 0, **options)
        elif style in ("enumerated", "zipped"):
            pairs = (
                enumerate(steps) if style == "enumerated" else zip(range(99), steps, strict=False)
            )
            steps = (step for _, step in tqdm(pairs, **options))
        elif style == "wrapped":
            steps = tqdm((step for step in steps), **options)
        else:
            steps = tqdm(steps, **options)

        def inside(step):
            replica.may_die(step.number)
            if (replica.index, step.number) == (0, 1) and vetoes and vetoes.pop():
                step.veto("for once")
            if style != "by hand" or replica.life:
                assert counts_in(screen)[-1] == (step.number, 8)

        def after(step):
            if style == "by hand":
                bar.update()
            if step.committed:
                replica.may_admit()

        program.train(steps, inside, after)
        if style == "by hand":
            bar.close()
        return counts_in(screen)

    *_, rejoined = job.run(script, die_at=2, rejoin_at=4)
    assert rejoined[-1] == (8, 8)
    assert {count for count, _ in rejoined}.isdisjoint({1, 2, 3})


def test_a_bar_that_counts_something_else_is_left_alone():
    with stayline.Manager() as manager:
        program, outer = Program(manager), tqdm(range(3), file=io.StringIO())
        with tqdm(total=5, file=io.StringIO()) as other:
            program.train(manager.steps(3))
            assert (other.n, outer.n) == (0, 0)
        outer.close()
