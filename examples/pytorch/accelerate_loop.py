"""A loop that is written with Accelerate. Only the import of Accelerator is Stayline's.

stayline run --replicas 3 --kill_every 10s -- python examples/pytorch/accelerate_loop.py
"""

import argparse
import math

import torch
from language_model import Transformer, digest, read_text
from torch.utils.data import DataLoader, TensorDataset

from stayline.accelerate import Accelerator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    flags = parser.parse_args()

    accelerator = Accelerator(
        gradient_accumulation_steps=2, log_with="tensorboard", project_dir="."
    )
    accelerator.init_trackers("log")
    passages, held_out = read_text()
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    loader = DataLoader(TensorDataset(passages), batch_size=16, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    steps, best = 0, math.inf
    for epoch in range(flags.epochs):
        model.train()
        for (batch,) in loader:
            with accelerator.accumulate(model):
                loss = model(batch)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                steps += 1
                accelerator.log({"loss": loss.item()}, step=steps)
        model.eval()
        with torch.no_grad():
            validation_loss = model(held_out).item()
        accelerator.print(f"epoch {epoch}: validation loss {validation_loss:.3f}")
        if validation_loss < best:
            best = validation_loss
            accelerator.save_model(model, "best")
    accelerator.end_training()
    print(f"weights {digest(model.parameters())}")


if __name__ == "__main__":
    main()
