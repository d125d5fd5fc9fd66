"""The loaders, and validation."""

import contextlib
import itertools
import os
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, Subset, random_split

import stayline
from support import Died, eventually, make_model


def consume(job, make_loader, epochs=2, **faults):
    """For each epoch, how often each sample went into the state with which the job ended."""

    def script(replica):
        counts, ends = torch.zeros(epochs, 1000, dtype=torch.int64), []
        replica.manager.register(loader=(loader := make_loader()), counts=counts, ends=ends)
        for step in replica.steps(epochs=epochs):
            with step:
                samples = torch.tensor(
                    [int(s) for batch in loader for s in batch], dtype=torch.long
                )
                replica.may_die(step.number)
                if step.number == 1 and replica.index == 0 and not vetoed:
                    vetoed.append(step.veto())
                dist.all_reduce(
                    used := samples.bincount(minlength=1000), group=replica.manager.group
                )
            if step.committed:
                counts[step.epoch] += used
                ends += [(step.epoch, step.number)] * step.ends_epoch
        return counts.tolist(), ends

    vetoed = []
    (counts, ends), *others = job.run(script, **faults)
    assert others == [(counts, ends)] * len(others)
    assert [epoch for epoch, _ in ends] == list(range(epochs))
    return {epoch: +Counter(dict(enumerate(row))) for epoch, row in enumerate(counts)}


