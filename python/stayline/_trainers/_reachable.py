"""Finds changes that no Accumulator has taken, in the program's own objects, and undoes them."""

import copy
import operator
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LIBRARIES = (sys.stdlib_module_names - {"argparse", "types"}) | {
    *("accelerate", "datasets", "lightning", "lightning_fabric", "numpy", "pytorch_lightning"),
    *("rich", "stayline", "tokenizers", "torch", "torchmetrics", "tqdm", "transformers"),
}
_CONTAINERS = (dict, list, set, deque)
_DEEPEST = 8
# The items of a larger container are not looked into, and a larger array is taken for data.
_MOST_ITEMS = 10_000
_MOST_ELEMENTS = 2**22


def _is_the_program_s(thing: object) -> bool:
    if isinstance(thing, nn.Module) and next(thing.parameters(), None) is not None:
        return False
    package = type(thing).__module__.partition(".")[0]
    is_holder = type(thing) in (nn.ModuleDict, nn.ModuleList)
    has_attributes = type(getattr(thing, "__dict__", None)) is dict
    return has_attributes and (is_holder or package == "__main__" or package not in _LIBRARIES)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Reachable:
    """The containers and arrays that the attributes of `owners` lead to, as they are now."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._seen: set[int] = set()
        self._containers: list[tuple[str, Any, Any]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        for owner in owners:
            self._visit(type(owner).__name__, vars(owner), 0)

    def changed(self) -> str | None:
        """The name of something that has."""
        for name, now, old in self._containers:
            if len(now) != len(old) or not all(map(operator.is_, _items(now), _items(old))):
                keys = (k for k in now if now[k] is not old.get(k)) if isinstance(now, dict) else ()
                return ".".join([name, *map(str, list(keys)[:1])])
        return next((name for name, now, old in self._arrays if not _same(now, old)), None)

    def restore(self) -> None:
        for _, now, old in self._containers:
            now.clear()
            (now.update if isinstance(now, dict | set) else now.extend)(old)
        with torch.no_grad():
            for _, now, old in self._arrays:
                if not _same(now, old):
                    now[...] = old

    def _visit(self, name: str, thing: Any, depth: int) -> None:
        if id(thing) in self._seen or depth > _DEEPEST or isinstance(thing, nn.Parameter):
            return
        self._seen.add(id(thing))
        if isinstance(thing, np.ndarray):
            if thing.size <= _MOST_ELEMENTS:
                self._arrays.append((name, thing, thing.copy()))
        elif type(thing) is Tensor:
            if thing.layout is torch.strided and thing.numel() <= _MOST_ELEMENTS:
                self._arrays.append((name, thing, thing.detach().clone()))
        elif isinstance(thing, (*_CONTAINERS, tuple)):
            if not isinstance(thing, tuple):
                shallow: Any = dict if isinstance(thing, dict) else copy.copy
                self._containers.append((name, thing, shallow(thing)))
            if len(thing) <= _MOST_ITEMS:
                for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
                    self._visit(f"{name}.{key}", item, depth + 1)
        elif _is_the_program_s(thing):
            self._visit(name, vars(thing), depth + 1)


def _same(now: Any, old: Any) -> bool:
    if isinstance(now, Tensor):
        return now.shape == old.shape and bool(((now == old) | (now != now) & (old != old)).all())
    return bool(now.tobytes() == old.tobytes())
