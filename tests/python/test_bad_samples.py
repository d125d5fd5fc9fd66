"""Samples that cannot be read or trained on, and the ones that a collate_fn drops."""

import math
import os

import pytest
import torch
from torch.utils.data import Dataset, default_collate

import stayline
from stayline._data._collation import Collator
from support import assert_near, loss_of, make_data, make_model, weights

DATA = make_data(40)
BATCH, STEPS = 10, 8


class Spoilt(Dataset):
    def __init__(self, bad, how):
        self.bad, self.how = bad, how

    def __len__(self):
        return len(DATA)

    def __getitem__(self, i):
        index, inputs, targets = DATA[i]
        if i not in self.bad:
            return index, inputs, targets
        if self.how == "unreadable":
            raise OSError("the file is cut short")
        if self.how == "crash":
            os._exit(9)
        return None if self.how == "none" else (index, inputs * math.nan, targets)


def train(replica, loader, compute=loss_of, steps=STEPS):
    model = replica.model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    replica.manager.register(model=model, optimizer=optimizer, loader=loader)
    for step in replica.steps(steps):
        with step:
            replica.may_die(step.number)
            for batch in loader:
                compute(model, batch).backward()
        if step.committed:
            optimizer.step()
    return weights(model), loader.skipped


def loader_of(dataset, **options):
    return stayline.DataLoader(dataset, global_batch=BATCH, shuffle=False, **options)


def oracle(without, steps=STEPS):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for number in range(steps):
        first = number * BATCH % len(DATA)
        optimizer.zero_grad()
        loss_of(
            model, DATA[[i for i in range(first, first + BATCH) if i not in without]]
        ).backward()
        optimizer.step()
    return weights(model)


def ending_of(script):
    def run(replica):
        try:
            with replica.manager:
                return script(replica)
        except (Exception, stayline.JobFinished) as error:
            return error

    return run


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("unreadable", {}),
        ("nan", {"micro_batch": 2}),
        ("nan", {"fixed_batch": 2}),
        ("unreadable", {"num_workers": 1, "persistent_workers": True}),
    ],
)
def test_skipped_samples_are_left_out_of_every_epoch_also_by_a_joiner(job, how, options):
    def script(replica):
        return train(replica, loader_of(Spoilt({13, 14}, how), max_skipped_samples=2, **options))

    results = job.run(script, die_at=2, rejoin_at=3)
    assert len(results) == 3
    for found, skipped in results:
        assert skipped == [13, 14]
        assert_near(found, oracle({13, 14}))


@pytest.mark.parametrize("options", [{"micro_batch": 1}, {"fixed_batch": 1}])
def test_a_trial_has_no_larger_batch_than_the_program_can_hold(job, options):
    def one_at_a_time(model, batch):
        if len(batch[0]) > 1:
            raise torch.OutOfMemoryError
        return loss_of(model, batch)

    def script(replica):
        loader = loader_of(Spoilt({13}, "nan"), max_skipped_samples=1, **options)
        return train(replica, loader, one_at_a_time, steps=3)[0]

    assert_near(job.run(script)[0], oracle({13}, steps=3))


def test_a_sample_that_kills_its_worker_is_found(job):
    class Alone:
        """On the main thread, where PyTorch hears of a worker's death at once."""

        manager = job.manager(max_skipped_samples=1)
        steps, may_die = manager.steps, int

        def model(self):
            return stayline.DistributedDataParallel(self.manager, make_model())

    found, skipped = train(Alone(), loader_of(Spoilt({23}, "crash"), num_workers=1))
    assert skipped == [23]
    assert_near(found, oracle({23}))


def test_a_bad_sample_stops_the_job_which_resumes_once_it_may_be_skipped(job, tmp_path):
    def script(replica):
        return train(replica, loader_of(Spoilt({23}, "unreadable")))

    errors = job.run(ending_of(script), checkpoint_dir=tmp_path)
    for error in errors:
        assert isinstance(error, stayline.BadSampleError)
        assert "step 2: sample 23 fails wherever it is tried: OSError: the file is cut" in str(
            error
        )
    assert any(isinstance(error.__cause__, OSError) for error in errors)
    assert [path.name[:15] for path in tmp_path.iterdir()] == ["step-0000000002"]
    for found, _ in job.run(script, count=2, checkpoint_dir=tmp_path, max_skipped_samples=1):
        assert_near(found, oracle({23}))


