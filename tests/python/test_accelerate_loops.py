"""Accelerate loops that count their batches, leave early, or resume by themselves."""

import copy
import itertools
import os
import signal

import accelerate
import pytest
import torch
from torch.utils import data, tensorboard  # noqa: F401
from tqdm import tqdm

import stayline.accelerate
from fleet import Fault, scalars_in
from support import assert_near, loss_of, make_data, make_model, weights
from test_accelerate import BATCH, REPLICAS, Average, Stream


def epochs_of(loader):
    while True:
        yield from loader


def enumerating(replica, shape, accumulation):
    """Its loss, its rate, its validations and its end all follow from `enumerate`."""
    kind = accelerate.Accelerator if replica.is_oracle else stayline.accelerate.Accelerator
    accelerator = kind(
        cpu=True, gradient_accumulation_steps=accumulation, log_with="tensorboard", project_dir="."
    )
    accelerator.init_trackers("run")
    model, samples = make_model(), Stream(72) if shape == "stream" else make_data(72)
    loader = data.DataLoader(samples, BATCH * (REPLICAS if replica.is_oracle else 1))
    model, optimizer, loader, validation = accelerator.prepare(
        model, torch.optim.SGD(model.parameters()), loader, data.DataLoader(make_data(11), 4)
    )
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    replica.assemble()

    def train_on(i, batch):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + i + schedule.last_epoch)
        with accelerator.accumulate(model):
            replica.at("forward", completed(), accelerator.is_main_process)
            accelerator.backward(loss_of(model, batch) * (1 + i // accumulation))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            rows = [accelerator.gather_for_metrics(x) for _, x, _ in validation]
            assert len(torch.cat(rows)) == 11
            replica.admit(completed())

    updates = []
    optimizer.optimizer.register_step_post_hook(lambda *_: updates.append(None))

    def completed():
        return len(updates) if replica.is_oracle else accelerator.completed_steps

    def run_epochs():
        for _ in range(3):
            for i, batch in enumerate(loader):
                train_on(i, batch)
            yield

    held = tqdm(enumerate(epochs_of(loader)))
    for _ in range({"epochs": 3, "short epochs": 4, "generator": 0}.get(shape, 1)):
        for i, batch in enumerate(tqdm(loader), 2) if "epochs" in shape else held:
            if i >= (6 if shape == "short epochs" else 16):
                break
            train_on(i, batch)
        schedule.step()
    if shape == "generator":
        i = sum(epoch for epoch, _ in enumerate(run_epochs()))
    accelerator.log({"end": 1.0}, step=completed())
    accelerator.save_model(model, "last")
    accelerator.end_training()
    return {"weights": weights(model), "counts": (i, completed())}


@pytest.mark.parametrize(
    ("shape", "accumulation", "back_at"),
    [
        ("epochs", 2, 4),
        ("short epochs", 1, 9),
        ("one loop", 2, 4),
        ("stream", 1, 8),
        ("generator", 1, 4),
    ],
)
def test_enumerate_counts_as_in_one_process(fleet, shape, accumulation, back_at):
    arguments = {"shape": shape, "accumulation": accumulation}
    faults = Fault("forward", 1, leader=True, back_at=back_at), Fault("forward", back_at + 2, True)
    oracle = fleet.oracle(enumerating, **arguments)
    run = fleet.run(enumerating, *faults, **arguments)
    assert len(run.results) == REPLICAS - 1
    assert any(run.steps_of("heal"))
    for result in run.results:
        assert_near(result, oracle, 1e-9)
    assert (fleet.folder / "job/last/model.safetensors").exists()
    assert scalars_in(fleet.folder / "job") == scalars_in(fleet.folder / "oracle") != []


def count_otherwise(replica, by):
    model, rounds = make_model(), 2 if by == "inner range" else 1
    accelerator = stayline.accelerate.Accelerator(cpu=True, gradient_accumulation_steps=rounds)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters()), data.DataLoader(make_data(48), BATCH)
    )
    replica.assemble()

    def train_on(batch):
        replica.at("forward", accelerator.completed_steps)
        accelerator.backward(loss_of(model, batch))
        optimizer.step()

    batches = epochs_of(loader)
    for _number in range(4 if by == "range" else 0):
        train_on(next(batches))
    while by == "inner range" and accelerator.completed_steps < 3:
        for _part in range(2):
            train_on(next(batches))
    for i, batch in enumerate(loader) if by == "skipping" else ():
        if i != 1:
            train_on(batch)
    for _, batch in zip(range(4), loader, strict=False) if by == "zip" else ():
        train_on(batch)
    for batch in itertools.islice(loader, 4) if by == "islice" else ():
        train_on(batch)
    for _ in range(2 if by in ("enumerate", "nested") else 0):
        for i, batch in enumerate(itertools.islice(loader, None)):
            train_on(batch)
            for _ in loader if by == "nested" else range(i + 2):
                if by == "nested":
                    break
            if i == 2:
                break
    accelerator.end_training()
    return accelerator.completed_steps


