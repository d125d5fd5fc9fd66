"""Puts a trainer's model under HSDP, and keeps the trainer's own checkpoints whole."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stayline._tensors._dtensors import is_dtensor
from stayline._tensors._optimizers import parameters_of
from stayline._trainers._job import Job
from stayline.ddp import DistributedDataParallel
from stayline.hsdp import hybrid_shard


def parallelize(job: Job, model: nn.Module) -> nn.Module:
    """Returns what is to be called. With shards, the parameters are others afterwards."""
    if not job.is_sharded:
        return DistributedDataParallel(job.manager, model)
    return hybrid_shard(job.manager, model, _layers(model), device=job.device.type)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, which in a transformer are its blocks."""
    for child in module.children():
        if not isinstance(child, nn.ModuleList):
            yield from _layers(child)
            continue
        for member in child:
            can_run = type(member).forward is not nn.Module.forward
            if can_run and next(member.parameters(), None) is not None:
                yield member


def whole(state: Any) -> Any:
    """With each DTensor gathered on the host. All shards must call it."""
    if isinstance(state, Tensor):
        return state.full_tensor().cpu() if is_dtensor(state) else state
    if isinstance(state, dict):
        gathered = state.copy()
        gathered.update({key: whole(value) for key, value in state.items()})
        return gathered
    return list(map(whole, state)) if type(state) is list else state


@contextlib.contextmanager
def gathered(job: Job | None, things: Iterable[Any]) -> Iterator[None]:
    """In here their state_dicts are whole, and one shard can ask for those alone."""
    things = list(things) if job is not None and job.is_sharded else []
    for thing in things:
        state = whole(thing.state_dict())
        vars(thing)["state_dict"] = lambda *_, state=state, **__: state.copy()
    try:
        yield
    finally:
        for thing in things:
            del vars(thing)["state_dict"]


def load_whole_tensors(model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    """From now on each shard takes its piece of those that load_state_dict is given."""
    model.register_load_state_dict_pre_hook(_cut_weights)
    for optimizer in optimizers:
        optimizer.register_load_state_dict_pre_hook(_cut_optimizer_state)


def _piece_for(parameter: Tensor, value: Any) -> Any:
    from torch.distributed.tensor import distribute_tensor

    is_whole = isinstance(value, Tensor) and not is_dtensor(value)
    if not (is_dtensor(parameter) and is_whole and value.shape == parameter.shape):
        return value
    mesh = parameter.device_mesh
    value = value.to(mesh.device_type)
    return distribute_tensor(value, mesh, parameter.placements, src_data_rank=None)


def _cut_weights(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (key := prefix + name) in state:
            state[key] = _piece_for(parameter, state[key])


def _cut_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    owners = dict(zip(numbers, parameters_of(optimizer), strict=False))
    saved["state"] = {
        number: {key: _piece_for(owners[number], value) for key, value in state.items()}
        for number, state in saved["state"].items()
    }
