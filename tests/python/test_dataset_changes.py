"""A data set that the program changes as it trains gives the samples of one plain process."""

import pytest
from torch.utils.data import Dataset, Subset

import stayline

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
SIZE, BATCH, STEPS = 12, 4, 9


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, value):
        return value * self.factor


class Numbers(Dataset):
    def __init__(self):
        self.offset, self.table, self.transform = 0, [0], Scale(1)
        self.cached_index = self.cached = None

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if index != self.cached_index:
            self.cached_index, self.cached = index, [index]
        return self.transform(self.cached[0] + self.offset + self.table[0])


def nothing(data, number):
    pass


def raise_offset(data, number):
    data.offset += 100


def raise_factor_once(data, number):
    if number == 1:
        data.transform.factor = 3


def replace_transform_once(data, number):
    if number == 1:
        data.transform = Scale(2)


def replace_transform(data, number):
    data.transform = Scale(1 + number // 2)


def refill_table_for_each_epoch(data, number):
    data.table[0] = 100 * (number * BATCH // SIZE)


def expected(before=nothing, after=nothing):
    data, samples = Numbers(), {}
    for number in range(STEPS):
        before(data, number)
        samples[number] = [data[(number * BATCH + i) % SIZE] for i in range(BATCH)]
        after(data, number)
    return samples


def train(manager, steps, samples, before=nothing, after=nothing, may_die=None, **options):
    """Calls `before` in each step and `after` after each commit, and adds to `samples`."""
    data = Numbers()
    subset = Subset(data, range(SIZE))
    loader = stayline.DataLoader(subset, global_batch=BATCH, shuffle=False, **options)
    manager.register(loader=loader)
    for step in steps:
        before(data, step.number)
        with step:
            own = [sample for batch in loader for sample in batch.tolist()]
            if may_die:
                may_die(step.number)
        if step.committed:
            samples[step.number] = sorted(samples.get(step.number, []) + own)
            after(data, step.number)


def with_a_restart(job, **changes):
    def script(replica):
        own = lives.setdefault((replica.index, replica.life), {})
        train(replica.manager, replica.steps(STEPS), own, may_die=replica.may_die, **changes)

    lives = {}
    job.run(script, count=2, die_at=3, rejoin_at=4)
    assert lives[1, 1][STEPS - 1]
    return {n: sorted(s for own in lives.values() for s in own.get(n, [])) for n in range(STEPS)}


@pytest.mark.parametrize(
    "changes",
    [
        {"after": raise_offset},
        {"after": replace_transform_once},
        {"before": raise_factor_once},
        {"before": replace_transform},
        {"before": refill_table_for_each_epoch},
    ],
)
def test_workers_see_a_change(manager, changes):
    train(manager, manager.steps(STEPS), samples := {}, num_workers=1, **changes)
    assert samples == expected(**changes) != expected()


@pytest.mark.parametrize(
    "changes",
    [{"after": raise_offset}, {"before": raise_factor_once}, {"before": replace_transform}],
)
def test_a_restarted_replica_has_the_changes(job, changes):
    assert with_a_restart(job, **changes) == expected(**changes)


def test_a_restarted_replica_that_lacks_an_object_raises(job):
    with pytest.raises(stayline.BadArgumentError, match=r"replaced dataset\.dataset\.transform"):
        with_a_restart(job, after=replace_transform_once)


def test_a_transform_that_is_swapped_and_put_back_is_no_change(job):
    def validate(data, number):
        usual, data.transform = data.transform, Scale(0)
        data.transform = Scale(usual.factor)

    assert with_a_restart(job, after=validate) == expected()


def test_a_checkpoint_has_the_values_of_the_last_training_step(job, tmp_path, monkeypatch):
    def run(until):
        monkeypatch.setenv("STAYLINE_RUN_ID", str(until))
        data = Numbers()
        with job.manager(checkpoint_dir=tmp_path) as manager:
            loader = stayline.DataLoader(data, global_batch=BATCH, shuffle=False)
            manager.register(loader=loader)
            for step in manager.steps(until):
                with step:
                    [batch] = loader
                samples[step.number] = batch.tolist()
                raise_offset(data, step.number)
            data.offset = -1
            manager.evaluate(lambda batch: {"sum": batch.sum()}, data, BATCH)
            manager.finish()

    samples = {}
    run(4)
    run(STEPS)
    assert samples == expected(after=raise_offset)
