"""StaylineStrategy against Lightning's own run in one process with the same global batch."""

import csv
import signal
from collections import defaultdict

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils import data, tensorboard  # noqa: F401

from fleet import Fault, scalars_in
from stayline import Manager
from stayline.lightning import StaylineStrategy
from support import assert_identical, assert_near, weights

BATCH, REPLICAS = 4, 3


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 5, dtype=torch.float64, generator=generator)
    return data.TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:4] ** 2).argmax(1))


class Stream(data.IterableDataset):
    def __init__(self, count, seed):
        self.samples = samples(count, seed)

    def __iter__(self):
        return (self.samples[i] for i in range(len(self.samples)))


class Classifier(pl.LightningModule):
    def __init__(self, replica):
        super().__init__()
        self.at = lambda point: replica.at(point, self.global_step, self.trainer.is_global_zero)
        self.save_hyperparameters({"width": 8})
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection(
            {
                name: getattr(torchmetrics, name)("multiclass", num_classes=3, average="macro")
                for name in ("Precision", "Recall", "AUROC")
            }
        )
        self.correlation = torchmetrics.PearsonCorrCoef().set_dtype(torch.float64)
        self.seen, self.by_class = [], defaultdict(list)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        logits = self.layers(inputs)
        loss = nn.functional.cross_entropy(logits, targets)
        self.train_accuracy(logits, targets)
        self.log("loss", loss, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("accuracy", self.train_accuracy, on_step=True, on_epoch=True)
        self.log("samples", float(len(targets)), on_step=False, on_epoch=True, reduce_fx="sum")
        self.seen.append(targets)
        self.at("training_step")
        return {"loss": loss, "logits": logits}

    def on_train_epoch_end(self):
        self.log("seen", torch.cat(self.seen).double().cumsum(0).sum())
        self.seen.clear()
        self.at("epoch_end")

    def validation_step(self, batch, batch_idx):
        inputs, targets = batch
        logits = self.layers(inputs)
        self.log("val_loss", nn.functional.cross_entropy(logits, targets), sync_dist=True)
        self.scores.update(logits, targets)
        self.correlation.update(logits[:, 0], inputs[:, 0])
        self.log("correlation", self.correlation)
        for target, row in zip(targets.tolist(), logits, strict=True):
            self.by_class[target].append(row[target])
        self.at("validation_step")

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()
        self.log("first_class", torch.stack(self.by_class.get(0, [torch.zeros(())])).mean())
        self.by_class.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        total = self.trainer.estimated_stepping_batches
        by_step = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=total)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}]


class Director(pl.Callback):
    """Strikes the faults, and notes what a callback is shown."""

    def __init__(self, replica):
        self.replica = lambda: replica
        self.batch_ends = []

    def on_train_start(self, trainer, module):
        self.replica().assemble()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.at("update")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        figures = [outputs[key].sum().item() for key in sorted(outputs)] if outputs else []
        self.batch_ends.append([trainer.global_step, batch_idx, len(batch[0]), *figures])
        self.replica().admit(trainer.global_step)


class Saver(pl.plugins.TorchCheckpointIO):
    def __init__(self, replica):
        super().__init__()
        self.replica = replica

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.replica.at("save", checkpoint["global_step"])
        super().save_checkpoint(checkpoint, path, storage_options)


def fit(
    replica, kind=Classifier, make=None, size=70, loader=None, resume=None, strategy=None, **options
):
    torch.set_default_dtype(torch.float64)
    pl.seed_everything(replica.index + 10 * replica.life, verbose=False)
    module, director = kind(replica), Director(replica)
    extras = make() if make else {}
    batch = BATCH * REPLICAS if replica.is_oracle else BATCH
    loader = {"dataset": samples(size, 1), "shuffle": True} | (loader or {})
    options = {"max_epochs": 3, "log_every_n_steps": 1, "enable_model_summary": False} | options
    trainer = pl.Trainer(
        strategy="auto" if replica.is_oracle else StaylineStrategy(**strategy or {}),
        accelerator="cpu",
        logger=[CSVLogger("csv"), TensorBoardLogger("board")],
        callbacks=[director, callbacks.LearningRateMonitor(), *extras.get("callbacks", ())],
        plugins=[Saver(replica), *extras.get("plugins", ())],
        **options,
    )
    validation = data.DataLoader(samples(23, 2), batch_size=5)
    trainer.fit(module, data.DataLoader(batch_size=batch, **loader), validation, ckpt_path=resume)
    best = trainer.checkpoint_callback
    return {
        "weights": weights(module),
        "counters": (trainer.global_step, trainer.current_epoch, trainer.should_stop),
        "metrics": {key: float(value) for key, value in trainer.callback_metrics.items()},
        "batch_ends": director.batch_ends,
        "best": best.best_model_path.removeprefix(str(replica.folder)),
    }


