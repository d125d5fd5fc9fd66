"""The random numbers of samples and batches. Threads share the global generators, so each job here
has one replica, or a process for each."""

import contextlib
import itertools
import random
import uuid

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, Subset, get_worker_info

import stayline
from support import DEVICE, Died, assert_near, loss_of, make_data, make_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
SIZE = 24


def draw():
    uniform = torch.rand((), dtype=torch.float64, device="cpu").item()
    return uniform, np.random.rand(), random.random(), np.random.randn(), random.gauss(0, 1)


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    np.random.set_bit_generator(np.random.get_bit_generator())  # Drops a spare normal deviate.
    random.seed(seed)


def assert_distinct(draws):
    numbers = [number for drawn in draws for number in drawn]
    assert len(set(numbers)) == len(numbers) > 0


class Noisy(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index, draw()


class NoisyInBatches(Noisy):
    def __getitems__(self, indices):
        return [Noisy.__getitem__(self, index) for index in indices]


def new_manager(job):
    return job.manager(job=uuid.uuid4().hex)


def each_batch(job, loader, epochs=2):
    """Yields the step and the batch while the loader is serving that."""
    with new_manager(job) as manager:
        manager.register(loader=loader)
        for step in manager.steps(epochs=epochs):
            with step:
                for batch in loader:
                    yield step, batch


def noise_of(job, dataset, global_batch=6, **options):
    loader = stayline.DataLoader(dataset, global_batch=global_batch, collate_fn=list, **options)
    return {(s.epoch, i): noise for s, batch in each_batch(job, loader) for i, noise in batch}


def test_a_sample_s_noise_follows_from_the_seed_the_epoch_and_the_sample(job):
    seed_all(1)
    expected = noise_of(job, Noisy())
    assert len(expected) == 2 * SIZE
    assert_distinct([*expected.values(), *noise_of(job, Noisy(), seed=1).values()])
    seed_all(2)
    assert noise_of(job, Noisy(), global_batch=7, micro_batch=3, shuffle=False) == expected
    assert noise_of(job, Noisy(), num_workers=2) == expected
    assert noise_of(job, NoisyInBatches(), global_batch=5) == expected
    assert noise_of(job, Subset(NoisyInBatches(), range(SIZE)), num_workers=1) == expected


def test_a_generator_that_is_drawn_from_rarely_is_seeded_too(job):
    class Rare(Noisy):
        def __getitem__(self, index):
            return index, {9: np.random.randn, 10: np.random.randn, 20: random.random}.get(
                index, float
            )()

    np.random.randn()  # Leaves a spare deviate, which a sample could take without a trace.
    late = noise_of(job, Rare(), global_batch=2, shuffle=False)
    assert late == noise_of(job, Rare(), global_batch=SIZE)


def test_data_are_loaded_once_and_in_batches_if_they_draw_nothing(job):
    class Counted(Noisy):
        def __getitem__(self, index):
            calls.append(1)
            return super().__getitem__(index)

    class Plain(Noisy):
        def __getitems__(self, indices):
            calls.append(len(indices))
            return [(index, 0) for index in indices]

    for dataset, expected in (Counted(), [1] * 2 * SIZE), (Plain(), [6] * 8):
        calls = []
        noise_of(job, dataset)
        assert calls == expected


def test_a_data_set_that_makes_whole_batches_gets_a_stream_for_each(job):
    class Whole(Noisy):
        def __getitems__(self, indices):
            return {"count": len(indices), "noise": draw()}

    def batches():
        loader = stayline.DataLoader(Whole(), global_batch=6, collate_fn=dict)
        return [batch for _, batch in each_batch(job, loader)]

    found = batches()
    assert found == batches()
    assert [batch["count"] for batch in found] == [6] * 8
    assert_distinct(batch["noise"] for batch in found)


def test_a_worker_finds_the_program_s_data_set(job):
    class Prepared(Noisy):
        def __getitem__(self, index):
            return index, self.mark

    def prepare(_):
        get_worker_info().dataset.mark = "set"

    found = noise_of(job, Prepared(), num_workers=1, worker_init_fn=prepare)
    assert set(found.values()) == {"set"}


def records(partition, cursor):
    return (((partition, at), draw()) for at in range(cursor, 5))


def make_loader(kind, collate_fn=list, **options):
    options |= {"micro_batch": 2, "collate_fn": collate_fn}
    if kind == "stream":
        return stayline.StreamLoader(records, 3, replica_batch=4, **options)
    return stayline.DataLoader(
        Noisy(), global_batch=4, num_workers=int(kind == "workers"), **options
    )


@pytest.mark.parametrize("kind", ["plain", "workers", "stream"])
def test_no_two_batches_draw_alike_and_a_retry_draws_the_same(job, kind):
    def run(seed, veto_at=None):
        torch.manual_seed(seed)
        attempts = []
        loader = make_loader(kind, collate_fn=lambda samples: [draw(), *(n for _, n in samples)])
        for step, batch in each_batch(job, loader):
            attempts.append((draw(), *batch))
            if len(attempts) == veto_at:
                step.veto()
        return attempts

    calm = run(0)
    assert_distinct(itertools.chain(*calm))
    assert run(0, veto_at=4) == calm[:4] + calm[2:]
    # Another torch.manual_seed changes what the program draws, and not what the loader does.
    other = run(1)
    assert [batch[1:] for batch in other] == [batch[1:] for batch in calm]
    assert_distinct(batch[0] for batch in calm + other)
    # What PyTorch seeds itself with would be another after a restart.
    assert run(2**63 + 5) == run(2**62 + 6)


def test_a_record_s_noise_does_not_depend_on_where_its_partition_was_opened(job):
    def noise(replica_batch, reopen):
        loader = stayline.StreamLoader(records, 3, replica_batch=replica_batch, collate_fn=list)
        found = {}
        with new_manager(job) as manager:
            manager.register(loader=loader)
            for step in manager.steps(epochs=2):
                with step:
                    found |= {(step.epoch, at): noise for batch in loader for at, noise in batch}
                if reopen:
                    loader.close()
        return found

    assert len(expected := noise(4, reopen=False)) == 30
    assert noise(7, reopen=True) == expected


@pytest.mark.parametrize("kind", ["plain", "workers", "stream"])
@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_the_program_s_own_draws_stay_as_they_were(manager, request, kind, bits):
    usual = np.random.get_bit_generator()
    request.addfinalizer(lambda: np.random.set_bit_generator(usual))
    np.random.set_bit_generator(bits())
    seed_all(3)
    expected = [draw() for _ in range(9)]
    seed_all(3)
    manager.register(loader=(loader := make_loader(kind)))
    found, kept = [], []
    for attempt, step in zip(range(4), manager.steps(), strict=False):
        with contextlib.suppress(ZeroDivisionError, stayline.BadArgumentError), step:
            found.append(draw())
            kept.append(batches := iter(loader))
            for _ in batches:
                draw()
                if attempt == 1:
                    raise ZeroDivisionError
                if attempt == 2:
                    break
        found.append(draw())
    kept.clear()
    manager.evaluate(lambda _: {"sum": draw()[0]}, Noisy(), 5)
    assert [*found, draw()] == expected


def test_a_sample_that_raises_leaves_the_generators_as_they_were(manager):
    class Broken(Noisy):
        def __getitem__(self, index):
            raise OSError(draw())

    seed_all(3)
    expected = draw()
    seed_all(3)
    manager.register(loader=(loader := stayline.DataLoader(Broken(), global_batch=2)))
    with next(manager.steps()) as step:
        list(loader)
    assert "OSError: 0." in str(step.reason) or "OSError: (0." in str(step.reason)
    assert draw() == expected


def test_the_generators_of_gpus_are_seeded_and_restored(job, monkeypatch):
    def run():
        loader = stayline.DataLoader(range(4), global_batch=2)
        with new_manager(job) as manager, monkeypatch.context() as patch:
            manager.register(loader=loader)
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "default_generators", (gpu,))
            for step in manager.steps(2):
                with step:
                    yield from (torch.rand(2, generator=gpu, device="cpu").tolist() for _ in loader)

    gpu = torch.Generator()
    before = gpu.manual_seed(1).get_state()
    assert_distinct(found := list(run()))
    assert torch.equal(gpu.get_state(), before)
    gpu.manual_seed(2)
    assert list(run()) == found