@pytest.mark.parametrize(
    "options",
    [
        {"global_batch": 8},
        {"replica_batch": 3, "micro_batch": 2},
        {"global_batch": 8, "micro_batch": 2, "num_workers": 2},
        {"global_batch": 8, "fixed_batch": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("die_at", [2, 6])
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_each_sample_is_used_once_an_epoch(job, options, die_at):
    used = consume(
        job, lambda: stayline.DataLoader(range(50), **options), die_at=die_at, rejoin_at=8
    )
    assert used == {0: Counter(range(50)), 1: Counter(range(50))}


class Logged:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 40

    def __getitem__(self, index):
        with self.path.open("a") as log:
            print(index, file=log)
        return index


def test_workers_load_ahead_and_nothing_twice(manager, tmp_path):
    log = tmp_path / "log"
    loader = stayline.DataLoader(Logged(log), global_batch=4, shuffle=False, num_workers=1)
    manager.register(loader=loader)
    for step in manager.steps(6):
        with step:
            [batch] = loader
            assert batch[0] == 4 * step.number
            next_one = str(int(batch[-1]) + 1)
            eventually(lambda wanted=next_one: wanted in log.read_text().split())
    assert set(Counter(log.read_text().split()).values()) == {1}


def test_a_position_can_be_saved_and_restored(job):
    def batches(manager, until, saved=None):
        manager.register(loader=(loader := stayline.DataLoader(range(10), global_batch=4, seed=-3)))
        if saved:
            manager.load_state_dict(saved[0])
            loader.load_state_dict(saved[1])
        found = []
        for step in manager.steps(until):
            with step:
                found += [batch.tolist() for batch in loader]
        assert loader.steps_per_epoch == 3
        return found, (manager.state_dict(), loader.state_dict())

    whole, _ = batches(job.manager(job=job.options["job"] + "a"), 7)
    first, saved = batches(job.manager(job=job.options["job"] + "b"), 4)
    assert first + batches(job.manager(), 7, saved)[0] == whole


LENGTHS = [9, 0, 14, 3, 20, 1, 7]


def read(partition, cursor):
    return range(100 * partition + cursor, 100 * partition + LENGTHS[partition])


@pytest.mark.parametrize("faults", [{}, {"die_at": 2}, {"die_at": 2, "rejoin_at": 4}], ids=str)
def test_each_record_of_a_stream_is_used_once_an_epoch(job, faults):
    used = consume(job, lambda: stayline.StreamLoader(read, 7, replica_batch=3), **faults)
    everything = Counter(record for partition in range(7) for record in read(partition, 0))
    assert used == {0: everything, 1: everything}


def test_an_endless_stream_is_opened_once_and_read_fairly(manager):
    opened = []

    def endless(partition, cursor):
        opened.append(partition)
        return itertools.count(cursor)

    manager.register(loader=(loader := stayline.StreamLoader(endless, 3, replica_batch=2)))
    for step in manager.steps(6):
        with step:
            list(loader)
    assert (loader.cursors, opened) == ([4, 4, 4], [0, 1, 2])


@pytest.mark.parametrize("size", [2, 103])
@pytest.mark.parametrize("death", [False, True])
def test_validation_is_exact(job, size, death):
    def script(replica):
        model = make_model(nn.Dropout())
        replica.manager.register(model=model)

        def measure(batch):
            assert not model[0].training
            assert not torch.is_grad_enabled()
            if death and replica.index == 2:
                raise Died
            by_parity = torch.bincount(batch % 2, minlength=2)
            return {
                "n": len(batch),
                "half": batch.sum() / 2,
                "odd": by_parity,
                "all": batch.tolist(),
            }

        totals = replica.manager.evaluate(measure, range(size), 10)
        assert model[0].training
        return totals | {"odd": totals["odd"].tolist()}

    expected = {
        "n": size,
        "half": size * (size - 1) / 4,
        "odd": [(size + 1) // 2, size // 2],
        "all": list(range(size)),
    }
    survivors = 2 if death and size > 2 else 3
    assert job.run(script, init_sync=False) == [expected] * survivors


def test_mistakes_with_loaders(manager):
    for options, complaint in [
        ({"batch_size": 4}, "give global_batch or replica_batch"),
        ({}, "either global_batch or replica_batch"),
        ({"global_batch": 4, "micro_batch": 0}, "micro_batch is 0"),
        ({"global_batch": 4, "fixed_batch": 3}, "positive multiple"),
        ({"replica_batch": 4, "fixed_batch": 2}, "global_batch is None"),
        ({"global_batch": 4, "fixed_batch": 2, "micro_batch": 2}, "not both"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            stayline.DataLoader(range(8), **options)
    with pytest.raises(ValueError, match="StreamLoader"):
        stayline.DataLoader(iter(range(8)), global_batch=4)
    with pytest.raises(ValueError, match="size is 0"):
        manager.register(loader=stayline.DataLoader([], global_batch=4))
    loader = stayline.DataLoader(range(8), global_batch=4, micro_batch=2)
    with pytest.raises(ValueError, match=r"Manager\.register"):
        iter(loader)
    manager.register(loader=loader)
    with pytest.raises(ValueError, match="needs an open step"):
        iter(loader)
    with pytest.raises(ValueError, match="samples would be lost"), next(manager.steps()):
        next(iter(loader))
    assert manager.current_step() == 0


def test_a_stream_is_opened_again_after_an_error(manager):
    def flaky(_, cursor):
        for record in range(cursor, 9):
            if record == 4 and errors:
                raise errors.pop()
            yield record

    errors, found = [OSError()], []
    manager.register(loader=(loader := stayline.StreamLoader(flaky, 1, replica_batch=2)))
    for step in manager.steps(epochs=1):
        with contextlib.suppress(OSError), step:
            found += next(iter(list(loader))).tolist()
    assert (found, errors) == (list(range(9)), [])


def test_validation_after_the_end_and_its_mistakes(manager):
    with pytest.raises(ValueError, match="return a list"):
        manager.evaluate(lambda batch: {"each": batch}, range(5), 2)
    with pytest.raises(ValueError, match="not a DataLoader"):
        manager.evaluate(dict, torch.utils.data.DataLoader(range(5)))
    manager.finish()
    assert manager.evaluate(lambda batch: {"sum": batch.sum()}, range(5), 2) == {"sum": 10}
    with pytest.raises(ValueError, match="no more steps"):
        next(manager.steps())


class Files(Dataset):
    def __init__(self, folder, names, record=str):
        self.folder = str(folder)
        self.cache = [None] * len(names)
        self.samples = [record(os.path.join(folder, name)) for name in names]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        raise AssertionError("a sample was loaded")


class Wrapping(Dataset):
    def __init__(self, inner):
        self.inner, self.itself = inner, self

    def __len__(self):
        return len(self.inner)


def settings(dataset):
    return stayline.DataLoader(dataset, global_batch=1).settings()


@pytest.mark.parametrize(
    "wrap",
    [lambda d: d, Wrapping, lambda d: ConcatDataset([range(3), Subset(d, range(4))])],
    ids=["bare", "wrapped", "nested"],
)
@pytest.mark.parametrize(
    "record", [str, lambda path: (path, 3), lambda path: {"in": os.path.dirname(path), "at": path}]
)
def test_settings_show_the_order_of_the_samples_and_not_their_folder(wrap, record):
    def split(seed):
        return random_split(range(20), [10, 10], torch.Generator().manual_seed(seed))[0]

    names = [f"{i}.png" for i in range(6)]
    here = settings(wrap(Files("/here", names, record)))
    assert here == settings(wrap(Files("/over/there", names, record)))
    assert here != settings(wrap(Files("/here", names[::-1], record)))
    assert settings(wrap(split(1))) == settings(wrap(split(1))) != settings(wrap(split(2)))


def test_settings_show_the_order_of_files_with_many_samples_each(tmp_path):
    def packed(*names):
        dataset = Wrapping(range(100))
        dataset.files, dataset.notes = [tmp_path / name for name in names], list(names)
        return settings(dataset)

    for name in "ab":
        (tmp_path / name).touch()
    assert list(packed("a", "b")) == ["order of the files in dataset.files"]
    assert packed("a", "b") != packed("b", "a")


def test_a_stream_s_settings_are_its_own():
    loader = stayline.StreamLoader(read, 7, replica_batch=3, seed=5)
    assert loader.settings() == {"partitions": "7", "replica_batch": "3", "seed": "5"}
