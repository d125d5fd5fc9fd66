"""Gradients that are not finite, replicas whose state differs, and jobs that must not mix."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist

import stayline
from support import (
    DEVICE,
    assert_identical,
    assert_near,
    flip_a_bit,
    loss_of,
    make_data,
    make_model,
    weights,
)

DATA = make_data(24)


def oracle(steps, skipped=()):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for number in (n for n in range(steps) if n not in skipped):
        optimizer.zero_grad()
        loss_of(model, DATA[number % 4 * 6 : number % 4 * 6 + 6]).backward()
        optimizer.step()
    return weights(model)


def train(replica, steps=8, factor=lambda step: 1, in_step=None, after=None, rate=0.05, **data):
    """Returns the weights, and why steps failed."""
    model = replica.model()
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    loader = stayline.DataLoader(DATA, **{"global_batch": 6, "shuffle": False} | data)
    replica.manager.register(model=model, optimizer=optimizer, loader=loader)
    reasons = []
    for step in replica.steps(steps):
        with step:
            replica.may_die(step.number)
            for batch in loader:
                (loss_of(model, batch) * factor(step)).backward()
            if in_step is not None:
                in_step(step, model)
        if not step.committed:
            reasons.append(step.reason)
            continue
        optimizer.step()
        if after is not None:
            after(step, model, optimizer)
    replica.manager.finish()
    return weights(model), reasons


def ending_of(script):
    def run(replica):
        with pytest.raises(stayline.StaylineError) as caught:
            script(replica)
        replica.manager.shutdown(wait=False)
        return caught.value

    return run


def once(condition):
    """Whether `condition(step)` holds for the first time."""
    seen = []
    return lambda step: condition(step) and not seen and not seen.append(step)


@pytest.mark.parametrize("keep_steps", [False, True])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_gradient_that_is_not_finite_costs_one_retry(job, value, keep_steps):
    def script(replica):
        strikes = once(lambda step: (replica.index, step.number) == (1, 3))
        return train(replica, factor=lambda step: value if strikes(step) else 1)

    for found, reasons in job.run(script, keep_steps=keep_steps):
        assert_near(found, oracle(8))
        assert [type(reason) for reason in reasons] == [stayline.NonFiniteError]


def test_a_nan_is_found_in_any_element_and_whenever_it_comes(job):
    """Each member searches a part of the average, unless the program has touched that."""
    places = [(index, late) for index in (0, 20, 39) for late in (False, True)]

    def script(replica):
        model, tried, outcomes = replica.model(), set(), []
        replica.manager.register(model=model)
        weight = model.module[0].weight

        def spoil(gradient, index):
            gradient.view(-1)[index] = math.nan
            return gradient

        for step in replica.steps(len(places)):
            index, late = places[step.number]
            strikes = replica.index == 2 and step.number not in tried
            tried.add(step.number)
            with step, contextlib.ExitStack() as hooks:
                if strikes and not late:
                    hooks.enter_context(
                        weight.register_hook(lambda g, i=index: spoil(g.clone(), i))
                    )
                loss_of(model, DATA[:4]).backward()
                if strikes and late:
                    spoil(weight.grad, index)
            outcomes.append(step.committed)
        return outcomes

    assert job.run(script) == [[False, True] * len(places)] * 3


def test_a_nan_that_persists_on_every_sample_saves_and_stops_the_job(job, tmp_path):
    def script(replica):
        train(replica, factor=lambda s: math.nan if s.number == 3 else 1)

    for error in job.run(ending_of(script), checkpoint_dir=tmp_path):
        assert isinstance(error, stayline.NonFiniteError)
        assert "stops at step 3: the gradient of replica-0, replica-1 and" in str(error)
    assert [path.name[:15] for path in tmp_path.iterdir()] == ["step-0000000003"]
    [(found, _)] = job.run(train, count=1, checkpoint_dir=tmp_path)
    assert_near(found, oracle(8))


def test_a_program_may_clear_such_a_gradient_and_reduce_infinities(job):
    def in_step(step, model):
        assert step.all_reduce_item(math.inf, "min") == math.inf
        if not all(parameter.grad.isfinite().all() for parameter in model.parameters()):
            model.zero_grad()

    def script(replica):
        return train(replica, factor=lambda s: math.nan if s.number == 3 else 1, in_step=in_step)

    for found, _ in job.run(script):
        assert_near(found, oracle(8, skipped=[3]))


def test_gradients_that_the_program_averages_itself_are_searched_too(job):
    def script(replica):
        manager, model = replica.manager, make_model()
        optimizer = stayline.Optimizer(manager, torch.optim.SGD(model.parameters(), 0.05, 0.9))
        manager.register(model=model, optimizer=optimizer)
        strikes, failures = once(lambda number: (replica.index, number) == (0, 3)), 0
        while (number := manager.current_step()) < 8:
            optimizer.zero_grad()
            first = number % 4 * 6 + replica.index * 2
            loss = loss_of(model, DATA[first : first + 2])
            (loss * (math.nan if strikes(number) else 1)).backward()
            for parameter in model.parameters():
                manager.allreduce(parameter.grad)
            best = torch.tensor(math.inf, device=DEVICE)
            dist.all_reduce(best, group=manager.group)
            optimizer.step()
            failures += not optimizer.committed
        return weights(model), failures

    for found, failures in job.run(script):
        assert_near(found, oracle(8))
        assert failures == 1


def test_a_scaler_does_not_excuse_a_nan_for_ever(manager):
    model = stayline.DistributedDataParallel(manager, make_model().float())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(DEVICE.type)
    manager.register(model=model, optimizer=optimizer, scaler=scaler)

    def run():
        for step in manager.steps(1000):
            with step:
                scaler.scale(loss_of(model, DATA[:2]) * math.nan).backward()
            if step.committed:
                scaler.step(optimizer)
                scaler.update()

    with pytest.raises(stayline.NonFiniteError, match="stops at step 100"):
        run()


def test_local_sgd_leaves_out_an_inner_update_that_is_not_finite(manager):
    model, twin = make_model(), make_model()
    optimizer, twins = (torch.optim.SGD(m.parameters(), 0.05, 0.9) for m in (model, twin))
    manager.register(model=model, optimizer=optimizer)

    def take_step(model, optimizer, factor):
        optimizer.zero_grad()
        (loss_of(model, DATA[:6]) * factor).backward()
        optimizer.step()

    with stayline.LocalSGD(manager, model, optimizer, sync_every=2):
        for factor in (1, math.nan, 1, math.inf, 1, *[math.nan] * 4):
            take_step(model, optimizer, factor)
        for _ in range(3):
            take_step(twin, twins, 1)
        assert_near(weights(model), weights(twin))
        with pytest.raises(stayline.NonFiniteError, match="5 inner steps in a row"):
            take_step(model, optimizer, math.nan)


def test_local_sgd_sends_no_weights_that_are_not_finite(job):
    def script(replica):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        replica.manager.register(model=model, optimizer=optimizer)
        try:
            with stayline.LocalSGD(replica.manager, model, optimizer, sync_every=1) as local:
                while local.step < 4:
                    if (replica.index, local.step) == (1, 2):
                        model[0].bias.data[0] = math.nan
                    optimizer.step()
        except stayline.NonFiniteError:
            return replica.manager.shutdown(wait=False)
        return weights(model)

    sound, spoilt = job.run(script, count=2)
    assert spoilt is None
    assert_near(sound, weights(make_model()))


@pytest.mark.parametrize(("where", "at"), [("model", 2), ("optimizer", 2), ("model", 7)])
def test_a_flipped_bit_is_healed_and_named(job, where, at):
    def script(replica):
        def after(step, model, optimizer):
            bias = model.module[0].bias
            if (replica.index, step.number) == (0, at):
                flip_a_bit(bias if where == "model" else optimizer.state[bias]["momentum_buffer"])

        return train(replica, after=after)

    found, reasons = zip(*job.run(script), strict=True)
    assert_identical(found)
    assert_near(found[0], oracle(8))
    if at < 7:
        [reason] = reasons[1]
        tensor = "model['0.bias']" if where == "model" else "[1]['momentum_buffer']"
        assert "the state of replica-0 differs" in str(reason)
        assert tensor in str(reason)


def test_with_no_majority_the_job_stops_and_names_the_tensor(job):
    def script(replica):
        def after(step, model, _):
            if (replica.index, step.number) == (1, 2):
                flip_a_bit(model.module[2].weight)

        train(replica, after=after)

    for error in job.run(ending_of(script), count=2):
        assert isinstance(error, stayline.RanksDisagreeError)
        assert "model['2.weight']" in str(error)


def test_a_replica_that_restarts_into_another_update_stops_the_job(job):
    def script(replica):
        def after(step, model, _):
            model.module[0].bias.data.mul_(0.9 if replica.life else 1)

        train(replica, steps=20, after=after)

    for error in job.run(ending_of(script), die_at=2, rejoin_at=4):
        assert "replica-2 differs from the others' again" in str(error)
        assert "model['0.bias']" in str(error)


def test_a_replica_may_change_its_weights_after_the_loop(job):
    def script(replica):
        model = replica.model()
        replica.manager.register(model=model)
        for step in replica.steps(3):
            with step:
                pass
        model.module[0].bias.data.fill_(replica.index)
        return model

    assert [model.module[0].bias[0].item() for model in job.run(script, count=2)] == [0, 1]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rate": 0.01}, "lr: 0.01' here, and '.*lr: 0.05'"),
        ({"seed": 5}, "the seed of 'loader' has '5' here, and '0'"),
        ({"global_batch": 8}, "batches of 8 here, and .*batches of 6"),
    ],
)
def test_another_experiment_resumes_only_on_purpose(job, tmp_path, monkeypatch, change, named):
    def run(steps, run_id, resume_anyway=None, **options):
        monkeypatch.setenv("STAYLINE_RUN_ID", run_id)
        settings = {"count": 1, "checkpoint_dir": tmp_path, "resume_anyway": resume_anyway}
        return job.run(lambda replica: train(replica, steps, **options), **settings)[0][0]

    run(4, "first")
    assert_near(run(8, "longer"), oracle(8))
    with pytest.raises(stayline.RanksDisagreeError, match=f"{named}.*--resume_anyway"):
        run(8, "other", **change)
    assert_near(run(8, "on purpose", resume_anyway=True, **change), oracle(8))


def test_another_experiment_does_not_join_a_live_job(job):
    def begin(name, subset, warmup):
        manager = job.manager(replica_id=name)
        data = torch.utils.data.Subset(DATA, subset)
        manager.register(loader=stayline.DataLoader(data, global_batch=2))
        manager.register_settings(warmup=warmup)
        manager.start_quorum()

    begin("live", [0, 1, 2], 100)
    with pytest.raises(stayline.RanksDisagreeError, match="warmup has '5' here, and '100' on live"):
        begin("second", [0, 1, 2], 5)
    with pytest.raises(stayline.RanksDisagreeError, match=r"indices.*its own --job"):
        begin("third", [2, 1, 0], 100)


def torchft_loop(replica, steps=4, before_finish=lambda: None):
    manager, model = replica.manager, replica.model()
    optimizer = stayline.Optimizer(manager, torch.optim.SGD(model.parameters(), 0.05, 0.9))
    manager.register(model=model, optimizer=optimizer)
    while (number := manager.current_step()) < steps:
        optimizer.zero_grad()
        loss_of(model, DATA[number % 4 * 6 : number % 4 * 6 + 6]).backward()
        replica.may_die(number)
        optimizer.step()
    before_finish()
    manager.finish()
    return weights(model)


def test_a_torchft_loop_that_joins_at_the_end_takes_no_further_step(job):
    def script(replica):
        return torchft_loop(replica, before_finish=replica.may_admit)

    found = job.run(script, count=2, die_at=1, rejoin_at=4)
    assert_identical(found)
    assert_near(found[0], oracle(4))


def test_a_torchft_loop_that_resumes_goes_by_the_checkpoints_step(job, tmp_path, monkeypatch):
    for run_id, steps in enumerate([3, 3, 6]):
        monkeypatch.setenv("STAYLINE_RUN_ID", str(run_id))
        [found] = job.run(lambda r, n=steps: torchft_loop(r, n), count=1, checkpoint_dir=tmp_path)
        assert_near(found, oracle(steps))
