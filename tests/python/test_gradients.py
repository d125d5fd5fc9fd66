"""Whatever a step does to make its gradients, they are those of one process on all its samples."""

import contextlib
import threading
from functools import partial

import pytest
import torch
from torch import nn

import stayline
from support import (
    DEVICE,
    PATIENCE,
    assert_identical,
    assert_near,
    loss_of,
    make_data,
    make_model,
    weights,
)

# An epoch has two steps of 7 samples, and one of a single sample, so that two replicas have none.
# In batches of 2, one replica's share of the 7 is cut and the others' are not.
DATA = make_data(15)
BATCHES = [slice(7), slice(7, 14), slice(14, 15)]
STEPS = 6
cuts = pytest.mark.parametrize("micro_batch", [None, 2, 1])


class Gan:
    """Each program below is a method, for one batch. `wrap` is the identity in one process."""

    def __init__(self, wrap=lambda model: model, seed=0):
        self.g = wrap(make_model(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 5), seed=seed))
        self.d = wrap(make_model(seed=seed))
        # Weight decay tells a gradient of zero from none.
        self.opt_g, self.opt_d = (
            torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
            for model in (self.g, self.d)
        )

    def loss_g(self, x):
        return -self.d(self.g(x)).tanh().mean()

    def loss_d(self, x):
        return self.d(self.g(x).detach()).tanh().mean() - self.d(x).tanh().mean()

    def penalty(self):
        return sum(p.square().sum() for p in self.g.parameters()) / 10

    def update(self):
        self.opt_g.step()
        self.opt_d.step()

    def result(self):
        return torch.cat([weights(self.g), weights(self.d)])


def no_sync(*models):
    stack = contextlib.ExitStack()
    for model in models:
        stack.enter_context(getattr(model, "no_sync", contextlib.nullcontext)())
    return stack


def set_to_none(gan):
    for parameter in gan.d.parameters():
        parameter.grad = None


def zero_data(gan):
    for parameter in gan.d.parameters():
        parameter.grad.data.zero_()


CLEARINGS = {
    "optimizer": lambda gan: gan.opt_d.zero_grad(),
    "module": lambda gan: gan.d.zero_grad(),
    "in_place": lambda gan: gan.opt_d.zero_grad(set_to_none=False),
    "none": set_to_none,
    "data": zero_data,
}


def one_pass(gan, x):
    gan.loss_g(x).backward()


def critic_cleared(gan, x, clear=CLEARINGS["optimizer"]):
    gan.loss_g(x).backward()
    clear(gan)
    gan.loss_d(x).backward()


def critic_left_cleared(gan, x):
    gan.loss_g(x).backward()
    gan.d.zero_grad()


def critic_left_zero(gan, x):
    gan.loss_g(x).backward()
    gan.d.zero_grad(set_to_none=False)


def critic_held(gan, x):
    with no_sync(gan.d):
        gan.loss_g(x).backward()
    gan.d.zero_grad()
    gan.loss_d(x).backward()


def chosen_inputs(gan, x):
    gan.loss_g(x).backward(inputs=list(gan.g.parameters()))
    gan.loss_d(x).backward()


def frozen_in_turn(gan, x):
    """It leaves the generator frozen, so later steps begin without it."""
    for trained, loss in (gan.g, gan.loss_g), (gan.d, gan.loss_d):
        for model in gan.g, gan.d:
            model.requires_grad_(model is trained)
        loss(x).backward()


def retained_graph(gan, x):
    scores = gan.d(gan.g(x))
    scores.square().mean().backward(retain_graph=True)
    scores.sin().mean().backward()


def gradient_penalty(gan, x):
    gan.loss_g(x).backward()
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(gan.d(x).sum(), x, create_graph=True)
    slope.square().sum(1).mean().backward()
    torch.autograd.grad(gan.loss_g(x), list(gan.g.parameters()))


def assigned_from_autograd(gan, x):
    gan.loss_g(x).backward()
    parameters = list(gan.d.parameters())
    for p, gradient in zip(parameters, torch.autograd.grad(gan.loss_d(x), parameters), strict=True):
        p.grad = gradient


def penalty_on_weights(gan, x):
    gan.loss_g(x).backward()
    gan.penalty().backward()


def clipped(gan, x):
    gan.loss_g(x).backward()
    nn.utils.clip_grad_norm_(gan.g.parameters(), 0.01)


def clamped_through_data(gan, x):
    gan.loss_g(x).backward()
    for parameter in gan.g.parameters():
        parameter.grad.data.clamp_(-0.01, 0.01)


