"""A real job under `stayline run`, on the device of the GPU checks: job.py KIND.

ddp, baby   three replicas, through a kill and a freeze, against one plain PyTorch process
hsdp        two replicas of two shards, through a kill, likewise
hsdp-torch  the same, with PyTorch's own backend among the shards
local       three replicas under LocalSGD, through a kill and a freeze
speed       the step time of two replicas beside that of PyTorch's DDP
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import trainer

import stayline

LAUNCHER = Path(stayline._core.__file__).with_name("_bin") / "stayline"


def launch(kind, folder, replicas, shards):
    flags = [f"--replicas={replicas}", *([f"--shards={shards}"] if shards > 1 else [])]
    variables = {"XDG_STATE_HOME": str(folder), "STAYLINE_INTERFACE": "lo"}
    variables |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    if torch.cuda.device_count() < replicas * shards:
        flags.append("--share_gpus")
        variables |= {"SHARES_ONE_GPU": "1", "NCCL_IB_DISABLE": "1"}
    command = [LAUNCHER, "run", *flags, "--", sys.executable, "-B", trainer.__file__, kind, folder]
    subprocess.run(command, env=os.environ | variables, check=True)


def check(kind, folder):
    replicas, shards = {"hsdp": (2, 2), "hsdp-torch": (2, 2), "speed": (2, 1)}.get(kind, (3, 1))
    launch(kind, folder, replicas, shards)
    if kind == "speed":
        ours, theirs = map(json.loads((folder / "0.json").read_text()).get, ("stayline", "pytorch"))
        return f"{ours * 1e3:.2f} ms a step, and {theirs * 1e3:.2f} ms with PyTorch's DDP"

    assert (folder / "killed").exists()
    assert (folder / "frozen").exists() == (replicas > 2)
    first, *others = (torch.load(file) for file in folder.glob("*.pt"))
    assert len(others) == replicas * shards - 1
    assert all(torch.equal(first, other) for other in others)
    if kind == "local":
        model = trainer.Transformer().double()
        before = model(trainer.texts()).item()
        torch.nn.utils.vector_to_parameters(first, model.parameters())
        after = model(trainer.texts()).item()
        assert after < before / 2, (before, after)
        return f"one set of weights, with the loss down from {before:.2f} to {after:.2f}"
    distance = (first - trainer.oracle()).abs().max().item()
    assert distance < 1e-9, distance
    return f"one set of weights, within {distance:.1e} of one plain process"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(check(sys.argv[1], Path(folder)))
