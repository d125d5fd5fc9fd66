"""State that is in no state_dict ends as it does in one plain process, whatever fails."""

import copy
import enum
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stayline
from support import DEVICE, assert_identical, assert_near, loss_of, make_data, make_model, weights

DATA = make_data(8)[:]
STEPS = 10


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


class Layer(nn.Module):
    """Multiplies by `factor`. `life` is 0 in the plain process, and stands for a lack of seeds."""

    def __init__(self, life):
        super().__init__()
        self.life = life
        self.set_up(torch.full((8,), 1.0 + life, dtype=torch.float64, device=DEVICE))

    def set_up(self, unseeded):
        pass

    def forward(self, x):
        return x * self.factor()

    def after_commit(self, number):
        pass


class NonPersistentBuffer(Layer):
    def set_up(self, unseeded):
        self.register_buffer("scale", unseeded, persistent=False)

    def factor(self):
        self.scale.data.mul_(0.9)
        return self.scale.clone()


class RandomFeatures(Layer):
    def set_up(self, unseeded):
        self.parts = {"tensor": [unseeded], "array": unseeded.cpu().numpy().copy()}
        self.view = unseeded[:1]

    def factor(self):
        return self.parts["tensor"][0] * self.view * float(self.parts["array"][0])


class Counter(Layer):
    def set_up(self, unseeded):
        self.calls, self.history = 0, []

    def factor(self):
        self.calls += 1
        self.history.append(self.calls)
        return 1 / self.calls + 1 / sum(self.history)


class Schedules(Layer):
    def set_up(self, unseeded):
        self.temperature, self.phase = 1.0, Phase.EARLY
        self.config = types.SimpleNamespace(gain=1.0)

    def factor(self):
        return self.temperature * self.phase.value * self.config.gain * getattr(self, "late", 1)

    def after_commit(self, number):
        self.temperature *= 0.9
        if number == 1:
            self.phase, self.config.gain, self.late = Phase.LATE, 0.7, 1.1


class Generators(Layer):
    def set_up(self, unseeded):
        self.generators = torch.Generator().manual_seed(1), random.Random(1)
        self.new, self.old = np.random.default_rng(1), np.random.RandomState(1)

    def factor(self):
        first = torch.rand((), generator=self.generators[0]).item() + self.generators[1].random()
        return first + self.new.random() + self.old.rand()


class LazyTable(Layer):
    def set_up(self, unseeded):
        self.length = 0

    def factor(self):
        self.length += 1
        table = torch.arange(1.0, self.length + 1, dtype=torch.float64, device=DEVICE)
        old = getattr(self, "table", table).sum()
        self.register_buffer("table", table, persistent=False)
        return 1 / old


class GrowingBuffers(Layer):
    def set_up(self, unseeded):
        self.register_buffer("seen", unseeded.new_zeros(0))
        self.register_buffer("mean", None)
        self.register_buffer("count", torch.zeros((), dtype=torch.int32, device=DEVICE))

    def factor(self):
        self.seen.resize_(len(self.seen) + 1)[-1] = len(self.seen) + 1
        self.mean = self.seen.mean() if self.mean is None else self.mean + 1
        self.count = self.count.double() + 0.5
        return self.seen.sum() / self.mean / self.count


class LargeTable(Layer):
    def set_up(self, unseeded):
        self.table = unseeded.repeat(10_000)

    def factor(self):
        self.table.data[54_321] *= 0.9
        return self.table[54_321].clone()


class Caches(Layer):
    """None of these may travel without the rest, or at all."""

    def set_up(self, unseeded):
        self.built, self.calls = False, Counter(0)

    def forward(self, x):
        if not self.built:
            self.built, self.function = True, functools.partial(torch.mul, other=0.5)
        self.last_output = self.function(self.calls(x))
        return self.last_output


class FrozenNorm(Layer):
    def set_up(self, unseeded):
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(x)

    def after_commit(self, number):
        if number == 1:
            self.norm.eval()


class WeightNorm(Layer):
    def set_up(self, unseeded):
        self.linear, self.rnn = nn.utils.weight_norm(nn.Linear(8, 8)), nn.GRU(8, 8)

    def forward(self, x):
        return self.rnn(self.linear(x))[0]