@pytest.mark.parametrize(
    ("by", "name"),
    [
        ("range", "for _number in ..."),
        ("inner range", "for _part in ..."),
        ("zip", "zip"),
        ("islice", "islice"),
    ],
)
def test_a_count_of_batches_that_cannot_be_set_right_is_refused(fleet, by, name):
    assert fleet.run(count_otherwise, count=1, fails=True, by=by).statuses == [1]
    assert f"`{name}` counts this replica's batches" in fleet.output()


def test_a_loop_within_a_batch_is_no_count_of_batches(fleet):
    assert fleet.run(count_otherwise, count=1, by="enumerate").results == [6]


def test_a_break_after_a_failed_step_is_no_success(fleet):
    run = fleet.run(count_otherwise, Fault("forward", 2), fails=True, by="enumerate")
    assert run.statuses == [1, 1]
    assert "whose update is missing" in fleet.output()


def test_a_loop_that_another_has_ended_does_not_pass_for_a_whole_epoch(fleet):
    assert fleet.run(count_otherwise, count=1, fails=True, by="nested").statuses == [1]
    assert "has been ended by another" in fleet.output()


def test_a_step_whose_batch_was_skipped_does_not_commit(fleet):
    run = fleet.run(count_otherwise, count=1, fails=True, by="skipping")
    assert (run.statuses, run.steps_of("commit")) == ([1], [0])
    assert "has skipped a step's last batch" in fleet.output()