def clipped_after_each_pass(gan, x):
    with no_sync(gan.d):
        clipped(gan, x)
    gan.d.zero_grad()
    gan.loss_d(x).backward()
    nn.utils.clip_grad_norm_(gan.d.parameters(), 0.01)


def each_batch(program):
    def whole_step(gan, batches):
        for batch in batches:
            program(gan, batch[1].to(DEVICE))

    return whole_step


def train(job, whole_step, micro_batch=None, **options):
    """Returns the weights, and how many tries have failed."""

    def script(replica):
        wrap = partial(stayline.DistributedDataParallel, replica.manager, bucket_cap_mb=1e-4)
        gan, failures = Gan(wrap, replica.life), 0
        loader = stayline.DataLoader(DATA, global_batch=7, micro_batch=micro_batch, shuffle=False)
        replica.manager.register(**vars(gan), loader=loader)
        for step in replica.steps(STEPS):
            with step:
                replica.may_die(step.number)
                whole_step(gan, loader)
            if step.committed:
                gan.update()
            failures += not step.committed
        return gan.result(), failures

    results, failures = zip(*job.run(script, **options), strict=True)
    assert_identical(results)
    return results[0], max(failures)


def alone(whole_step):
    gan = Gan()
    for number in range(STEPS):
        gan.g.zero_grad()
        gan.d.zero_grad()
        whole_step(gan, [DATA[BATCHES[number % 3]]])
        gan.update()
    return gan.result()


@cuts
@pytest.mark.parametrize(
    "program",
    [
        *(critic_cleared, critic_left_cleared, critic_left_zero, critic_held, chosen_inputs),
        *(frozen_in_turn, retained_graph, gradient_penalty, assigned_from_autograd),
        *(penalty_on_weights, clipped, clamped_through_data),
    ],
)
def test_what_a_program_does_with_a_batch(job, program, micro_batch):
    found, failures = train(job, each_batch(program), micro_batch)
    assert_near(found, alone(each_batch(program)))
    assert failures <= (micro_batch == 2)


@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize("clear", CLEARINGS.values(), ids=CLEARINGS)
def test_each_way_to_clear_gradients_with_a_joiner(job, clear, micro_batch):
    program = each_batch(partial(critic_cleared, clear=clear))
    found, _ = train(job, program, micro_batch, die_at=1, rejoin_at=3)
    assert_near(found, alone(program))


def test_several_passes_under_keep_steps(job):
    found, _ = train(job, each_batch(frozen_in_turn), keep_steps=True)
    assert_near(found, alone(each_batch(frozen_in_turn)))


def test_each_pass_ends_with_the_average(job):
    found, failures = train(job, each_batch(clipped_after_each_pass))
    assert_near(found, alone(each_batch(clipped_after_each_pass)))
    assert failures == 0


def zero_after_fetching(gan, batches, set_to_none=True):
    batches = iter(batches)
    batch = next(batches, None)
    gan.opt_g.zero_grad(set_to_none)
    while batch is not None:
        one_pass(gan, batch[1].to(DEVICE))
        batch = next(batches, None)
    nn.utils.clip_grad_norm_(gan.g.parameters(), 0.01)


def zero_in_place_after_fetching(gan, batches):
    zero_after_fetching(gan, batches, set_to_none=False)


def zero_before_each_batch(gan, batches):
    for batch in batches:
        gan.opt_g.zero_grad()
        one_pass(gan, batch[1].to(DEVICE))


def passes_around_the_loop(gan, batches):
    one_pass(gan, DATA[:4][1].to(DEVICE))
    for batch in batches:
        gan.d.zero_grad()
        gan.loss_d(batch[1].to(DEVICE)).backward()
    gan.penalty().backward()


def held_pass_before_the_loop(gan, batches):
    with no_sync(gan.g):
        gan.penalty().backward()
    each_batch(one_pass)(gan, batches)
    gan.d.zero_grad()


def two_loops(gan, batches):
    each_batch(one_pass)(gan, batches)
    gan.d.zero_grad()
    for batch in batches:
        gan.loss_d(batch[1].to(DEVICE)).backward()


@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize(
    "whole_step",
    [
        *(zero_after_fetching, zero_in_place_after_fetching, zero_before_each_batch),
        *(passes_around_the_loop, held_pass_before_the_loop, two_loops),
    ],
)
def test_what_a_program_does_around_its_batches(job, whole_step, micro_batch):
    found, failures = train(job, whole_step, micro_batch)
    assert_near(found, alone(whole_step))
    assert failures == 0


