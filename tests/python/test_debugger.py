"""pdb in a real trainer under the launcher. tests/operations has the rest of the terminal."""

import os
import pty
import re
import select
import subprocess
import sys

from support import PATIENCE, PROGRAMS

TRAINER = """
import os, sys, time
import torch
import stayline

manager = stayline.Manager(timeout=5)
model = stayline.DistributedDataParallel(manager, torch.nn.Linear(1, 1))
loader = stayline.DataLoader(torch.ones(8, 1), global_batch=2)
manager.register(model=model, loader=loader)
for step in manager.steps(100):
    with step:
        for batch in loader:
            if step.number >= 3:
                breakpoint()
            model(batch).sum().backward()
"""


def test_a_replica_may_sit_in_the_debugger_also_after_a_warm_restart(tmp_path, state_home):
    (tmp_path / "train.py").write_text(TRAINER)
    ours, theirs = pty.openpty()
    flags = ["--least_patience_ms=50", "--heartbeat_timeout_ms=8000"]
    launcher = subprocess.Popen(
        ["setsid", "--ctty", PROGRAMS / "stayline", "run", *flags, sys.executable, "train.py"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        cwd=tmp_path,
        env=os.environ | {"TERM": "xterm", "STAYLINE_WATCHDOG": "0.2"},
    )
    seen = ""

    def after(keys, *patterns):
        nonlocal seen
        start = len(seen) if keys else 0
        os.write(ours, keys.encode())
        while not all(re.search(pattern, seen[start:]) for pattern in patterns):
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 1 << 16).decode(errors="replace")

    try:
        after("", r"\(Pdb\) ", "restarts are warm")
        # Longer than each of the timeouts above.
        after("p time.sleep(6), step.number\n", r"\(None, 3\)[^$]*\(Pdb\) ")
        after("continue\n", r"\(Pdb\) $")
        after("p step.number, 'now'\n", r"\(4, 'now'\)")
        assert not re.search("warning|held up|retried|died", seen)
        after("os.kill(os.getpid(), 9)\n", r"died \(SIGKILL\) at step 4[^$]*\(Pdb\) ")
        after("p sys.stdin.isatty(), sys.stdout.isatty()\n", r"\(True, True\)")
        after("quit\n", "cause +the debugger was quit", r"saved +step \d")
        assert launcher.wait(PATIENCE) == 1
    finally:
        launcher.kill()
        launcher.wait()
        os.close(ours)
        os.close(theirs)
    [events] = state_home.rglob("events.jsonl")
    assert '"reason":"warm"' in events.read_text()
