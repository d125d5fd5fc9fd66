"""Trains a transformer that is sharded inside each replica, while shards die and come back.

stayline run --replicas 2 --shards 2 --kill_every 20s -- python examples/pytorch/hsdp.py
"""

import argparse
from pathlib import Path

import torch
from language_model import Transformer, digest, read_text
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import TensorDataset

import stayline

BATCH = 30
RATE = 0.003


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--out", type=Path, default="transformer.pt")
    args = parser.parse_args()
    train, validation = (TensorDataset(passages) for passages in read_text(args.text))

    manager = stayline.Manager()
    model = Transformer().to(torch.float64 if args.float64 else torch.float32)
    stayline.hybrid_shard(manager, model, model.layers)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    loader = stayline.DataLoader(train, global_batch=BATCH)
    manager.register(model=model, optimizer=optimizer, loader=loader)

    def measure(batch: list[Tensor]) -> dict[str, Tensor]:
        return {"loss": model(batch[0]) * len(batch[0])}

    for step in manager.steps(args.steps):
        with step:
            for [passages] in loader:
                model(passages).backward()
        if not step.committed:
            continue
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if (step.number + 1) % 100 == 0 or step.number + 1 == args.steps:
            loss = manager.evaluate(measure, validation, 64)["loss"] / len(validation)
            if manager.is_leader and stayline.get_rank() == 0:
                print(f"step {step.number + 1}: validation loss {loss:.3f}", flush=True)

    manager.finish()
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if stayline.get_rank() == 0:
        print("weights", digest(map(torch.as_tensor, whole.values())))
        if manager.is_leader:
            torch.save(whole, args.out)


if __name__ == "__main__":
    main()
