"""Scripts written for torchft, with only their imports changed."""

import copy
from datetime import timedelta

import pytest
import torch
from torch.distributed import ReduceOp

import stayline
from stayline import DistributedDataParallel, DistributedSampler, Manager, Optimizer
from stayline.checkpointing.http_transport import HTTPTransport
from stayline.checkpointing.pg_transport import PGTransport
from stayline.manager import WorldSizeMode
from support import DEVICE, assert_identical, assert_near, loss_of, make_data, make_model, weights

DATA = make_data(8)[:]


def zero_first(model, optimizer, rest):
    optimizer.zero_grad()
    rest(loss_of(model, DATA))


def zero_after_forward(model, optimizer, rest):
    loss = loss_of(model, DATA)
    optimizer.zero_grad()
    rest(loss)


def zero_last(model, optimizer, rest):
    rest(loss_of(model, DATA))
    optimizer.zero_grad()


class Script:
    """It steps its scheduler, scaler and average whatever the vote has said."""

    def __init__(self, model, wrap):
        self.model = model
        self.optimizer = wrap(torch.optim.AdamW(model.parameters(), lr=0.05))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        self.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=4, growth_interval=2)
        self.ema = copy.deepcopy(model)

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])

    def learn(self, loss, overflow):
        self.scaler.scale(loss * (float("inf") if overflow else 1)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        for mean, parameter in zip(self.ema.parameters(), self.model.parameters(), strict=True):
            mean.data.lerp_(parameter.data, 0.5)

    def result(self):
        scale = torch.tensor([self.scaler.get_scale()])
        return torch.cat([weights(self.model), weights(self.ema), scale])


@pytest.mark.parametrize("order", [zero_first, zero_after_forward, zero_last])
def test_a_careless_loop_ends_as_if_nothing_had_failed(job, order):
    def script(replica):
        manager = replica.manager
        script = Script(replica.model(), lambda optimizer: Optimizer(manager, optimizer))
        manager.set_state_dict_fns(script.load_state_dict, script.state_dict)

        def rest(loss):
            replica.may_die(manager.current_step())
            script.learn(loss, overflow=replica.index == 0 and manager.current_step() in (1, 8))

        while manager.state_dict()["step"] < 12:
            order(script.model, script.optimizer, rest)
            replica.may_admit()
        return script.result()

    results = job.run(script, die_at=3, rejoin_at=5, audit_steps=1)
    assert len(results) == 3
    assert_identical(results)

    plain = Script(make_model(), lambda optimizer: optimizer)
    for step in range(12):
        order(
            plain.model, plain.optimizer, lambda loss, step=step: plain.learn(loss, step in (1, 8))
        )
    assert_near(results[0], plain.result())


def test_torchft_s_arguments_and_environment(job, monkeypatch):
    monkeypatch.setenv("TORCHFT_LIGHTHOUSE", f"http://{job.options['lighthouse_addr']}")
    monkeypatch.setenv("STAYLINE_JOB", job.options["job"])
    sampler = DistributedSampler(
        range(12), 1, num_replica_groups=3, group_rank=1, num_replicas=2, shuffle=False
    )
    assert list(sampler) == [3, 9]

    pg = stayline.ProcessGroupBabyGloo(timeout=timedelta(seconds=30))
    HTTPTransport(timeout=timedelta(seconds=10), num_chunks=0)
    with Manager(
        pg=pg,
        min_replica_size=1,
        load_state_dict=lambda state: model.load_state_dict(state),
        state_dict=lambda: model.state_dict(),
        replica_id="train_ddp_0",
        timeout=timedelta(seconds=60),
        use_async_quorum=False,
        rank=0,
        world_size=1,
        world_size_mode=WorldSizeMode.FIXED_WITH_SPARES,
        store_addr="unused",
        store_port=1,
        checkpoint_transport=PGTransport(pg, timeout=timedelta(seconds=10), device=DEVICE),
    ) as manager:
        model = DistributedDataParallel(manager, make_model(), find_unused_parameters=True)
        optimizer = Optimizer(manager, torch.optim.SGD(model.parameters()))
        assert (manager.num_participants(), manager.participating_rank()) == (0, None)
        optimizer.zero_grad()
        assert (manager.num_participants(), manager.participating_rank()) == (1, 0)
        loss_of(model, DATA).backward()
        optimizer.step()
        assert optimizer.committed
        assert (manager.current_step(), manager.batches_committed()) == (1, 1)


def test_a_loop_by_hand(job):
    def script(replica):
        manager, seen = replica.manager, []
        group = stayline.ManagedProcessGroup(manager)
        for attempt in range(3):
            manager.start_quorum()
            manager.wait_quorum()
            mean = torch.full((2,), float(replica.index), device=DEVICE)
            most = torch.tensor(replica.index)
            future = manager.allreduce(mean).get_future()
            torch.distributed.all_reduce(most, ReduceOp.MAX, group)
            assert future.wait() is mean
            if attempt == 1 and replica.index == 1:
                (broken := torch.futures.Future()).set_exception(OSError("no disk"))
                assert manager.wrap_future(broken.then(lambda f: f.wait()), 7).wait() == 7
                assert "no disk" in str(manager.errored())
            committed = manager.should_commit()
            seen.append((mean.tolist(), most.item()) if committed else type(manager.errored()))
        return seen[::2], issubclass(seen[1], stayline.StaylineError), manager.batches_committed()

    assert job.run(script, init_sync=False) == [([([1, 1], 2)] * 2, True, 6)] * 3


def test_max_retries(job):
    manager = job.manager(max_retries=1)

    def fail():
        manager.start_quorum()
        manager.report_error(ValueError())
        return manager.should_commit()

    assert not fail()
    with pytest.raises(RuntimeError, match="max_retries is 1"):
        fail()


def test_two_optimizers_share_one_vote(manager):
    model = DistributedDataParallel(manager, make_model())
    optimizers = [Optimizer(manager, torch.optim.SGD(model.module[i].parameters())) for i in (0, 2)]
    manager.register(model=model)
    for _ in range(2):
        before = [p.clone() for p in model.parameters()]
        loss_of(model, DATA).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert not any(map(torch.equal, before, model.parameters()))
    assert manager.current_step() == 2


def test_a_skipped_step_is_vetoed(job):
    def script(replica):
        model = replica.model()
        optimizer = Optimizer(replica.manager, torch.optim.SGD(model.parameters(), lr=0.1))
        replica.manager.register(model=model)
        attempts = 0
        while replica.manager.state_dict()["step"] < 3:
            attempts += 1
            optimizer.zero_grad()
            loss_of(model, DATA).backward()
            if (attempts, replica.index) != (2, 0):
                optimizer.step()
        assert attempts == 4
        return weights(model)

    assert_identical(job.run(script))


def test_should_quantize_rounds_sums_of_floats_and_nothing_else(job):
    def script(replica):
        values = torch.linspace(-1, 1, 1000, device=DEVICE) * (replica.index + 1)
        tensors = values.clone(), values.clone(), (values * 1e6).long()
        replica.manager.start_quorum()
        for tensor, op in zip(tensors, (ReduceOp.AVG, ReduceOp.MAX, ReduceOp.SUM), strict=True):
            replica.manager.allreduce(tensor, should_quantize=True, reduce_op=op).wait()
        assert replica.manager.should_commit()
        return values, *tensors

    values, means, greatest, sums = map(torch.stack, zip(*job.run(script), strict=True))
    assert_identical(means)
    assert 1e-4 < (means - values.mean(0)).abs().max() <= 2 / 127
    assert torch.equal(greatest[0], values.amax(0))
    assert torch.equal(sums[0], (values * 1e6).long().sum(0))


def registered_group(manager, monkeypatch):
    """Replicas on threads cannot each have torch.distributed's default group."""
    monkeypatch.setattr(
        "stayline._communication._group.ProcessGroup.register", lambda group, _: group
    )
    return stayline.ManagedProcessGroup(manager).register("across")


def total(group, value):
    group.allreduce([tensor := torch.tensor(value)]).wait()
    return int(tensor)


def test_an_all_reduce_between_steps_is_repeated_among_those_who_are_left(job, monkeypatch):
    def script(replica):
        group = registered_group(manager := replica.manager, monkeypatch)
        manager.start_quorum()
        assert manager.should_commit()
        first = total(group, 10**replica.index)
        if replica.index == 2:
            manager._loop.start("all-reduce 2 after step 0")
            replica.may_die(0)
        return first, total(group, 10**replica.index), manager.errored()

    assert job.run(script, die_at=0) == [(111, 11, None)] * 2


def test_an_all_reduce_after_a_failed_step_is_whole_and_hides_no_failure(job, monkeypatch):
    def script(replica):
        group = registered_group(manager := replica.manager, monkeypatch)
        manager.register(counts=(counts := {"steps": 0}))
        for _ in range(2):
            manager.start_quorum()
            assert counts == {"steps": 0}
            manager.report_error(OSError())
            assert not manager.should_commit()
            assert total(group, 10**replica.index) == 111
            assert manager.errored() is not None
            counts["steps"] += 1
        manager.start_quorum()
        manager.report_error(OSError())
        with pytest.raises(stayline.AbortedError, match="3 steps in a row"):
            manager.should_commit()
        manager.finish()
        with pytest.raises(stayline.BadArgumentError, match="no more steps"):
            total(group, 1)

    job.run(script, max_retries=2)


def test_a_replica_that_missed_the_vote_on_an_all_reduce_keeps_the_result(job, monkeypatch):
    def script(replica):
        group = registered_group(manager := replica.manager, monkeypatch)
        manager.start_quorum()
        assert manager.should_commit()
        if replica.index == 1:
            total(group, 10)
            replica.may_die(0)
        vote, missed = manager._loop.vote, [False]
        manager._loop.vote = lambda: vote() and (missed.pop() if missed else True)
        return total(group, 1)

    assert job.run(script, count=2, die_at=0) == [11]


def test_an_all_reduce_that_the_others_are_past_is_an_error(job, monkeypatch):
    def script(replica):
        group = registered_group(manager := replica.manager, monkeypatch)
        if replica.life:
            manager._replica.registry.before_start()
            manager._loop.started = True
            with pytest.raises(stayline.AbortedError, match="without this one"):
                total(group, 1)
        for step in replica.steps(4):
            with step:
                replica.may_die(step.number)

    assert len(job.run(script, count=2, die_at=1, rejoin_at=2)) == 2
