"""LocalSGD and DiLoCo, beside the update rules of their papers in NumPy."""

import copy
import math
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import stayline
from stayline._state._registry import OWN
from support import (
    DEVICE,
    PATIENCE,
    after_each_sync,
    assert_identical,
    assert_near,
    eventually,
    make_model,
    weights,
)

STEPS = 36
DECAY, OUTER_RATE, OUTER_MOMENTUM = 0.97, 0.7, 0.9


@dataclass
class Method:
    outer: bool = True
    fragments: int = 1
    delay: int = 0
    alpha: float = 0.0
    period: int = 4


METHODS = {
    "local_sgd": Method(outer=False),
    "diloco": Method(),
    "streaming": Method(fragments=3, delay=2, alpha=0.25),
}


def problem(index, step):
    """The loss is half the squared distance from a target, with a curvature for each weight."""
    generator = np.random.default_rng([index, step])
    return generator.uniform(0.5, 1.5, 6), generator.normal(size=6)


def network(life=0):
    return make_model(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1), seed=life)


def by_the_papers(method, members):
    """`members(k)` are those whose work counts in sync k. Replica 2 copies replica 0 as it joins,
    one sync before its work counts. Returns the global weights, and replica 0's."""
    shared = weights(network()).numpy()
    own, velocity = np.tile(shared, (3, 1)), np.zeros((3, 6))
    outer_velocity = np.zeros(6)
    for step in range(STEPS):
        for index in range(3):
            curvature, target = problem(index, step)
            velocity[index] = 0.5 * velocity[index] + curvature * (own[index] - target)
            own[index] -= 0.1 * DECAY**step * velocity[index]
        sync, done = step // method.period, step % method.period + 1
        part = np.array_split(np.arange(6), method.fragments)[sync % method.fragments]
        if done == method.period - method.delay:
            mean = own[members(sync)].mean(0)[part]
        if done == method.period:
            if method.outer:
                gradient = shared[part] - mean
                outer_velocity[part] = OUTER_MOMENTUM * outer_velocity[part] + gradient
                shared[part] -= OUTER_RATE * (gradient + OUTER_MOMENTUM * outer_velocity[part])
            else:
                shared[part] = mean
            own[:, part] = method.alpha * own[:, part] + (1 - method.alpha) * shared[part]
            if 2 not in members(sync + 1):
                own[2], velocity[2] = own[0], velocity[0]
    return torch.from_numpy(shared), torch.from_numpy(own[0])


class Trainer:
    def __init__(self, manager, method, index=0, life=0, **options):
        self.index = index
        self.model = model = network(life)
        self.inner = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.inner, DECAY)
        manager.register(model=model, inner=self.inner, scheduler=self.scheduler)
        if not method.outer:
            self.syncs = stayline.LocalSGD(manager, model, self.inner, method.period)
            return
        fragments = list(model) if method.fragments > 1 else [model]
        outer = [
            torch.optim.SGD(f.parameters(), OUTER_RATE, momentum=OUTER_MOMENTUM, nesterov=True)
            for f in fragments
        ]
        options |= {"fragment_sync_delay": method.delay, "fragment_update_alpha": method.alpha}
        every = method.period * method.fragments
        self.syncs = stayline.DiLoCo(manager, fragments, self.inner, outer, every, **options)

    def learn(self):
        curvature, target = (
            torch.from_numpy(part).to(DEVICE) for part in problem(self.index, self.syncs.step)
        )
        self.inner.zero_grad()
        flat = nn.utils.parameters_to_vector(self.model.parameters())
        (curvature * (flat - target).square() / 2).sum().backward()
        self.inner.step()
        self.scheduler.step()

    def train(self, until=STEPS, before_step=lambda _: None):
        with self.syncs:
            while self.syncs.step < until:
                before_step(self.syncs.step)
                self.learn()
        return self.result()

    def result(self):
        if isinstance(self.syncs, stayline.LocalSGD):
            return weights(self.model), weights(self.model)
        with self.syncs.global_weights():
            shared = weights(self.model)
        return shared, weights(self.model)


def check(results, method, members):
    shared, own = by_the_papers(method, members)
    assert_identical([result[0] for result in results])
    assert_near(results[0][0], shared)
    assert_near(results[0][1], own)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_undisturbed_training_follows_the_papers(job, method):
    results = job.run(lambda replica: Trainer(replica.manager, method, replica.index).train())
    check(results, method, lambda _: [0, 1, 2])