def rows_in(folder):
    [path] = folder.glob("csv/*/*/metrics.csv")
    with path.open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def assert_as_oracle(fleet, run, oracle, within=1e-9, logs=True):
    assert_identical([result["weights"] for result in run.results] * 2)
    for result in run.results:
        assert_near(result["weights"], oracle["weights"], within)
        assert (result["counters"], result["best"]) == (oracle["counters"], oracle["best"])
        assert result["metrics"] == pytest.approx(oracle["metrics"], abs=1e-6 + within)
        assert_near(result["batch_ends"], oracle["batch_ends"], 100 * within)
    ours, theirs = fleet.folder / "job", fleet.folder / "oracle"
    saved = [sorted(p.relative_to(f) for p in f.rglob("*.ckpt")) for f in (ours, theirs)]
    assert saved[0] == saved[1]
    if logs:
        assert rows_in(ours) == [pytest.approx(row, abs=1e-6 + within) for row in rows_in(theirs)]
        assert [entry[:2] for entry in scalars_in(ours)] == [e[:2] for e in scalars_in(theirs)]
        assert len(list(ours.glob("*/lightning_logs/*/hparams.yaml"))) == 2


def compare(fleet, *faults, within=1e-9, **arguments):
    oracle, run = fleet.oracle(fit, **arguments), fleet.run(fit, *faults, **arguments)
    assert_as_oracle(fleet, run, oracle, within)
    assert len([step for step in run.steps_of("heal") if step]) >= sum(
        bool(f.back_at) for f in faults
    )
    return run


def best_two():
    return {
        "callbacks": [callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)]
    }


def test_an_undisturbed_job_is_one_process_and_retries_nothing(fleet):
    run = compare(fleet, make=best_two, gradient_clip_val=0.5)
    assert not run.steps_of("abort")
    assert "whole validation" not in fleet.output()


@pytest.mark.parametrize(
    "faults",
    [
        [Fault("training_step", 2, leader=False, back_at=4), Fault("update", 8, True, back_at=10)],
        [Fault("validation_step", 6, leader=True, back_at=8), Fault("save", 12, back_at=14)],
        [Fault("training_step", 0, leader=True, back_at=3), Fault("epoch_end", 18, True)],
        [Fault("epoch_end", 6, leader=True, back_at=17), Fault("training_step", 11, leader=True)],
    ],
    ids=["in a step and its update", "validating and saving", "first and last", "down to one"],
)
def test_kills_leave_no_trace(fleet, faults):
    compare(fleet, *faults, make=best_two, gradient_clip_val=0.5)


def test_shards_through_the_loss_of_the_leader(fleet):
    arguments = {"make": best_two, "gradient_clip_val": 0.5, "max_epochs": 2}
    fault, strategy = Fault("training_step", 8, leader=True), {"global_batch": BATCH * REPLICAS}
    run = fleet.run_sharded(fit, fault, strategy=strategy, **arguments)
    assert_as_oracle(fleet, run, fleet.oracle(fit, **arguments))
    ours, theirs = (next((fleet.folder / f).rglob("last.ckpt")) for f in ("job", "oracle"))
    assert_near(torch.load(ours)["state_dict"], torch.load(theirs)["state_dict"], 1e-9)


def test_accumulation_and_validation_in_the_middle_of_it(fleet):
    faults = Fault("training_step", 1, back_at=3), Fault("validation_step", 5, True, back_at=7)
    compare(fleet, *faults, size=96, accumulate_grad_batches=2, val_check_interval=3)


def test_max_steps_counts_commits(fleet):
    options = {"max_epochs": -1, "max_steps": 8, "limit_train_batches": 3}
    run = compare(fleet, Fault("training_step", 2, back_at=4), loader={"shuffle": False}, **options)
    assert run.results[0]["counters"][0] == 8


