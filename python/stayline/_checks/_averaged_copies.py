"""Refuses an average of the weights, such as an EMA, that is not registered.

It never runs in a step, so no replica would differ; but a restarted one would begin it again. It is
known as a module that keeps changing, though it is neither trained nor set to the model's weights.
"""

import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stayline._state._attributes import storage_of
from stayline._state._inventory import Inventory, descendants
from stayline._tensors._dtensors import local_of
from stayline.errors import BadArgumentError

_HEAD = 64
_MOST_CHANGES = 2
# Known to any Manager of this process.
_registered = WeakIdKeyDictionary()


@dataclass
class _Candidate:
    root: Callable[[], nn.Module | None]
    # The last layer is the likeliest to be trained.
    last: Callable[[], Tensor | None]
    head: Tensor | None = None
    changes: int = 0


class AveragedCopies:
    def __init__(self, inventory: Inventory, is_saved: Callable[[Tensor], bool]) -> None:
        self._parameters, self._is_saved = inventory.parameters, is_saved
        _registered.update(dict.fromkeys(inventory.parameters))
        modules = [m for reference in inventory.other_modules if (m := reference()) is not None]
        inner = {id(child) for module in modules for child in list(module._modules.values())}
        self._candidates: list[_Candidate] = []
        for root in (module for module in modules if id(module) not in inner):
            found = (p for m in descendants(root) for p in list(m._parameters.values()))
            if own := [p for p in found if p is not None and p not in _registered]:
                self._candidates.append(_Candidate(weakref.ref(root), weakref.ref(own[-1])))

    def check(self, in_use: Container[int]) -> None:
        """For between steps. `in_use` has the ids of modules that are trained, or run in steps."""
        self._candidates = [c for c in self._candidates if self._follow(c, in_use)]

    def _follow(self, candidate: _Candidate, in_use: Container[int]) -> bool:
        """False if there is no need to go on."""
        root, last = candidate.root(), candidate.last()
        if root is None or last is None or id(root) in in_use or not storage_of(last):
            return False
        old, new = candidate.head, _head(last)
        if old is not None and _equal(old, new):
            return True
        candidate.head = new.clone()
        if last in _registered or any(id(module) in in_use for module in descendants(root)):
            return False
        alike = (p for p in self._parameters if p.shape == last.shape and storage_of(p))
        if old is None or any(_equal(_head(p), new) for p in alike):
            return True
        candidate.changes += 1
        if candidate.changes <= _MOST_CHANGES:
            return True
        if self._is_saved(last):
            return False
        raise BadArgumentError(
            f"the weights of a {type(root).__name__} keep changing, as an average's do, and would "
            "not heal; give it to Manager.register"
        )


def _head(tensor: Tensor) -> Tensor:
    return local_of(tensor).detach().reshape(-1)[:_HEAD]


def _equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.to(b), b)
