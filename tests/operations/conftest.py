import os

import pytest

from harness import Machine

for name in list(os.environ):
    if name.startswith(("STAYLINE_", "TORCHFT_")) or name.lower().endswith("_proxy"):
        del os.environ[name]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with Machine(tmp_path) as machine:
        yield machine
    for process in machine.processes:
        print(*process.args, "\n", process.output()[-3000:])


@pytest.fixture
def lighthouse(machine):
    return machine.lighthouse()
