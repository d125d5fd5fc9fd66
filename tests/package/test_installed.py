"""What an installation must bring. scripts/package-check runs this in each new environment."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stayline

PACKAGE = Path(stayline.__file__).parent
EXAMPLE = Path(__file__).parents[2] / "examples/pytorch/train.py"


def output_of(*command):
    run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_it_is_the_installed_one():
    assert PACKAGE.is_relative_to(sys.prefix)
    assert (PACKAGE / "py.typed").exists()


def test_it_needs_only_what_every_linux_has():
    for binary in [stayline._core.__file__, *(PACKAGE / "_bin").iterdir()]:
        needs = dict(re.findall(r"(\S+)\.so\S* => (\S+)", output_of("ldd", binary)))
        outside = {name for name, path in needs.items() if not Path(path).is_relative_to(PACKAGE)}
        assert {"libc"} <= outside <= {"libc", "libgcc_s", "libm", "libstdc++", "libz"}


@pytest.mark.parametrize("order", ["grpc, torch, stayline", "stayline, grpc"])
def test_it_works_beside_grpcio(order):
    source = f"""
import {order}, concurrent.futures, re, subprocess
command = ["stayline-lighthouse", "--bind", "127.0.0.1:0", "--heartbeat_timeout_ms", "500"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
    try:
        address = re.search(r"127.0.0.1:\\d+", daemon.stderr.readline()).group()
        with grpc.insecure_channel(address) as channel:
            grpc.channel_ready_future(channel).result(60)
            stayline.Manager(lighthouse_addr=address).shutdown()
    finally:
        daemon.terminate()
"""
    output_of(sys.executable, "-c", source)


def test_the_baby_helper_is_found():
    group = stayline.ProcessGroupBabyGloo()
    options = type("Options", (), {"uuid": 1, "handles": [group.get_reconfigure_handle()]})
    group.reconfigure(options).wait()
    gathered = torch.zeros(2)
    group.all_gather_single(gathered, torch.tensor([3.0, 4.0])).wait()
    assert gathered.tolist() == [3, 4]
    group.shutdown()


def test_the_example_runs(tmp_path):
    script = [sys.executable, EXAMPLE, "--steps=20", f"--out={tmp_path / 'model.pt'}"]
    output = output_of(
        "stayline",
        "run",
        "--replicas=2",
        "--min_replicas=2",
        f"--checkpoint_dir={tmp_path}",
        "--",
        *script,
    )
    first, second = re.findall(r"weights (\w+)", output)
    assert first == second
    output_of("stayline", "export", tmp_path, "model", "-o", tmp_path / "exported.pt")
    torch.testing.assert_close(*(torch.load(tmp_path / n) for n in ("model.pt", "exported.pt")))
