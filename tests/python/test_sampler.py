"""DistributedSampler in torchft's loop: which samples the committed steps have used."""

import contextlib
import itertools
import json
import os
from collections import Counter

import pytest
import torch
from torch.utils import data

import stayline
from fleet import Fault
from stayline.local_sgd import LocalSGD
from support import loss_of, make_data, make_model

SIZE, BATCH = 120, 4


def train(
    replica,
    steps=None,
    epochs=100,
    size=SIZE,
    batches=iter,
    rounds=1,
    seeds=False,
    stride=1,
    **loading,
):
    """Returns the job's pool after `steps`, or else the steps at which its passes ended. Each
    committed step's samples are in a file."""
    count, samples = int(os.environ["NUM_REPLICA_GROUPS"]), make_data(size)
    seed = replica.index if seeds else 5
    sampler = stayline.DistributedSampler(samples, replica.index, count, seed=seed)
    context = "fork" if loading.get("num_workers") else None
    loader = data.DataLoader(
        samples, BATCH, sampler=sampler, multiprocessing_context=context, **loading
    )
    held_out = stayline.DistributedSampler(range(9), replica.index, 3, shuffle=False)
    manager = stayline.Manager(**replica.options, audit_steps=1)
    model = stayline.DistributedDataParallel(manager, make_model())
    optimizer = stayline.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
    manager.register(model=model)
    look = iter(loader)
    next(look)
    manager.register(optimizer=optimizer)
    replica.assemble()
    ends, indices, passes = [], [], 0
    for epoch in range(epochs):
        sampler.set_epoch(stride * epoch)
        for batch in batches(loader):
            if passes % rounds == 0:
                optimizer.zero_grad()
                indices = []
            number, counts = manager.current_step(), manager.is_participating()
            replica.at("forward", number)
            passes, indices = passes + 1, indices + batch[0].tolist()
            with model.no_sync() if passes % rounds else contextlib.nullcontext():
                loss_of(model, batch).backward()
            if passes % rounds:
                continue
            optimizer.step()
            if optimizer.committed and counts:
                with open("used", "a") as used:
                    print(json.dumps([number, replica.index, indices]), file=used)
                replica.admit(number + 1)
            validation = data.DataLoader(range(9), None, sampler=held_out)
            assert list(validation) == list(range(replica.index, 9, 3))
            if manager.state_dict()["step"] == steps:
                manager.finish()
                return manager._replica._samplers.state_dict()["pool"]
        ends.append(manager.state_dict()["step"])
    manager.finish()
    return ends


def peeking(loader):
    for batch in loader:
        next(iter(loader))
        yield batch


def side_by_side(loader):
    for first, second in zip(loader, loader, strict=True):
        assert torch.equal(first[0], second[0])
        yield first


def to_its_length(loader):
    return itertools.islice(loader, len(loader))


def broken_off(loader):
    return itertools.islice(loader, 6)


def batches_of(fleet):
    return sorted(map(json.loads, (fleet.folder / "job/used").read_text().splitlines()))


def unused(run):
    return [event["reason"] for event in run.events if event["event"] == "unused"]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"num_workers": 2, "batches": broken_off},
        {"num_workers": 1, "persistent_workers": True, "drop_last": True, "size": 51},
        {"drop_last": True, "size": 50, "rounds": 3},
        {"batches": peeking},
        {"batches": side_by_side},
        {"seeds": True},
        {"stride": 0},
        {"stride": 7, "batches": to_its_length, "drop_last": True, "size": 50},
    ],
    ids=lambda arguments: "-".join(getattr(v, "__name__", k) for k, v in arguments.items()),
)
def test_with_no_fault_it_is_pytorch_s(fleet, arguments):
    run = fleet.run(train, steps=25, **arguments)
    for rank in range(3):
        seed, expected = rank if "seeds" in arguments else 5, []
        theirs = data.DistributedSampler(range(arguments.get("size", SIZE)), 3, rank, seed=seed)
        for epoch in range(20):
            theirs.set_epoch(arguments.get("stride", 1) * epoch)
            batches = list(data.BatchSampler(theirs, BATCH, arguments.get("drop_last", False)))
            expected += batches[:6] if arguments.get("batches") is broken_off else batches
        found = [index for _, own, used in batches_of(fleet) if own == rank for index in used]
        assert found == list(itertools.chain(*expected[: 25 * arguments.get("rounds", 1)]))
    assert not unused(run)


