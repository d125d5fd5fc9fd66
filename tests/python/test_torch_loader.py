"""TorchLoader in Stayline's own loop, against one process that goes through the same loader."""

import itertools

import pytest
import torch
from torch.utils import data

import stayline
from support import assert_near, loss_of, make_data, make_model, weights

SIZE, BATCH, BATCHES, EPOCHS = 29, 2, 3, 3


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(zip(*make_data(SIZE).tensors, strict=True))


def seeded():
    """Replicas on threads share the global generator."""
    return torch.Generator().manual_seed(3)


def shuffled(**options):
    return data.DataLoader(make_data(SIZE), BATCH, shuffle=True, generator=seeded(), **options)


def weighted():
    sampler = data.WeightedRandomSampler(range(1, SIZE + 1), SIZE, generator=seeded())
    return data.DataLoader(make_data(SIZE), BATCH, sampler=sampler)


def uneven():
    return data.DataLoader(
        make_data(SIZE), batch_sampler=[list(range(i, i + 1 + i % 4)) for i in range(14)]
    )


def alone(own):
    model = make_model()
    optimizer, ends = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(EPOCHS):
        batches = iter(own)
        while some := list(itertools.islice(batches, BATCHES)):
            optimizer.zero_grad()
            loss_of(model, [torch.cat(part) for part in zip(*some, strict=True)]).backward()
            optimizer.step()
            ends.append(False)
        ends[-1] = True
    return weights(model), ends


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (shuffled, {"batches": BATCHES}),
        (shuffled, {"global_batch": BATCH * BATCHES, "elastic": True}),
        (weighted, {"global_batch": BATCH * BATCHES}),
        (uneven, {"batches": BATCHES}),
        (lambda: data.DataLoader(Stream(), BATCH), {"global_batch": BATCH * BATCHES}),
        (lambda: list(shuffled()), {"batches": BATCHES}),
    ],
    ids=["shuffled", "elastic", "weighted", "batch sampler", "stream", "list"],
)
def test_a_death_leaves_no_trace(job, make, options):
    def script(replica):
        model, loader = replica.model(), stayline.TorchLoader(make(), **options)
        optimizer, ends = torch.optim.Adam(model.parameters(), 0.05), []
        replica.manager.register(model=model, optimizer=optimizer, loader=loader, ends=ends)
        for step in replica.steps(epochs=EPOCHS):
            with step:
                for batch in loader:
                    loss_of(model, batch).backward()
                replica.may_die(step.number)
            if step.committed:
                optimizer.step()
                ends.append(step.ends_epoch)
        assert len(ends) == EPOCHS * 5
        return weights(model.module), ends

    results, (expected, ends) = job.run(script, die_at=3, rejoin_at=7), alone(make())
    assert [own for _, own in results] == [ends] * 3
    for found, _ in results:
        assert_near(found, expected, 1e-9)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (shuffled, {}, "either global_batch or batches"),
        (shuffled, {"batches": 0}, "must be positive"),
        (uneven, {"global_batch": 6}, "makes its own batches"),
        (lambda: iter(shuffled()), {"batches": 1}, "cannot be read again"),
        (
            lambda: data.DataLoader(range(9), sampler=data.DistributedSampler(range(9), 2, 0)),
            {"batches": 1},
            "one of 2 fixed parts",
        ),
    ],
    ids=["no size", "zero", "unknown size", "iterator", "a part"],
)
def test_what_cannot_be_shared_out_is_refused(make, options, message):
    with pytest.raises(stayline.StaylineError, match=message):
        stayline.TorchLoader(make(), **options)
