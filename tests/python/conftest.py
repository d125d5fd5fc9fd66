import os
import re
import subprocess

import pytest
import torch

from ranks import Ranks
from support import PROGRAMS, Job

torch.set_num_threads(1)
for name in [name for name in os.environ if name.startswith(("STAYLINE_", "TORCHFT_"))]:
    if name not in ("STAYLINE_TEST_DEVICE", "STAYLINE_BACKEND"):
        del os.environ[name]


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Where runs save what nobody has asked them to."""
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    return home


@pytest.fixture(scope="session")
def lighthouse(tmp_path_factory):
    # A busy machine must not pass for a frozen replica. The first quorum waits this long too.
    flags = ["--bind", "127.0.0.1:0", "--heartbeat_timeout_ms", "8000"]
    with subprocess.Popen(
        [PROGRAMS / "stayline-lighthouse", *flags], stderr=subprocess.PIPE, text=True
    ) as daemon:
        address = re.search(r"127\.0\.0\.1:\d+", daemon.stderr.readline()).group()
        log = tmp_path_factory.mktemp("lighthouse") / "log"
        with log.open("w") as sink, subprocess.Popen("cat", stdin=daemon.stderr, stdout=sink):
            yield address
            daemon.terminate()


@pytest.fixture
def job(lighthouse):
    job = Job(lighthouse)
    yield job
    job.close()


@pytest.fixture
def manager(job):
    """The only replica of its job."""
    return job.manager()


@pytest.fixture(scope="module")
def ranks():
    """Three processes in the default group of the stayline backend."""
    ranks = Ranks(3)
    yield ranks
    ranks.close()