def test_only_some_batches_have_a_second_pass(job):
    def whole_step(gan, batches):
        for indices, x, _ in batches:
            one_pass(gan, x.to(DEVICE))
            if (chosen := indices == 9).any():
                (gan.d(x[chosen].to(DEVICE)).sum() / len(x)).backward()

    found, failures = train(job, whole_step)
    assert_near(found, alone(whole_step))
    assert failures == 1


def gradients_of(model):
    return [None if p.grad is None else p.grad.to_dense().cpu() for p in model.parameters()]


def one_step(job, body, build=make_model, count=3, steps=1, **sizes):
    """The gradients that body(step, model, loader or else the replica's index) leaves."""

    def script(replica):
        model = stayline.DistributedDataParallel(replica.manager, build())
        loader = stayline.DataLoader(DATA, shuffle=False, **sizes) if sizes else None
        replica.manager.register(model=model, loader=loader)
        for step in replica.steps(steps):
            with step:
                body(step, model, loader or replica.index)
        return gradients_of(model)

    first, *others = job.run(script, count, init_sync=False)
    for other in others:
        assert_near(other, first, within=0)
    return first


def plain_gradients(body, build=make_model):
    body(model := build())
    return gradients_of(model)


@pytest.mark.parametrize("bad", [6, 7], ids=["early", "last"])
@pytest.mark.parametrize("way", ["continue", "weigh", "zero_grad"])
def test_a_batch_that_is_dropped_is_no_part_of_the_mean(job, way, bad):
    def body(step, model, loader):
        for batch in loader:
            dropped = batch[0].item() == bad
            loss = loss_of(model, batch) * (torch.nan if dropped else 1)
            if dropped and way == "continue":
                continue
            if dropped and way == "weigh":
                step.weigh(0)
            loss.backward()
            if dropped and way == "zero_grad":
                model.zero_grad()

    others = DATA[[i for i in range(6, 12) if i != bad]]
    found = one_step(job, body, steps=2, global_batch=6, micro_batch=1)
    assert_near(found, plain_gradients(lambda model: loss_of(model, others).backward()))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("weighed", [True, False])
def test_zero_grad_discards_what_no_sync_has_accumulated(job, set_to_none, weighed):
    def body(step, model, index):
        if weighed:
            step.weigh(1)
        with model.no_sync():
            loss_of(model, DATA[index : index + 1]).backward()
            model.module[0].zero_grad(set_to_none)
            loss_of(model, DATA[index + 3 : index + 4]).backward()
            model.module[2].bias.grad = None
        model.module[2].weight.sum().backward()

    def plain(model):
        loss_of(model, DATA[:3]).backward()
        model[0].zero_grad(set_to_none)
        loss_of(model, DATA[3:6]).backward()
        model[2].bias.grad = None
        model[2].weight.sum().backward()

    assert_near(one_step(job, body), plain_gradients(plain))


def test_gradients_that_are_held_read_as_this_replica_s(job):
    def body(step, model, index):
        batch = DATA[index : index + 2]
        step.weigh(2)
        with model.no_sync():
            loss_of(model, batch).backward()
        assert_near(gradients_of(model), plain_gradients(lambda m: loss_of(m, batch).backward()))

    one_step(job, body)


def test_a_gradient_that_the_program_has_kept_outlives_zero_grad(job):
    def body(step, model, index):
        loss_of(model, DATA[index : index + 1]).backward()
        kept = [parameter.grad for parameter in model.parameters()]
        model.zero_grad()
        loss_of(model, DATA[5:7]).backward()
        expected = plain_gradients(lambda m: loss_of(m, DATA[:3]).backward())
        assert_near([gradient.cpu() for gradient in kept], expected)

    assert_near(one_step(job, body), plain_gradients(lambda m: loss_of(m, DATA[5:7]).backward()))


def test_a_compiled_model_accumulates_by_hand(job):
    def body(step, model, index):
        compiled = torch.compile(model, backend="aot_eager")
        with model.no_sync():
            loss_of(compiled, DATA[:2]).backward()
        loss_of(compiled, DATA[2:5]).backward()

    def plain(model):
        (loss_of(model, DATA[:2]) + loss_of(model, DATA[2:5])).backward()

    assert_near(one_step(job, body, count=1), plain_gradients(plain))


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, torch.float32)],
)
@pytest.mark.parametrize("sizes", [{}, {"global_batch": 15, "micro_batch": 1}])
def test_half_precision_gradients_add_up_in_float32(job, dtype, grad_dtype, sizes):
    def build():
        model = nn.Linear(1, 1, bias=False).to(DEVICE, dtype)
        nn.init.ones_(model.weight)
        model.weight.grad_dtype = grad_dtype or dtype
        return model

    def body(step, model, loader):
        # Each small term is lost if it is added to the first in half precision.
        for _ in loader if sizes else [None]:
            with model.no_sync():
                for term in [4096] + [1] * 32:
                    model(torch.full((1,), term, dtype=dtype, device=DEVICE)).backward()

    [found] = one_step(job, body, build, **sizes)
    assert (found.item(), found.dtype) == (4096 + 32, grad_dtype or dtype)