LAYERS = [
    NonPersistentBuffer,
    RandomFeatures,
    Counter,
    Schedules,
    Generators,
    LazyTable,
    GrowingBuffers,
    LargeTable,
    Caches,
    FrozenNorm,
    WeightNorm,
]
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


class Program:
    """All replicas have the same batch, so that its statistics are those of the plain process."""

    def __init__(self, kind, life=0):
        self.layer = kind(life)
        self.net = make_model(nn.Linear(5, 8), self.layer, nn.Tanh(), nn.Linear(8, 1), seed=life)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.05)

    def update(self, number):
        self.optimizer.step()
        self.layer.after_commit(number)

    def plain(self):
        for number in range(STEPS):
            self.optimizer.zero_grad()
            loss_of(self.net, DATA).backward()
            self.update(number)
        return weights(self.net)

    def train(self, manager, steps, inside=lambda step: None, works=lambda step: True):
        model = stayline.DistributedDataParallel(manager, self.net)
        manager.register(model=model, optimizer=self.optimizer)
        for step in steps:
            with step:
                if step.contributes and works(step):
                    loss_of(model, DATA).backward()
                inside(step)
            if step.committed:
                self.update(step.number)
        return weights(self.net)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_module_s_state_survives_retries_idle_steps_and_a_heal(job, kind):
    def script(replica):
        vetoes = {0, 2} if (replica.index, replica.life) == (0, 0) else set()

        def inside(step):
            replica.may_die(step.number)
            if step.number in vetoes:
                vetoes.remove(step.number)
                step.veto()

        def works(step):
            return step.rank == step.contributors[-1 - step.number % len(step.contributors)]

        program = Program(kind, replica.life)
        return program.train(replica.manager, replica.steps(STEPS), inside, works)

    results = job.run(script, die_at=3, rejoin_at=5, audit_steps=1)
    assert len(results) == 3
    assert_identical(results)
    assert_near(results[0], Program(kind).plain())


@pytest.mark.parametrize("kind", LAYERS)
def test_a_module_s_state_is_in_checkpoints(job, kind, tmp_path, monkeypatch):
    for life, until in enumerate([4, STEPS]):
        monkeypatch.setenv("STAYLINE_RUN_ID", str(life))
        with job.manager(checkpoint_dir=tmp_path) as manager:
            program = Program(kind, life)
            found = program.train(manager, manager.steps(until))
            program.net.eval()
    assert program.layer.life == 1
    assert_near(found, Program(kind).plain())


def test_the_first_sync_carries_tensors_and_leaves_a_rank(job):
    def script(replica):
        replica.manager.register(layer=(layer := RandomFeatures(replica.index)))
        next(replica.manager.steps())
        return layer.life, layer.factor()

    ranks, factors = zip(*job.run(script), strict=True)
    assert ranks == (0, 1, 2)
    assert_identical(factors)


def test_a_module_in_a_state_dict_function_heals_whole(job):
    def script(replica):
        layer = RandomFeatures(replica.index)
        teacher = make_model(nn.Linear(8, 8), layer)
        replica.manager.set_state_dict_fns(teacher.load_state_dict, teacher.state_dict)
        next(replica.manager.steps())
        return layer.factor()

    assert_identical(job.run(script))


class Late(Layer):
    def set_up(self, unseeded):
        self.on, self.calls = False, 1

    def factor(self):
        self.calls += self.on
        return 1 / self.calls

    def after_commit(self, number):
        self.on = number > 3


def test_a_change_that_begins_late_and_on_one_replica(job):
    def script(replica):
        def works(step):
            return step.rank == step.contributors[step.number % len(step.contributors)]

        return Program(Late).train(replica.manager, replica.steps(STEPS), works=works)

    results = job.run(script)
    assert_identical(results)
    assert_near(results[0], Program(Late).plain())


@pytest.mark.parametrize("changers", [{1}, {0, 1, 2}])
def test_a_cache_that_grows_late_while_all_have_samples(job, changers):
    def script(replica):
        replica.manager.register(model=(model := replica.model()))
        model.module.table, failures = torch.arange(2), 0
        for step in replica.steps(5):
            with step:
                if step.number == 2 and replica.index in changers:
                    model.module.table = torch.arange(4)
                loss_of(model, DATA).backward()
            failures += not step.committed
        return model.module.table.tolist(), failures

    assert job.run(script) == [([0, 1, 2, 3], 1)] * 3


