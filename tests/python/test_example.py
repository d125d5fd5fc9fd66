import contextlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stayline
from launching import EXAMPLES, assert_same_weights, heals, launch
from support import PATIENCE, assert_near

STEPS = 200


def batches(manager, size, batch, steps=STEPS):
    """The order of the samples, which is the same for any number of replicas."""
    loader = stayline.DataLoader(range(size), global_batch=batch)
    manager.register(loader=loader)
    for step in manager.steps(steps):
        with step:
            [indices] = loader
        yield indices


# With two, the survivors go on and may finish before a victim is back. With three, they wait, and
# are enough to repair a flipped bit. Their kill comes first, since it could hide that damage.
@pytest.mark.parametrize(
    ("least", "kills", "damage"),
    [
        (2, ["--kill_every=300ms", "--max_kills=2"], []),
        (3, ["--kill_every=1ms", "--max_kills=1"], ["--nan_at=80", "--flip_at=85"]),
    ],
)
def test_the_example_under_faults_matches_plain_pytorch(manager, tmp_path, least, kills, damage):
    flags = ["--replicas=3", f"--min_replicas={least}", *kills]
    output, events = launch(tmp_path, flags, "train.py", f"--steps={STEPS}", "--float64", *damage)
    assert min(event["participants"] for event in events if event["event"] == "commit") == least
    if damage:
        assert heals(events, 80)
        counts = re.findall(r"^  (?:faults|non-finite|damaged state) +(\d+)", output, re.MULTILINE)
        assert counts == ["1", "1", "1"]
    assert_same_weights(output)
    [accuracy] = re.findall(r"test accuracy ([\d.]+)%", output)
    assert float(accuracy) > 75

    example = runpy.run_path(EXAMPLES / "train.py")
    data = example["load"](Path("/usr/share/datasets/fashion-mnist"), "train")
    model = example["network"]().double()
    optimizer = torch.optim.AdamW(model.parameters(), example["RATE"])
    scheduler = example["schedule"](optimizer, STEPS)
    for indices in batches(manager, len(data), example["BATCH"]):
        images, labels = data[indices]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images.double() / 255), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    assert_near(torch.load(tmp_path / "fashion_mnist.pt"), model.state_dict(), within=1e-9)


def test_the_example_can_be_run_for_longer_after_it_has_finished(tmp_path):
    for steps in (5, 12):
        _, events = launch(
            tmp_path, ["--replicas=1", "--checkpoint_dir=saved"], "train.py", f"--steps={steps}"
        )
    assert [event["step"] for event in events if event["event"] == "commit"] == list(range(12))


def test_the_sharded_transformer_under_kills_matches_plain_pytorch(manager, tmp_path, monkeypatch):
    steps = 30
    faults = ["--replicas=2", "--shards=2", "--min_replicas=2", "--kill_every=1ms", "--max_kills=1"]
    output, events = launch(tmp_path, faults, "hsdp.py", f"--steps={steps}", "--float64")
    assert heals(events, steps)
    assert_same_weights(output)

    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(EXAMPLES / "hsdp.py")
    passages, _ = example["read_text"]()
    model = example["Transformer"]().double()
    optimizer = torch.optim.AdamW(model.parameters(), example["RATE"])
    for indices in batches(manager, len(passages), example["BATCH"], steps):
        optimizer.zero_grad()
        model(passages[indices]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert_near(torch.load(tmp_path / "transformer.pt"), model.state_dict(), within=1e-9)


def test_streaming_diloco_learns_through_a_kill(tmp_path):
    faults = ["--replicas=2", "--min_replicas=2", "--kill_every=1ms", "--max_kills=1"]
    output, events = launch(tmp_path, faults, "diloco.py", "--method=streaming", "--steps=160")
    assert heals(events, 16)
    assert_same_weights(output)
    assert float(re.search(r"validation loss ([\d.]+)", output)[1]) < 2.8


def test_the_quantised_example_stays_within_its_bound(tmp_path):
    output, _ = launch(tmp_path, ["--replicas=1", "--shards=2"], "quantized.py")
    assert 0.1 < float(re.search(r"at worst ([\d.]+) of its bound", output)[1]) <= 1


def test_the_parameter_server_outlives_a_worker():
    def start(*arguments):
        command = [sys.executable, "-B", EXAMPLES / "parameter_server.py", *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        pipe = subprocess.PIPE
        process = stack.enter_context(
            subprocess.Popen(command, stdout=pipe, text=True, env=environment)
        )
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        server = start("server", "--port=0", "--steps=100")
        port = server.stdout.readline().split()[-1]
        victim = start("worker", f"--port={port}")
        assert server.stdout.readline() == "worker 1 has joined\n"
        victim.kill()
        assert server.stdout.readline().startswith("worker 1 is gone")
        assert start("worker", f"--port={port}").wait(PATIENCE) == 0
        assert float(server.stdout.read().split()[-1]) < 3
        assert server.wait(PATIENCE) == 0
