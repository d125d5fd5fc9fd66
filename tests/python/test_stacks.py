"""The stacks that a hung replica leaves in its log."""

import re

from support import PATIENCE, python

# The caller keeps the GIL until another thread, which has none, has written all stacks.
HANG = """
    import threading
    from stayline import _core

    def idle():
        started.set()
        threading.Event().wait()

    def hold_the_gil():
        _core.log_all_stacks()

    started = threading.Event()
    thread = threading.Thread(target=idle, daemon=True)
    thread.start()
    started.wait()
"""


def run(source, *arguments):
    with python(source, *arguments) as process:
        try:
            output, log = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 0, log
    return output, log


def stack_under(heading, log):
    [frames] = re.findall(rf"{heading}.*:\n((?:  .*\n)+)", log)
    return frames


def test_each_thread_has_both_stacks_while_the_gil_is_held():
    output, log = run(
        HANG
        + """
    for each in threading.main_thread(), thread:
        print(each.native_id, f"{each.ident:#018x}")
    hold_the_gil()
    """
    )
    main, other = (line.split() for line in output.splitlines())
    assert "in hold_the_gil" in stack_under(f"Thread {main[1]}", log)
    assert "in idle" in stack_under(f"Thread {other[1]}", log)
    assert "stayline::LogAllStacks" in stack_under(f"thread {main[0]} .*{main[1]}", log)
    assert "_PyEval_EvalFrame" in stack_under(f"thread {other[0]} .*{other[1]}", log)


def test_the_program_keeps_its_signal_handlers_and_faulthandler(tmp_path):
    output, log = run(
        """
    import faulthandler, signal, sys
    own_log = open(sys.argv[1], "w")
    faulthandler.enable(own_log)
    faulthandler.register(signal.SIGUSR1, own_log)
    signal.signal(signal.SIGRTMAX, lambda *_: print("taken before"))
    """
        + HANG
        + """
    signal.signal(signal.SIGRTMAX - 1, lambda *_: print("taken after"))
    hold_the_gil()
    print("logged", faulthandler.is_enabled())
    for number in signal.SIGRTMAX, signal.SIGRTMAX - 1, signal.SIGUSR1:
        signal.raise_signal(number)
    """,
        tmp_path / "own",
    )
    assert output.splitlines() == ["logged True", "taken before", "taken after"]
    assert "in hold_the_gil" in log
    assert "stayline::LogAllStacks" in log
    own_log = (tmp_path / "own").read_text()
    assert "in idle" in own_log
    assert "in hold_the_gil" not in own_log
