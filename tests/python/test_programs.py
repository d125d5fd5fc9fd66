"""Small training programs, drawn from a menu, end with the weights of one plain PyTorch process
whatever faults they meet. A failure names its seed: `Program.draw(seed)` is the program."""

import contextlib
import random
import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import stayline
from stayline._gradients._sums import Sums
from support import (
    DEVICE,
    assert_identical,
    assert_near,
    flip_a_bit,
    make_data,
    make_model,
    weights,
)

SEEDS = range(56)
STEPS = 8
HELD_OUT = make_data(7)


class Network(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.first, self.second, self.rare, self.never = (nn.Linear(5, 5) for _ in range(4))
        self.head = nn.Linear(5, 1)
        self.has_rare = program.rare_branch
        if program.tied:
            self.second.weight = self.first.weight
        self.first.bias.requires_grad_(not program.frozen)

    def forward(self, indices, inputs):
        hidden = self.second(self.first(inputs).tanh()).tanh()
        if self.has_rare and (rare := indices % 7 == 3).any():
            hidden = hidden + self.rare(inputs) * rare.unsqueeze(1)
        return self.head(hidden)


class Whole(nn.Sequential):
    def forward(self, batch):
        indices, inputs, targets = (part.to(DEVICE) for part in batch)
        return self[0](indices, inputs) - targets


# The backward passes over one batch. Each loss is a mean over its samples.


def one_loss(state, batch):
    state.model(batch).square().mean().backward()


def two_losses(state, batch):
    errors = state.model(batch)
    errors.square().mean().backward(retain_graph=True)
    errors.sin().mean().backward()


def head_cleared(state, batch):
    one_loss(state, batch)
    state.network.head.zero_grad()
    state.model(batch).tanh().mean().backward()


def head_frozen(state, batch):
    state.network.head.requires_grad_(False)
    one_loss(state, batch)
    state.network.head.requires_grad_(True)
    state.model(batch).cos().mean().backward(inputs=list(state.network.head.parameters()))


MENU = {
    "replicas": [2, 3, 3],
    # With these an epoch's last step has from one sample to a whole batch.
    "samples": [11, 15, 16, 21],
    "global_batch": [2, 5, 7],
    "accumulation": ["none", "micro_batch", "by_hand", "without_loader"],
    "passes": [one_loss, one_loss, two_losses, head_cleared, head_frozen],
    "clipping": ["none", "in_step", "after_vote"],
    "optimizers": ["sgd", "adamw", "both"],
    "scheduler": ["none", "step", "cosine"],
    "tied": [False, True],
    "frozen": [False, True],
    "rare_branch": [False, True],
    "evaluation": [False, True],
    "zero_grad": [False, True],
    "bucket_cap_mb": [1e-5, 3e-4, 25],
}


class Program:
    """Has one choice from each line of the menu as an attribute."""

    @classmethod
    def draw(cls, seed):
        program, chance = cls(), random.Random(seed)
        vars(program).update({line: chance.choice(choices) for line, choices in MENU.items()})
        if program.accumulation in ("by_hand", "without_loader"):
            # By hand, zero_grad would also clear the earlier parts, as it does in one process.
            program.passes = chance.choice([one_loss, two_losses])
        return program

    def batch_of(self, number):
        starts = range(0, self.samples, self.global_batch)
        start = starts[number % len(starts)]
        return range(start, min(start + self.global_batch, self.samples))


class State:
    """All that a program changes, and its update."""

    def __init__(self, program, wrap=lambda model: model, seed=0):
        self.program = program
        self.network = Network(program)
        self.model = wrap(Whole(*make_model(self.network, seed=seed)))
        head = list(self.network.head.parameters())
        body = [p for p in self.model.parameters() if p not in set(head)]
        sgd, adamw = {"sgd": (body + head, []), "adamw": ([], body + head), "both": (body, head)}[
            program.optimizers
        ]
        self.optimizers = [torch.optim.SGD(sgd, 0.05, 0.9, weight_decay=0.1)] if sgd else []
        self.optimizers += [torch.optim.AdamW(adamw, 0.02, eps=1e-3)] if adamw else []
        schedulers = torch.optim.lr_scheduler
        self.schedulers = [
            schedulers.StepLR(optimizer, 3, 0.5)
            if program.scheduler == "step"
            else schedulers.CosineAnnealingLR(optimizer, STEPS)
            for optimizer in self.optimizers
            if program.scheduler != "none"
        ]
        self.scores = []

    def clip(self, when):
        if self.program.clipping == when:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    def measure(self, batch):
        return {"error": self.model(batch).square().sum()}

    def update(self):
        self.clip("after_vote")
        for part in self.optimizers + self.schedulers:
            part.step()


def oracle(program):
    """The weights, and the last evaluation."""
    state, data = State(program), make_data(program.samples)
    for number in range(STEPS):
        state.model.zero_grad()
        program.passes(state, data[list(program.batch_of(number))])
        state.clip("in_step")
        state.update()
    return weights(state.model), state.measure(HELD_OUT[:])["error"].item()


@dataclass
class Scene:
    """What a fault can get at."""

    replica: object
    state: State
    step: stayline.Step


class Fault:
    """Strikes the last replica once, in step `at`. A kind overrides one of the three moments, and
    is listed in FAULTS. `options` go to Job.run."""

    least_replicas = 2

    def __init__(self, at):
        self.at = at
        self.options = {}
        self.fired = threading.Event()

    def before_backward(self, scene):
        """Inside the step. Also on a replica with an empty share."""

    def before_vote(self, scene):
        """Inside the step, when the gradients are the average."""

    def after_update(self, scene):
        """Between steps."""

    def strikes(self, scene):
        """True only once."""
        is_victim = scene.replica.index == scene.state.program.replicas - 1
        if not is_victim or scene.step.number != self.at or self.fired.is_set():
            return False
        self.fired.set()
        return True

    def check(self, histories):
        """Asserts that it had its effect. Each history has the steps that a replica has tried."""
        assert any(step.number == self.at and not step.committed for step in histories[0])


class Death(Fault):
    def __init__(self, at):
        super().__init__(at)
        self.options = {"die_at": at}

    def before_backward(self, scene):
        if self.strikes(scene):
            scene.replica.may_die(self.at)

    def check(self, histories):
        assert any(len(step.members) < len(histories[0][0].members) for step in histories[0])


class DeathAndRejoin(Death):
    def __init__(self, at):
        super().__init__(at)
        self.options["rejoin_at"] = at + 2
        # With no earlier heal to go by, a joiner sits out its first step however slow steps are.
        self.options["init_sync"] = False

    def check(self, histories):
        super().check(histories)
        joined = histories[-1]
        assert (joined[0].healed, joined[0].contributes) == (True, False)
        assert joined[-1].contributes


class DeathBeforeTheVote(DeathAndRejoin):
    before_backward, before_vote = Fault.before_backward, Death.before_backward


class Veto(Fault):
    def before_backward(self, scene):
        if self.strikes(scene):
            scene.step.veto("a test")


class LateVeto(Fault):
    before_vote = Veto.before_backward


class NotFinite(Fault):
    """In the first step from `at` on in which the victim has samples."""

    def before_backward(self, scene):
        if scene.replica.index == scene.state.program.replicas - 1 and not self.fired.is_set():
            self.at = max(self.at, scene.step.number)
            self.hook = scene.state.network.first.weight.register_hook(
                lambda gradient: gradient * torch.nan if self.strikes(scene) else None
            )

    def before_vote(self, scene):
        if scene.replica.index == scene.state.program.replicas - 1:
            self.hook.remove()

    def check(self, histories):
        assert any(isinstance(step.reason, stayline.NonFiniteError) for step in histories[0])


class FlippedBit(Fault):
    least_replicas = 3

    def after_update(self, scene):
        if self.strikes(scene):
            flip_a_bit(scene.state.network.head.weight)

    def check(self, histories):
        assert any(isinstance(step.reason, stayline.CorruptError) for step in histories[0])


FAULTS = [Death, DeathAndRejoin, DeathBeforeTheVote, Veto, LateVeto, NotFinite, FlippedBit]


def in_parts(state, step, batch):
    """Accumulates by hand, over a first sample and the rest."""
    size = len(batch[0])
    parts = [part for part in (slice(0, 1), slice(1, size)) if part.start < size]
    for part in parts:
        with contextlib.nullcontext() if part is parts[-1] else state.model.no_sync():
            step.weigh(part.stop - part.start)
            state.program.passes(state, [column[part] for column in batch])


def train(program, fault, replica):
    manager, data = replica.manager, make_data(program.samples)

    def wrap(model):
        return stayline.DistributedDataParallel(manager, model, bucket_cap_mb=program.bucket_cap_mb)

    state, loader, history = State(program, wrap, seed=replica.life), None, []
    if program.accumulation != "without_loader":
        micro_batch = 2 if program.accumulation == "micro_batch" else None
        loader = stayline.DataLoader(
            data, global_batch=program.global_batch, micro_batch=micro_batch, shuffle=False
        )
    manager.register(model=state.model, loader=loader, scores=state.scores)
    manager.register(optimizers=state.optimizers, schedulers=state.schedulers)
    for step in replica.steps(STEPS):
        scene = Scene(replica, state, step)
        history.append(step)
        with step:
            fault.before_backward(scene)
            for optimizer in state.optimizers if program.zero_grad else []:
                optimizer.zero_grad()
            samples = program.batch_of(step.number)
            share = [samples[i] for i in step.split(len(samples))]
            for batch in loader or [data[share]] * bool(share):
                if program.accumulation in ("by_hand", "without_loader"):
                    in_parts(state, step, batch)
                else:
                    program.passes(state, batch)
            state.clip("in_step")
            fault.before_vote(scene)
        if step.committed:
            state.update()
            fault.after_update(scene)
            if program.evaluation and step.number % 3 == 1:
                state.scores.append(float(manager.evaluate(state.measure, HELD_OUT, 2)["error"]))
    return weights(state.model), state.scores, history


def check_property(job, seed):
    program = Program.draw(seed)
    fault = FAULTS[seed % len(FAULTS)](at=random.Random(seed).randint(1, 3))
    program.replicas = max(program.replicas, fault.least_replicas)
    print(vars(program), type(fault).__name__, fault.at)
    results = job.run(lambda r: train(program, fault, r), program.replicas, **fault.options)
    found, scores, histories = zip(*results, strict=True)
    assert fault.fired.is_set()
    fault.check(histories)
    expected, score = oracle(program)
    assert_identical([*found, found[0]])
    assert_near(found[0], expected, within=1e-11)
    for own in scores if program.evaluation else []:
        assert (len(own), own[-1]) == (3, pytest.approx(score, abs=1e-10))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_ends_as_in_one_process(job, seed):
    check_property(job, seed)


def test_the_seeds_cover_the_menu():
    programs = [vars(Program.draw(seed)) for seed in SEEDS]
    for line, choices in MENU.items():
        assert {program[line] for program in programs} == set(choices)


def test_the_property_fails_if_shares_are_not_weighed(job, monkeypatch):
    weigh = Sums.weigh
    monkeypatch.setattr(Sums, "weigh", lambda sums, count, own: weigh(sums, 1, 1))
    uneven = (seed for seed in SEEDS if Program.draw(seed).global_batch > 2)
    with pytest.raises(AssertionError, match="not close"):
        check_property(job, next(uneven))