# The victim dies in the third period, and asks to join in the fourth. With three fragments it thus
# joins between the first's sync and the second's.
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_death_loses_only_its_own_work_and_the_joiner_catches_up(job, method):
    together = threading.Barrier(3, timeout=PATIENCE)

    def script(replica):
        def before_step(number):
            if number == 9:
                together.wait()
                replica.may_die(number)
                eventually(replica.manager._loop.core.error)

        after_each_sync(replica.manager, replica.may_admit)
        trainer = Trainer(replica.manager, method, replica.index, replica.life)
        return *trainer.train(before_step=before_step), trainer.scheduler.last_epoch

    results = job.run(script, die_at=9, rejoin_at=3)
    assert [result[2] for result in results] == [STEPS] * 3
    check(results, method, lambda sync: [0, 1] if 2 <= sync <= 4 else [0, 1, 2])


def test_a_sync_that_fails_on_its_way_is_sent_again(job):
    """The victim dies after it has sent its part, and before the vote."""
    together = threading.Barrier(3, timeout=PATIENCE)

    def script(replica):
        def before_step(number):
            together.wait()
            replica.may_die(number)

        trainer = Trainer(replica.manager, Method(delay=2), replica.index)
        return trainer.train(4, before_step)[0]

    def mean_of_survivors(replica):
        return Trainer(replica.manager, Method(), replica.index).train(4)[0]

    found = job.run(script, die_at=3)
    job.options["job"] += "-again"
    assert_identical([*found, *job.run(mean_of_survivors, count=2)])


def test_quantised_syncs_stay_near_and_leave_all_with_the_same_bits(job):
    method = METHODS["streaming"]
    results = job.run(lambda r: Trainer(r.manager, method, r.index, should_quantize=True).train())
    assert_identical([shared for shared, _ in results])
    error = (results[0][0] - by_the_papers(method, lambda _: [0, 1, 2])[0]).abs().max()
    assert 1e-6 < error < 0.02


def test_a_slow_replica_is_awaited_beyond_the_timeout(job, monkeypatch):
    """A period seems to take an hour, and one replica is late by more than its peer's timeout."""
    hours = iter(range(0, 10**9, 3600))
    monkeypatch.setattr("stayline._local_sgd._syncs.monotonic", lambda: next(hours))
    timeout, reached = 3, {}

    def script(replica):
        def dawdle(number):
            if (replica.index, number) == (1, 6):
                eventually(lambda: time.monotonic() > reached.get((0, 7), math.inf) + timeout + 1)
            reached[replica.index, number] = time.monotonic()

        trainer = Trainer(replica.manager, Method(), replica.index)
        return trainer.train(before_step=dawdle)

    check(job.run(script, timeout=timeout), Method(), lambda _: [0, 1, 2])
    waits = [reached[0, number + 1] - reached[0, number] for number in range(6, 10)]
    assert max(waits) > timeout


def test_a_job_resumes_from_the_checkpoint_of_a_sync(job, tmp_path, monkeypatch):
    method = METHODS["streaming"]

    def run(life):
        monkeypatch.setenv("STAYLINE_RUN_ID", f"run-{life}")
        manager = job.manager(checkpoint_dir=tmp_path, checkpoint_steps=2)
        result = Trainer(manager, method, life=life).train(STEPS if life else 21)
        manager.shutdown(wait=False)
        return result

    run(0)
    assert_near(run(1), by_the_papers(method, lambda _: [0]))


def test_weights_that_are_loaded_late_and_evaluated_first_are_the_global_ones(manager):
    trainer = Trainer(manager, Method(), life=1)
    trainer.model.load_state_dict(network().state_dict())
    assert manager.evaluate(lambda batch: {"count": len(batch)}, range(3)) == {"count": 3}
    assert_near(trainer.train(), by_the_papers(Method(), lambda _: [0]))


def test_sync_ends_a_period_early(job):
    def script(replica):
        trainer = Trainer(replica.manager, Method(outer=False), replica.index)
        with trainer.syncs as syncs:
            trainer.learn()
            apart = weights(trainer.model)
            syncs.sync()
        return apart, weights(trainer.model)

    apart, together = zip(*job.run(script), strict=True)
    assert_identical(together)
    assert_near(together[0], torch.stack(apart).mean(0))


