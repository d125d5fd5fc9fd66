"""What objects keep in their attributes, whether or not a state_dict has it.

A `Snapshot` remembers the attributes of some `Scope`s. It tells which have changed, puts them back,
and describes them so that another replica can make the same changes to its own. _buffers.py keeps
one from the start of each step, and _unlisted.py one from before the first.

Only data is followed: plain values, tensors, arrays, and the built-in containers of those. Anything
else stays each replica's own, as does a tensor that is part of a graph or of a parameter.
"""

import copy
import enum
import itertools
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from stayline._tensors import _copies, _tree
from stayline._tensors._dtensors import local_of

# The keys of each scope, by its position in a snapshot.
Keys = dict[int, list[str]]
# By a scope's name and a key: how to change it, the value, and whether state_dict leaves it out.
Changes = dict[str, dict[str, tuple[str, Any, bool]]]

# An attribute is the object that it was, with other numbers in its tensors; or the container that
# it was, with other items; or another object; or another member of its Enum; or gone.
_FILL, _UPDATE, _BIND, _MEMBER, _DELETE = "fill", "update", "bind", "member", "delete"

_ABSENT: Any = object()
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size})
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_MUTABLE = (*_MAPPINGS, list, set, deque)


@dataclass
class Scope:
    """Some attributes of one object. `name` is the same on all replicas."""

    name: str
    # A dict, or something with its `items`, `__setitem__` and `__contains__`.
    values: Any
    ignored: frozenset[str]
    # The storages that heal by other means.
    borrowed: set[int]
    # The module that these belong to, or that holds their object.
    module: nn.Module | None = None
    is_buffers: bool = False
    # The outermost module around that.
    model: nn.Module | None = None
    # Data that has changed only together with something that is none, as the length for which a
    # cached object was built. It means nothing without that object, and so does not travel.
    cache_keys: set[str] = field(default_factory=set)
    _independent: set[str] = field(default_factory=set)

    def read(self) -> dict[str, Any]:
        return self.values if isinstance(self.values, dict) else dict(self.values.items())

    def hides(self, key: str) -> bool:
        """It is a buffer that is not persistent."""
        module = self.module
        return self.is_buffers and module is not None and key in module._non_persistent_buffers_set

    def persists(self, key: str) -> bool:
        return self.is_buffers and not self.hides(key)

    def note_change(self, keys: list[str]) -> None:
        """These have changed together."""
        now = self.read()
        if any(_is_cache(now[key]) for key in keys if key in now):
            self.cache_keys.update(key for key in keys if key not in self._independent)
        else:
            self._independent.update(keys)
            self.cache_keys.difference_update(keys)

    def gpu(self) -> torch.device | None:
        """Where a new tensor belongs that a peer has on a GPU."""
        near = [module for module in (self.module, self.model) if module is not None]
        return _first_gpu(t for m in near for t in itertools.chain(m.parameters(), m.buffers()))

    def bind(self, key: str, value: object, hidden: bool) -> None:
        if value is not _ABSENT:
            self.values[key] = value
        elif isinstance(self.values, dict):
            self.values.pop(key, None)
        if self.is_buffers and self.module is not None and hidden != self.hides(key):
            self.module._non_persistent_buffers_set ^= {key}


def _first_gpu(arrays: Iterable[Any]) -> torch.device | None:
    return next((array.device for array in arrays if getattr(array, "is_cuda", False)), None)


def storage_of(tensor: Tensor) -> int:
    """Identifies the memory under a tensor and its views. It is 0 if there is none."""
    if nn.parameter.is_lazy(tensor):
        return 0
    local = local_of(tensor)
    return local.untyped_storage().data_ptr() if _tree.is_dense(local) else 0


def is_data(value: object) -> bool:
    return _Copier(set(), 1000).copy(value) is not _ABSENT


def is_output(value: object) -> bool:
    """It is or holds a tensor of a graph, as a distribution does."""
    parts = tree_leaves([value, getattr(value, "__dict__", None)])
    return any(isinstance(part, Tensor) and part.grad_fn is not None for part in parts)


def _is_cache(value: object) -> bool:
    if is_constant(value) or isinstance(value, (enum.Enum, Tensor)) or is_data(value):
        return False
    # A container may be no data merely for its length.
    is_long = isinstance(value, _MUTABLE) and is_data(list(itertools.islice(tree_leaves(value), 8)))
    return not is_long and not is_output(value)


def is_constant(value: Any) -> bool:
    return type(value) in _SCALARS or (
        type(value) is tuple and _SCALARS.issuperset(map(type, value))
    )


class _NotDataError(Exception):
    pass


