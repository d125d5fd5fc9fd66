"""A Lightning program for Fashion-MNIST. Only the Trainer's strategy is Stayline's.

stayline run --replicas 3 --kill_every 10s -- python examples/pytorch/lightning_classifier.py
"""

import argparse
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from language_model import digest
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from train import load, network

from stayline.lightning import StaylineStrategy


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()
        self.accuracy = MulticlassAccuracy(10)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = functional.cross_entropy(self.network(images / 255), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.accuracy.update(self.network(images / 255), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=5)
    flags = parser.parse_args()

    best = pl.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = pl.Trainer(
        strategy=StaylineStrategy(),
        max_epochs=flags.epochs,
        gradient_clip_val=1.0,
        logger=pl.loggers.CSVLogger("."),
        callbacks=[best],
    )
    model = Classifier()
    training = DataLoader(load(flags.data, "train"), batch_size=128, shuffle=True)
    trainer.fit(model, training, DataLoader(load(flags.data, "t10k"), batch_size=500))
    print(f"weights {digest(model.parameters())}")
    if trainer.is_global_zero:
        print(f"accuracy {best.best_model_score:.1%} in {best.best_model_path}")


if __name__ == "__main__":
    main()
