"""A loop that would let replicas drift apart raises, and says what to do."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stayline
from support import DEVICE, loss_of, make_data, make_model, weights

DATA = make_data(4)[:]


def train(manager, model, after=lambda step: None, inside=lambda step: None, steps=4):
    for step in manager.steps(steps):
        with step:
            loss_of(model, DATA).backward()
            inside(step)
        after(step)


@pytest.fixture
def model(manager):
    model = stayline.DistributedDataParallel(manager, make_model())
    manager.register(model=model)
    return model


def test_a_model_that_is_not_registered(manager):
    with pytest.raises(ValueError, match="model would not heal"):
        train(manager, stayline.DistributedDataParallel(manager, make_model()))


def test_a_model_that_is_not_wrapped(manager):
    manager.register(model=(model := make_model()))
    with pytest.raises(ValueError, match="nothing averages"):
        train(manager, model)


def test_a_model_that_is_not_registered_beside_its_average(manager):
    manager.register(average=make_model())
    with pytest.raises(ValueError, match="model would not heal"):
        train(manager, stayline.DistributedDataParallel(manager, make_model()))


def test_a_head_that_is_not_wrapped(manager, model):
    head = make_model(torch.nn.Linear(1, 1))
    whole = torch.nn.Sequential(model, head)
    manager.register(head=head, optimizer=torch.optim.SGD(whole.parameters()))
    with pytest.raises(ValueError, match="nothing averages"):
        train(manager, whole, inside=lambda step: step.all_reduce_item(1))


def test_state_that_shares_its_memory_at_first(manager, model):
    manager.register(best={"weights": model.state_dict()})
    with pytest.raises(ValueError, match="shares its memory"):
        train(manager, model)


def test_state_that_changes_between_two_loops(manager, model):
    manager.register(epochs=(epochs := []))
    train(manager, model, steps=1)
    train(manager, model, steps=2)
    epochs.append(2)
    with pytest.raises(ValueError, match="'epochs' was changed between two loops"):
        train(manager, model, steps=3)


def test_an_optimizer_that_gains_a_group(manager, model):
    manager.register(optimizer=(optimizer := torch.optim.SGD(model.module[0].parameters())))
    late = {"params": list(model.module[2].parameters())}
    with pytest.raises(ValueError, match="gained a group"):
        train(manager, model, after=lambda _: optimizer.add_param_group(late))


def test_collectives_that_differ(job):
    def script(replica):
        replica.manager.register(model=(model := replica.model()))
        with pytest.raises(stayline.RanksDisagreeError, match="step 0 keeps failing"):  # noqa: PT012
            for step in replica.steps(1):
                with step:
                    if replica.index == 0:
                        step.all_reduce_item(1)
                    loss_of(model, DATA).backward()
        replica.manager.shutdown()

    job.run(script, count=2)


def test_an_optimizer_that_is_not_registered(manager, model):
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="optimizer would not heal"):
        train(manager, model, after=lambda _: optimizer.step())


def test_a_scheduler_that_is_not_registered(manager, model):
    optimizer = stayline.Optimizer(manager, torch.optim.SGD(model.parameters()))
    _scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match="scheduler would not heal"):
        loss_of(model, DATA)


def test_a_scaler_that_is_not_registered(manager, model):
    optimizer = stayline.Optimizer(manager, torch.optim.SGD(model.parameters()))
    scaler = torch.amp.GradScaler(DEVICE.type)
    scaler.scale(loss_of(model, DATA)).backward()
    with pytest.raises(ValueError, match="GradScaler would not heal"):
        scaler.step(optimizer)


def test_a_scaler_that_is_not_registered_and_overflows_at_first(manager, model):
    manager.register(optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    scaler = torch.amp.GradScaler(DEVICE.type)
    with pytest.raises(stayline.NonFiniteError, match="register its GradScaler"):  # noqa: PT012
        for step in manager.steps(8):
            with step:
                scaler.scale(
                    loss_of(model, DATA) * (1 if step.number > 4 else torch.inf)
                ).backward()
            if step.committed:
                scaler.step(optimizer)
                scaler.update()


def test_an_update_before_the_vote(manager, model):
    optimizer, before = torch.optim.SGD(model.parameters()), weights(model)
    with pytest.raises(ValueError, match="has not committed"):
        train(manager, model, inside=lambda _: optimizer.step())
    assert torch.equal(weights(model), before)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_steps_before_the_vote(manager, model):
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    manager.register(scheduler=scheduler)
    with pytest.raises(ValueError, match="inside an open one"):
        train(manager, model, inside=lambda _: scheduler.step())


def test_learning_rates_that_differ(job):
    def script(replica):
        optimizer = torch.optim.SGD((model := replica.model()).parameters())
        replica.manager.register(model=model, optimizer=optimizer)
        train(replica.manager, model, lambda _: optimizer.param_groups[0].update(lr=replica.index))

    with pytest.raises(stayline.RanksDisagreeError, match=r"at step 1: .*'learning rates'"):
        job.run(script)


def test_a_large_change_after_a_failed_step(manager, model):
    manager.register(average=(average := torch.ones(100_000, device=DEVICE)))
    with pytest.raises(ValueError, match="average was changed after a step that did not commit"):
        train(manager, model, after=lambda _: average.mul_(0.99999), inside=stayline.Step.veto)


def test_one_element_of_a_large_tensor_that_changes_after_a_failed_step(manager, model):
    manager.register(table=(table := torch.ones(100_000, device=DEVICE)))
    with pytest.raises(ValueError, match="table was changed after a step that did not commit"):
        train(manager, model, lambda _: table.data[12_345].add_(1), stayline.Step.veto)


def test_a_backward_pass_outside_a_step(manager, model):
    train(manager, model, steps=1)
    with pytest.raises(ValueError, match="outside a training step"):
        loss_of(model, DATA).backward()


def test_weighted_gradients_that_are_averaged_twice(manager, model):
    with pytest.raises(ValueError, match="no_sync"), next(manager.steps()) as step:  # noqa: PT012
        for _ in range(2):
            step.weigh(4)
            loss_of(model, DATA).backward()


def test_steps_out_of_turn(manager):
    steps = manager.steps()
    step = next(steps)
    with pytest.raises(ValueError, match="only after `with step:`"):
        _ = step.committed
    with pytest.raises(ValueError, match="must be entered"):
        next(steps)
    with next(manager.steps()) as step, pytest.raises(ValueError, match="do not nest"):
        manager.read_only_step()
    with pytest.raises(ValueError, match="entered once"), step:
        pass
    with pytest.raises(ValueError, match="inside `with step:`"):
        step.all_reduce_item(1)


def test_an_exception_votes_against_the_step_and_goes_on_its_way(job):
    def script(replica):
        outcomes = []
        for step in replica.steps(1):
            try:
                with step:
                    if replica.index == 0 and not outcomes:
                        raise KeyError("mine")
                    # The others trip over a result that the failure has left undefined.
                    assert step.all_reduce_item(1) == 3
                outcomes.append(step.committed)
            except KeyError:
                outcomes.append("raised")
        return outcomes

    assert job.run(script, init_sync=False) == [["raised", True], [False, True], [False, True]]


def test_a_backward_pass_that_fails_midway_does_not_commit(manager, model):
    def explode(_):
        hook.remove()
        raise MemoryError

    hook = model.module[0].weight.register_hook(explode)
    with next(manager.steps()) as step:
        with pytest.raises(MemoryError):
            loss_of(model, DATA).backward()
        loss_of(model, DATA).backward()
    assert "interrupted" in str(step.reason)
    train(manager, model, steps=1)


def test_settings_that_are_wrong(job):
    for options, error, complaint in [
        (
            {"lighthouse_addr": None, "min_replica_size": 2},
            stayline.BadArgumentError,
            "STAYLINE_LIGHTHOUSE",
        ),
        ({"timeout": "60"}, stayline.BadArgumentError, "neither a timedelta"),
        ({"state_dict": dict}, stayline.BadArgumentError, "give both"),
        ({"min_replica_size": -1}, stayline.BadArgumentError, "-1"),
    ]:
        with pytest.raises(error, match=complaint):
            job.manager(**options)
    manager = job.manager()
    manager.shutdown()
    with pytest.raises(stayline.BadArgumentError, match="shut down"):
        next(manager.steps())


def test_another_thread_may_have_optimizers_and_managers_of_its_own(job, manager):
    """The package hashes the optimizer in its hook, and where it goes through all that it knows."""
    others, racing = [], False

    def elsewhere():
        others.append(torch.optim.SGD([torch.zeros(1)]))
        others[-1].step()
        if len(others) % 4 == 1:
            job.manager(job=f"{job.options['job']}-{len(others)}")

    class Interrupted(torch.optim.SGD):
        def __hash__(self):
            if racing:
                thread.submit(elsewhere).result()
            return 1

    model = make_model()
    manager.register(model=model, optimizer=(optimizer := Interrupted(model.parameters())))
    with ThreadPoolExecutor(1) as thread:
        for step in manager.steps(2):
            with step:
                racing = True
            assert step.committed
            optimizer.step()
        racing = False
    assert len(others) > 4


def test_evaluating_on_the_leader_alone_is_explained(job, caplog):
    def script(replica):
        for step in replica.steps(3):
            with step:
                step.all_reduce_item(1)
            if step.committed and step.number == 0 and step.is_leader:
                assert replica.manager.evaluate(lambda batch: {"n": 1}, DATA)["n"] == len(DATA)

    job.run(script, count=2)
    assert "not under `if step.is_leader:`" in caplog.text