def test_a_bug_on_every_sample_is_raised_as_it_is_and_nothing_is_skipped(job):
    def script(replica):
        return train(replica, loader_of(DATA), compute=lambda model, batch: 1 / 0)

    for error in job.run(ending_of(script), max_skipped_samples=100):
        assert isinstance(error, ZeroDivisionError)


def test_an_exception_that_does_not_come_again_costs_a_retry_and_is_logged(job, caplog):
    errors = [torch.OutOfMemoryError("for once")]

    def compute(model, batch):
        if 23 in batch[0] and errors:
            raise errors.pop()
        return loss_of(model, batch)

    for found, skipped in job.run(lambda replica: train(replica, loader_of(DATA), compute)):
        assert skipped == []
        assert_near(found, oracle(()))
    assert "OutOfMemoryError: for once" in caplog.text


@pytest.mark.parametrize("how", ["unreadable", "nan"])
def test_a_bad_replica_is_benched_and_no_sample_is_lost(job, how):
    def script(replica):
        bad = range(10, 40) if replica.index == 1 else ()
        return train(replica, loader_of(Spoilt(bad, how)))

    first, benched, last = job.run(ending_of(script), max_skipped_samples=100)
    assert isinstance(benched, stayline.JobFinished)
    for found, skipped in (first, last):
        assert skipped == []
        assert_near(found, oracle(()))


def stream_of(how, **options):
    records = Spoilt({17, 30}, how)

    def read(partition, cursor):
        return (records[i] for i in range(10 * partition + cursor, 10 * partition + 10))

    return stayline.StreamLoader(read, 4, replica_batch=3, **options)


@pytest.mark.parametrize("how", ["unreadable", "nan"])
def test_a_streams_bad_records_are_skipped_and_the_rest_are_used_once(job, how):
    def script(replica):
        model, loader, used = replica.model(), stream_of(how, max_skipped_samples=2), []
        replica.manager.register(model=model, loader=loader)
        for step in replica.steps(epochs=2):
            indices = []
            with step:
                for batch in loader:
                    loss_of(model, batch).backward()
                    indices += batch[0].tolist()
            used += indices if step.committed else []
        assert loader.skipped == [(1, 7), (3, 0)]
        return used

    used = [index for own in job.run(script, count=2) for index in own]
    assert sorted(used) == sorted(2 * [i for i in range(40) if i not in (17, 30)])


def test_a_streams_bad_record_is_named_by_partition_and_cursor(job):
    for error in job.run(ending_of(lambda replica: train(replica, stream_of("unreadable")))):
        assert "the sample in partition 3 at cursor 0 fails" in str(error)


def without_none(samples):
    return default_collate([sample for sample in samples if sample is not None])


def without_nan(samples):
    return default_collate([sample for sample in samples if sample[1].isfinite().all()])


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("none", {"collate_fn": without_none}),
        ("none", {"collate_fn": without_none, "micro_batch": 1}),
        ("nan", {"collate_fn": without_nan}),
    ],
)
def test_a_sample_that_collate_fn_drops_has_no_weight(job, how, options):
    bad = {0, 13, 14, 39}
    for found, _ in job.run(lambda replica: train(replica, loader_of(Spoilt(bad, how), **options))):
        assert_near(found, oracle(bad))


def rows(samples):
    return torch.stack([sample for sample in samples if sample[0] >= 0])


@pytest.mark.parametrize(
    ("collate_fn", "dropped"),
    [
        (rows, 1),
        (lambda samples: {"ids": rows(samples), "scale": torch.ones(3)}, 1),
        (lambda samples: rows(samples).T, 1),
        (lambda samples: [s for s in samples if s[0] >= 0], 1),
        (lambda samples: torch.cat(samples)[None], 0),
        (lambda samples: torch.stack(samples).view(2, -1), 0),
        (lambda samples: torch.stack(samples * 2), 0),
        (lambda samples: torch.stack([s.abs() for s in samples]), 0),
    ],
    ids=["rows", "dict", "time first", "list", "packed", "two rows", "two views", "mended"],
)
def test_dropping_is_told_from_other_shapes_of_a_batch(collate_fn, dropped):
    good = [torch.ones(6)] * 4
    for before in ([], [good]):
        collate = Collator(collate_fn)
        assert [collate(batch, 0).dropped for batch in before] == [0] * len(before)
        assert collate([*good[:3], -good[0]], 0).dropped == dropped
