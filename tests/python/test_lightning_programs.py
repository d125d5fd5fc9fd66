"""Whole Lightning programs, with what they do around `fit` and in hooks, against one process."""

import os
import re
import time
from collections import deque
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils import data

from fleet import Fault
from stayline import UnsupportedError
from stayline._trainers._replicas import run_folder
from stayline._trainers._versions import require
from support import assert_near, weights
from test_lightning import rows_in, samples


class Model(pl.LightningModule):
    def __init__(self, replica):
        super().__init__()
        self.replica = lambda: replica
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
        self.criterion = nn.CrossEntropyLoss()

    def loss(self, batch):
        return self.criterion(self.layers(batch[0]), batch[1])

    def on_train_start(self):
        self.replica().assemble()

    def training_step(self, batch):
        self.replica().at("training_step", self.global_step, self.trainer.is_global_zero)
        self.log("loss", loss := self.loss(batch))
        return loss

    def on_train_batch_end(self, *_):
        self.replica().admit(self.global_step)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch):
        return self.layers(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class Data(pl.LightningDataModule):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def train_dataloader(self):
        return data.DataLoader(samples(30, 1), batch_size=self.batch, shuffle=True)

    def val_dataloader(self):
        return data.DataLoader(samples(13, 2), batch_size=5)

    test_dataloader = predict_dataloader = val_dataloader


def only_fit(trainer, model, datamodule):
    trainer.fit(model, datamodule)


def program(replica, main=only_fit, model=Model, datamodule=Data, **options):
    """Two replicas take four steps in an epoch."""
    if not replica.is_oracle:
        os.makedirs(run_folder({}), exist_ok=True)  # As the launcher does.
    torch.set_default_dtype(torch.float64)
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(
        strategy="auto" if replica.is_oracle else "stayline",
        accelerator="cpu",
        logger=CSVLogger("csv"),
        **{"max_epochs": 3, "log_every_n_steps": 1, "enable_model_summary": False} | options,
    )
    module = model(replica)
    result = main(trainer, module, datamodule(8 if replica.is_oracle else 4))
    return [weights(module), trainer.global_step, result or []]


def compare(fleet, *faults, **arguments):
    oracle = fleet.oracle(program, **arguments)
    run = fleet.run(program, *faults, count=2, **arguments)
    assert len(run.results) == 2 - sum(fault.back_at is None for fault in faults)
    for result in run.results:
        assert_near(result, oracle, 1e-9)
    ours, theirs = fleet.folder / "job", fleet.folder / "oracle"
    files = [sorted(p.relative_to(f) for p in f.glob("csv/**/*")) for f in (ours, theirs)]
    assert files[0] == files[1]
    assert rows_in(ours) == [pytest.approx(row, abs=1e-6) for row in rows_in(theirs)]


def hand_over(trainer, name):
    """The leader is slow to write what all read."""
    if trainer.is_global_zero:
        time.sleep(0.3)
        Path(name).touch()
    trainer.strategy.barrier()
    assert Path(name).exists()


def evaluate_around_fit(trainer, model, datamodule):
    trainer.validate(model, datamodule)
    trainer.fit(model, datamodule)
    [tested] = trainer.test(model, datamodule, ckpt_path="best")
    predicted = torch.cat(trainer.predict(model, datamodule))
    time.sleep(0.3 * trainer.is_global_zero)
    trainer.save_checkpoint("final.ckpt")
    saved = torch.load("final.ckpt")["global_step"]
    hand_over(trainer, "after the fit")
    return [tested["test_loss"], predicted, saved]


def test_what_comes_before_and_after_a_fit_whose_first_replica_restarts(fleet):
    fault = Fault("training_step", 2, leader=True, back_at=5)
    compare(fleet, fault, main=evaluate_around_fit)


def fit_twice(trainer, model, datamodule):
    trainer.fit(model, datamodule)
    [between] = trainer.test(model, datamodule)
    if not (replica := model.replica()).is_oracle:
        replica.options = replica.options | {"job": replica.options["job"] + "-2"}
        replica.has_assembled = False  # A later job starts with whoever is there.
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, datamodule)
    return [between["test_loss"]]


