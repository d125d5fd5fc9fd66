"""Refuses modules and optimizers that take part in the steps, change, and would not heal.

A module that nothing has registered is fine as long as it stays as it is, as a frozen teacher does.
Each such module of the process has a hook until it first runs in a step. From then on it is
compared with what it was: all of it at steps ever further apart and whenever the members change,
and the first elements of one tensor at each step between. Values are compared, since writes by way
of `.data` leave no other trace.
"""

import itertools
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stayline._checks._averaged_copies import AveragedCopies
from stayline._state._attributes import storage_of
from stayline._state._inventory import Inventory, own_tensors
from stayline._state._registry import OWN, Registry
from stayline._state._rollback import digest
from stayline._state._scopes import is_metric, is_scripted, is_wrapper
from stayline._step._loop import Loop, Participant
from stayline._tensors import _tree
from stayline._tensors._dtensors import local_of
from stayline._tensors._optimizers import parameters_of
from stayline.errors import BadArgumentError

_HEAD = 64
_numbers = itertools.count()
# A hook holds only a number, so that its module can be copied and pickled.
_listeners: dict[int, Callable[[bool, bool], None]] = {}


def _hook(number: int, module: nn.Module, inputs: object, output: object) -> None:
    differentiable = False
    for part in output if isinstance(output, (tuple, list)) else [output]:
        differentiable = differentiable or (isinstance(part, Tensor) and part.requires_grad)
    _report(number, differentiable, torch.compiler.is_compiling())


def _report(number: int, differentiable: bool, compiling: bool) -> None:
    if (listener := _listeners.get(number)) is not None:
        listener(differentiable, compiling)


