import gc
import os
import re
import subprocess

import pytest
import torch

from fleet import Fleet
from ranks import Ranks
from support import PROGRAMS, UNHURRIED, Job

torch.set_num_threads(1)
for name in [name for name in os.environ if name.startswith(("STAYLINE_", "TORCHFT_"))]:
    if name not in ("STAYLINE_TEST_DEVICE", "STAYLINE_BACKEND"):
        del os.environ[name]


def pytest_collection_finish():
    """The trainers have been imported by now. A replica's search for optimizers, and each full
    collection, would go through all of their objects while the other replicas' threads wait."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or extension modules would report their objects as leaked.


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Where runs save what nobody has asked them to."""
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    return home


@pytest.fixture(scope="session")
def lighthouse_log(tmp_path_factory):
    return tmp_path_factory.mktemp("lighthouse") / "log"


@pytest.fixture(scope="session")
def lighthouse(lighthouse_log):
    flags = ["--bind", "127.0.0.1:0", *UNHURRIED]
    with subprocess.Popen(
        [PROGRAMS / "stayline-lighthouse", *flags], stderr=subprocess.PIPE, text=True
    ) as daemon:
        address = re.search(r"127\.0\.0\.1:\d+", daemon.stderr.readline()).group()
        with (
            lighthouse_log.open("w") as sink,
            subprocess.Popen("cat", stdin=daemon.stderr, stdout=sink),
        ):
            yield address
            daemon.terminate()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test that fails shows what the lighthouse has made of its job."""
    report = yield
    if report.failed and (job := getattr(item, "funcargs", {}).get("job")):
        lines = item.funcargs["lighthouse_log"].read_text().splitlines()
        own = [line for line in lines if job.options["job"] in line]
        report.sections.append(("The lighthouse's log", "\n".join(own[-100:])))
    return report


@pytest.fixture
def job(lighthouse):
    job = Job(lighthouse)
    yield job
    job.close()


@pytest.fixture
def fleet(job, tmp_path):
    return Fleet(job, tmp_path)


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
