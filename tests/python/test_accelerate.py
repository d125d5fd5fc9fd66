"""stayline.accelerate.Accelerator against Accelerate's own run with the same global batch."""

import os
import signal
import time

import accelerate
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils import data, tensorboard  # noqa: F401
from transformers.optimization import get_scheduler

import stayline.accelerate
from fleet import Fault, scalars_in
from support import assert_identical, assert_near, loss_of, make_data, make_model, weights

BATCH, REPLICAS, EPOCHS = 4, 3, 4


class Average:
    def __init__(self, model):
        self.values = weights(model)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"].clone()


def train(
    replica,
    accumulation=1,
    max_steps=None,
    counts_batches=False,
    resume=None,
    scaled=False,
    size=72,
    steps_by_hand=False,
    **ours,
):
    """A loop as in Accelerate's examples."""
    kind = accelerate.Accelerator if replica.is_oracle else stayline.accelerate.Accelerator
    saves = ProjectConfiguration("project", automatic_checkpoint_naming=True, total_limit=2)
    accelerator = kind(
        cpu=True,
        gradient_accumulation_steps=accumulation,
        log_with="tensorboard",
        project_config=saves,
        **ours,
    )
    if scaled:
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    if accelerator.is_main_process:
        accelerator.init_trackers("run")
    torch.manual_seed(0)
    model = make_model(seed=replica.index + 10 * replica.life)
    batch_size = BATCH * (REPLICAS if replica.is_oracle else 1)
    generator = torch.Generator().manual_seed(5)
    loader = data.DataLoader(make_data(size), batch_size, shuffle=True, generator=generator)
    validation = data.DataLoader(make_data(11), 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    total = len(loader) // accumulation * EPOCHS
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
    model, optimizer, validation, loader, scheduler = accelerator.prepare(
        model, optimizer, validation, loader, scheduler
    )
    average = Average(model)
    accelerator.register_for_checkpointing(average)
    first_epoch = completed = 0
    if resume:
        accelerator.load_state(resume)
        first_epoch = 3
    best = float("inf")
    replica.assemble()

    def at(point):
        replica.at(point, completed, accelerator.is_main_process)

    for epoch in range(first_epoch, EPOCHS):
        model.train()
        for i, (_, inputs, targets) in enumerate(loader):
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(inputs), targets)
                if scaled and completed == 4:
                    loss.register_hook(lambda gradient: gradient * float("inf"))
                at("forward")
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    at("update")
                if not steps_by_hand or i % 2:
                    optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                average.values = average.values.lerp(weights(model), 0.2)
            if accelerator.sync_gradients or counts_batches:
                completed += 1
                accelerator.log({"rate": scheduler.get_last_lr()[0]}, step=completed)
            if accelerator.sync_gradients:
                replica.admit(completed)
            if completed == max_steps:
                break
        model.eval()
        with torch.no_grad():
            errors = [accelerator.gather_for_metrics(model(x) - y) for _, x, y in validation]
        error = torch.cat(errors).square().mean().item()
        accelerator.log(
            {"error": error, "epoch": epoch, "last_loss": loss.item() * 0}, step=completed
        )
        if error < best:
            best = error
            accelerator.save_model(model, "best")
        accelerator.save_state()
        if completed == max_steps:
            break
    if any(fault.point == "end" for fault in replica.faults):
        replica.meet()  # A kill during the last save's vote would make another the main process.
    at("end")
    accelerator.save(accelerator.unwrap_model(model).state_dict(), "final.pt")
    accelerator.end_training()
    return {"weights": weights(model), "average": average.values, "figures": (completed, best)}


def assert_as_oracle(fleet, run, oracle):
    assert_identical([result["weights"] for result in run.results] * 2)
    for result in run.results:
        assert_near(result, oracle, 1e-9)
    ours, theirs = fleet.folder / "job", fleet.folder / "oracle"
    assert scalars_in(ours) == [pytest.approx(entry) for entry in scalars_in(theirs)]
    assert_near(torch.load(ours / "final.pt"), torch.load(theirs / "final.pt"), 1e-9)
    folders = [
        sorted(p.name for p in (f / "project/checkpoints").iterdir()) for f in (ours, theirs)
    ]
    assert folders[0] == folders[1]


def compare(fleet, *faults, **arguments):
    oracle, run = fleet.oracle(train, **arguments), fleet.run(train, *faults, **arguments)
    assert_as_oracle(fleet, run, oracle)
    assert len([step for step in run.steps_of("heal") if step]) >= sum(
        bool(f.back_at) for f in faults
    )
    return run


def test_an_undisturbed_job_is_one_process_and_retries_nothing(fleet):
    assert not compare(fleet).steps_of("abort")


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"accumulation": 2},
        {"max_steps": 11},
        {"max_steps": 11, "counts_batches": True},
        {"scaled": True},
        {"size": 73},
    ],
    ids=["plain", "accumulation", "break", "a count of all batches", "scaler", "short step"],
)
def test_kills_leave_no_trace(fleet, arguments):
    faults = Fault("forward", 2, leader=True, back_at=4), Fault("update", 5, True, back_at=8)
    compare(fleet, *faults, **arguments)


def test_shards_through_the_loss_of_the_leader(fleet):
    run = fleet.run_sharded(train, Fault("forward", 8, leader=True), global_batch=BATCH * REPLICAS)
    assert_as_oracle(fleet, run, fleet.oracle(train))


