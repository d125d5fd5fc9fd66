"""Trains a transformer on replicas that rarely talk, while they die and come back.

stayline run --replicas 2 --kill_every 10s -- python examples/pytorch/diloco.py --method streaming
"""

import argparse
import contextlib
import uuid
from pathlib import Path

import torch
from language_model import Transformer, digest, read_text

import stayline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=["local_sgd", "diloco", "streaming"], default="diloco")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--sync_every", type=int, default=20)
    args = parser.parse_args()
    train, validation = read_text(args.text)
    # Each replica draws its own samples, and other ones after a restart.
    draws = torch.Generator().manual_seed(uuid.uuid4().time_low)

    manager = stayline.Manager()
    model = Transformer()
    inner = torch.optim.AdamW(model.parameters(), 0.003)
    manager.register(model=model, inner=inner)
    outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.5, nesterov=True)
    syncs: stayline.LocalSGD | stayline.DiLoCo
    if args.method == "local_sgd":
        syncs = stayline.LocalSGD(manager, model, inner, args.sync_every)
    elif args.method == "diloco":
        syncs = stayline.DiLoCo(manager, [model], inner, outer, args.sync_every)
    else:
        syncs = stayline.DiLoCo(
            manager,
            model.fragments(),
            inner,
            outer,
            args.sync_every,
            should_quantize=True,
            fragment_sync_delay=2,
            fragment_update_alpha=0.5,
        )

    with syncs:
        while syncs.step < args.steps:
            inner.zero_grad()
            loss = model(train[torch.randint(len(train), [16], generator=draws)])
            loss.backward()
            inner.step()
            if syncs.step % 200 == 0 and manager.is_leader:
                print(f"step {syncs.step}: training loss {loss.item():.3f}", flush=True)
        syncs.sync()
    manager.finish()

    shared = syncs.global_weights if isinstance(syncs, stayline.DiLoCo) else contextlib.nullcontext
    with shared(), torch.no_grad():
        print(f"validation loss {model(validation):.3f}, weights {digest(model.parameters())}")


if __name__ == "__main__":
    main()
