"""What an installation must bring. scripts/package-check and scripts/wheel-check run this."""

import ctypes
import hashlib
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stayline

PACKAGE = Path(stayline.__file__).parent
FILES = {Path(file.locate()).resolve() for file in importlib.metadata.files("stayline")}
EXAMPLE = Path(__file__).parents[2] / "examples/pytorch/train.py"


def output_of(*command):
    run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_it_is_the_installed_one():
    assert PACKAGE.is_relative_to(sys.prefix)
    assert (PACKAGE / "py.typed").exists()


def test_it_brings_the_trainers_and_torchft_s_command():
    for trainer in ("accelerate", "lightning", "transformers"):
        assert (PACKAGE / trainer / "__init__.py").exists()
    assert output_of("torchft_lighthouse", "--version") == output_of(
        "stayline-lighthouse", "--version"
    )


def test_all_parts_have_one_version():
    version = importlib.metadata.version("stayline")
    assert stayline.__version__ == version
    for program in ("stayline", "stayline-lighthouse"):
        assert version in output_of(program, "--version").split()


def test_it_needs_only_what_every_linux_has():
    glibc = {"libc", "libdl", "libm", "libpthread", "librt"}
    for binary in [stayline._core.__file__, *(PACKAGE / "_bin").iterdir()]:
        needs = dict(re.findall(r"(\S+)\.so\S* => (\S+)", output_of("ldd", binary)))
        outside = {name for name, path in needs.items() if Path(path).resolve() not in FILES}
        assert {"libc"} <= outside <= {*glibc, "libgcc_s", "libstdc++", "libz"}


def test_it_holds_no_library_twice():
    libraries = [path for path in FILES if ".so" in path.suffixes]
    digests = {hashlib.sha256(path.read_bytes()).digest() for path in libraries}
    assert len(digests) == len(libraries) > 1


def test_the_module_hides_the_libraries_in_it():
    module = ctypes.CDLL(stayline._core.__file__)
    assert hasattr(module, "PyInit__core")
    assert not [name for name in ("grpc_init", "SSL_new", "EVP_sha256") if hasattr(module, name)]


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


@pytest.mark.long
def test_the_example_trains_through_kills(tmp_path):
    script = [sys.executable, EXAMPLE, "--steps=1000", f"--out={tmp_path / 'model.pt'}"]
    kills = ["--kill_every=2s", "--max_kills=3"]
    output = output_of("stayline", "run", "--replicas=3", *kills, "--", *script)
    assert re.search(r"^  faults +[1-9]", output, re.MULTILINE)
    assert len(set(re.findall(r"weights ([0-9a-f]{16})", output))) == 1
    assert float(re.findall(r"step 1000: test accuracy ([\d.]+)%", output)[-1]) >= 85
