"""Runs the examples under the launcher."""

import json
import os
import re
import subprocess
import sys

from support import PATIENCE, PROGRAMS, ROOT, UNHURRIED

EXAMPLES = ROOT / "examples/pytorch"


def launch(folder, flags, example, *arguments):
    """Returns the output, and the events."""
    run = subprocess.run(
        [
            *(PROGRAMS / "stayline", "run", *flags, *UNHURRIED),
            *("--", sys.executable, "-B", EXAMPLES / example, *arguments),
        ],
        cwd=folder,
        env=os.environ | {"STAYLINE_EVENTS": str(folder / "events.jsonl")},
        capture_output=True,
        text=True,
        timeout=PATIENCE * 2,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    lines = "".join(path.read_text() for path in folder.glob("events.jsonl")).splitlines()
    return run.stdout, [json.loads(line) for line in lines]


def assert_same_weights(output):
    hashes = re.findall(r"weights (\w{16})", output)
    assert len(hashes) >= 2
    assert len(set(hashes)) == 1


def heals(events, steps):
    return [event for event in events if event["event"] == "heal" and 0 < event["step"] < steps]