class _Copier:
    """Copies containers, of up to `most` items in all, around the same tensors and arrays."""

    def __init__(self, borrowed: set[int], most: int, array_cost: int = 0) -> None:
        self._borrowed = borrowed
        self._left, self._array_cost = most, array_cost

    def copy(self, value: object) -> Any:
        """_ABSENT if it is not data. A device is each replica's own, unless it is part of a key."""
        try:
            return _ABSENT if isinstance(value, torch.device) else self._copy(value)
        except (_NotDataError, RecursionError):
            return _ABSENT

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if is_constant(value) or kind is torch.device or isinstance(value, np.number | np.bool_):
            return value
        if isinstance(value, Tensor | np.ndarray):
            self._spend(self._array_cost)
        if isinstance(value, Tensor):
            local = local_of(value)
            derived = value.requires_grad or isinstance(value, nn.Parameter)
            if (
                derived
                or nn.parameter.is_lazy(value)
                or not (local.is_sparse or _tree.is_dense(local))
            ):
                raise _NotDataError
            if (storage := storage_of(value)) and storage in self._borrowed:
                raise _NotDataError
            return value
        if kind is np.ndarray and _copies.memory_of(value) is not None:
            return value
        if kind not in (*_MUTABLE, tuple, frozenset) or not _tree.has_known_factory(value):
            raise _NotDataError
        self._spend(len(value))
        if kind in _MAPPINGS:
            mapping = copy.copy(value)
            for key, item in value.items():
                mapping[self._copy(key)] = self._copy(item)
            return mapping
        items = [self._copy(item) for item in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)

    def _spend(self, items: int) -> None:
        self._left -= items
        if self._left < 0:
            raise _NotDataError