def test_optimizers_that_open_the_step_may_be_zeroed_inside_it(job):
    def script(replica):
        gan = Gan(partial(stayline.DistributedDataParallel, replica.manager))
        gan.opt_g, gan.opt_d = (
            stayline.Optimizer(replica.manager, o) for o in (gan.opt_g, gan.opt_d)
        )
        loader = stayline.DataLoader(DATA, global_batch=7, micro_batch=1, shuffle=False)
        replica.manager.register(**vars(gan), loader=loader)
        for number in range(STEPS):
            gan.opt_g.zero_grad()
            gan.opt_d.zero_grad()
            if number % 2:
                each_batch(critic_cleared)(gan, loader)
            else:
                two_loops(gan, loader)
                gan.opt_d.zero_grad()
                for batch in loader:
                    gan.loss_d(batch[1].to(DEVICE)).backward()
            gan.update()
            assert gan.opt_d.committed, replica.manager.errored()
        return gan.result()

    assert_near(job.run(script)[0], alone(each_batch(critic_cleared)))


def test_a_kept_step_with_no_sample_left_is_retried(job):
    opened = threading.Barrier(3, timeout=PATIENCE)

    def script(replica):
        gan = Gan(partial(stayline.DistributedDataParallel, replica.manager))
        loader = stayline.DataLoader(DATA, global_batch=7, shuffle=False)
        replica.manager.register(**vars(gan), loader=loader)
        for step in replica.steps(STEPS):
            with step:
                if step.number == 2 and len(step.members) == 3:
                    opened.wait()
                for batch in loader:
                    replica.may_die(step.number)
                    one_pass(gan, batch[1].to(DEVICE))
            if step.committed:
                gan.update()
        return gan.result()

    results = job.run(script, die_at=2, keep_steps=True)
    assert_identical(results)
    assert_near(results[0], alone(each_batch(one_pass)))


@cuts
def test_one_pass_takes_one_bucket_and_no_other_collective(job, micro_batch):
    def body(step, model, loader):
        record = model._replica.loop.core.flight_record
        before = len(record().splitlines())
        for batch in loader:
            loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        model._replica.gradients.before_vote()
        assert step.number == 0 or len(record().splitlines()) == before + 1

    one_step(job, body, steps=2, global_batch=7, micro_batch=micro_batch)


def clips_what_is_held(step, model, loader):
    for batch in loader:
        with model.no_sync():
            loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def clips_between_passes(step, model, loader):
    for batch in loader:
        for _ in range(2):
            loss_of(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def weighs_each_loss(step, model, loader):
    for batch in loader:
        for _ in range(2):
            step.weigh(5)
            loss_of(model, batch).backward()


def lists_its_batches(step, model, loader):
    for batch in list(loader):
        loss_of(model, batch).backward()


def leaves_a_loss_for_later(step, model, loader):
    later = 0
    for batch in loader:
        loss_of(model, batch).backward()
        later += loss_of(model, batch)
    later.backward()


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (clips_what_is_held, "after the step's last backward pass"),
        (clips_between_passes, "after the step's last backward pass"),
        (weighs_each_loss, "weigh once"),
        (lists_its_batches, "one at a time"),
        (leaves_a_loss_for_later, "one at a time"),
    ],
)
def test_what_would_depend_on_the_cut_is_refused(job, body, advice):
    with pytest.raises(stayline.BadArgumentError, match=advice):
        one_step(job, body, count=1, global_batch=4, micro_batch=2)


def test_a_pass_that_only_one_replica_runs_before_its_batches_is_refused(job):
    def body(step, model, loader):
        for batch in [DATA[:2]] * (step.rank == 0):
            loss_of(model, batch).backward()
        for batch in loader:
            loss_of(model, batch).backward()

    with pytest.raises(stayline.BadArgumentError, match="only some replicas ran a backward pass"):
        one_step(job, body, global_batch=6)


def test_clearing_an_average_on_one_replica_is_refused(job):
    def body(step, model, index):
        loss_of(model, DATA[:2]).backward()
        if index == 0:
            model.zero_grad()

    with pytest.raises(stayline.BadArgumentError, match="do it on all"):
        one_step(job, body)