def diffusing(replica, total, by_steps=False):
    """As Diffusers' scripts: a hook saves the average, and a resumed loop skips by itself."""
    kind = accelerate.Accelerator if replica.is_oracle else stayline.accelerate.Accelerator
    accelerator, model = kind(cpu=True, log_with="tensorboard", project_dir="."), make_model()
    accelerator.init_trackers("run")
    average = Average(model)

    def save_average(models, weights, folder):
        os.makedirs(f"{folder}/average", exist_ok=True)
        torch.save(average.state_dict(), f"{folder}/average/values")

    def load_average(models, folder):
        average.load_state_dict(torch.load(f"{folder}/average/values"))

    accelerator.register_save_state_pre_hook(save_average)
    accelerator.register_load_state_pre_hook(load_average)
    loader = data.DataLoader(make_data(72), BATCH * (REPLICAS if replica.is_oracle else 1))
    model, optimizer, loader, validation = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), loader, data.DataLoader(make_data(11), 4)
    )
    next(iter(validation))
    saved = max((int(name[5:]) for name in os.listdir() if name.startswith("step-")), default=0)
    if saved and not by_steps:
        accelerator.load_state(f"step-{saved}")
    replica.assemble()

    def train_on(batch, step):
        replica.at("forward", step, accelerator.is_main_process)
        accelerator.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        if accelerator.sync_gradients:
            average.values = average.values.lerp(weights(model), 0.2)
            if step % 7 == 1:
                accelerator.save_state(f"step-{step + 1}")
            replica.admit(step + 1)

    batches = epochs_of(loader)
    for step in range(total if by_steps and replica.is_oracle else 0):
        train_on(next(batches), step)
    while by_steps and not replica.is_oracle and accelerator.completed_steps < total:
        train_on(next(batches), accelerator.completed_steps)
    for epoch in () if by_steps else range(saved // 6, total // 6):
        for i, batch in enumerate(loader):
            if 6 * epoch + i >= saved:
                train_on(batch, 6 * epoch + i)
    rows = accelerator.reduce(torch.tensor(sum(len(x) for _, x, _ in validation)))
    if any(fault.point == "end" for fault in replica.faults):
        replica.meet()
    replica.at("end", total, accelerator.is_main_process)
    for value in (1.0, 2.0):
        accelerator.log({"end": value}, step=total)
        accelerator.save_state("last")
    accelerator.end_training()
    return {"weights": weights(model), "average": average.values, "rows": rows}


def assert_saved_as_oracle(fleet):
    ours, theirs = fleet.folder / "job", fleet.folder / "oracle"
    assert_near(*(torch.load(f / "last/average/values") for f in (ours, theirs)), 1e-9)


@pytest.mark.parametrize("by_steps", [False, True])
def test_a_replica_that_restarts_from_the_program_s_checkpoint_gets_the_average(fleet, by_steps):
    oracle = fleet.oracle(diffusing, total=18, by_steps=by_steps)
    run = fleet.run(diffusing, Fault("forward", 3, True, back_at=5), total=18, by_steps=by_steps)
    assert len(run.results) == REPLICAS
    for result in run.results:
        assert_near(result, oracle, 1e-9)
    assert_saved_as_oracle(fleet)
    assert scalars_in(fleet.folder / "job") == scalars_in(fleet.folder / "oracle")


@pytest.mark.parametrize("total", [10, 12])
def test_a_loop_by_completed_steps_makes_its_last_save_after_a_restart(fleet, total):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}
    options = {"environment": variables, "total": total, "by_steps": True}
    fleet.run(diffusing, Fault("end", total, leader=True), fails=True, **options)
    run, oracle = (
        fleet.run(diffusing, **options),
        fleet.oracle(diffusing, total=total, by_steps=True),
    )
    assert not run.steps_of("commit")
    assert_near(run.results[0], oracle, 1e-9)
    assert_saved_as_oracle(fleet)


def test_a_checkpoint_of_the_program_s_that_is_ahead_of_the_job_s_is_refused(fleet):
    options = {"environment": {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}, "total": 18}
    drains = [Fault("forward", 3, signal=signal.SIGTERM)] * 3
    assert fleet.run(diffusing, *drains, fails=True, **options).statuses == [75] * 3
    fleet.run(diffusing, total=12)
    assert fleet.run(diffusing, fails=True, **options).statuses == [1] * 3
    assert "resume from only one of the two" in fleet.output()


def by_completed_steps(replica, total):
    """Its scheduler is not prepared, and it leaves at the top of its only epoch."""
    accelerator, model = stayline.accelerate.Accelerator(cpu=True), make_model()
    model, optimizer, loader, validation = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters()),
        data.DataLoader(make_data(72), BATCH),
        data.DataLoader(make_data(11), 4),
    )
    copy.deepcopy((optimizer, validation))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    while accelerator.completed_steps < total:
        for batch in loader:
            if accelerator.completed_steps >= total:
                break
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            schedule.step()
    accelerator.save(schedule.last_epoch, "last")
    accelerator.end_training()


def test_a_job_that_has_ended_is_resumed_to_end_again_or_to_go_on(fleet):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}
    for total, steps in (3, [0, 1, 2]), (3, []), (5, [3, 4]):
        run = fleet.run(by_completed_steps, count=1, environment=variables, total=total)
        assert run.steps_of("commit") == steps
        assert torch.load(fleet.folder / "job/last") == total
        (fleet.folder / "job/last").unlink()