def _identical(old: Any, new: Any) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _same(old: Any, new: Any) -> bool:
    """Tensors and arrays are the same if they are one object, whatever they hold."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) in _MAPPINGS:
        return (_identical(old, new) and _identical(old.values(), new.values())) or (
            old.keys() == new.keys() and all(_same(item, new[key]) for key, item in old.items())
        )
    if type(old) in (list, tuple, deque):
        return _identical(old, new) or (len(old) == len(new) and all(map(_same, old, new)))
    by_value = type(old) in (*_SCALARS, set, frozenset, torch.device) or isinstance(old, np.generic)
    return by_value and bool(old == new)


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif type(value) in (*_MAPPINGS, list, tuple, deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(items)


def _equal(a: object, b: object) -> bool:
    try:
        return a is b or a == b
    except Exception:  # A number has become a tensor, say, which has no one truth value.
        return False


class Snapshot:
    """It does not copy what tensors hold. Containers of over `most` items are not followed, and a
    tensor or an array counts for `array_cost` more."""

    def __init__(self, scopes: Sequence[Scope], most: int, array_cost: int = 0) -> None:
        self.scopes = scopes
        self._most, self._array_cost = most, array_cost
        self._positions = {scope.name: i for i, scope in enumerate(scopes)}
        # Each scope's objects, and copies of those that are data and can change in place.
        self._objects: list[dict[str, Any]] = [{} for _ in scopes]
        self._contents: list[dict[str, Any]] = [{} for _ in scopes]
        # Most scopes hold only plain values, and one comparison of these two lists covers them all.
        # The others have the same object in both, and are gone through one by one.
        self._live = [scope.values for scope in scopes]
        self._expected = list(self._live)
        self._irregular: dict[int, bool] = {}
        self.retake(range(len(scopes)))

    def retake(self, positions: Iterable[int]) -> None:
        for i in positions:
            scope = self.scopes[i]
            objects = self._objects[i] = dict(scope.read())
            others = {
                key: value
                for key, value in objects.items()
                if key not in scope.ignored and not is_constant(value)
            }
            copies = {key: self._copy(scope, value) for key, value in others.items()}
            contents = self._contents[i] = {k: c for k, c in copies.items() if c is not _ABSENT}
            has_tensors = any(isinstance(value, Tensor) for value in objects.values())
            if contents or has_tensors or i in self._irregular or type(scope.values) is not dict:
                self._irregular[i] = any(c is not objects[key] for key, c in contents.items())
                self._expected[i] = self._live[i]
            else:
                self._expected[i] = objects

    def old(self, i: int, key: str) -> Any:
        return self._objects[i].get(key)

    def arrays(self) -> Iterator[tuple[int, str, Any]]:
        """The tensors and arrays that there were, with their places."""
        for i in sorted(self._irregular):
            for key, content in self._contents[i].items():
                for array in _arrays_in(content):
                    yield i, key, array

    def present_arrays(self) -> Iterator[Any]:
        """Those that there were, and those that have taken their places."""
        yield from (array for _, _, array in self.arrays())
        for i, keys in self.changed().items():
            now = self.scopes[i].read()
            for key in keys:
                yield from _arrays_in(self._copy(self.scopes[i], now.get(key)))

    def changed(self) -> Keys:
        """The attributes that are other objects, or containers with other items."""
        suspects = self._irregular
        if not _equal(self._live, self._expected):
            pairs = enumerate(zip(self._live, self._expected, strict=True))
            suspects = suspects | {i: False for i, (a, b) in pairs if not _equal(a, b)}
        found: Keys = {}
        for i, has_containers in suspects.items():
            now, objects = self.scopes[i].read(), self._objects[i]
            if (
                has_containers
                or len(now) != len(objects)
                or not all(map(operator.is_, now.values(), objects.values()))
            ) and (keys := self._compare(i, now)):
                found[i] = keys
        for i in found.keys() - self._irregular.keys():
            self._irregular[i], self._expected[i] = False, self._live[i]
        return found

    def describe(self, keys: Mapping[int, Iterable[str]]) -> Changes:
        """Those of the attributes that are data. Their tensors are not copied."""
        changes: Changes = {}
        for i, names in keys.items():
            scope = self.scopes[i]
            now = scope.read()
            for key in names:
                how, value = self._describe(i, key, now.get(key, _ABSENT))
                if value is not _ABSENT and key not in scope.cache_keys:
                    changes.setdefault(scope.name, {})[key] = (how, value, scope.hides(key))
        return changes

    def keys_of(self, changes: Changes) -> Keys:
        places = self._positions
        return {places[name]: list(keys) for name, keys in changes.items() if name in places}

    def revert(self, keys: Mapping[int, Iterable[str]]) -> None:
        for i, names in keys.items():
            scope = self.scopes[i]
            for key in names:
                old = self._objects[i].get(key, _ABSENT)
                content = self._contents[i].get(key, old)
                if not _same(content, old):
                    items = self._copy(scope, content)
                    if type(old) in _MUTABLE:
                        _refill(old, items)
                    else:
                        old = items
                scope.bind(key, old, old is not _ABSENT and scope.hides(key))

    def apply(self, changes: Changes) -> None:
        """Makes a peer's changes. Scopes that only the peer has are passed over."""
        filled: dict[int, object] = {}
        for name, entries in changes.items():
            if (i := self._positions.get(name)) is None:
                continue
            scope = self.scopes[i]
            for key, (how, value, hidden) in entries.items():
                old = self._objects[i].get(key)
                if how == _FILL and self._fill(i, key, value, filled):
                    self.revert({i: [key]})
                elif how == _UPDATE and type(old) is type(value):
                    _refill(old, self._placed(i, key, value))
                    scope.bind(key, old, hidden)
                elif how == _MEMBER:
                    if isinstance(old, enum.Enum):
                        scope.bind(key, type(old)[value], hidden)
                else:
                    value = _ABSENT if how == _DELETE else self._placed(i, key, value)
                    scope.bind(key, value, hidden)

    def _compare(self, i: int, now: dict[str, Any]) -> list[str]:
        objects, contents, ignored = self._objects[i], self._contents[i], self.scopes[i].ignored
        objects.update({key: now[key] for key in ignored if key in now})
        return [
            key
            for key in {**objects, **now}
            if key not in ignored
            and not _same(contents.get(key, objects.get(key, _ABSENT)), now.get(key, _ABSENT))
        ]

    def _copy(self, scope: Scope, value: object) -> Any:
        return _Copier(scope.borrowed, self._most, self._array_cost).copy(value)

    def _describe(self, i: int, key: str, value: Any) -> tuple[str, Any]:
        if value is _ABSENT:
            return _DELETE, None
        if isinstance(value, enum.Enum):
            return _MEMBER, value.name if value.name in type(value).__members__ else _ABSENT
        content = self._copy(self.scopes[i], value)
        if value is not self._objects[i].get(key) or key not in self._contents[i]:
            return _BIND, content
        if _same(self._contents[i][key], value) and any(True for _ in _arrays_in(value)):
            return _FILL, content
        return _UPDATE if type(value) in _MUTABLE else _BIND, content

    def _fill(self, i: int, key: str, value: object, filled: dict[int, object]) -> bool:
        """Writes in place, for the sake of views and of others who hold the tensor. One that stands
        in two places takes only the first of two values."""
        own, theirs = list(_arrays_in(self._contents[i].get(key))), list(_arrays_in(value))
        return len(own) == len(theirs) and all(
            filled.setdefault(id(target), source) is source and _copies.write(target, source)
            for target, source in zip(own, theirs, strict=True)
        )

    def _placed(self, i: int, key: str, value: Any) -> Any:
        """With its tensors on this replica's GPU, if they are on any."""
        if _first_gpu(_arrays_in(value)) is None:
            return value
        gpu = _first_gpu(_arrays_in(self._contents[i].get(key))) or self.scopes[i].gpu()
        return tree_map_only(Tensor, lambda t: t.to(gpu) if t.is_cuda and gpu else t, value)
