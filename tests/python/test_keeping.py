"""keep_steps, beside one process that trains on the samples which were committed."""

import collections
import threading

import pytest
import torch
from torch import nn

import stayline
from support import PATIENCE, assert_identical, assert_near, loss_of, make_data, make_model, weights

DATA = make_data(36)


def replay(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    for step in range(len(batches)):
        optimizer.zero_grad()
        loss_of(model, DATA[batches[step]]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_survivors_keep_their_gradients_and_the_lost_samples_come_back(job, micro_batch):
    batches = collections.defaultdict(list)
    opened = threading.Barrier(3, timeout=PATIENCE)

    def script(replica):
        model = replica.model(bucket_cap_mb=1e-5)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        loader = stayline.DataLoader(DATA, replica_batch=3, micro_batch=micro_batch)
        replica.manager.register(model=model, optimizer=optimizer, loader=loader)
        for step in replica.steps(epochs=2):
            with step:
                own = []
                if step.number == 1:
                    opened.wait()
                for batch in loader:
                    replica.may_die(step.number)
                    own += batch[0].tolist()
                    loss_of(model, batch).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                members = step.all_reduce_item(1)
            assert step.committed, step.reason
            if step.number == 1:
                assert (len(step.members), members, step.membership_changed) == (2, 2, True)
            batches[step.number] += own
            optimizer.step()
        return weights(model)

    results = job.run(script, die_at=1, rejoin_at=3, keep_steps=True, audit_steps=1)
    assert_identical(results)
    assert_near(results[0], replay(make_model(), batches))
    samples = [sample for step in sorted(batches) for sample in batches[step]]
    assert sorted(samples[:36]) == sorted(samples[36:]) == list(range(36))


@pytest.mark.parametrize("group", [stayline.ProcessGroupGloo, stayline.ProcessGroupBabyGloo])
def test_buffers_and_a_stream_follow_the_members_that_are_left(job, group):
    seen = []
    opened = threading.Barrier(3, timeout=PATIENCE)

    def script(replica):
        model = replica.model(nn.BatchNorm1d(5), nn.Linear(5, 1))
        optimizer = stayline.Optimizer(replica.manager, torch.optim.SGD(model.parameters(), 0.1))
        loader = stayline.StreamLoader(
            lambda part, cursor: [DATA[i] for i in range(part, 36, 3)][cursor:], 3, replica_batch=4
        )
        replica.manager.register(model=model, optimizer=optimizer, loader=loader)
        while loader.epoch == 0:
            optimizer.zero_grad()
            if replica.manager.current_step() == 1:
                opened.wait()
                replica.may_die(1)
            for batch in loader:
                loss_of(model, batch).backward()
                seen.extend(batch[0].tolist())
            optimizer.step()
            assert optimizer.committed
        return weights(model)

    assert_identical(job.run(script, die_at=1, group=group, keep_steps=True))
    assert sorted(seen) == list(range(36))


def test_local_sgd_refuses_it(job):
    model = make_model()
    with pytest.raises(stayline.BadArgumentError, match="keep_steps is not for LocalSGD"):
        stayline.LocalSGD(
            job.manager(keep_steps=True), model, torch.optim.SGD(model.parameters()), 2
        )
