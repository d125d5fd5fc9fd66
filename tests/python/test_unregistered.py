"""What takes part in the steps and would not heal is refused, and what stays as it is is not."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stayline
from support import DEVICE, assert_identical, assert_near, make_data, make_model, weights

INPUTS = make_data(4)[:][1].to(DEVICE)


@pytest.fixture
def model(manager):
    model = stayline.DistributedDataParallel(manager, make_model())
    manager.register(model=model)
    return model


def train(manager, loss, after=lambda number: None, before=lambda number: None, steps=40):
    for step in manager.steps(steps):
        before(step.number)
        with step:
            loss().backward()
        after(step.number)


def distance(model, teacher):
    with torch.no_grad():
        target = teacher(INPUTS)
    return (model(INPUTS) - target - 1).square().mean()


def average(teacher, model):
    for mean, parameter in zip(teacher.parameters(), model.parameters(), strict=True):
        mean.data.lerp_(parameter.data, 0.5)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.weight = 0.0, 1.0

    def forward(self, output, moves=True):
        if moves:
            self.centre = 0.9 * self.centre + 0.1 * output.mean().item()
        return (output - self.centre).square().mean() * self.weight


@pytest.mark.parametrize(
    "build",
    [
        lr_scheduler.ReduceLROnPlateau,
        lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ConstantLR(o)]),
    ],
)
def test_a_scheduler_is_refused_before_the_first_step(manager, model, build):
    optimizer = torch.optim.SGD(model.parameters())
    manager.register(optimizer=optimizer, other=lr_scheduler.StepLR(optimizer, 1))
    scheduler = build(optimizer)
    with pytest.raises(ValueError, match=f"scheduler would not heal.*{type(scheduler).__name__}"):
        next(manager.steps())
    manager.register(scheduler=scheduler)
    assert next(manager.steps()).number == 0


def test_an_optimizer_is_refused_before_the_first_step(manager, model):
    _optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with pytest.raises(ValueError, match="optimizer would not heal"):
        next(manager.steps())


def test_what_the_program_has_dropped_is_not_refused(manager, model):
    _never_run = nn.LazyLinear(1)
    cycle = [lr_scheduler.ReduceLROnPlateau(torch.optim.Adam(model.parameters()))]
    cycle.append(cycle)
    del cycle
    assert next(manager.steps()).number == 0


def test_a_tensor_outside_all_modules(manager, model):
    scale = torch.ones((), requires_grad=True)
    manager.register(optimizer=torch.optim.SGD([*model.parameters(), scale]))
    with pytest.raises(ValueError, match="in no known module"):
        next(manager.steps())


def test_a_tensor_outside_all_modules_with_an_optimizer_of_its_own(manager, model):
    scale = torch.ones((), requires_grad=True, device=DEVICE)
    optimizer = torch.optim.SGD([scale])
    with pytest.raises(ValueError, match="nothing averages or heals them"):
        train(manager, lambda: model(INPUTS).sum() * scale, lambda _: optimizer.step())
    assert manager.current_step() == 2


@pytest.mark.parametrize("begins", [0, 20])
def test_a_teacher_that_moves(manager, model, begins):
    teacher = make_model(seed=1)

    def after(number):
        if number >= begins:
            average(teacher, model)

    with pytest.raises(ValueError, match=r"Sequential.0.weight has changed.*Manager.register"):
        train(manager, lambda: distance(model, teacher), after)
    assert manager.current_step() == begins + 1


def test_a_teacher_that_moves_inside_a_compiled_function(manager, model):
    teacher = make_model(seed=1)
    compiled = torch.compile(lambda x: teacher(x) + 1, backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match="has changed"):
        train(manager, lambda: distance(model, compiled), lambda _: average(teacher, model))


def test_a_loss_with_running_state(manager, model):
    loss = Centred()
    with pytest.raises(ValueError, match=r"Centred.centre has changed"):
        train(manager, lambda: loss(model(INPUTS)))
    assert manager.current_step() == 1


def test_a_loss_that_keeps_its_parts_for_a_log_is_left_alone(manager, model):
    class Logged(nn.Module):
        def forward(self, output):
            self.part = output.detach().sum() + manager.current_step()
            return output.square().mean()

    loss = Logged()
    train(manager, lambda: loss(model(INPUTS)))
    assert manager.current_step() == 40


def test_frozen_teachers_schedules_and_averages_that_do_not_run_are_left_alone(manager, model):
    teacher = make_model(nn.BatchNorm1d(5), nn.Linear(5, 1))
    unused, loss = make_model(seed=1), Centred()
    teacher[1].register_forward_hook(lambda m, _, output: setattr(m, "features", output + 1))
    train(
        manager,
        lambda: distance(model, teacher) + loss(model(INPUTS), moves=False),
        after=lambda _: (average(unused, model), unused(INPUTS)),
        before=lambda number: setattr(loss, "weight", number / 10),
    )
    assert manager.current_step() == 40
    assert not teacher._forward_hooks
    assert torch.equal(weights(pickle.loads(pickle.dumps(unused))), weights(unused))


def test_a_teacher_that_is_saved_as_a_copy_is_left_alone(manager, model):
    teacher = make_model(seed=1)
    manager.set_state_dict_fns(teacher.load_state_dict, lambda: copy.deepcopy(teacher.state_dict()))
    train(manager, lambda: distance(model, teacher), lambda _: average(teacher, model), steps=5)
    assert manager.current_step() == 5


def test_the_advice_leads_to_the_plain_result(job):
    def parts(model):
        teacher, loss = make_model(seed=2), Centred()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        return teacher, loss, optimizer

    def script(replica):
        teacher, loss, optimizer = parts(model := replica.model())
        replica.manager.register(model=model, teacher=teacher, loss=loss, optimizer=optimizer)
        for step in replica.steps(8):
            with step:
                (distance(model, teacher) + loss(model(INPUTS))).backward()
                replica.may_die(step.number)
            if step.committed:
                optimizer.step()
                average(teacher, model)
        return weights(model)

    results = job.run(script, die_at=2, rejoin_at=4, audit_steps=1)
    assert_identical(results)
    teacher, loss, optimizer = parts(model := make_model())
    for _ in range(8):
        optimizer.zero_grad()
        (distance(model, teacher) + loss(model(INPUTS))).backward()
        optimizer.step()
        average(teacher, model)
    assert_near(results[0], weights(model))


def train_and_follow(manager, model, follow, every=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def after(number):
        optimizer.step()
        if number % every == 0:
            follow()

    train(manager, lambda: model(INPUTS).square().mean(), after)


@pytest.mark.parametrize("every", [1, 7])
def test_an_average_that_never_runs_is_refused(manager, model, every):
    mean = torch.optim.swa_utils.AveragedModel(model.module)
    with pytest.raises(ValueError, match="AveragedModel keep changing"):
        train_and_follow(manager, model, lambda: mean.update_parameters(model.module), every)


@pytest.mark.parametrize("kind", ["registered", "copies", "copy", "trained"])
def test_other_modules_that_change_between_steps_are_accepted(manager, model, kind):
    other = copy.deepcopy(model.module)
    before, optimizer = weights(other), torch.optim.SGD(other.parameters(), 0.01)
    if kind == "registered":
        manager.register(other=other)
    if kind == "copies":
        manager.register_state_dict_fn(
            "other", other.load_state_dict, lambda: copy.deepcopy(other.state_dict())
        )

    def follow():
        if kind == "copy":
            other.load_state_dict(model.module.state_dict())
        elif kind == "trained":
            other(INPUTS).square().mean().backward()
            optimizer.step()
        else:
            average(other, model)

    train_and_follow(manager, model, follow)
    assert not torch.equal(weights(other), before)
