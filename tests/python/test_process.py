"""Stayline as a guest in a Python process: signals, exits, forks and logs."""

import logging
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import PATIENCE, PROGRAMS, eventually, python

PAIR = """
    from concurrent.futures import ThreadPoolExecutor
    from types import SimpleNamespace
    groups = [stayline.ProcessGroupGloo() for _ in range(2)]
    options = SimpleNamespace(uuid=1, handles=[g.get_reconfigure_handle() for g in groups])
"""
CONNECTED = PAIR + "    list(ThreadPoolExecutor().map(lambda g: g.reconfigure(options), groups))\n"
WAITS = {
    "quorum": ("manager = stayline.Manager(min_replica_size=2)", "next(manager.steps())"),
    "configure": (PAIR, "groups[0].reconfigure(options)"),
    "collective": (CONNECTED, "torch.distributed.all_reduce(torch.ones(1), group=groups[0])"),
    "work": (CONNECTED, "groups[0].allreduce([torch.ones(1)]).wait()"),
    "future": (CONNECTED, "groups[0].allreduce([torch.ones(1)]).get_future().wait()"),
}


def is_asleep(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"


@pytest.fixture
def start(job):
    processes = []

    def start(*sources, **environment):
        source = "\n".join(map(textwrap.dedent, ("import stayline, torch", *sources)))
        processes.append(python(source, env=job.environment | environment))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(start, wait):
    set_up, call = WAITS[wait]
    # A test run that was started in the background ignores SIGINT, and its children inherit that.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start(listen, set_up, f"try: print(flush=True); {call}", "finally: print()")
    assert process.stdout.readline(), process.stderr.read()
    eventually(lambda: is_asleep(process))
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=PATIENCE)
    assert "KeyboardInterrupt" in errors
    assert process.returncode == -signal.SIGINT


def test_the_interpreter_exits_with_everything_open(start):
    process = start(
        CONNECTED,
        """
        import threading
        groups[0].allreduce([torch.ones(1)]).get_future().then(lambda _: print("called"))
        baby = stayline.ProcessGroupBabyGloo()
        manager = stayline.Manager(baby)
        manager.start_quorum()
        manager.allreduce(torch.ones(1))
        raise SystemExit(7)
        """,
    )
    output, errors = process.communicate(timeout=PATIENCE)
    assert (output, process.returncode) == ("called\n", 7)
    assert not re.search("Traceback|leaked|Fatal", errors)


LOOP = """
    manager = stayline.Manager()
    for step in manager.steps(2):
        with step:
            print(step.number)
"""


def test_a_loop_that_has_ended_finishes_the_job_at_exit(start):
    for steps, warning in (
        ("0\n1\n", ""),
        ("", r".* will not train: .* has finished, at step 2 .*\n"),
    ):
        process = start(LOOP, STAYLINE_RUN_ID="one run")
        output, errors = process.communicate(timeout=PATIENCE)
        assert (output, process.returncode) == (steps, 0)
        assert re.fullmatch(warning, errors)


def test_a_replica_that_leaves_exits_with_75(start):
    process = start(LOOP.replace("print(step.number)", "manager.leave()"))
    output, errors = process.communicate(timeout=PATIENCE)
    assert (output, process.returncode) == ("", 75)
    assert re.fullmatch(r"the job's state is saved; to resume it, set .*\n", errors)


def test_a_forked_child_does_not_keep_its_dead_parent_in_the_job(job, start):
    manager = job.manager(min_replica_size=2)
    process = start("""
        import os, signal
        manager = stayline.Manager(min_replica_size=2)
        for step in manager.steps():
            with step:
                step.all_reduce_item(1)
                if (brief := os.fork()) == 0:
                    try:
                        manager.leave()
                    except stayline.BadArgumentError:
                        raise SystemExit(5)
                assert os.waitstatus_to_exitcode(os.waitpid(brief, 0)[1]) == 5
                step.all_reduce_item(1)
                if (child := os.fork()) == 0:
                    signal.alarm(120)
                    signal.pause()
                print(child, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    with next(manager.steps()) as step:
        for _ in range(3):
            step.all_reduce_item(1)
    os.kill(int(process.stdout.readline()), signal.SIGKILL)  # It has lived until now.
    assert not step.committed
    # Had the child kept the connections, the parent would have passed for frozen.
    assert "heartbeat" not in str(step.reason)


def test_logs_go_through_logging(job, caplog, capfd):
    caplog.set_level(logging.INFO, "stayline")
    manager = job.manager()
    with next(manager.steps()) as step:
        step.veto("100%s wrong")
    eventually(lambda: any("100%s wrong" in message for message in caplog.messages))
    assert capfd.readouterr() == ("", "")


def test_the_modules_own_grpc_proves_the_token_beside_grpcio():
    source = textwrap.dedent("""
        import grpc, stayline
        for step in stayline.Manager().steps(1):
            with step:
                print("in a quorum")
    """)
    run = subprocess.run(
        [
            PROGRAMS / "stayline",
            "run",
            "--replicas=1",
            "--cold_restarts",
            "--",
            sys.executable,
            "-c",
            source,
        ],
        env=os.environ | {"STAYLINE_TOKEN": "a token" * 4},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "] in a quorum" in run.stdout