class Scheduled:
    """A loop whose iteration calls the methods that `body` names."""

    LAST = 24

    def __init__(self, manager, body):
        self.manager, self.body, self.model = manager, body.split(), network()
        self.inner = torch.optim.SGD(self.model.parameters(), 0.1)
        self.each_step = torch.optim.lr_scheduler.OneCycleLR(self.inner, 0.1, self.LAST)
        self.each_epoch = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
        manager.register(model=self.model, inner=self.inner)
        manager.register(each_step=self.each_step, each_epoch=self.each_epoch)
        self.syncs = stayline.LocalSGD(manager, self.model, self.inner, 4)
        # The schedules at each inner step that made an update.
        self.seen = {}

    def update(self):
        self.inner.zero_grad()
        nn.utils.parameters_to_vector(self.model.parameters()).square().sum().backward()
        with self.inner.register_step_pre_hook(self.note):
            self.inner.step()

    def note(self, *_):
        if next(self.model.parameters()).grad is not None:
            self.seen[self.syncs.step] = self.schedules()

    def schedule(self):
        self.each_step.step()

    def epoch(self):
        if self.syncs.step % 6 == 0:
            self.each_epoch.step()

    def sync(self):
        if self.syncs.step % 6 == 0:
            self.syncs.sync()

    def evaluate(self):
        if self.syncs.step % 6 == 5:
            self.manager.evaluate(lambda _: {}, range(1))

    def schedules(self):
        rate = self.inner.param_groups[0]["lr"]
        return self.each_step.last_epoch, self.each_epoch.last_epoch, rate

    def train(self, until=LAST, before_step=lambda _: None):
        with self.syncs:
            while self.syncs.step < until:
                before_step(self.syncs.step)
                for name in self.body:
                    getattr(self, name)()
        return self.seen | {"end": self.schedules()}


BODIES = [
    "update schedule epoch sync",
    "update sync schedule epoch",
    "update schedule sync epoch",
    "schedule update epoch sync",
    "sync schedule update epoch",
]
# Those at 4, 10, 16 and 22 are in the inner step, and the rest by hand.
SYNCS = [4, 6, 10, 12, 16, 18, 22, 24]
in_any_order = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def undisturbed(job, body):
    return Scheduled(job.manager(job=job.options["job"] + "-alone"), body).train()


def assert_on_schedule(found, expected, first):
    assert set(found) == {*range(first, Scheduled.LAST), "end"}
    assert found == {key: expected[key] for key in found}


@in_any_order
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("join_at", [10, 12])
def test_a_joiner_s_schedules_are_its_peers(job, body, join_at):
    def script(replica):
        after_each_sync(replica.manager, replica.may_admit)
        return Scheduled(replica.manager, body).train(before_step=replica.may_die)

    survivor, joiner = job.run(script, count=2, die_at=5, rejoin_at=SYNCS.index(join_at))
    assert survivor == undisturbed(job, body)
    assert_on_schedule(joiner, survivor, join_at)


def run_and_stop(job, folder, body, until, monkeypatch, **options):
    """Leaves the checkpoint of the last sync up to step `until`."""
    monkeypatch.setenv("STAYLINE_RUN_ID", f"run-{len(job._managers)}")
    # It saves no earlier one, for a checkpoint is left out while the one before is being written.
    earlier_syncs = sum(step <= until for step in SYNCS) - 1
    manager = job.manager(checkpoint_dir=folder, checkpoint_steps=earlier_syncs)
    found = Scheduled(manager, body).train(until, **options)
    manager.shutdown(wait=False)
    return found


@in_any_order
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("last_sync", [10, 12])
def test_a_resumed_job_keeps_its_schedules(job, tmp_path, monkeypatch, body, last_sync):
    run_and_stop(job, tmp_path, body, last_sync + 1, monkeypatch)
    found = run_and_stop(job, tmp_path, body, Scheduled.LAST, monkeypatch)
    assert_on_schedule(found, undisturbed(job, body), last_sync)


@in_any_order
@pytest.mark.parametrize(("body", "last_sync"), [(BODIES[3], 10), (BODIES[1], 12)])
def test_a_joiner_copies_one_that_has_just_resumed(job, tmp_path, monkeypatch, body, last_sync):
    def script(replica):
        return Scheduled(replica.manager, body).train()

    run_and_stop(job, tmp_path, body, last_sync + 1, monkeypatch)
    monkeypatch.setenv("STAYLINE_RUN_ID", "together")
    folders = [tmp_path, None]
    manager = job.manager
    monkeypatch.setattr(
        job, "manager", lambda *a, **k: manager(*a, **k, checkpoint_dir=folders.pop())
    )
    results = job.run(script, count=2, min_replica_size=2)
    monkeypatch.undo()
    expected = undisturbed(job, body)
    for found in results:
        assert_on_schedule(found, expected, last_sync)


