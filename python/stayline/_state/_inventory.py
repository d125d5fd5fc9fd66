"""The modules, optimizers and schedulers that take part in training, named alike on all replicas.

The program names some. The others are found among the process's objects, once, before the first
step: an optimizer by the parameters that it trains, a scheduler by its optimizer, and a module by
its tensors being in the registered state.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stayline._state._attributes import is_data, storage_of
from stayline._state._registry import OWN, Registry
from stayline._state._scopes import is_wrapper
from stayline._tensors import _heap, _tree
from stayline._tensors._copies import same_bits
from stayline._tensors._dtensors import local_of
from stayline._tensors._optimizers import parameters_of


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Those of its state_dict, less its submodules'."""
    hidden = module._non_persistent_buffers_set
    buffers = [tensor for key, tensor in list(module._buffers.items()) if key not in hidden]
    return [t for t in (*module._parameters.values(), *buffers) if t is not None]


def nested_schedulers(scheduler: object) -> Iterator[Any]:
    """It, and those inside a SequentialLR or a ChainedScheduler."""
    yield scheduler
    for inner in vars(scheduler).get("_schedulers", ()):
        yield from nested_schedulers(inner)


def _numbered(kind: str, things: Iterable[Any]) -> dict[str, Any]:
    """Each class has its own numbers, so that one which only some replicas have shifts no other."""
    counts: Counter[str] = Counter()
    named = {}
    for thing in {id(thing): thing for thing in things}.values():
        counts[name := type(thing).__name__] += 1
        named[f"{kind} {name}" + (f" {counts[name]}" if counts[name] > 1 else "")] = thing
    return named


def _plain(values: Mapping[str, Any]) -> str:
    return repr(sorted((k, v) for k, v in values.items() if isinstance(v, float | int | str)))