def test_a_replica_that_dies_in_a_second_fit_gets_past_the_first_and_rejoins(fleet):
    compare(fleet, Fault("training_step", 14, back_at=17), main=fit_twice)


class Recording(CSVLogger):
    def log_hyperparams(self, params):
        Path(self.log_dir).mkdir(parents=True, exist_ok=True)
        Path(self.log_dir, "logged").touch()


def fit_with_a_second_trainer(trainer, model, datamodule):
    trainer.fit(model, datamodule)
    model._hparams_initial, model._log_hyperparams = {"stage": 2}, True
    strategy = "auto" if model.replica().is_oracle else "stayline"
    second = pl.Trainer(strategy=strategy, accelerator="cpu", max_epochs=1, logger=Recording("two"))
    second.fit(model, datamodule)
    assert Path(second.log_dir, "logged").exists()


def test_a_second_trainer_goes_on_without_the_first_replica(fleet):
    compare(fleet, Fault("training_step", 2, leader=True), main=fit_with_a_second_trainer)


class Curriculum(Data):
    def train_dataloader(self):
        rows = samples(30, self.trainer.current_epoch)
        return data.DataLoader(rows, batch_size=self.batch, shuffle=True)

    def val_dataloader(self):
        return data.DataLoader(
            samples(13, 9 + self.trainer.current_epoch), batch_size=13, shuffle=True
        )


def test_a_joiner_has_the_loaders_of_the_epoch_in_which_the_job_made_them(fleet):
    options = {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 2}
    compare(fleet, Fault("training_step", 2, back_at=13), datamodule=Curriculum, **options)


class Persistent(Data):
    def val_dataloader(self):
        workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        return data.DataLoader(samples(5, 2), batch_size=5, **workers)


def test_a_validation_s_persistent_workers_leave_the_order_as_in_one_process(fleet):
    compare(fleet, datamodule=Persistent, max_epochs=2)


class Smoothing(Model):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.criterion = nn.CrossEntropyLoss(label_smoothing=0.3)
            self.optimizers().param_groups[0]["lr"] /= 2
        self.losses = []

    def validation_step(self, batch):
        self.losses.append(self.loss(batch))

    def on_train_epoch_end(self):
        self.log("val_loss", torch.stack(self.losses).mean())


def test_a_joiner_gets_the_objects_that_an_earlier_epoch_s_start_has_made(fleet):
    fault = Fault("training_step", 2, back_at=9)
    compare(fleet, fault, model=Smoothing, num_sanity_val_steps=0, val_check_interval=1)


class Watchful(Model):
    def on_train_start(self):
        super().on_train_start()
        self.samples, self.recent, self.sizes = 0, deque(maxlen=9), []

    def training_step(self, batch):
        self.samples += len(batch[0])
        self.recent.append(len(batch[0]))
        self.sizes.append(len(batch[0]))
        return super().training_step(batch)

    def on_after_backward(self):
        self.log("norm", self.layers[0].weight.grad.norm())

    def on_train_epoch_end(self):
        hand_over(self.trainer, "in the fit")


def test_hooks_see_the_whole_gradient_and_barriers_hold_and_a_sum_by_hand_is_named(fleet):
    compare(fleet, model=Watchful, max_epochs=1)
    assert re.findall(r"training_step changes self\.(\w+)", fleet.output()) == ["samples", "recent"]


class SavesByItself(Model):
    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            self.trainer.save_checkpoint(f"csv/own-{self.current_epoch}.ckpt")


def test_a_save_on_rank_zero_alone_holds_nobody_up_for_good(fleet):
    fault = Fault("training_step", 2, leader=True, back_at=3)
    compare(
        fleet, fault, model=SavesByItself, callbacks=callbacks.ModelCheckpoint(monitor="val_loss")
    )