@in_any_order
@pytest.mark.parametrize("body", [BODIES[0], BODIES[3]])
def test_a_job_resumes_with_a_scheduler_at_its_end(job, tmp_path, monkeypatch, body):
    first = run_and_stop(job, tmp_path, body, Scheduled.LAST, monkeypatch)
    again = run_and_stop(job, tmp_path, body, Scheduled.LAST, monkeypatch)
    assert again == {"end": first["end"]}


@in_any_order
@pytest.mark.parametrize("body", ["update schedule", "schedule update"])
def test_a_job_resumes_from_a_sync_that_it_does_not_come_to_again(job, tmp_path, monkeypatch, body):
    trainer = Scheduled(job.manager(checkpoint_dir=tmp_path, checkpoint_steps=1), body)
    trainer.train(6)
    trainer.syncs.sync()
    trainer.manager.shutdown(wait=False)
    found = run_and_stop(job, tmp_path, body, Scheduled.LAST, monkeypatch)
    assert_on_schedule(found, undisturbed(job, body), 6)


@in_any_order
@pytest.mark.parametrize("body", [BODIES[0], BODIES[1], "schedule update evaluate epoch sync"])
@pytest.mark.parametrize("taken_at", [10, 12])
@pytest.mark.parametrize("healed_at", [4, 5, 6])
def test_a_replica_that_heals_while_it_runs_keeps_the_schedules(job, body, taken_at, healed_at):
    """The first call for a quorum from step `healed_at` on brings another replica's state."""

    def intercept(trainer, when, act):
        def start(*arguments):
            info = real(*arguments)
            if trainer.syncs.step >= when and not done:
                done.append(act([p for p in trainer.manager._replica.registry if p.name != OWN]))
            return info

        loop, done = trainer.manager._loop, []
        real, loop.start = loop.start, start

    def take(pieces):
        state.extend(copy.deepcopy(piece.state_dict()) for piece in pieces)

    def heal(pieces):
        for piece, saved in zip(pieces, state, strict=True):
            piece.load_state_dict(saved)

    state = []
    source, behind = (Scheduled(job.manager(job=job.options["job"] + n), body) for n in "ab")
    intercept(source, taken_at, take)
    intercept(behind, healed_at, heal)
    expected, found = source.train(), behind.train()
    assert not set(found) & set(range(6, taken_at))
    found = {key: seen for key, seen in found.items() if key not in range(6)}
    assert_on_schedule(found, expected, min(set(found) - {"end"}))


def test_a_replica_with_other_settings_is_refused(job):
    first = Trainer(job.manager(), Method())
    with first.syncs, pytest.raises(stayline.RanksDisagreeError, match="every 5 steps"):
        Trainer(job.manager(replica_id="other"), Method(period=5)).train()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sync_every": 0}, "positive multiple of the 3 fragments"),
        ({"sync_every": 7}, "positive multiple of the 3 fragments"),
        ({"fragment_sync_delay": 2}, "from 0 to 1, for a fragment has to arrive"),
        ({"fragment_update_alpha": 1.5}, "it must be from 0 to 1"),
        ({"model_fragments": []}, "is empty"),
        ({"model_fragments": [nn.Linear(1, 1)]}, "would never be synced"),
        ({"outer_optimizer": []}, "0 outer optimizers for 3 fragments"),
        ({"outer_optimizer": torch.optim.SGD([torch.zeros(1)])}, "lacks some parameters"),
    ],
)
def test_bad_arguments_are_named(manager, options, complaint):
    model = network()
    inner, outer = (torch.optim.SGD(model.parameters()) for _ in range(2))
    good = {"model_fragments": list(model), "outer_optimizer": outer, "sync_every": 6}
    with pytest.raises(stayline.BadArgumentError, match=complaint):
        stayline.DiLoCo(manager, inner_optimizer=inner, **good | options)


def test_what_would_not_heal_is_named(job):
    def train(manager, **state):
        manager.register(**state)
        with stayline.LocalSGD(manager, model, inner, 1):
            model(torch.ones(1, dtype=torch.float64, device=DEVICE)).backward()
            inner.step()

    model = network()
    inner = torch.optim.AdamW(model.parameters())
    with pytest.raises(stayline.BadArgumentError, match="the model would not heal"):
        train(job.manager(job="no model"))
    with pytest.raises(stayline.BadArgumentError, match="the optimizer would not heal"):
        train(job.manager(job="no optimizer"), model=model)
    with pytest.raises(stayline.BadArgumentError, match="cannot share a Manager"):
        train(job.manager(job="loader"), loader=stayline.DataLoader(range(3), global_batch=1))
