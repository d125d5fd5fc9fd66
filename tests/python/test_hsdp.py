"""Two replicas of two processes each, of which one is killed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stayline
from ranks import Ranks
from support import (
    DEVICE,
    PATIENCE,
    after_each_sync,
    assert_identical,
    assert_near,
    eventually,
    loss_of,
    make_data,
    make_model,
)

STEPS, DIE_AT, REJOIN_AT = 10, 3, 5
DATA = make_data(23)


@dataclass
class Shard:
    options: dict
    gate: Path
    index: int
    life: int = 0

    def manager(self, **options):
        if self.life:
            eventually(self.gate.exists)
        place = {"replica_id": f"replica-{self.index}", "rank": dist.get_rank(), "world_size": 2}
        manager = stayline.Manager(stayline.ProcessGroupGloo(), **self.options | place | options)
        if not self.life:
            # The first quorum waits for all that are connected.
            self.meet("connected")
        return manager

    def meet(self, place):
        self.gate.with_name(f"{place}-{self.index}").touch()
        eventually(self.gate.with_name(f"{place}-{1 - self.index}").exists)

    def may_die(self, number):
        if (self.index, self.life, dist.get_rank(), number) == (1, 0, 1, DIE_AT):
            os.kill(os.getpid(), signal.SIGKILL)

    def may_admit(self, manager):
        if self.index == 0 and manager.state_dict()["step"] == REJOIN_AT:
            self.gate.touch()
            manager.await_change(PATIENCE)


@pytest.fixture(scope="module")
def replicas():
    replicas = Ranks(2), Ranks(2)
    yield replicas
    for ranks in replicas:
        ranks.close()


@pytest.fixture
def run(job, replicas, tmp_path):
    """Gives the results of all four shards."""

    def run(script, *arguments):
        shards = [Shard(job.options, tmp_path / "gate", index) for index in range(2)]
        with ThreadPoolExecutor(1) as thread:
            survivor = thread.submit(replicas[0].run, script, shards[0], *arguments)
            # Either the victim's pipe closes, or its sibling is the first to tell.
            with pytest.raises((EOFError, AssertionError), match=r"^$|lost (rank|shard) 1"):
                replicas[1].run(script, shards[1], *arguments)
            shards[1].life = 1
            return replicas[1].run(script, shards[1], *arguments) + survivor.result()

    return run


def network(life=0):
    """Its rows do not divide evenly, and of the last layer one shard has nothing."""
    return make_model(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1), seed=life)


def whole(model):
    return torch.cat([t.full_tensor().flatten().cpu() for t in model.state_dict().values()])


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def update(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


def plain_pytorch(batches):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, DATA[batch]).backward()
        update(model, optimizer)
    return model


def with_a_loader(rank, shard, micro_batch, keep_steps=False):
    with shard.manager(keep_steps=keep_steps) as manager:
        model = network(shard.life)
        stayline.hybrid_shard(manager, model, [model[0]], device=DEVICE.type)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        loader = stayline.DataLoader(DATA, global_batch=11, micro_batch=micro_batch, shuffle=False)
        manager.register(model=model, optimizer=optimizer, loader=loader)
        sizes = []
        for step in manager.steps(STEPS):
            with step:
                for batch in loader:
                    loss = loss_of(model, batch)
                    if step.number == DIE_AT:
                        shard.meet("opened")
                    shard.may_die(step.number)
                    loss.backward()
            assert step.committed or shard.index == 1, step.reason
            if step.committed:
                update(model, optimizer)
                sizes.append(len(step.members))
                total = manager.evaluate(lambda b: {"sum": loss_of(model, b) * len(b[0])}, DATA, 9)
                shard.may_admit(manager)
    return whole(model), total["sum"], sizes


# An epoch is two steps of 11 samples and one of a single sample, so that most shards have none.
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_a_shard_dies_and_its_share_is_made_up(run, micro_batch):
    found, totals, sizes = zip(*run(with_a_loader, micro_batch), strict=True)
    assert sizes[-1] == [2, 2, 2, 1, 1, 1, 2, 2, 2, 2]
    assert_identical(found)
    model = plain_pytorch(([slice(11), slice(11, 22), slice(22, 23)] * 4)[:STEPS])
    assert_near(found[0], flat(model))
    assert totals == pytest.approx([loss_of(model, DATA[:]).item() * len(DATA)] * 4, abs=1e-11)


def test_the_shards_of_the_survivor_keep_their_step(run):
    found, _, _ = zip(*run(with_a_loader, 2, True), strict=True)
    assert_identical(found)
    epoch = [slice(11), slice(11, 22), slice(22, 23)]
    # The victim's share is the first six samples, which come again in the next step.
    disturbed = [slice(6, 11), [*range(6), *range(11, 16)], slice(16, 23)]
    assert_near(found[0], flat(plain_pytorch((epoch + disturbed + epoch * 2)[:STEPS])))


def with_weights_and_callbacks(rank, shard):
    with shard.manager() as manager:
        model = network(shard.life)
        mesh = init_device_mesh(DEVICE.type, (2,), mesh_dim_names=("shards",))
        for unit in model[0], model:
            fully_shard(unit, mesh=mesh)
        stayline.hybrid_shard(manager, model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)

        def save():
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            return state | {"gathered": whole(model)}

        def load(state):
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            assert torch.equal(whole(model), state["gathered"])

        manager.set_state_dict_fns(load, save)
        for step in manager.steps(STEPS):
            with step:
                share = step.split(len(DATA))
                parts = [share[:1], share[1:3]] if rank else [share[3:8], share[8:]]
                for last, part in enumerate(parts if share else []):
                    step.weigh(len(part))
                    model.set_requires_gradient_sync(bool(last))
                    loss_of(model, DATA[part.start : part.stop]).backward()
                    shard.may_die(step.number)
            if step.committed:
                update(model, optimizer)
                with torch.no_grad():
                    loss_of(model, DATA[:1])  # This leaves the root's parameters gathered.
                shard.may_admit(manager)
    return whole(model)


def test_shards_weigh_their_own_samples_and_callbacks_run_collectives(run):
    found = run(with_weights_and_callbacks)
    assert_identical(found)
    assert_near(found[0], flat(plain_pytorch([slice(None)] * STEPS)))


def in_the_style_of_torchtitan(rank, shard):
    manager = shard.manager()
    across = stayline.ManagedProcessGroup(manager)
    across.register("dp_replicate")
    model = network(shard.life)
    mesh = init_device_mesh(DEVICE.type, (2,))
    for unit in model[0], model:
        fully_shard(unit, mesh=mesh)
        unit.set_all_reduce_hook(lambda piece: dist.all_reduce(piece, dist.ReduceOp.AVG, across))
    inner = torch.optim.AdamW(model.parameters(), 0.05)
    get_state_dict(model, inner)  # It makes the optimizer's state by a step with no gradients.
    for state in inner.state.values():
        state["step"].zero_()
    manager.set_state_dict_fns(
        lambda state: set_state_dict(
            model, inner, model_state_dict=state[0], optim_state_dict=state[1]
        ),
        lambda: get_state_dict(model, inner),
    )
    optimizer = stayline.Optimizer(manager, inner)
    logged = {}
    with manager:
        while manager.current_step() < STEPS:
            optimizer.zero_grad()
            number = manager.current_step()
            loss = loss_of(model, DATA[10 * rank : 10 * rank + 10])
            shard.may_die(number)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            ones = functional.all_reduce(torch.tensor(1), "sum", across)
            greatest = functional.all_reduce(torch.tensor(shard.index + 0.5), "max", across)
            if optimizer.committed:
                logged[number] = int(ones), float(greatest)
                shard.may_admit(manager)
    return whole(model), logged


def test_the_way_that_torchtitan_uses_torchft(run):
    found, logs = zip(*run(in_the_style_of_torchtitan), strict=True)
    assert_identical(found)
    assert_near(found[0], flat(plain_pytorch([slice(20)] * STEPS)))
    assert [logs[-1][number] for number in (0, DIE_AT, STEPS - 1)] == [(2, 1.5), (1, 0.5), (2, 1.5)]


def under_diloco(rank, shard, sharded):
    with shard.manager() as manager:
        model = network(shard.life)
        for unit in [model[0], model] if sharded else []:
            fully_shard(unit, mesh=init_device_mesh(DEVICE.type, (2,)))
        inner = torch.optim.AdamW(model.parameters(), 0.05)
        outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.9, nesterov=True)
        manager.register(model=model, inner=inner)
        after_each_sync(manager, lambda: shard.may_admit(manager))
        with stayline.DiLoCo(manager, [model[0], model[2]], inner, outer, 2) as diloco:
            while diloco.step < STEPS:
                inner.zero_grad()
                first = 10 * shard.index + (5 * rank if sharded else 0)
                loss_of(model, DATA[first : first + (5 if sharded else 10)]).backward()
                shard.may_die(diloco.step)
                inner.step()
    with diloco.global_weights():
        return whole(model) if sharded else flat(model)


def test_diloco_is_the_same_over_shards_as_over_whole_models(run, job, tmp_path):
    found = run(under_diloco, True)
    job.options["job"] += "-whole"
    for gate in tmp_path.iterdir():
        gate.unlink()
    assert_identical(found)
    assert_near(found[0], run(under_diloco, False)[0])


def with_mistakes(rank, options):
    manager = stayline.Manager(stayline.ProcessGroupGloo(), **options | {"job": f"alone-{rank}"})
    with pytest.raises(TypeError, match="the Manager comes first"):
        stayline.hybrid_shard(network(), manager)
    with pytest.raises(stayline.BadArgumentError, match="2 ranks, and the replica 1 shards"):
        stayline.hybrid_shard(manager, network(), device=DEVICE.type)
    manager.shutdown(wait=False)


def test_mistakes_are_named(job, replicas):
    replicas[0].run(with_mistakes, job.options)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 4) for _ in range(4))

    def forward(self, batch, chosen=None):
        """Samples 0 and 1 have the first expert, 2 and 3 the next, and so on. None has the last."""
        indices, inputs = batch[0].tolist(), batch[1].to(DEVICE)
        choices = [index // 2 % 3 if chosen is None else chosen for index in indices]
        outputs = [self.experts[choice](x) for choice, x in zip(choices, inputs, strict=True)]
        return torch.stack(outputs)


def one_loss(model, batch):
    model(batch).square().mean().backward()


def two_losses(model, batch):
    one_loss(model, batch)
    model[0].experts[0].zero_grad()
    model[0].experts[2].zero_grad()
    model(batch).sin().mean().backward()


def cleared_while_fsdp_holds_them(model, batch):
    sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
    sync(False)
    one_loss(model, batch)
    sharded = getattr(model, "sharded", None) or list(model.parameters())
    for parameter in sharded[:2]:
        parameter.grad = None
    sync(True)
    model(batch).sin().mean().backward()


def with_experts(rank, shard, passes, micro_batch):
    with shard.manager() as manager:
        model = stayline.hybrid_shard(manager, make_model(Experts()), device=DEVICE.type)
        model.sharded = list(model.parameters())
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        loader = stayline.DataLoader(DATA, global_batch=11, micro_batch=micro_batch, shuffle=False)
        manager.register(model=model, optimizer=optimizer, loader=loader)
        for step in manager.steps(4):
            with step:
                for batch in loader:
                    passes(model, batch)
            if step.committed:
                update(model, optimizer)
    return whole(model)


@pytest.mark.parametrize("micro_batch", [None, 1])
@pytest.mark.parametrize("passes", [one_loss, two_losses, cleared_while_fsdp_holds_them])
def test_shards_and_batches_that_use_different_parameters(
    job, replicas, tmp_path, passes, micro_batch
):
    def run(index):
        shard = Shard(job.options, tmp_path / "gate", index)
        return replicas[index].run(with_experts, shard, passes, micro_batch)

    with ThreadPoolExecutor(2) as threads:
        found = [result for results in threads.map(run, range(2)) for result in results]
    assert_identical(found)
    # AdamW would decay an expert that got zeros in place of no gradient.
    optimizer = torch.optim.AdamW((model := make_model(Experts())).parameters(), 0.05)
    for batch in slice(11), slice(11, 22), slice(22, 23), slice(11):
        optimizer.zero_grad()
        passes(model, DATA[batch])
        update(model, optimizer)
    assert_near(found[0], flat(model), within=1e-10)


def with_gradients_that_fsdp_cannot_reduce(rank, options):
    with stayline.Manager(
        stayline.ProcessGroupGloo(), **options, rank=rank, world_size=2
    ) as manager:
        model = make_model(Experts())[0]
        stayline.hybrid_shard(manager, model, model.experts, device=DEVICE.type)
        manager.register(model=model)
        model.set_requires_gradient_sync(False)
        with pytest.raises(ValueError, match="FSDP still holds"), next(manager.steps()):
            model(DATA[:4]).sum().backward()
        model.set_requires_gradient_sync(True)
        with pytest.raises(ValueError, match=r"\(experts.0, experts.1\)"), next(manager.steps()):
            model(DATA[:1], rank).sum().backward()


def test_gradients_that_fsdp_cannot_reduce_are_refused(job, replicas):
    replicas[0].run(with_gradients_that_fsdp_cannot_reduce, job.options | {"replica_id": "one"})