@pytest.mark.parametrize("workers", [0, 1])
def test_survivors_end_each_pass_together_and_use_all_samples(fleet, workers):
    run = fleet.run(train, Fault("forward", 3), epochs=4, size=69, num_workers=workers)
    # Batches that were prefetched before the fault may still end its own pass a step apart.
    assert run.results[0][workers:] == run.results[1][workers:]
    counts = Counter(index for _, _, batch in batches_of(fleet) for index in batch)
    missing = 4 * 69 - counts.total()
    assert max(counts.values()) == 4
    assert missing <= 1
    assert [reason.split()[0] for reason in unused(run)] == ["1"] * missing


@pytest.mark.parametrize(
    "arguments",
    [{"drop_last": True}, {"rounds": 2}, {"num_workers": 1}],
    ids=lambda arguments: str(*arguments),
)
@pytest.mark.parametrize("stop", [2, 3])
def test_a_resumed_job_goes_on_in_the_data(fleet, arguments, stop):
    saved = {"STAYLINE_CHECKPOINT_DIR": str(fleet.folder / "saved")}
    for steps in (stop, 12):
        fleet.run(train, count=1, environment=saved, steps=steps, size=14, **arguments)
    counts = Counter(index for _, _, batch in batches_of(fleet) for index in batch)
    assert len(batches_of(fleet)) == 12
    assert len(counts) == 14
    assert max(counts.values()) <= -(-counts.total() // (12 if "drop_last" in arguments else 14))


def test_local_sgd_keeps_its_samples_through_a_failed_sync(job):
    def script(replica):
        manager, model, samples, used = replica.manager, make_model(), make_data(SIZE), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        manager.register(model=model, optimizer=optimizer)
        sampler = stayline.DistributedSampler(samples, replica.index, 3)
        with LocalSGD(manager, model, optimizer, sync_every=2):
            for batch in itertools.islice(data.DataLoader(samples, 2, sampler=sampler), 16):
                replica.may_die(len(used) // 4)
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()
                used += batch[0].tolist()
        return used

    first, second = job.run(script, die_at=3)
    assert len({*first, *second}) == 64


def test_an_empty_part_is_empty(manager):
    assert list(stayline.DistributedSampler(range(2), 0, 3, drop_last=True)) == []


@pytest.mark.parametrize(
    "loading", [{}, {"num_workers": 2}, {"batches": to_its_length}], ids=["plain", "workers", "cut"]
)
@pytest.mark.parametrize(
    "faults",
    [
        [Fault("forward", 2)],
        [Fault("forward", 2, back_at=5)],
        [Fault("forward", 9, back_at=14), Fault("forward", 17, back_at=19)],
    ],
    ids=["gone", "back", "twice"],
)
def test_no_sample_is_lost_or_repeated(fleet, faults, loading):
    pool, *others = fleet.run(train, *faults, steps=45, **loading).results
    assert all(other == pool for other in others)
    unused = {*pool["gaps"], *pool["held"]}
    assert min(unused, default=[pool["number"]])[0] >= pool["number"] - 1 >= 1
    expected = Counter()
    order = data.DistributedSampler(range(SIZE), 1, 0, seed=5)
    for number in range(pool["number"] + 1):
        order.set_epoch(number)
        begun = list(order)[: pool["cursor"] if number == pool["number"] else None]
        expected.update(index for at, index in enumerate(begun) if (number, at) not in unused)
    assert Counter(index for _, _, batch in batches_of(fleet) for index in batch) == expected


def test_losses_that_cannot_be_made_up_are_counted(fleet):
    run = fleet.run(train, Fault("forward", 2), steps=6, batches=list)
    # Those of the step that failed, and one of each from then on.
    [reason] = unused(run)
    assert reason.startswith(f"{len(run.steps_of('abort')) + 4} batches of the DistributedSampler")