class Inventory:
    """`parameters` are those that are averaged, and `optimizers` those that the program has named.
    `storages` has the name of each tensor of the registered state. `objects`, from a Heap, is
    emptied."""

    def __init__(
        self,
        objects: list[Any],
        registry: Registry,
        parameters: Sequence[Tensor],
        optimizers: Sequence[Optimizer],
        storages: dict[int, str],
    ) -> None:
        self._registry, self._averaged, self._named = registry, parameters, optimizers
        self.storages = storages
        self.optimizers: dict[str, Optimizer] = {}
        self.schedulers: dict[str, Any] = {}
        self._find_modules([thing for thing in objects if isinstance(thing, nn.Module)])
        steppers = [thing for thing in objects if not isinstance(thing, nn.Module)]
        objects.clear()
        self._find_updaters(steppers)
        # What the program has dropped may live on in a cycle, and on some replicas only. A
        # collection is slow, so it is left out if the registered state leads to all that was found.
        doubtful = {*map(id, self.optimizers.values()), *map(id, self.schedulers.values())}
        doubtful -= {*map(id, optimizers), *map(id, registry.parts)}
        if doubtful and doubtful - _heap.within_reach(
            [*registry.parts, *(p.state_dict for p in registry if p.name != OWN)]
        ):
            self.optimizers, self.schedulers = {}, {}
            references = _heap.references_to(steppers)
            del steppers
            gc.collect()
            self._find_updaters(_heap.alive(references))

    def is_among(self, tensor: Tensor, state: list[Tensor]) -> bool:
        """Whether `state` has it or a copy, other than that of an equal known parameter."""
        local = local_of(tensor)
        if not _tree.is_dense(local) or storage_of(local) in map(storage_of, state):
            return True
        known = [local_of(parameter) for parameter in self.parameters if parameter is not tensor]
        equal = [
            sum(_tree.is_dense(t) and same_bits(local, t) for t in some) for some in (state, known)
        ]
        return equal[0] > equal[1]

    def _find_updaters(self, steppers: list[Any]) -> None:
        self._find_optimizers([thing for thing in steppers if isinstance(thing, Optimizer)])
        self._find_schedulers([thing for thing in steppers if not isinstance(thing, Optimizer)])

    def _find_modules(self, modules: list[nn.Module]) -> None:
        names = self._registry.module_names
        roots = dict.fromkeys(self._registry.modules)
        self.modules = {names.get(root, f"module {i}"): root for i, root in enumerate(roots)}
        known = {id(module) for root in roots for module in root.modules()}
        # Another thread may be in the middle of making one.
        others = [m for m in modules if id(m) not in known and "_modules" in vars(m)]
        self.modules |= self._saved_among(others, known)
        known = {id(module) for root in self.modules.values() for module in root.modules()}
        self.other_modules = [weakref.ref(m) for m in others if id(m) not in known]
        of_modules = (p for root in self.modules.values() for p in root.parameters())
        self.parameters = list(dict.fromkeys([*self._averaged, *of_modules]))

    def _saved_among(self, modules: list[nn.Module], known: set[int]) -> dict[str, nn.Module]:
        """The outermost of those that a state_dict of the program's own saves."""
        claimed = {storage_of(t) for root in self.modules.values() for t in root.parameters()}
        free = self.storages.keys() - claimed - {0}
        leaves = {id(m) for m in modules if any(storage_of(t) in free for t in own_tensors(m))}
        saved: list[tuple[str, nn.Module]] = []
        for module in modules if leaves else ():
            inside = [m for m in descendants(module) if id(m) not in known]
            if is_wrapper(module) or not any(id(m) in leaves for m in inside):
                continue
            storages = [s for m in inside for t in own_tensors(m) if (s := storage_of(t))]
            if all(storage in self.storages for storage in storages):
                saved.append((f"{type(module).__name__} of {self.storages[storages[0]]}", module))
        inner = {id(m) for _, module in saved for m in descendants(module)[1:]}
        return dict(sorted(((n, m) for n, m in saved if id(m) not in inner), key=lambda p: p[0]))

    def _find_optimizers(self, optimizers: list[Optimizer]) -> None:
        named = [p for optimizer in self._named for p in parameters_of(optimizer)]
        loose = [part for part in self._registry.parts if isinstance(part, Tensor)]
        ours = dict.fromkeys([*self.parameters, *named, *loose])
        positions = {id(parameter): i for i, parameter in enumerate(ours)}

        def places(optimizer: Optimizer) -> list[int]:
            return [positions[id(p)] for p in parameters_of(optimizer) if id(p) in positions]

        # A wrapper has no groups of its own.
        whole = [o for o in optimizers if vars(o).get("param_groups") and not is_wrapper(o)]
        found = sorted(filter(places, whole), key=lambda o: (places(o), _plain(o.defaults)))
        self.optimizers = _numbered("optimizer", [*self._named, *found])

    def _find_schedulers(self, steppers: list[Any]) -> None:
        positions = {id(optimizer): i for i, optimizer in enumerate(self.optimizers.values())}

        def places(thing: object) -> list[int]:
            held = [v for v in list(vars(thing).values()) if isinstance(v, Optimizer)]
            bare = [vars(o).get("optim", o) if is_wrapper(o) else o for o in held]
            return [positions[id(o)] for o in bare if id(o) in positions]

        def is_scheduler(thing: object) -> bool:
            """One of another base is told from a trainer by holding no more than its optimizer."""
            return isinstance(thing, LRScheduler) or all(
                isinstance(value, Optimizer)
                or is_data(value)
                or (callable(value) and not isinstance(value, nn.Module))
                for value in vars(thing).values()
            )

        found = [t for t in steppers if places(t) and not is_wrapper(t) and is_scheduler(t)]
        inner = {id(s) for outer in found for s in list(nested_schedulers(outer))[1:]}
        registered = {id(part): i for i, part in enumerate(self._registry.parts)}
        outermost = sorted(
            (scheduler for scheduler in found if id(scheduler) not in inner),
            key=lambda s: (places(s), registered.get(id(s), len(registered)), _plain(vars(s))),
        )
        every = (scheduler for outer in outermost for scheduler in nested_schedulers(outer))
        self.schedulers = _numbered("scheduler", every)


def descendants(module: nn.Module) -> list[nn.Module]:
    """As Module.modules, for one that another thread may be adding to."""
    found, seen = [module], {id(module)}
    for parent in found:
        children = [
            c for c in list(parent._modules.values()) if c is not None and id(c) not in seen
        ]
        seen.update(map(id, children))
        found += children
    return found
