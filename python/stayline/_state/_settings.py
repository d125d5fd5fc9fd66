"""What makes a job this job, as text. A resume or a join is refused if a key that both sides have
differs, and the first line that does is quoted.

So each key holds one thing, and whatever a newer PyTorch may add has a key of its own. Nothing here
depends on the device, the host or the number of steps.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from stayline._state._scopes import submodules
from stayline._state._unlisted import hyperparameters_of
from stayline._tensors._dtensors import is_dtensor

# Arguments of schedulers that are usually worked out from the length of the run.
_LENGTH = re.compile(
    r"T_max|total|milestone|epoch|steps|iters|warmup|duration|length|max_(step|iter)"
)
_NO_SETTING = frozenset({"self", "optimizer", "verbose", "inplace"})
# A layer's arguments that the shape of its weight already gives, under the name of the tensor.
_SIZE = re.compile(
    r"(in|out|num)_(features|channels|embeddings)|kernel_size|embedding_dim|normalized_shape"
)

_Lines = Iterator[tuple[str, str]]


def settings_of(
    modules: Mapping[str, nn.Module],
    optimizers: Mapping[str, Optimizer],
    schedulers: Mapping[str, object],
    tensors: Mapping[str, Tensor],
    moved_on: bool,
) -> dict[str, str]:
    """With `moved_on` the program has loaded a checkpoint of its own, and the values that a
    schedule may change are left out."""
    lines = [(f"the tensor {name}", _shape(tensor)) for name, tensor in tensors.items()]
    for name, module in modules.items():
        lines += _of_module(name, module, moved_on)
    for name, optimizer in optimizers.items():
        lines += _of_optimizer(name, optimizer, moved_on)
    for name, scheduler in schedulers.items():
        lines += _of_scheduler(name, scheduler, moved_on)
    by_key: dict[str, list[str]] = defaultdict(list)
    for key, line in lines:
        by_key[key].append(line)
    return {key: "\n".join(some) for key, some in by_key.items()} | {
        "optimizers": _classes(optimizers),
        "schedulers": _classes(schedulers),
    }


def _classes(things: Mapping[str, object]) -> str:
    return "\n".join(type(thing).__name__ for thing in things.values()) or "none"


def _of_module(name: str, root: nn.Module, moved_on: bool) -> _Lines:
    for path, module in submodules(root):
        prefix = f"{path}." if path else ""
        # FSDP gives a module a subclass of its own.
        kind = type(module).__name__.removeprefix("FSDP")
        yield f"{name} modules", f"{path or name}: {kind}"
        for key, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{name} parameters", f"{prefix}{key}: {_shape(parameter)}"
        for key in getattr(type(module), "__constants__", ()):
            value = getattr(module, key, None)
            may_move = moved_on and isinstance(value, float)
            is_size = module._parameters.get("weight") is not None and _SIZE.fullmatch(key)
            wanted = key not in _NO_SETTING and not (may_move or is_size)
            if wanted and (text := _text(value)) is not None:
                yield f"{name} {kind}.{key}", f"{prefix}{key}: {text}"


def _of_optimizer(name: str, optimizer: Optimizer, moved_on: bool) -> _Lines:
    for key, value in hyperparameters_of(optimizer.defaults).items():
        # A group shares a tensor with the defaults, and a scheduler writes to it.
        if not isinstance(value, Tensor) and (text := _text(value)) is not None:
            yield f"{name} default {key}", f"{key}: {text}"
    for i, group in enumerate(optimizer.param_groups):
        yield f"{name} groups", f"group {i}: {len(group['params'])} parameters"
        values = {} if moved_on else hyperparameters_of(group)
        if "initial_lr" in values:
            values["lr"] = values.pop("initial_lr")
        for key, value in values.items():
            if (text := _text(value)) is not None:
                yield f"{name} {key}", f"group {i} {key}: {text}"


def _of_scheduler(name: str, scheduler: object, moved_on: bool) -> _Lines:
    """The arguments that it keeps under their own names. Only PyTorch's are known to keep them as
    they were given."""
    if moved_on and not type(scheduler).__module__.startswith("torch."):
        return
    for key in inspect.signature(type(scheduler).__init__).parameters:
        wanted = key in vars(scheduler) and key not in _NO_SETTING and not _LENGTH.search(key)
        if wanted and (text := _text(vars(scheduler)[key])) is not None:
            yield f"{name} {key}", f"{key}: {text}"


def _shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _text(value: object) -> str | None:
    """None for what is no plain value. A number reads the same in any type that holds it."""
    if isinstance(value, Tensor) and not is_dtensor(value) and value.numel() == 1:
        value = value.item()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, tuple | list):
        items = [_text(item) for item in value]
        return None if None in items else f"({', '.join(map(str, items))})"
    return repr(value) if value is None or isinstance(value, int | str) else None