class Skipping(Model):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch)


class Even(Data):
    def train_dataloader(self):
        return data.DataLoader(samples(32, 1), batch_size=self.batch)


def test_a_round_with_no_loss_counts_in_an_accumulation(fleet):
    compare(fleet, model=Skipping, datamodule=Even, accumulate_grad_batches=2)


def test_a_job_that_ran_out_of_time_is_resumed_with_more(fleet):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}
    options = {"count": 2, "environment": variables, "model": Ageing}
    for hours, steps in (1, 4), (1, 4), (2, 8):
        assert fleet.run(program, max_time={"hours": hours}, **options).results[0][1] == steps


class Ageing(Model):
    def on_before_optimizer_step(self, _):
        [timer] = [c for c in self.trainer.callbacks if isinstance(c, callbacks.Timer)]
        timer._offset += 900


class Parser:
    def save(self, config, path, **_):
        Path(path).touch()


def fit_as_the_cli(trainer, model, datamodule):
    trainer.loggers = [CSVLogger("csv", version=0)]
    trainer.callbacks.append(SaveConfigCallback(Parser(), None))
    trainer.fit(model, datamodule, ckpt_path=os.environ.get("RESUME"))


def test_a_resumed_job_needs_neither_a_new_config_file_nor_its_first_checkpoint(fleet):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}
    options = {"main": fit_as_the_cli, "count": 2}
    fleet.run(program, environment=variables, max_epochs=1, **options)
    assert (fleet.folder / "job/csv/lightning_logs/version_0/config.yaml").exists()
    run = fleet.run(program, environment=variables | {"RESUME": "gone.ckpt"}, **options)
    assert run.results[0][1] == 12


def fit_again_from_nowhere(trainer, model, datamodule):
    trainer.fit(model, datamodule)
    trainer.fit(model, datamodule, ckpt_path="mistyped.ckpt")


def test_a_second_fit_does_not_take_a_missing_checkpoint_for_one_that_was_rotated_away(fleet):
    run = fleet.run(program, count=2, fails=True, main=fit_again_from_nowhere, max_epochs=1)
    assert run.statuses == [1, 1]
    assert "FileNotFoundError" in fleet.output()


class Named(Data):
    def train_dataloader(self):
        rows = [(*row, f"{i}.png") for i, row in enumerate(samples(30, 1))]
        return data.DataLoader(rows, batch_size=self.batch)


class Listing(Model):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("names", float(len(set(batch[2]))))


def test_batches_with_texts_are_joined_for_on_train_batch_end(fleet):
    compare(fleet, model=Listing, datamodule=Named, max_epochs=1)


@pytest.mark.parametrize(
    "callback", [callbacks.BackboneFinetuning(), callbacks.ModelPruning("l1_unstructured")]
)
def test_a_callback_whose_work_cannot_heal_is_refused_at_once(callback):
    trainer = pl.Trainer(strategy="stayline", callbacks=[callback], logger=False, max_epochs=1)
    with pytest.raises(UnsupportedError, match=f"{type(callback).__name__} does not work"):
        trainer.fit(Model(None), Data(4))


@pytest.mark.parametrize(
    ("needs", "change"),
    [
        ({"loops:_FitLoop.retreat": ""}, "_FitLoop.retreat, which is gone"),
        ({"hoops:_FitLoop.advance": ""}, "_FitLoop.advance, which is gone"),
        (
            {"loops:_TrainingEpochLoop.advance": "batch"},
            r"takes \(data_fetcher\), and not \(batch\)",
        ),
    ],
)
def test_a_release_that_has_changed_is_refused_with_the_method_s_name(needs, change):
    with pytest.raises(UnsupportedError, match=rf"{pl.__version__}.*{change}.*lightning==2\.6\.\*"):
        require("lightning.pytorch", "2.6", needs)