def join(rank, options):
    torch.manual_seed(rank)
    manager = stayline.Manager(stayline.ProcessGroupGloo(), replica_id=f"r{rank}", **options)
    dist.barrier()
    return manager


def evaluate(manager, batch_size, **options):
    def measure(batch):
        return {"samples": [noise for _, noise in batch], "batches": [draw()]}

    return manager.evaluate(measure, Noisy(), batch_size, collate_fn=list, **options)


def evaluate_together(rank, options):
    with join(rank, options) as manager:
        return evaluate(manager, 5)


def test_an_evaluation_draws_the_same_whoever_takes_part(job, ranks):
    alone = evaluate(manager := new_manager(job), 5)
    assert ranks.run(evaluate_together, job.options) == [alone] * 3
    assert evaluate(manager, 7, num_workers=1)["samples"] == alone["samples"]
    other = evaluate(manager, 5, seed=1)
    assert_distinct(itertools.chain(*alone.values(), *other.values()))


def draw_in_batches(rank, options):
    with join(rank, options) as manager:
        torch.manual_seed(0)
        manager.register(loader=(loader := make_loader("plain")))
        found = []
        for step in manager.steps(epochs=1):
            with step:
                found += [(draw(), dict(batch)) for batch in loader]
        return found


def test_replicas_with_one_seed_draw_differently(job, ranks):
    found = ranks.run(draw_in_batches, job.options)
    assert all(found)
    assert_distinct(drawn for own in found for drawn, _ in own)
    noise = {(0, i): n for own in found for _, batch in own for i, n in batch.items()}
    assert noise.items() < noise_of(job, Noisy()).items()