class Plateaus(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=3.0, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        schedulers = [
            torch.optim.lr_scheduler.StepLR(optimizer, 2),
            {"scheduler": plateau, "monitor": "val_loss"},
        ]
        return [optimizer], schedulers


def stopping_and_averaging():
    early = callbacks.EarlyStopping("val_loss", patience=2, min_delta=0.05)
    return {
        "callbacks": [
            early,
            callbacks.EMAWeightAveraging(decay=0.8),
            callbacks.Timer("00:01:00:00"),
        ]
    }


def test_early_stopping_plateaus_and_weight_averaging_outlive_all_first_replicas(fleet):
    faults = [Fault("update", step, leader=True, back_at=step + 2) for step in (3, 9, 14)]
    run = compare(
        fleet, *faults, kind=Plateaus, make=stopping_and_averaging, max_epochs=30, within=1e-8
    )
    assert 3 <= run.results[0]["counters"][1] < 30
    assert run.results[0]["counters"][2]


@pytest.mark.parametrize(
    "loader",
    [
        {"drop_last": True, "num_workers": 1},
        {"shuffle": False, "sampler": data.WeightedRandomSampler([1.0, 3.0] * 35, 50)},
        {"dataset": Stream(70, 1), "shuffle": False},
    ],
    ids=["drop_last and workers", "weighted", "stream"],
)
def test_the_program_s_loader_is_taken_over(fleet, loader):
    compare(fleet, Fault("training_step", 3, back_at=8), kind=Plateaus, loader=loader, within=1e-8)


def test_elastic_batches_give_the_same_mean(fleet):
    oracle = fleet.oracle(fit)
    run = fleet.run(fit, Fault("training_step", 3), strategy={"elastic": True, "global_batch": 12})
    assert_as_oracle(fleet, run, oracle)


class Counting(Classifier):
    """Keeps sums that cannot be told from other attributes."""

    def on_validation_epoch_start(self):
        self.right, self.count = torch.zeros(()), 0

    def validation_step(self, batch, batch_idx):
        self.right += (self.layers(batch[0]).argmax(1) == batch[1]).sum()
        self.count += len(batch[1])

    def on_validation_epoch_end(self):
        self.log("val_loss", -self.right / self.count)


def test_a_validation_with_sums_of_its_own_is_run_whole(fleet):
    compare(fleet, kind=Counting, max_epochs=2)
    assert fleet.output().count("whole validation, which is slower, because a batch changes") == 1


class Adversarial(Classifier):
    def __init__(self, replica):
        super().__init__(replica)
        self.automatic_optimization = False
        self.critic = nn.Linear(3, 1).double()

    def training_step(self, batch, batch_idx):
        for_layers, for_critic = self.optimizers()
        logits = self.layers(batch[0])
        for_critic.zero_grad()
        self.manual_backward((self.critic(logits.detach()) - batch[1][:, None]).square().mean())
        self.clip_gradients(for_critic, 0.5, "norm")
        for_critic.step()
        self.at("training_step")
        # This depends on the critic's update, and two batches add up.
        loss = self.critic(logits).square().mean()
        self.manual_backward(loss)
        if batch_idx % 2:
            for_layers.step()
            for_layers.zero_grad()
            self.lr_schedulers().step()
        self.log("loss", loss)
        self.seen.append(batch[1])
        return loss

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(m.parameters(), lr=0.05) for m in (self.layers, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


def test_manual_optimization_with_two_optimizers(fleet):
    compare(fleet, Fault("training_step", 2, leader=True, back_at=7), kind=Adversarial, size=73)


class SecondOrder(Classifier):
    def training_step(self, batch, batch_idx):
        self.at("training_step")
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def on_train_epoch_end(self):
        pass

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.3, max_iter=3, history_size=4)


def test_lbfgs(fleet):
    compare(
        fleet, Fault("training_step", 2, back_at=4), kind=SecondOrder, max_epochs=1, within=1e-7
    )


class Overflowing(Classifier):
    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        if self.global_step == 4:
            outputs["loss"].register_hook(lambda gradient: gradient * float("inf"))
        return outputs


def scaled():
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


def test_a_scaler_s_overflow_and_a_retry(fleet):
    faults = Fault("training_step", 2, back_at=5), Fault("training_step", 4, leader=True)
    compare(fleet, *faults, kind=Overflowing, make=scaled, gradient_clip_val=0.5)


def test_a_frozen_leader_that_wakes_writes_nothing_twice(fleet):
    compare(fleet, Fault("update", 3, leader=True, signal=signal.SIGSTOP, back_at=8))


def test_a_drained_job_resumes_with_fewer_replicas_and_its_first_global_batch(fleet):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}
    drains = [Fault("update", 8, signal=signal.SIGTERM)] * 3
    first = fleet.run(fit, *drains, fails=True, environment=variables, make=best_two)
    assert first.statuses == [75] * 3
    run = fleet.run(fit, count=2, environment=variables, make=best_two)
    assert_as_oracle(fleet, run, fleet.oracle(fit, make=best_two))


def every_four():
    return {
        "callbacks": [
            callbacks.ModelCheckpoint("own", "{step}", every_n_train_steps=4, save_top_k=-1)
        ]
    }


def test_lightning_s_own_checkpoint_starts_a_job_in_the_middle_of_an_epoch(fleet):
    whole = fleet.run(fit, make=every_four).results[0]
    run = fleet.run(
        fit, Fault("training_step", 10, back_at=13), make=every_four, resume="own/step=8.ckpt"
    )
    for result in run.results:
        assert result["counters"] == whole["counters"]
        assert_near(result["weights"], whole["weights"])


class Shuffler(data.Sampler):
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 70

    def __iter__(self):
        self.passes += 1
        return iter(torch.arange(70).roll(self.passes).tolist())


def swa():
    return {"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}


def fit_and_leave_together(replica, **arguments):
    """One that is still joining when the other leaves is alone, and has nothing to refuse."""
    leave = Manager.__exit__

    def meet_and_leave(manager, *exception):
        replica.meet()
        leave(manager, *exception)

    Manager.__exit__ = meet_and_leave
    return fit(replica, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"loader": {"shuffle": False, "sampler": Shuffler()}},
            "the Shuffler has state of its own",
        ),
        ({"make": swa}, "StochasticWeightAveraging does not work under Stayline"),
        ({"environment": {"NUM_REPLICA_GROUPS": "1"}}, "has 2 replicas, but its global batch was"),
    ],
    ids=["sampler", "callback", "replicas"],
)
def test_what_would_go_wrong_is_refused_by_name(fleet, arguments, message):
    assert fleet.run(fit_and_leave_together, count=2, fails=True, **arguments).statuses == [1, 1]
    assert message in fleet.output()
