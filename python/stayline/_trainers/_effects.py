"""What a batch leaves behind besides its gradient.

A batch runs on one replica, and its step may yet fail. So what it adds to a list or a metric is
taken out again at once, and travels. Every replica applies that when the step has committed, in the
order of the batches, and so ends up as one process would.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from stayline._state._unlisted import set_hyperparameters
from stayline._tensors._packing import try_pack

_OF_ALL_MODULES = frozenset(vars(nn.Module()))
_MOST_KEYS = 256
_MOST_NESTED = 2


class Accumulator(Protocol):
    def mark(self) -> None:
        """A batch begins."""

    def take(self) -> Any:
        """Undoes what has changed since `mark`, and describes it. Falsy if nothing has."""

    def apply(self, change: Any, /) -> None: ...


class Effects:
    def __init__(self, **accumulators: Accumulator) -> None:
        self._accumulators = accumulators

    @contextlib.contextmanager
    def capture(self) -> Iterator[dict[str, Any]]:
        """The dict is filled when the block ends."""
        changes: dict[str, Any] = {}
        for accumulator in self._accumulators.values():
            accumulator.mark()
        try:
            yield changes
        finally:
            for name, accumulator in self._accumulators.items():
                if change := accumulator.take():
                    changes[name] = change

    def apply(self, changes: dict[str, Any]) -> None:
        for name, accumulator in self._accumulators.items():
            if name in changes:
                accumulator.apply(changes[name])


class Lists:
    """Items that are appended to the owners' lists, or to those in their dicts.

    A list that a batch makes may as well be a cache. It counts if a defaultdict has made it, or
    `with_new` if it is a new attribute or directly in one.
    """

    def __init__(self, owners: Sequence[object], with_new: bool = True) -> None:
        self._owners, self._with_new = owners, with_new
        self._attributes: list[set[str]] = []
        self._marked: dict[tuple[Any, ...], tuple[list[Any], int]] = {}

    def mark(self) -> None:
        self._marked = {path: (items, len(items)) for path, items in self._find()}
        self._attributes = [set(vars(owner)) for owner in self._owners]

    def take(self) -> list[tuple[tuple[Any, ...], list[Any]]]:
        changes = []
        for path, items in list(self._find()):
            old, length = self._marked.get(path, (items, 0))
            if old is not items or len(items) <= length:
                continue
            if path not in self._marked and not self._counts_as_new(path):
                continue
            added = tree_map_only(Tensor, Tensor.detach, items[length:])
            if try_pack((path, added)) is None:
                continue
            changes.append((path, added))
            del items[length:]
            if path not in self._marked:
                del self._holder(path)[path[-1]]
        return changes

    def apply(self, change: list[tuple[tuple[Any, ...], list[Any]]]) -> None:
        for path, added in change:
            self._holder(path).setdefault(path[-1], []).extend(added)

    def _counts_as_new(self, path: tuple[Any, ...]) -> bool:
        owner, name, *keys = path
        is_near = len(keys) == 1 or (not keys and name not in self._attributes[owner])
        return isinstance(self._holder(path), defaultdict) or (self._with_new and is_near)

    def _holder(self, path: tuple[Any, ...]) -> dict[Any, Any]:
        holder: dict[Any, Any] = vars(self._owners[path[0]])
        for key in path[1:-1]:
            holder = holder[key] if isinstance(holder, defaultdict) else holder.setdefault(key, {})
        return holder

    def _find(self) -> Iterator[tuple[tuple[Any, ...], list[Any]]]:
        for i, owner in enumerate(self._owners):
            for name, value in vars(owner).items():
                if type(value) is list:
                    yield (i, name), value
                elif isinstance(value, dict) and name not in _OF_ALL_MODULES:
                    yield from _lists_in(value, (i, name), _MOST_NESTED)


def _lists_in(
    holder: dict[Any, Any], path: tuple[Any, ...], depth: int
) -> Iterator[tuple[tuple[Any, ...], list[Any]]]:
    for key, value in holder.items() if len(holder) <= _MOST_KEYS else ():
        if type(value) is list:
            yield (*path, key), value
        elif isinstance(value, dict) and depth > 1:
            yield from _lists_in(value, (*path, key), depth - 1)


class Hyperparameters:
    """Numbers that are assigned to optimizers' groups, as by a warm-up of the program's own."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._marked: list[dict[str, Any]] = []

    def mark(self) -> None:
        self._marked = [dict(group) for group in self._groups()]

    def take(self) -> list[tuple[int, dict[str, Any]]]:
        changes = []
        for i, (group, old) in enumerate(zip(self._groups(), self._marked, strict=False)):
            if new := {k: v for k, v in group.items() if v is not old.get(k) and k != "params"}:
                changes.append((i, new))
                group.clear()
                group.update(old)
        return changes

    def apply(self, change: list[tuple[int, dict[str, Any]]]) -> None:
        for i, values in change:
            set_hyperparameters(self._groups()[i], values)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]