def test_a_long_history_of_tensors_is_not_sent_at_each_step(job):
    def script(replica):
        replica.manager.register(model=(model := replica.model()))
        model.module.history = history = []
        for step in replica.steps(70):
            with step:
                loss_of(model, DATA).backward()
                history.append(torch.tensor(step.rank))
        return [int(rank) for rank in history]

    assert sorted(job.run(script, count=2)) == [[0] * 70, [0] * 64 + [1] * 6]


def test_a_model_with_no_buffers_has_no_collective_for_them(job):
    def script(replica):
        kinds, buffers = [], replica.manager._replica._buffers
        exchange = buffers._exchange
        buffers._exchange = lambda *args: (kinds.append(1), exchange(*args))
        Program(Schedules).train(replica.manager, replica.steps(STEPS))
        return len(kinds)

    assert job.run(script) == [1] * 3


def test_the_last_input_of_a_peer_is_not_written_into_the_data(job):
    class Keeper(nn.Linear):
        def forward(self, x):
            self.last_input = x
            return super().forward(x)

    def script(replica):
        data = torch.full((2, 5), float(replica.index), dtype=torch.float64, device=DEVICE)
        replica.manager.register(model=(model := replica.model(Keeper(5, 1))))
        model.module(data)
        for step in replica.steps(3):
            with step:
                model(batch := torch.full_like(data, replica.index)).sum().backward()
            assert (batch == replica.index).all()
        return model.module[0].last_input

    assert_identical(job.run(script, init_sync=False))


@pytest.mark.parametrize("kind", [GrowingBuffers, NonPersistentBuffer, Counter])
def test_an_evaluation_changes_nothing(job, kind):
    def script(replica):
        program, manager = Program(kind), replica.manager

        def steps():
            for step in manager.steps(STEPS):
                yield step
                manager.evaluate(lambda batch: {"loss": loss_of(program.net, batch)}, make_data(4))

        return program.train(manager, steps())

    results = job.run(script)
    assert_identical(results)
    assert_near(results[0], Program(kind).plain())


def test_what_a_careless_loop_sets_after_a_failed_step_is_undone(manager):
    program, vetoes = Program(Schedules), {1, 4}

    def inside(step):
        if step.number in vetoes:
            vetoes.remove(step.number)
            step.veto()

    def steps():
        for step in manager.steps(STEPS):
            yield step
            if not step.committed:
                program.layer.after_commit(step.number)

    assert_near(program.train(manager, steps(), inside), Program(Schedules).plain())
    assert not vetoes


def test_local_state_stays_each_replica_s_own_and_a_joiner_has_a_peer_s(job):
    def script(replica):
        total, layer = torch.zeros(()), Counter(0)
        replica.manager.register(model=(model := replica.model()))
        replica.manager.register_local(total=total, layer=layer)
        for step in replica.steps(8):
            with step:
                replica.may_die(step.number)
                loss_of(model, DATA).backward()
                for _ in range(replica.index):
                    layer.factor()
            if step.committed:
                total += 100 if replica.life else 1 + replica.index
        return int(total) % 100, layer.calls

    first, second, joiner = job.run(script, die_at=2, rejoin_at=4, audit_steps=1, init_sync=False)
    assert (first, second) == ((8, 0), (16, 8))
    assert 4 <= joiner[0] < 16


def test_a_local_module_keeps_what_a_read_only_step_counts(manager):
    manager.register_local(layer=(layer := Counter(0)))
    for vetoes in (True, False):
        with manager.read_only_step() as step:
            layer.factor()
            if vetoes:
                step.veto()
    assert layer.calls == 1


def test_a_metric_inside_a_model_counts_its_own_replica_s_samples(job):
    torchmetrics = pytest.importorskip("torchmetrics")

    def script(replica):
        model = replica.model()
        metric = torchmetrics.SumMetric()
        metric.persistent(True)
        model.module[0].metric = metric
        replica.manager.register(model=model)
        for step in replica.steps(4):
            with step:
                loss_of(model, DATA).backward()
                metric.update(replica.index)
        replica.manager.evaluate(lambda _: metric.update(10) or {}, make_data(3))
        return float(metric.compute())

    assert job.run(script, audit_steps=1) == [10, 14, 18]