def _is_torch_s(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _fingerprint(value: object, whole: bool) -> tuple[object, object, object] | None:
    """A kind, a shape and a content. None for what cannot be read, as what FSDP has freed."""
    if not isinstance(value, Tensor):
        return "number", (), repr(value)
    if not storage_of(value):
        return None
    local = local_of(value).detach()
    part = local if whole else local.reshape(-1)[:_HEAD]
    return (type(value), value.dtype), value.shape, digest(_tree.Leaf.of("", part, False).memory)


class _Watched:
    """One module, without its submodules.

    Its parameters and buffers count, and the attributes that it was `made_with`. Later ones are
    likely to be outputs kept for a log. So are those that began as no tensors, unless gradients
    flow through the module, as they do through a loss.
    """

    def __init__(
        self, name: str, module: nn.Module, made_with: dict[str, bool], is_loss: bool
    ) -> None:
        self.name, self._module = name, weakref.ref(module)
        self._made_with, self.is_loss = made_with, is_loss
        self.exempt = {"training"}
        self._first: dict[str, tuple[object, object, object]] = {}

    def attributes(self) -> dict[str, object]:
        module = self._module()
        return {} if module is None else vars(module)

    def value(self, key: str) -> object:
        return getattr(self._module(), key, None)

    def values(self) -> dict[str, object]:
        if (module := self._module()) is None:
            return {}
        found: dict[str, object] = {
            key: value
            for key, value in vars(module).items()
            if key in self._made_with
            and (self.is_loss or self._made_with[key])
            and isinstance(value, Tensor | int | float)
            and getattr(value, "grad_fn", None) is None
        }
        # In training mode it writes its statistics and does not read them.
        unread = isinstance(module, nn.modules.batchnorm._NormBase) and module.training
        if not (unread and self._first):
            found |= dict(module._buffers.items())
        found |= dict(module._parameters.items())
        return {k: v for k, v in found.items() if v is not None and k not in self.exempt}

    def changed(self) -> list[str]:
        now = {key: new for key, v in self.values().items() if (new := _fingerprint(v, True))}
        differing, resized = [], False
        for key, new in now.items():
            old = self._first.setdefault(key, new)
            if old[0] != new[0]:
                self._first[key] = new  # It has been cast, gathered or sharded.
            elif old != new:
                differing.append(key)
                resized |= old[1] != new[1]
        if resized and (module := self._module()) is not None:
            # A table has been extended, and the attributes that describe it have followed.
            saved = set(map(id, own_tensors(module)))
            self._first |= {key: now[key] for key in differing if id(self.value(key)) not in saved}
        return [key for key in differing if self._first[key] != now[key]]


class Unregistered(Participant):
    def __init__(self, loop: Loop, registry: Registry, inventory: Inventory) -> None:
        self._loop, self._registry, self._inventory = loop, registry, inventory
        self._known = {id(m) for root in inventory.modules.values() for m in root.modules()}
        self._thread = threading.get_ident()
        self._hooks: dict[int, tuple[int, RemovableHandle]] = {}
        # Each module's attributes before the first step, and whether they were tensors.
        self._made_with: dict[int, dict[str, bool]] = {}
        self._watched: dict[int, _Watched] = {}
        self._losses: list[_Watched] = []
        self._before_step: list[tuple[_Watched, dict[str, object]]] = []
        self._steps = 0
        self._heads: list[tuple[_Watched, str, object]] = []
        # Those that step on this thread, between steps. Another thread's gradients cannot be read.
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._accepted = weakref.WeakSet(inventory.optimizers.values())
        self._gradients: list[tuple[Optimizer, list[object]]] = []
        self._given_gradients: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Modules that have run in a step, or anywhere with gradients.
        self._in_use: set[int] = set()
        self._averages = AveragedCopies(inventory, partial(self._is_saved, ""))
        for reference in inventory.other_modules:
            if (module := reference()) is not None:
                self._listen(module)

    def close(self) -> None:
        while self._hooks:
            number, handle = self._hooks.popitem()[1]
            _listeners.pop(number, None)
            handle.remove()

    def before_start(self) -> None:
        if self._loop.starts_training:
            self._averages.check(self._in_use)
        if self._loop.driven_by_steps:
            self._note_attributes()

    def begin(self) -> None:
        self._thread = threading.get_ident()
        # What the program sets on its way into a step follows from the step, on a joiner too.
        for watched, before in self._before_step:
            now = watched.attributes()
            watched.exempt.update(key for key in now if now[key] is not before.get(key))
        self._before_step = []
        if self._optimizers:
            self._gradients = [(o, _gradient_stamps(o)) for o in self._optimizers]

    def before_vote(self) -> None:
        for optimizer, stamps in self._gradients:
            if any(
                new not in (None, old)
                for new, old in zip(_gradient_stamps(optimizer), stamps, strict=False)
            ):
                self._given_gradients.add(optimizer)
        if self._watched:
            self._steps += 1
            is_power_of_two = not self._steps & (self._steps - 1)
            if is_power_of_two or self._loop.info.membership_changed or self._head_differs():
                self._compare_all()

    def end(self, committed: bool) -> None:
        self._gradients = []
        if not self._loop.driven_by_steps:
            self._note_attributes()

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """For when one that trains no known parameter is about to take a step."""
        loop = self._loop
        if loop.is_open or loop.local or loop.finished or threading.get_ident() != self._thread:
            return
        if optimizer in self._accepted:
            return
        self._optimizers.add(optimizer)
        if optimizer not in self._given_gradients:
            return
        trained = [p for p in parameters_of(optimizer) if p.requires_grad]
        if all(self._is_saved("", tensor) for tensor in trained[:1] + trained[-1:]):
            self._optimizers.discard(optimizer)
            self._accepted.add(optimizer)
        else:
            raise BadArgumentError(
                f"{type(optimizer).__name__} trains tensors that get gradients in the steps, and "
                "nothing averages or heals them; make them parameters of a module that is wrapped "
                "in stayline.DistributedDataParallel, and register it and the optimizer"
            )

    def _note_attributes(self) -> None:
        self._before_step = [(watched, dict(watched.attributes())) for watched in self._losses]

    def _listen(self, module: nn.Module) -> None:
        attributes = list(vars(module).items())
        self._made_with[id(module)] = {key: isinstance(value, Tensor) for key, value in attributes}
        if is_wrapper(module) or is_scripted(module):
            return
        if _is_torch_s(module) and not (module._parameters or module._buffers or module._modules):
            return
        # torch.compile runs such a function when it traces the call, and keeps it from the graph.
        torch.compiler.assume_constant_result(_report)
        number = next(_numbers)
        _listeners[number] = partial(self._ran, weakref.ref(module))
        self._hooks[id(module)] = number, module.register_forward_hook(partial(_hook, number))

    def _ran(self, reference: Callable[[], Any], differentiable: bool, compiling: bool) -> None:
        trains = self._loop.training or (self._loop.local and torch.is_grad_enabled())
        in_step, root = trains and threading.get_ident() == self._thread, reference()
        if in_step or differentiable:
            self._in_use.add(id(root))
        if not in_step:
            return
        inside = dict(root.named_modules())
        # A module around the model, such as a LightningModule, has attributes of every kind.
        around = any(id(module) in self._known for module in inside.values())
        for path, module in inside.items():
            if id(module) in self._known or is_wrapper(module):
                continue
            if id(module) in self._hooks:
                _listeners.pop(self._hooks[id(module)][0], None)
                # Taking a hook from a compiled module would have it compiled again.
                if not compiling:
                    self._hooks.pop(id(module))[1].remove()
            name = f"{type(root).__name__}.{path}".rstrip(".")
            if id(module) in self._watched:
                self._watched[id(module)].name = name
            elif not is_metric(module):
                is_loss = differentiable and module is root and not (around or _is_torch_s(module))
                made_with = self._made_with.get(id(module), {})
                self._watched[id(module)] = watched = _Watched(name, module, made_with, is_loss)
                self._losses += [watched] * is_loss
        self._steps = 0

    def _head_differs(self) -> bool:
        if not self._heads:
            return False
        watched, key, head = self._heads[self._steps % len(self._heads)]
        return key not in watched.exempt and _fingerprint(watched.value(key), False) != head

    def _compare_all(self) -> None:
        for watched in self._watched.values():
            for key in watched.changed():
                if not self._is_saved(key, watched.value(key)):
                    raise BadArgumentError(
                        f"{watched.name}.{key} has changed, and its module runs in the steps but "
                        "would not heal; give the module to Manager.register, or to "
                        "Manager.register_local if each replica is to have its own"
                    )
                watched.exempt.add(key)
        self._heads = [
            (watched, key, _fingerprint(value, False))
            for watched in self._watched.values()
            for key, value in watched.values().items()
        ]

    def _is_saved(self, key: str, value: object) -> bool:
        """A state_dict of the program's may have it without the module, or have a copy."""
        if isinstance(value, Tensor) and storage_of(value) in self._inventory.storages:
            return True
        pieces = [piece for piece in self._registry if piece.name != OWN]
        # A shard's state_dict may run collectives, and only some shards may get here.
        if self._loop.info.shard_count > 1:
            return not all(piece.transparent for piece in pieces)
        flats = [piece.flatten() for piece in pieces]
        if isinstance(value, Tensor):
            return self._inventory.is_among(
                value, [leaf.tensor for f in flats for leaf in f.leaves]
            )
        return any(
            name == key and item == value
            for flat in flats
            for name, item in flat.items
            if type(item) is type(value)
        )


def _gradient_stamps(optimizer: Optimizer) -> list[object]:
    gradients = (parameter.grad for parameter in parameters_of(optimizer))
    return [None if g is None else (id(g), g._version) for g in gradients]