def test_the_loop_s_variables_outlive_all_first_replicas(fleet):
    faults = [Fault("update", step, leader=True, back_at=step + 2) for step in (3, 8, 14)]
    compare(fleet, *faults, max_steps=21)


def test_a_drained_job_resumes_in_its_epoch_and_stops_at_its_count(fleet):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}
    drains = [Fault("update", 13, signal=signal.SIGTERM)] * 3
    first = fleet.run(train, *drains, fails=True, environment=variables, max_steps=20)
    assert first.statuses == [75] * 3
    run = fleet.run(train, count=2, environment=variables, max_steps=20)
    assert_as_oracle(fleet, run, fleet.oracle(train, max_steps=20))


@pytest.mark.parametrize("max_steps", [None, 21])
def test_a_main_process_that_dies_before_the_last_save_is_no_success(fleet, max_steps):
    variables = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "state")}
    kill = Fault("end", max_steps or 24, leader=True)
    assert fleet.run(
        train, kill, fails=True, environment=variables, max_steps=max_steps
    ).statuses == [1, 1]
    assert not (fleet.folder / "job/final.pt").exists()
    run = fleet.run(train, environment=variables, max_steps=max_steps)
    assert not run.steps_of("commit")
    oracle = fleet.oracle(train, max_steps=max_steps)
    assert_near(
        torch.load(fleet.folder / "job/final.pt"),
        torch.load(fleet.folder / "oracle/final.pt"),
        1e-9,
    )
    assert_near(run.results[0], oracle, 1e-9)


def test_accelerate_s_own_checkpoint_starts_a_job(fleet):
    [whole, *_] = fleet.run(train).results
    (fleet.folder / "job/project/checkpoints/checkpoint_2").rename(fleet.folder / "third")
    run = fleet.run(train, Fault("forward", 1, back_at=3), resume=str(fleet.folder / "third"))
    for result in run.results:
        assert_near(result["weights"], whole["weights"])


def test_accumulating_by_hand_is_refused(fleet):
    assert fleet.run(train, count=2, fails=True, steps_by_hand=True).statuses == [1, 1]
    assert "give the Accelerator gradient_accumulation_steps" in fleet.output()


class Stream(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(zip(*make_data(self.size).tensors, strict=True))


def script(replica, max_steps=None, order="usual", look=None, main_saves=False, stream=False):
    """A loop with no `accumulate`, whose loader shuffles by the global generator."""
    kind = accelerate.Accelerator if replica.is_oracle else stayline.accelerate.Accelerator
    saves = ProjectConfiguration("project", automatic_checkpoint_naming=True)
    accelerator = None if order == "accelerator last" else kind(cpu=True, project_config=saves)
    model, batch_size = make_model(), BATCH * (REPLICAS if replica.is_oracle else 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(5) if look == "break" else None
    size = 50 if accelerator else 48
    loader = data.DataLoader(make_data(size), batch_size, shuffle=True, generator=generator)
    validation = data.DataLoader(Stream(11) if stream else make_data(11), 4)

    def schedule():
        total = EPOCHS * len(loader)
        return get_scheduler("linear", optimizer, 3 if accelerator else 0, max_steps or total)

    if order == "scheduler last":
        validation = accelerator.prepare(validation)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        scheduler = schedule()
    else:
        scheduler = schedule()
        accelerator = accelerator or kind(cpu=True)
        model, optimizer, loader, validation, scheduler = accelerator.prepare(
            model, optimizer, loader, validation, scheduler
        )
    replica.assemble()
    if look == "next":
        next(iter(loader))
        accelerator.register_for_checkpointing(Average(model))
    for _ in loader if look == "break" else ():
        generator.manual_seed(5)
        break
    completed, errors = 0, []
    for _ in range(EPOCHS):
        for batch in loader:
            model.train()
            replica.at("forward", completed, accelerator.is_main_process)
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                completed += 1
                replica.admit(completed)
        model.eval()
        with torch.no_grad():
            errors = [accelerator.gather_for_metrics(model(x) - y) for _, x, y in validation]
        if main_saves and accelerator.is_main_process:
            accelerator.save_state()
    if main_saves:
        if accelerator.is_main_process:
            time.sleep(0.3)
            accelerator.save_model(model, "last")
        accelerator.wait_for_everyone()
        assert os.path.isdir("last")
    accelerator.end_training()
    return {"weights": weights(model), "errors": torch.cat(errors), "completed": completed}


@pytest.mark.parametrize(
    "arguments",
    [
        {"stream": True, "look": "next"},
        {"max_steps": 26, "main_saves": True},
        {"order": "scheduler last"},
        {"order": "accelerator last", "look": "break"},
    ],
    ids=lambda arguments: " ".join(f"{key}={value}" for key, value in arguments.items()),
)
def test_other_shapes_of_program(fleet, arguments):
    oracle = fleet.oracle(script, **arguments)
    run = fleet.run(script, Fault("forward", 6, leader=True, back_at=8), **arguments)
    assert len(run.results) == REPLICAS
    for result in run.results:
        assert_near(result, oracle, 1e-9)
    ours, theirs = (
        sorted(path.name for path in (fleet.folder / side).glob("project/checkpoints/*"))
        for side in ("job", "oracle")
    )
    assert ours == theirs
