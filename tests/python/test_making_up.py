"""A replica dies in a step, with no option set: the others keep their work and do its share."""

import collections
import threading

import pytest
import torch
from torch import nn

import stayline
from support import (
    PATIENCE,
    Died,
    assert_identical,
    assert_near,
    eventually,
    loss_of,
    make_data,
    make_model,
    weights,
)

BATCH, STEPS, DIE_AT = 18, 5, 3
DATA = make_data(BATCH * STEPS)


def layers(*more):
    """Enough buckets for the later ones' averages to overwrite the sums of the first."""
    hidden = (layer for _ in range(4) for layer in (nn.Linear(99, 99), nn.LayerNorm(99)))
    return nn.Linear(5, 99), nn.Tanh(), *more, *hidden, nn.Linear(99, 1)


def plain(model, batch):
    loss_of(model, batch).backward()


def clipping(model, batch):
    plain(model, batch)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def clearing(model, batch):
    """The first pass's gradients are thrown away, as a GAN's are."""
    (3 * loss_of(model, batch)).backward()
    model.zero_grad()
    clipping(model, batch)


def two_losses(model, batch):
    plain(model, batch)
    plain(model, batch)


def alone(body, data=DATA, batch=BATCH):
    model = make_model(*layers())
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        body(model, data[step * batch : (step + 1) * batch])
        optimizer.step()
    return weights(model)


class Run:
    """The last replica dies at the start of step DIE_AT, or in that many backward passes."""

    def __init__(self, job, body=plain, count=3, passes=0, more=(), seed=None, **sizes):
        self.batches = collections.defaultdict(list)
        self.retries = []
        opened = threading.Barrier(count, timeout=PATIENCE)
        records = {}

        def die_later(replica, model):
            left = iter(range(passes - 1))

            def before_the_first_layer(_):
                if next(left, None) is None:
                    # All that it has sent is done, and the others have gone further.
                    ahead = [True] * (count - 1) + [False]
                    eventually(lambda: ["running" in records[i]() for i in range(count)] == ahead)
                    replica.may_die(DIE_AT)

            def await_earlier_buckets(_):
                """A bucket is sent only if the one that it overwrites has been reduced."""
                for _, work in model._replica.gradients._reducer._works:
                    work.wait()

            for parameter in model.parameters():
                parameter.register_hook(await_earlier_buckets)
            model.module[0].weight.register_hook(before_the_first_layer)

        def script(replica):
            model = replica.model(*layers(*(make() for make in more)), bucket_cap_mb=1e-5)
            records[replica.index] = model._replica.loop.core.flight_record
            optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
            loader = stayline.DataLoader(DATA, shuffle=False, **{"global_batch": BATCH} | sizes)
            if seed is not None:
                loader._program_seed = seed(replica.index)  # Threads share torch.manual_seed.
            replica.manager.register(model=model, optimizer=optimizer, loader=loader)
            first_try = True
            for step in replica.steps(STEPS):
                with step:
                    if step.number == DIE_AT and first_try:
                        first_try = False
                        opened.wait()
                        if not passes:
                            replica.may_die(DIE_AT)
                        elif replica.index == count - 1:
                            die_later(replica, model)
                    for batch in loader:
                        if step.number == DIE_AT:
                            self.batches[replica.index].append(batch[0].tolist())
                        body(model, batch)
                if step.committed:
                    optimizer.step()
                else:
                    self.retries.append(str(step.reason))
            return weights(model)

        self.results = job.run(script, count, die_at=DIE_AT, audit_steps=1)

    def samples(self, replicas):
        return sorted(i for replica in replicas for batch in self.batches[replica] for i in batch)


LOST_STEP = list(range(DIE_AT * BATCH, (DIE_AT + 1) * BATCH))


@pytest.mark.parametrize("body", [plain, clipping, two_losses])
@pytest.mark.parametrize("micro_batch", [None, 4])
def test_each_sample_is_computed_once_and_the_result_is_the_undisturbed_one(job, body, micro_batch):
    run = Run(job, body, micro_batch=micro_batch)
    assert not run.retries
    assert run.samples([0, 1]) == LOST_STEP
    assert [sum(map(len, run.batches[i])) for i in (0, 1)] == [9, 9]
    assert_identical(run.results)
    assert_near(run.results[0], alone(body))


def test_a_member_that_gets_none_of_the_lost_samples_ends_with_the_whole_gradient(job):
    run = Run(job, count=4, global_batch=4)
    assert not run.retries
    assert sorted(map(len, run.batches.values())) == [1, 1, 2]
    assert_identical(run.results)
    assert_near(run.results[0], alone(plain, batch=4))


def test_a_member_that_has_read_incomplete_gradients_and_gets_no_more_samples_retries(job):
    run = Run(job, clipping, count=4, global_batch=4)
    assert len(run.retries) == 3
    assert any("read incomplete gradients" in reason for reason in run.retries)
    assert_near(run.results[0], alone(clipping, batch=4))


def test_a_death_in_the_first_of_two_backward_passes_gives_the_right_gradient(job):
    run = Run(job, two_losses, passes=1)
    assert len(run.retries) == 2
    assert_identical(run.results)
    assert_near(run.results[0], alone(two_losses))


def test_batch_norm_is_given_no_tiny_batches(job):
    run = Run(job, more=[lambda: nn.BatchNorm1d(99)])
    assert not run.retries
    assert run.samples([0, 1]) == LOST_STEP
    assert sorted(len(batch) for i in (0, 1) for batch in run.batches[i]) == [6, 6, 6]


