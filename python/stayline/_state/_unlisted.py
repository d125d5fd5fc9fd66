"""State that no state_dict lists, which heals under optional keys of the Manager's own piece.

| key | content |
| --- | --- |
| shapes | JSON: the dtype and shape of each persistent buffer, or null |
| modules | modules' other tensors, and those of their attributes that have changed |
| modes | for each model, 1 for each of its modules that is training and 0 for the others |
| updaters | the same for optimizers and schedulers |
| groups | each optimizer's live hyperparameters |

An attribute has changed if it differs from what it was before the first step. One that has not may
well be meant to differ between replicas, as a rank does.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stayline._state._attributes import Changes, Keys, Scope, Snapshot, is_data, storage_of
from stayline._state._inventory import Inventory
from stayline._state._scopes import Scopes, submodules
from stayline._step._loop import Loop, Participant
from stayline._tensors import _copies, _tree
from stayline._tensors._optimizers import parameters_of

# Plain values travel as text, of which all state together may have 16 MiB.
_MOST_ITEMS = 50_000
# How an update is computed suits the device, and is not the job's to say.
_OF_THE_DEVICE = frozenset({"foreach", "fused", "capturable", "differentiable"})


class Attributes:
    """What has changed in some scopes since this was made, less what is `listed` elsewhere."""

    def __init__(self, scopes: list[Scope], listed: Callable[[Scope, str], bool]) -> None:
        self._listed = listed
        self.first = Snapshot(scopes, _MOST_ITEMS)
        # These travel whether or not they differ from this process's first values.
        self._always: dict[int, dict[str, None]] = {}
        for i, key, _ in self.first.arrays():
            self._always.setdefault(i, {})[key] = None

    def save(self) -> Changes:
        keys = {i: dict(names) for i, names in self._always.items()}
        for i, names in self.first.changed().items():
            keys.setdefault(i, {}).update(dict.fromkeys(names))
        return self.first.describe(self._unlisted({i: sorted(keys[i]) for i in sorted(keys)}))

    def load(self, changes: Changes) -> None:
        theirs = self.first.keys_of(changes)
        own = self.first.keys_of(self.first.describe(self._unlisted(self.first.changed())))
        self.first.revert(
            {i: [key for key in keys if key not in theirs.get(i, ())] for i, keys in own.items()}
        )
        self.first.apply(changes)
        for i, keys in theirs.items():
            self._always.setdefault(i, {}).update(dict.fromkeys(keys))

    def _unlisted(self, keys: Keys) -> Keys:
        scopes = self.first.scopes
        return {
            i: [k for k in names if not self._listed(scopes[i], k)] for i, names in keys.items()
        }


class Unlisted(Participant):
    def __init__(self, loop: Loop, inventory: Inventory) -> None:
        self._loop = loop
        self._optimizers = inventory.optimizers
        self._parameters = {storage_of(parameter) for parameter in inventory.parameters}
        self._borrowed = set(self._parameters)
        self._borrow_optimizer_state()
        modules, updaters = Scopes(self._parameters), Scopes(self._borrowed)
        for name, root in inventory.modules.items():
            modules.add_modules(name, root)
        for name, updater in (inventory.optimizers | inventory.schedulers).items():
            updaters.add_updater(name, updater)
        self.module_scopes = modules.found
        self._buffers = {scope.name: scope for scope in modules.found if scope.is_buffers}
        # A state_dict of the program's may leave persistent buffers out.
        self._left_out = {
            (name, key)
            for name, scope in self._buffers.items()
            for key, tensor in scope.read().items()
            if tensor is not None and (at := storage_of(tensor)) and at not in inventory.storages
        }
        self._modules = Attributes(modules.found, self._is_listed)
        self._updaters = Attributes(updaters.found, self._is_listed)
        self._models = {
            name: [module for _, module in submodules(root)]
            for name, root in inventory.modules.items()
        }
        self._last_modes = self._present_modes()

    def before_vote(self) -> None:
        self._last_modes = self._present_modes()

    def save(self) -> dict[str, object]:
        modes = {
            name: self._last_modes[name] if self._is_validating(present) else present
            for name, present in self._present_modes().items()
        }
        return (
            self.save_updaters()
            | self.save_modules()
            | {
                "modes": {
                    name: "".join("01"[mode] for mode in some) for name, some in modes.items()
                },
                "shapes": json.dumps(self._shapes()),
            }
        )

    def save_modules(self) -> dict[str, object]:
        if self._loop.local:
            # Nothing follows the modules from step to step.
            for i, keys in self._modules.first.changed().items():
                self.module_scopes[i].note_change(keys)
        return {"modules": self._modules.save()}

    def save_updaters(self) -> dict[str, object]:
        self._borrow_optimizer_state()
        groups = {
            name: [hyperparameters_of(group) for group in optimizer.param_groups]
            for name, optimizer in self._optimizers.items()
        }
        return {"groups": groups, "updaters": self._updaters.save()}

    def prepare(self, state: dict[str, Any]) -> None:
        """For before the state_dicts are loaded, which need buffers of the right shapes."""
        for name, shapes in json.loads(state.get("shapes", "{}")).items():
            if (scope := self._buffers.get(name)) is not None:
                for key, shape in shapes.items():
                    _reshape(scope, key, shape)

    def load(self, state: dict[str, Any]) -> None:
        """For after them, since one may be a stale cache. Each key may be absent."""
        if "modules" in state:
            self._modules.load(state["modules"])
        if "updaters" in state:
            self._borrow_optimizer_state()
            self._updaters.load(state["updaters"])
        for name, groups in state.get("groups", {}).items():
            if name in self._optimizers:
                for own, theirs in zip(self._optimizers[name].param_groups, groups, strict=False):
                    set_hyperparameters(own, theirs)
        present = self._present_modes()
        for name, digits in state.get("modes", {}).items():
            if len(digits) == len(self._models.get(name, ())):
                self._last_modes[name] = [digit == "1" for digit in digits]
                if not self._is_validating(present[name]):
                    for module, digit in zip(self._models[name], digits, strict=True):
                        module.training = digit == "1"

    def _is_listed(self, scope: Scope, key: str) -> bool:
        return scope.persists(key) and (scope.name, key) not in self._left_out

    def _present_modes(self) -> dict[str, list[bool]]:
        return {name: [m.training for m in modules] for name, modules in self._models.items()}

    def _is_validating(self, modes: list[bool]) -> bool:
        """State also moves at read-only steps and at the finish. A model that is all in eval mode
        then is so for the occasion, and the next training step is to have the modes of the last."""
        return not self._loop.starts_training and not any(modes)

    def _shapes(self) -> dict[str, dict[str, object]]:
        return {
            name: {
                key: None
                if t is None
                else (str(t.dtype).removeprefix("torch."), t.shape, t.is_cuda)
                for key, t in buffers.items()
                if self._is_listed(scope, key) and (t is None or _tree.is_dense(t))
            }
            for name, scope in self._buffers.items()
            if (buffers := scope.read())
        }

    def _borrow_optimizer_state(self) -> None:
        """An optimizer of the program's may keep lists of the tensors that are in its state."""
        self._borrowed.intersection_update(self._parameters)
        for optimizer in self._optimizers.values():
            if not type(optimizer).__module__.startswith("torch."):
                tensors = [*tree_leaves(list(optimizer.state.values())), *parameters_of(optimizer)]
                self._borrowed.update(storage_of(t) for t in tensors if isinstance(t, Tensor))


def hyperparameters_of(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in group.items()
        if key not in ("params", "param_names") and key not in _OF_THE_DEVICE and is_data(value)
    }


def set_hyperparameters(group: dict[str, Any], values: dict[str, Any]) -> None:
    """A tensor is written in place, where a captured graph looks for it."""
    for key, value in values.items():
        if not (isinstance(group.get(key), Tensor) and _copies.write(group[key], value)):
            group[key] = value


def _reshape(scope: Scope, key: str, described: tuple[str, list[int], bool] | None) -> None:
    own = scope.read().get(key)
    if described is None:
        return scope.bind(key, None, hidden=False)
    dtype, shape, on_gpu = getattr(torch, described[0]), torch.Size(described[1]), described[2]
    if own is None:
        device = scope.gpu() or "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
        scope.bind(key, torch.zeros(shape, dtype=dtype, device=device), hidden=False)
    elif (own.dtype, own.shape) != (dtype, shape) and _tree.is_dense(own):
        scope.bind(key, torch.zeros(shape, dtype=dtype, device=own.device), hidden=False)
