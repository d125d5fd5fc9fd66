"""For the fragments of guides/trainers.md: one small model, trained by each trainer in turn."""

import os
import sys
from pathlib import Path

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

import stayline

train_dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (16, 4))]
train_loader = DataLoader(train_dataset, batch_size=8, shuffle=True)
config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class MyTrainer(transformers.Trainer):
    pass


def with_lightning():
    module = Module()
    # <lightning>
    assert trainer.global_step == 6


def with_transformers():
    # <transformers>
    assert trainer.state.global_step == 6
    assert Path("out/final/model.safetensors").exists()


def with_a_subclass():
    # <subclass>
    assert Trainer(model, TrainingArguments("out"), train_dataset=train_dataset).train().global_step


def with_accelerate(model=model, loader=train_loader):
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    # <accelerate>
    assert steps == 2


# The trainers keep global state, and their imports are slow.
for program in with_lightning, with_transformers, with_a_subclass, with_accelerate:
    if not (child := os.fork()):
        program()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, program.__name__
