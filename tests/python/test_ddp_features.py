"""What programs do with PyTorch's DistributedDataParallel, on Stayline's."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import stayline
from fleet import Fault
from support import (
    DEVICE,
    assert_identical,
    assert_near,
    loss_of,
    make_data,
    make_model,
    weights,
)

DATA, BATCH, STEPS = make_data(70), 7, 10
FAULTS = {"die_at": 3, "rejoin_at": 5, "audit_steps": 1}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def plain(clips=False):
    model = make_model()
    optimizer = sgd(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, DATA[step * BATCH : (step + 1) * BATCH]).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return weights(model)


def trained(replica, model, learn=None):
    optimizer = sgd(model)
    loader = stayline.DataLoader(DATA, global_batch=BATCH, micro_batch=2, shuffle=False)
    replica.manager.register(model=model, optimizer=optimizer, loader=loader)
    for step in replica.steps(STEPS):
        with step:
            for batch in loader:
                replica.may_die(step.number)
                learn(batch) if learn else loss_of(model, batch).backward()
        if step.committed:
            optimizer.step()
    return weights(model)


def averaging(group, bucket):
    work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


@pytest.mark.parametrize(
    ("hook", "least", "most"),
    [
        (averaging, 0, 1e-12),
        (default_hooks.allreduce_hook, 0, 1e-12),
        (default_hooks.fp16_compress_hook, 1e-7, 2e-3),
        (default_hooks.bf16_compress_hook, 1e-6, 2e-2),
        (dist.BuiltinCommHookType.FP16_COMPRESS, 1e-7, 2e-3),
    ],
)
def test_a_communication_hook_through_a_kill(job, hook, least, most):
    def script(replica):
        model = replica.model(bucket_cap_mb=1e-4)
        if callable(hook):
            model.register_comm_hook(None, hook)
        else:
            model._register_builtin_comm_hook(hook)
        return trained(replica, model)

    results = job.run(script, **FAULTS)
    assert_identical(results)
    assert least <= (results[0] - plain()).abs().max() <= most


def test_power_sgd_through_a_kill(fleet):
    """In processes, for the hook seeds the global generator."""
    results = fleet.run(with_power_sgd, Fault("backward", 3, back_at=5)).results
    assert len(results) == 3
    assert_identical(results)
    moved = (plain() - weights(make_model())).norm()
    assert 1e-9 < (results[0] - plain()).norm() < moved / 2


def with_power_sgd(replica):
    manager = stayline.Manager(**replica.options, audit_steps=1)
    model = stayline.DistributedDataParallel(manager, make_model(seed=replica.life))
    state = powerSGD_hook.PowerSGDState(None, 3, start_powerSGD_iter=2, min_compression_rate=0)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer, loader = sgd(model), stayline.DataLoader(DATA, global_batch=BATCH, shuffle=False)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    replica.assemble()
    for step in manager.steps(STEPS):
        with step:
            for batch in loader:
                replica.at("backward", step.number)
                loss_of(model, batch).backward()
        if step.committed:
            optimizer.step()
            replica.admit(step.number + 1)
    manager.finish()
    return weights(model)


def test_a_hook_that_averages_nothing_is_an_error(manager):
    def keep(_, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    model = stayline.DistributedDataParallel(manager, make_model())
    model.register_comm_hook(None, keep)
    manager.register(model=model)
    with pytest.raises(stayline.BadArgumentError, match="averaged nothing"), next(manager.steps()):
        loss_of(model, DATA[:2]).backward()


@pytest.mark.parametrize("way", ["fullgraph", "autograd", "autograd_without_loader"])
def test_compiled_steps_through_a_kill(fleet, way):
    results = fleet.run(compiled, Fault("backward", 3, back_at=5), count=2, way=way).results
    assert_identical(results)
    assert_near(results[0], plain(clips=True))


def compiled(replica, way):
    # The other waits, or it would finish while the joiner compiles.
    manager = stayline.Manager(**replica.options, min_replica_size=2)
    model = stayline.DistributedDataParallel(manager, make_model(seed=replica.life))
    optimizer = sgd(model)
    loader = stayline.DataLoader(DATA, global_batch=BATCH, micro_batch=2, shuffle=False)
    manager.register(model=model, optimizer=optimizer, loader=None if "without" in way else loader)
    forward = model

    def learn(batch):
        forward(batch[1]).sub(batch[2]).square().mean().backward()

    if way == "fullgraph":
        forward = torch.compile(model, backend="aot_eager", fullgraph=True)
    else:
        torch._dynamo.config.compiled_autograd = True
        learn = torch.compile(learn, backend="aot_eager")
    replica.assemble()
    for step in manager.steps(STEPS):
        with step:
            whole = DATA[step.number * BATCH : (step.number + 1) * BATCH]
            for batch in [whole] if "without" in way else loader:
                learn(batch)
                replica.at("backward", step.number)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if step.committed:
            optimizer.step()
            replica.admit(step.number + 1)
    manager.finish()
    return weights(model)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")


def plain_lbfgs(steps):
    model = make_model()
    optimizer = lbfgs(model)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, DATA[:])).backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return weights(model)


def test_lbfgs_over_a_loader_through_a_kill(job):
    def script(replica):
        model = replica.model()
        optimizer = lbfgs(model)
        loader = stayline.DataLoader(DATA, global_batch=len(DATA), shuffle=False)
        replica.manager.register(model=model, optimizer=optimizer, loader=loader)
        calls = []

        def closure():
            losses = []
            for batch in loader:
                losses.append(loss_of(model, batch))
                losses[-1].backward()
            calls.append(step.number)
            if calls.count(step.number) == 2:
                replica.may_die(step.number)
            return losses

        for step in replica.steps(5):
            with step:
                optimizer.step(closure)
        return weights(model)

    results = job.run(script, die_at=1, rejoin_at=3, audit_steps=1)
    assert_identical(results)
    assert_near(results[0], plain_lbfgs(5), within=1e-7)


def test_lbfgs_in_torchft_s_loop_through_a_kill(job):
    def script(replica):
        manager, model = replica.manager, replica.model()
        optimizer = stayline.Optimizer(manager, lbfgs(model))
        manager.register(model=model, optimizer=optimizer)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, DATA[:])).backward()
            replica.may_die(manager.current_step())
            return loss

        while manager.state_dict()["step"] < 5:
            optimizer.step(closure)
            replica.may_admit()
        return weights(model)

    results = job.run(script, die_at=1, rejoin_at=3, audit_steps=1)
    assert_identical(results)
    assert_near(results[0], plain_lbfgs(5), within=1e-7)


def test_tools_that_unwrap_pytorch_s_wrapper_unwrap_this(manager):
    from accelerate.utils import extract_model_from_parallel

    inner = make_model()
    model = stayline.DistributedDataParallel(manager, inner)
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    assert extract_model_from_parallel(model) is inner
    assert list(get_model_state_dict(model)) == list(inner.state_dict())
    assert next(torch.optim.swa_utils.AveragedModel(model).parameters()).device.type == DEVICE.type
