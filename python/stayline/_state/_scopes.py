"""Where modules, optimizers and schedulers keep their attributes, as scopes of _attributes.py.

That is the object itself, a module's buffers, and the helpers that the object holds: generators,
records of plain data such as a configuration, and the variables of a schedule's function.
"""

import enum
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from stayline._state._attributes import Scope, is_data

_OF_ALL_MODULES = frozenset(vars(nn.Module()))
# What a GradScaler lends an optimizer for one step is among these.
_OF_ALL_OPTIMIZERS = frozenset({"state", "param_groups", "defaults", "grad_scale", "found_inf"})
# The parameters from which weight_norm, spectral_norm and prune compute an attribute.
_SOURCES = ("_g", "_orig")
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# Their objects are no records, apart from SimpleNamespace and argparse's Namespace.
_LIBRARIES = (sys.stdlib_module_names | {"torch", "numpy", "stayline"}) - {"types", "argparse"}
_DEEPEST = 4
_MOST_ITEMS = 64


class _Accessors:
    """Attributes that are in no dict."""

    def __init__(self, **pairs: tuple[Callable[[], object], Callable[[Any], object]]) -> None:
        self._pairs = pairs

    def items(self) -> list[tuple[str, object]]:
        return [(key, read()) for key, (read, _) in self._pairs.items()]

    def __setitem__(self, key: str, value: object) -> None:
        if key in self._pairs:
            self._pairs[key][1](value)


def _attribute(owner: object, key: str) -> tuple[Callable[[], object], Callable[[Any], object]]:
    return functools.partial(getattr, owner, key), functools.partial(setattr, owner, key)


def is_wrapper(thing: object) -> bool:
    """Ours and torch.compile's keep nothing of the program's."""
    return type(thing).__module__.startswith(("stayline.", "torch._dynamo."))


def is_metric(module: nn.Module) -> bool:
    """One of torchmetrics, which counts what its own replica has seen."""
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(module).mro())


def is_scripted(module: nn.Module) -> bool:
    """TorchScript keeps a module's attributes in C++, and takes no hooks."""
    return not isinstance(module._buffers, dict)


def submodules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Under the names that they have without torch.compile."""
    for path, module in root.named_modules():
        if not is_wrapper(module):
            yield ".".join(part for part in path.split(".") if part != "_orig_mod"), module


class Scopes:
    """Collects them. An object that is reached twice keeps its first name."""

    def __init__(self, borrowed: set[int]) -> None:
        self.found: list[Scope] = []
        self._borrowed = borrowed
        self._seen: set[int] = set()

    def add_modules(self, name: str, root: nn.Module) -> None:
        first = len(self.found)
        for path, module in submodules(root):
            self.add_module(f"{name}.{path}" if path else name, module)
        for scope in self.found[first:]:
            scope.model = root

    def add_module(self, name: str, module: nn.Module) -> None:
        if not self._is_new(module):
            return
        none: frozenset[str] = frozenset()
        self.found.append(
            Scope(f"{name} buffers", module._buffers, none, self._borrowed, module, True)
        )
        if is_scripted(module):
            return
        computed = {
            key.removesuffix(suffix)
            for key in module._parameters
            for suffix in _SOURCES
            if key.endswith(suffix)
        }
        self._add(name, vars(module), _OF_ALL_MODULES | computed, module)

    def add_updater(self, name: str, thing: object) -> None:
        """An optimizer or a scheduler."""
        if self._is_new(thing):
            hooks = {key for key in vars(thing) if key.startswith("_optimizer_")}
            is_optimizer = isinstance(thing, torch.optim.Optimizer)
            ignored = _OF_ALL_OPTIMIZERS | hooks | {"step"} if is_optimizer else frozenset()
            self._add(name, vars(thing), ignored, None)

    def _is_new(self, thing: object) -> bool:
        new = id(thing) not in self._seen
        self._seen.add(id(thing))
        return new

    def _add(
        self,
        name: str,
        values: Any,
        ignored: frozenset[str],
        module: nn.Module | None,
        depth: int = 0,
    ) -> None:
        self.found.append(scope := Scope(name, values, ignored, self._borrowed, module))
        for key, value in list(scope.read().items()):
            if key not in ignored:
                self._add_helpers(f"{name}.{key}", value, module, depth + 1)

    def _add_helpers(self, name: str, value: Any, module: nn.Module | None, depth: int) -> None:
        if depth > _DEEPEST:
            return
        for key, item in _parts(value, of_schedule=module is None):
            self._add_helpers(f"{name}[{key}]", item, module, depth + 1)
        if (values := _values_of(value, of_schedule=module is None)) and self._is_new(value):
            self._add(name, values, frozenset(), module, depth)


def _parts(value: Any, of_schedule: bool) -> Iterable[tuple[object, object]]:
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        return value.items() if isinstance(value, dict) else enumerate(value)
    if of_schedule and isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if of_schedule and isinstance(value, functools.partial):
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    return []


def _values_of(value: Any, of_schedule: bool) -> Any:
    if isinstance(value, _GENERATORS):
        return _state_of(value)
    if isinstance(value, types.FunctionType):
        return _variables_of(value) if of_schedule else None
    return vars(value) if _is_record(value, _DEEPEST) else None


def _state_of(generator: Any) -> _Accessors | None:
    if isinstance(generator, torch.Generator):
        return _Accessors(
            state=(
                lambda: generator.get_state().numpy().tobytes(),
                lambda state: generator.set_state(torch.tensor(list(state), dtype=torch.uint8)),
            )
        )
    if isinstance(generator, random.Random):
        stateless = isinstance(generator, random.SystemRandom)
        return None if stateless else _Accessors(state=(generator.getstate, generator.setstate))
    if isinstance(generator, np.random.RandomState):
        return _Accessors(state=(lambda: _listed(generator.get_state(False)), generator.set_state))
    read, write = _attribute(generator.bit_generator, "state")
    return _Accessors(state=(lambda: _listed(read()), write))


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(item) for key, item in state.items()}
    return tuple(state.tolist()) if isinstance(state, np.ndarray) else state


def _variables_of(function: types.FunctionType) -> _Accessors:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    bound = {key: cell for key, cell in cells if _is_bound(cell)}
    return _Accessors(**{key: _attribute(cell, "cell_contents") for key, cell in bound.items()})


def _is_bound(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _is_record(value: object, depth: int) -> bool:
    """An object of the program's that holds only data. A trainer, a logger or a file is none."""
    package = type(value).__module__.partition(".")[0]
    if not depth or package in _LIBRARIES:
        return False
    if isinstance(value, nn.Module | torch.Tensor | torch.optim.Optimizer | enum.Enum | type):
        return False
    return type(getattr(value, "__dict__", None)) is dict and all(
        is_data(item)
        or isinstance(item, (*_GENERATORS, torch.device, enum.Enum, types.FunctionType))
        or _is_record(item, depth - 1)
        for item in vars(value).values()
    )
