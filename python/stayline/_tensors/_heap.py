"""Finds the process's modules, optimizers and schedulers among the garbage collector's objects,
for _inventory.py, and other objects by their type.

A whole search takes tens of milliseconds, which a joiner should not spend between being ready and
asking to join. So one may be done ahead, and then only the objects made since are gone through.
"""

import gc
import itertools
import sys
import types
import weakref
from typing import Any

from torch import Tensor, nn

_MOST_REACHED = 5000


class _Sentinel:
    """While it is young, so is all that was made after it. The collector's statistics cannot tell
    that: they count a collection only after its finalizers, during which other threads run."""


class Heap:
    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] = []
        self._sentinel: _Sentinel | None = None

    def search_ahead(self) -> None:
        # Later collectors move survivors straight to the oldest generation.
        if self._sentinel is None and sys.version_info < (3, 14):
            gc.collect(1)
            self._sentinel = _Sentinel()
            self._found = references_to(_search([None]))

    def objects(self) -> list[Any]:
        """Modules, and all that has a `step`, since a scheduler may have any base."""
        young = _search([0, 1]) if self._new_objects_are_young() else []
        if not self._new_objects_are_young():
            return _search([None])
        return list({id(thing): thing for thing in [*alive(self._found), *young]}.values())

    def _new_objects_are_young(self) -> bool:
        return self._sentinel in _instances({_Sentinel}, [0, 1])


def instances_of(*kinds: type) -> list[Any]:
    return _instances(_subclasses(list(kinds)), [None])


def references_to(things: list[Any]) -> list[weakref.ref[Any]]:
    return [weakref.ref(thing) for thing in things if type(thing).__weakrefoffset__]


def alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [thing for reference in references if (thing := reference()) is not None]


def within_reach(roots: list[object]) -> set[int]:
    """The ids of the objects that are nearest to these."""
    found, ids = list(roots), set(map(id, roots))
    for thing in found:
        if len(found) > _MOST_REACHED:
            break
        if not issubclass(type(thing), (type, types.ModuleType, nn.Module, Tensor)):
            new = [part for part in gc.get_referents(thing) if id(part) not in ids]
            ids.update(map(id, new))
            found += filter(gc.is_tracked, new)
    return ids


def _subclasses(roots: list[type]) -> set[type]:
    found: set[type] = set()
    while roots:
        found.update(roots)
        roots = list(set(itertools.chain.from_iterable(map(type.__subclasses__, roots))) - found)
    return found


def _classes(generations: list[int | None]) -> set[type]:
    """Those of the objects there, with their bases. After a warm start that leaves out nearly all
    of PyTorch's, whose pages a search would have to copy from the fork server's."""
    kinds = set(map(type, itertools.chain.from_iterable(map(gc.get_objects, generations))))
    return {base for kind in kinds for base in kind.__mro__}


def _search(generations: list[int | None]) -> list[Any]:
    steppers = [kind for kind in _classes(generations) if callable(vars(kind).get("step"))]
    found = _instances(_subclasses([nn.Module, *steppers]), generations)
    return [thing for thing in found if type(getattr(thing, "__dict__", None)) is dict]


def _instances(wanted: set[type], generations: list[int | None]) -> list[Any]:
    # The list of all objects must be empty again before another thread runs, which may be resizing
    # one of its tuples. So it is filled, filtered and cleared in one call that runs no Python code.
    everything: list[Any] = []
    stages = itertools.chain(
        map(everything.extend, map(gc.get_objects, generations)),
        itertools.compress(everything, map(wanted.__contains__, map(type, everything))),
        itertools.starmap(everything.clear, [()]),
    )
    return [thing for thing in list(stages) if thing is not None]
