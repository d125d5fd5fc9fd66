"""Stayline's own loop, beside one process that trains on the same batches."""

import copy

import pytest
import torch
from torch import nn

import stayline
from support import (
    DEVICE,
    assert_identical,
    assert_near,
    eventually,
    loss_of,
    make_data,
    make_model,
    weights,
)

FAULTS = [{}, {"die_at": 3}, {"die_at": 3, "rejoin_at": 5}]
with_faults = pytest.mark.parametrize("faults", FAULTS, ids=["undisturbed", "death", "rejoin"])


class Recipe:
    """All that is usually done with a gradient."""

    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 8, 8], 0.5)
        self.ema = copy.deepcopy(model).requires_grad_(False)

    def apply(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        for mean, parameter in zip(self.ema.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(parameter.detach(), 0.1)

    def result(self):
        return torch.cat([weights(self.model), weights(self.ema)])


def train(replica, model, data, steps=12, loss_of=loss_of, **sizes):
    recipe = Recipe(model)
    loader = stayline.DataLoader(data, shuffle=False, **sizes)
    replica.manager.register(**vars(recipe), loader=loader)
    for step in replica.steps(steps):
        with step:
            replica.may_die(step.number)
            for batch in loader:
                loss_of(model, batch).backward()
        if step.committed:
            recipe.apply()
    return recipe.result()


def alone(model, data, global_batch, steps=12, loss_of=loss_of):
    recipe = Recipe(model)
    starts = range(0, len(data), global_batch)
    for step in range(steps):
        start = starts[step % len(starts)]
        model.zero_grad()
        loss_of(model, data[start : start + global_batch]).backward()
        recipe.apply()
    return recipe.result()


@with_faults
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_failures_do_not_change_the_result(job, faults, micro_batch):
    # The last batch of an epoch has one sample, so two replicas have none.
    data = make_data(41)

    def script(replica):
        model = replica.model(bucket_cap_mb=1e-5)
        return train(replica, model, data, global_batch=10, micro_batch=micro_batch)

    results = job.run(script, audit_steps=1, **faults)
    assert_identical(results)
    assert_near(results[0], alone(make_model(), data, 10))


def test_fresh_replicas_take_one_set_of_weights(job):
    def script(replica):
        model = stayline.DistributedDataParallel(replica.manager, make_model(seed=replica.index))
        return train(replica, model, make_data(20), steps=2, global_batch=10)

    assert_identical(job.run(script))


class Branches(nn.Module):
    """Tied weights, a branch for sample 7 alone, one for nobody, and a frozen one."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.rare, self.never, self.frozen = (
            nn.Linear(5, 5) for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, batch):
        indices, inputs = batch[0].to(DEVICE), batch[1].to(DEVICE)
        hidden = self.tied(self.frozen(self.first(inputs)).tanh())
        if (indices == 7).any():
            hidden = hidden + self.rare(inputs) * (indices == 7).unsqueeze(1)
        return {"loss": hidden.square().mean()}


@with_faults
def test_parameters_that_are_tied_or_seldom_used(job, faults):
    data = make_data(30)

    def loss(model, batch):
        return model(batch)["loss"]

    def script(replica):
        model = replica.model(Branches(), bucket_cap_mb=1e-4)
        return train(replica, model, data, loss_of=loss, global_batch=10)

    results = job.run(script, audit_steps=1, **faults)
    assert_identical(results)
    assert_near(results[0], alone(make_model(Branches()), data, 10, loss_of=loss))


@with_faults
def test_batch_norm_ends_the_same_on_all(job, faults):
    def script(replica):
        model = replica.model(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        result = train(replica, model, make_data(22), global_batch=10)
        # A failed step leaves no trace, and a share of one sample is no error.
        assert 9 <= model.module[1].num_batches_tracked <= 13
        return result

    results = job.run(script, audit_steps=1, **faults)
    assert_identical(results)
    assert results[0].isfinite().all()


def test_a_failed_step_leaves_buffers_as_they_were(manager):
    model = make_model(nn.BatchNorm1d(5), nn.Linear(5, 1))
    ddp = stayline.DistributedDataParallel(manager, model)
    manager.register(model=ddp)
    before = weights(model)
    with next(manager.steps()) as step:
        loss_of(ddp, make_data(4)[:]).backward()
        assert not torch.equal(weights(model), before)
        step.veto("a test")
    assert (step.committed, step.failed) == (False, True)
    assert "a test" in str(step.reason)
    assert torch.equal(weights(model), before)
    assert all(parameter.grad is None for parameter in model.parameters())


def gradient(model):
    return torch.cat([p.grad.to_dense().flatten().double().cpu() for p in model.parameters()])


def one_step(job, backward, build=make_model, **options):
    """The gradients that backward(step, model, index of the replica) leaves."""

    def script(replica):
        model = stayline.DistributedDataParallel(replica.manager, build(), **options)
        replica.manager.register(model=model)
        for step in replica.manager.steps(1):
            with step:
                backward(step, model, replica.index)
            assert step.committed, step.reason
        return model

    models = job.run(script, init_sync=False)
    assert_identical([gradient(model) for model in models])
    return models[0]


def expected_gradient(loss, build=make_model):
    loss(model := build()).backward()
    return gradient(model)


def test_weighing_by_tokens(job):
    data = make_data(12)
    shares = [[(0, 1), (1, 8)], [(8, 8)], [(8, 12), (12, 12)]]

    def backward(step, model, index):
        *early, last = (data[begin:end] for begin, end in shares[index])
        for batch in early:
            with model.no_sync():
                step.weigh(len(batch[0]))
                loss_of(model, batch).backward()
        step.weigh(torch.tensor(len(last[0])))
        (loss_of(model, last) / len(last[0]) * len(last[0])).backward()  # NaN if it is empty.

    found = gradient(one_step(job, backward))
    assert_near(found, expected_gradient(lambda model: loss_of(model, data[:])))


@pytest.mark.parametrize("hold", [True, False])
def test_accumulation_adds_up_as_in_pytorch(job, hold):
    data = make_data(6)

    def backward(step, model, index):
        with model.no_sync() if hold else torch.enable_grad():
            loss_of(model, data[index : index + 1]).backward()
        loss_of(model, data[index + 3 : index + 4]).backward()

    found = gradient(one_step(job, backward))
    assert_near(found, expected_gradient(lambda model: 2 * loss_of(model, data[:])))


def test_buckets_are_sent_while_the_backward_pass_runs(job):
    overlapped = []

    def backward(step, model, index):
        def before_the_first_layer(_):
            record = model._replica.loop.core.flight_record
            eventually(lambda: record().count("all_reduce") >= 2)
            overlapped.append(index)

        model.module[0].weight.register_hook(before_the_first_layer)
        loss_of(model, make_data(2)[:]).backward()

    one_step(job, backward, bucket_cap_mb=1e-6)
    assert len(overlapped) == 3


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpoints(job, reentrant):
    class Checkpointed(nn.Linear):
        def forward(self, inputs):
            plain = super().forward
            return torch.utils.checkpoint.checkpoint(plain, inputs, use_reentrant=reentrant)

    data = make_data(3)

    def build():
        return make_model(nn.Linear(5, 5), Checkpointed(5, 5), Checkpointed(5, 1))

    model = one_step(job, lambda _, m, i: loss_of(m, data[i : i + 1]).backward(), build)
    assert_near(gradient(model), expected_gradient(lambda m: loss_of(m, data[:]), build))


def test_a_gradient_penalty(job):
    def loss(model, inputs):
        inputs = inputs.to(DEVICE).clone().requires_grad_()
        outputs = model(inputs)
        (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        return (slope.square().sum(1) + outputs[:, 0]).mean()

    inputs = make_data(3)[:][1]
    model = one_step(job, lambda _, m, i: loss(m, inputs[i : i + 1]).backward())
    assert_near(gradient(model), expected_gradient(lambda m: loss(m, inputs)))


def test_sparse_half_and_channels_last_parameters(job):
    def build():
        model = make_model(nn.Embedding(9, 2, sparse=True), nn.Linear(1, 1), nn.Conv2d(2, 2, 2))
        model[1].half()
        return model.to(memory_format=torch.channels_last)

    def loss(layers, i):
        picture = torch.arange(8.0, device=DEVICE).double().reshape(1, 2, 2, 2) * i
        half = (layers[1].weight + layers[1].bias).sum().double() * 3000 * i
        return layers[0](torch.tensor(i, device=DEVICE)).sum() + half + layers[2](picture).sum()

    def backward(step, model, index):
        step.weigh(1000)  # The weighted sum is too large for float16.
        loss(model.module, index).backward()

    model = one_step(job, backward, build)
    expected = expected_gradient(lambda m: sum(loss(m, i) for i in range(3)) / 3, build)
    assert_near(gradient(model), expected)
    assert model.module[0].weight.grad.is_sparse
    assert model.module[2].weight.grad.stride() == model.module[2].weight.stride()


def test_a_compiled_model(manager):
    data = make_data(4)
    model = torch.compile(
        stayline.DistributedDataParallel(manager, make_model()), backend="aot_eager"
    )
    manager.register(model=model)
    for step in manager.steps(2):
        with step:
            loss_of(model, data[:]).backward()
    assert_near(gradient(model), expected_gradient(lambda m: loss_of(m, data[:])))


def test_a_layer_that_was_unfrozen_is_so_on_a_joiner(job):
    def script(replica):
        model = replica.model()
        model.module[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = stayline.DataLoader(make_data(30), global_batch=6)
        replica.manager.register(model=model, optimizer=optimizer, loader=loader)
        for step in replica.steps(10):
            if step.number == 2:
                model.requires_grad_(True)
            with step:
                replica.may_die(step.number)
                for batch in loader:
                    loss_of(model, batch).backward()
            if step.committed:
                optimizer.step()
        return weights(model)

    results = job.run(script, die_at=3, rejoin_at=5)
    assert_identical(results)
    assert not torch.equal(results[0][:40], weights(make_model())[:40])


def test_an_overflow_is_a_committed_step_with_no_update(job):
    def script(replica):
        model = replica.model().float()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024, growth_interval=100)
        loader = stayline.DataLoader(make_data(30), global_batch=6)
        replica.manager.register(model=model, optimizer=optimizer, scaler=scaler, loader=loader)
        for step in replica.steps(10):
            with step:
                replica.may_die(step.number)
                for batch in loader:
                    blow = 1e38 if replica.index == 0 and step.number in (1, 6, 8) else 1
                    scaler.scale(loss_of(model, batch) * blow).backward()
            if step.committed:
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() == 128
        assert {int(state["step"]) for state in optimizer.state.values()} == {7}
        return weights(model)

    assert_identical(job.run(script, die_at=3, rejoin_at=5, audit_steps=1))


def test_device_ids(manager):
    with pytest.raises(ValueError, match="one device"):
        stayline.DistributedDataParallel(manager, make_model(), device_ids=[0, 1])
    spread = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, device="meta"))
    stayline.DistributedDataParallel(manager, spread)
    assert [layer.weight.device.type for layer in spread] == ["cpu", "meta"]
    moved = stayline.DistributedDataParallel(manager, nn.Linear(1, 1), device_ids=["meta"])
    with torch.no_grad():
        assert moved(torch.ones(1)).is_meta


def test_gradients_that_are_assigned_by_hand(job):
    def script(replica):
        replica.manager.register(model=(model := replica.model()))
        for step in replica.steps(1):
            with step:
                for parameter in model.parameters():
                    parameter.grad = torch.full_like(parameter, replica.index)
        return {value for p in model.parameters() for value in p.grad.flatten().tolist()}

    assert job.run(script) == [{1.0}] * 3


def test_a_break_stops_a_joiner_too_but_not_the_next_run(job, tmp_path):
    def script(replica):
        replica.manager.register(state=[])
        for step in replica.steps(50):
            with step:
                replica.may_die(step.number)
            if step.committed and step.number == 7:
                break
        replica.manager.finish()
        return replica.manager.current_step()

    assert job.run(script, die_at=2, rejoin_at=7, checkpoint_dir=tmp_path) == [8, 8, 8]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAYLINE_RUN_ID", "next")
        assert job.run(script, checkpoint_dir=tmp_path) == [50, 50, 50]


def test_a_buffer_that_is_changed_after_a_failed_step(manager):
    manager.register(average=(average := torch.optim.swa_utils.AveragedModel(make_model())))
    for attempt, step in enumerate(manager.steps(2)):
        with step:
            if attempt == 1:
                step.veto()
        average.update_parameters(make_model())
    assert average.n_averaged == 2
