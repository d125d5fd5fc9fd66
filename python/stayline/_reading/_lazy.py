"""Tensors that stay in their file until they are needed, so that one at a time can be in memory."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stayline._tensors._tree import Spec

SEQUENCES = (list, tuple, deque)
# A part of a tensor, with a slice for each dimension.
Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Tensors that are tied are one such object."""

    dtype: torch.dtype
    shape: torch.Size
    # Gives a new one on the host each time.
    read: Callable[[], Tensor]
    # It was NumPy's.
    is_array: bool = False
    # As it was saved, or as its first part was.
    spec: Spec | None = None
    # If it was a DTensor: how that was spread, and what reads only the parts that a box needs.
    placements: list[list[Any]] | None = None
    read_box: Callable[[Box], Tensor] | None = None

    def load(self) -> object:
        return self.read().numpy() if self.is_array else self.read()

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def with_items(container: Any, items: Any) -> Any:
    """A container of the same kind, which keeps a state_dict's `_metadata` or a deque's limit.
    `items` is a dict for a dict."""
    if isinstance(container, tuple):
        return type(container)(items)
    result = copy.copy(container)
    result.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            result[key] = item
    else:
        result.extend(items)
    return result


def map_leaves(function: Callable[[Any], object], value: Any) -> Any:
    if isinstance(value, dict):
        return with_items(value, {key: map_leaves(function, item) for key, item in value.items()})
    if isinstance(value, SEQUENCES):
        return with_items(value, [map_leaves(function, item) for item in value])
    return function(value)


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each with its keys and positions, joined by dots."""
    if isinstance(value, (dict, *SEQUENCES)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, str(key)))
    else:
        yield ".".join(path), value


def replace_tensors(value: Any, replace: Callable[[LazyTensor], object]) -> Any:
    """Those that are tied stay so."""
    lazy = dict.fromkeys(leaf for _, leaf in leaves(value) if isinstance(leaf, LazyTensor))
    new = {tensor: replace(tensor) for tensor in lazy}
    return map_leaves(lambda leaf: new[leaf] if isinstance(leaf, LazyTensor) else leaf, value)