def train(manager, dies=False, **options):
    network = make_model(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model = stayline.DistributedDataParallel(manager, network)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    loader = stayline.DataLoader(make_data(43), global_batch=20, **options)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    with contextlib.suppress(Died), manager:
        for step in manager.steps(epochs=2):
            with step:
                for batch in loader:
                    loss_of(model, batch).backward()
                if dies and step.number == 1:
                    raise Died
            if step.committed:
                optimizer.step()
        return nn.utils.parameters_to_vector(network.parameters()).tolist()


def train_together(rank, job_options, options):
    return train(join(rank, job_options), dies=rank == 2, **options)


def test_with_fixed_batches_a_death_changes_neither_dropout_nor_batch_norm(job, ranks):
    torch.manual_seed(7)
    expected = train(new_manager(job), fixed_batch=4)
    first, second, dead = ranks.run(train_together, job.options, {"fixed_batch": 4})
    assert (first, dead) == (second, None)
    assert_near(first, expected)


def draw_in_shards(rank, options):
    torch.manual_seed(0)
    shards = {"replica_id": "whole", "rank": rank, "world_size": dist.get_world_size()}
    with stayline.Manager(stayline.ProcessGroupGloo(), **options | shards) as manager:
        stayline.hybrid_shard(manager, model := make_model(), device=DEVICE.type)
        loader = stayline.DataLoader(Noisy(), global_batch=11, collate_fn=list)
        manager.register(model=model, loader=loader)
        found = []
        for step in manager.steps(epochs=1):
            with step:
                for batch in loader:
                    found.append((draw(), dict(batch)))
                    loss_of(model, make_data(2)[:]).backward()
        return found


def test_shards_draw_differently_and_load_the_same_samples(job, ranks):
    found = list(itertools.chain(*ranks.run(draw_in_shards, job.options)))
    assert_distinct(drawn for drawn, _ in found)
    noise = {(0, i): n for _, batch in found for i, n in batch.items()}
    assert len(noise) == SIZE
    assert noise.items() < noise_of(job, Noisy()).items()