def test_a_program_that_raises_in_a_second_batch_gets_a_retry_and_no_error(job):
    opened = threading.Barrier(3, timeout=PATIENCE)

    def script(replica):
        model = replica.model(*layers())
        optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
        loader = stayline.DataLoader(DATA, global_batch=BATCH, shuffle=False)
        scaler = torch.amp.GradScaler("cpu")
        replica.manager.register(model=model, optimizer=optimizer, loader=loader, scaler=scaler)
        retries = 0
        for step in replica.steps(STEPS):
            with step:
                if step.number == DIE_AT and not retries:
                    opened.wait()
                replica.may_die(step.number)
                for batch in loader:
                    scaler.scale(loss_of(model, batch)).backward()
                    scaler.unscale_(optimizer)  # Allowed once for each update.
            if step.committed:
                scaler.step(optimizer)
                scaler.update()
            retries += not step.committed
        return retries, weights(model)

    for retries, result in job.run(script, 3, die_at=DIE_AT):
        assert retries == 1
        assert_near(result, alone(plain))


def test_a_program_that_edits_each_batchs_gradients_gets_a_retry_and_no_error(job):
    run = Run(job, clearing)
    assert len(run.retries) == 2
    assert_near(run.results[0], alone(clearing))


def test_a_sole_survivor_makes_up_the_other_half(job):
    run = Run(job, count=2)
    assert not run.retries
    assert run.samples([0]) == LOST_STEP
    assert_near(run.results[0], alone(plain))


class ByBatch(nn.Module):
    """Its output depends on how the samples are cut, as that of dropout or BatchNorm does."""

    def forward(self, inputs):
        return inputs - inputs.mean(0) / 2


def test_a_death_in_the_backward_pass_has_its_batches_replayed_whole(job):
    sizes = {"more": [ByBatch], "micro_batch": 3}
    run = Run(job, passes=2, **sizes)
    assert not run.retries
    assert sorted(run.batches[0][2:] + run.batches[1][2:]) == run.batches[2]

    model = make_model(*layers(ByBatch()))
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        for begin in range(step * BATCH, (step + 1) * BATCH, 3):
            (loss_of(model, DATA[begin : begin + 3]) * 3 / BATCH).backward()
        optimizer.step()
    assert_identical(run.results)
    assert_near(run.results[0], weights(model))


def test_batches_that_were_seeded_differently_are_not_replayed(job):
    run = Run(job, passes=1, seed=lambda index: index // 2)
    assert len(run.retries) == 2
    assert "may not give the same" in run.retries[0]
    assert_near(run.results[0], alone(plain))


def test_two_replicas_die_in_one_step(job):
    seen = collections.defaultdict(list)
    opened = threading.Barrier(4, timeout=PATIENCE)

    def script(replica):
        model = replica.model(*layers())
        optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
        loader = stayline.DataLoader(DATA, global_batch=BATCH, shuffle=False)
        replica.manager.register(model=model, optimizer=optimizer, loader=loader)
        for step in replica.steps(STEPS):
            with step:
                if step.number == DIE_AT:
                    opened.wait()
                for i, batch in enumerate(loader):
                    replica.may_die(step.number)
                    if (replica.index, i) == (1, 1):
                        raise Died
                    seen[replica.index, step.number] += batch[0].tolist()
                    plain(model, batch)
            assert step.committed, step.reason
            optimizer.step()
        return weights(model)

    results = job.run(script, 4, die_at=DIE_AT)
    assert len(results) == 2
    assert sorted(seen[0, DIE_AT] + seen[2, DIE_AT]) == LOST_STEP
    assert_near(results[0], alone(plain))


def test_the_spare_memory_is_two_buckets_and_a_nan_leaves_nothing_in_it(job):
    def script(replica):
        model = replica.model(
            nn.Linear(5, 99), *(nn.Linear(99, 99) for _ in range(60)), bucket_cap_mb=1e-5
        )
        loader = stayline.DataLoader(DATA, global_batch=BATCH)
        replica.manager.register(model=model, loader=loader)
        outcomes = []
        for step in replica.steps(2):
            with step:
                for _, inputs, _ in loader:
                    spoilt = float("nan") if len(outcomes) == 1 else 1e-30
                    (model(inputs.to(next(model.parameters()))).sum() * spoilt).backward()
            outcomes.append(step.committed)
        buckets = model._replica.gradients._reducer._buckets
        held = buckets[0].mean.untyped_storage().nbytes()
        return outcomes, held / sum(bucket.mean.nbytes for bucket in buckets)

    for outcomes, memory in job.run(script, 2):
        assert outcomes == [True, False, True]
        assert memory < 1.1


def test_a_step_with_batch_norm_has_one_reduction_and_one_broadcast_for_each_type(job):
    def script(replica):
        model = replica.model(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        loader = stayline.DataLoader(DATA, global_batch=BATCH)
        replica.manager.register(model=model, loader=loader)
        records = []
        for step in replica.steps(3):
            with step:
                for batch in loader:
                    plain(model, batch)
            records.append(model._replica.loop.core.flight_record())
        kinds = ("all_reduce", "broadcast", "all_gather")
        return [records[2].count(kind) - records[1].count(kind) for kind in kinds]

    assert job.run(script, 2) == [[1, 2, 0]] * 2