class Lookahead(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.05)
        self.count, self.slow = 0, None

    def step(self):
        super().step()
        self.count += 1
        fast = [parameter.data for parameter in self.param_groups[0]["params"]]
        self.slow = self.slow or copy.deepcopy(fast)
        for own, slow in zip(fast, self.slow, strict=True) if self.count % 3 == 0 else ():
            own.copy_(slow.lerp_(own, 0.5))


class Noam:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / self.count


class Decay:
    factor = 1.0

    def next(self, _):
        self.factor *= 0.8
        return self.factor


def custom_optimizer(net):
    return {"optimizer": (optimizer := Lookahead(net.parameters()))}, [optimizer]


def unregistered_optimizer_with_a_scheduler_of_no_base(net):
    return {}, [optimizer := torch.optim.SGD(net.parameters(), 0.1), Noam(optimizer)]


def stale_state_dict(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    scheduler, cache = lr_scheduler.StepLR(optimizer, 1, 0.8), optimizer.state_dict()
    stale = types.SimpleNamespace(
        state_dict=lambda: cache, load_state_dict=optimizer.load_state_dict
    )
    return {"z": stale, "scheduler": scheduler}, [optimizer, scheduler]


def stateful_functions(net):
    factor = 1.0

    def closure(_):
        nonlocal factor
        factor *= 0.9
        return factor

    groups = [{"params": net[i].parameters()} for i in (0, 2)]
    optimizer = torch.optim.SGD(groups, 0.1)
    schedulers = [
        lr_scheduler.ConstantLR(optimizer, 0.5),
        lr_scheduler.LambdaLR(optimizer, [closure, Decay().next]),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, schedulers, [2])
    return {"optimizer": optimizer, "scheduler": scheduler}, [optimizer, scheduler]


@pytest.mark.parametrize(
    "build",
    [
        custom_optimizer,
        unregistered_optimizer_with_a_scheduler_of_no_base,
        stale_state_dict,
        stateful_functions,
    ],
)
def test_what_an_update_depends_on_heals(job, build):
    def script(replica):
        model = replica.model()
        state, updaters = build(model.module)
        replica.manager.register(model=model, **state)
        for step in replica.steps(STEPS):
            with step:
                replica.may_die(step.number)
                loss_of(model, DATA).backward()
            for updater in updaters if step.committed else ():
                updater.step()
        return weights(model)

    results = job.run(script, die_at=3, rejoin_at=5)
    assert len(results) == 3
    assert_identical(results)

    _, updaters = build(net := make_model())
    for _ in range(STEPS):
        net.zero_grad()
        loss_of(net, DATA).backward()
        for updater in updaters:
            updater.step()
    assert_near(results[0], weights(net))


def test_a_failed_step_leaves_a_compiled_module_as_it_was(manager):
    net = torch.compile(make_model(nn.BatchNorm1d(5), nn.Linear(5, 1)), backend="eager")
    manager.register(model=(model := stayline.DistributedDataParallel(manager, net)))
    assert "model parameters" in manager._replica.settings()
    before = weights(net)
    with next(manager.steps()) as step:
        loss_of(model, DATA).backward()
        assert not torch.equal(weights(net), before)
        step.veto()
    next(manager.steps())
    assert torch.equal(weights(net), before)


def test_an_optimizer_around_another_can_be_registered(manager):
    class Around(torch.optim.Optimizer):
        def __init__(self, inner):
            vars(self).update(inner.__getstate__(), step=inner.step)
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    model, plain = stayline.DistributedDataParallel(manager, make_model()), make_model()
    optimizer = Around(torch.optim.Adam(model.parameters()))
    manager.register(model=model, optimizer=optimizer)
    for step in manager.steps(1):
        with step:
            loss_of(model, DATA).backward()
        optimizer.step()
    loss_of(plain, DATA).backward()
    torch.optim.Adam(plain.parameters()).step()
    assert_near(weights(model), weights(plain))
