"""Each trainer's example under the launcher, through a kill."""

import csv
import re
import runpy

import torch

from fleet import scalars_in
from launching import EXAMPLES, assert_same_weights, heals, launch

FAULTS = ["--replicas=2", "--min_replicas=2", "--kill_every=1ms", "--max_kills=1"]


def test_lightning(tmp_path):
    output, events = launch(tmp_path, FAULTS, "lightning_classifier.py", "--epochs=1")
    assert heals(events, 235)
    assert_same_weights(output)
    [(accuracy, best)] = re.findall(r"accuracy ([\d.]+)% in (\S+)", output)
    assert float(accuracy) > 78
    assert torch.load(tmp_path / best)["global_step"] == 235
    [log] = tmp_path.glob("lightning_logs/*/metrics.csv")
    rows = csv.DictReader(log.read_text().splitlines())
    assert [int(row["step"]) for row in rows if row["loss"]] == [49, 99, 149, 199]


def test_accelerate(tmp_path):
    output, events = launch(tmp_path, FAULTS, "accelerate_loop.py", "--epochs=1")
    steps = 1 + max(event["step"] for event in events if event["event"] == "commit")
    assert heals(events, steps)
    assert_same_weights(output)
    assert float(re.search(r"validation loss ([\d.]+)", output)[1]) < 2.4
    assert [step for step, _, _ in scalars_in(tmp_path)] == list(range(1, steps + 1))
    assert (tmp_path / "best/model.safetensors").exists()


def test_lora_ends_with_a_folder_that_from_pretrained_loads(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    pretrained = AutoModelForCausalLM.from_pretrained(name)
    faults = [*FAULTS[:-1], "--max_kills=2"]
    output, events = launch(tmp_path, faults, "lora.py", "--steps=20", "--tokens=24")
    assert heals(events, 20)
    assert re.search(r"faults +2", output)
    assert_same_weights(output)
    logged = [step for step, tag, _ in scalars_in(tmp_path) if tag == "train/loss"]
    assert logged == [5, 10, 15, 20]

    monkeypatch.syspath_prepend(EXAMPLES)
    texts = runpy.run_path(EXAMPLES / "lora.py")["paragraphs"](None)[::100]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "lora/final")
    tokens = tokenizer(texts, truncation=True, max_length=12, return_tensors="pt").input_ids
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "lora/final")
    with torch.no_grad():
        before, after = (model(tokens, labels=tokens).loss for model in (pretrained, tuned))
    assert after < before - 0.2
