"""Catches the mistakes that would let replicas drift apart in silence. Most of them do no harm
until a replica heals, so they are looked for before the first step, or else in the first few."""

import traceback
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stayline._checks._unregistered import Unregistered
from stayline._gradients._gradients import Gradients
from stayline._state._inventory import Inventory, nested_schedulers
from stayline._state._registry import OWN, SYNCS, Piece, Registry
from stayline._state._rollback import Memento
from stayline._state._tentative import TentativeUpdate
from stayline._step._loop import Loop, Participant
from stayline._tensors import _cuda
from stayline._tensors._dtensors import local_of
from stayline._tensors._optimizers import needs_closure, parameters_of
from stayline._tensors._tree import Flat
from stayline.errors import BadArgumentError

_CHECKED_STEPS = 3
_REGISTER = (
    "it is not registered, so a restart would lose it; give it to Manager.register, or put it in "
    "the Manager's state_dict"
)


_open_guards: set["Guards"] = set()


def _tell_guards(optimizer: Optimizer, *_: Any) -> None:
    for guards in _open_guards.copy():
        guards._before_optimizer_step(optimizer)


def _is_container(optimizer: Optimizer) -> bool:
    """Such a one may vote before it steps those inside, as torchtitan's does."""
    lists = (value for value in vars(optimizer).values() if isinstance(value, list))
    return any(isinstance(inner, Optimizer) for some in lists for inner in some)


# Once and for good, since PyTorch's list of hooks must not change while another thread steps.
register_optimizer_step_pre_hook(_tell_guards)


class Guards(Participant):
    def __init__(
        self, loop: Loop, registry: Registry, gradients: Gradients, update: TentativeUpdate
    ) -> None:
        self._loop, self._update = loop, update
        self._registry = registry
        self._gradients = gradients
        # Those that the program has named, which are the same on all replicas.
        self.optimizers: list[Optimizer] = []
        self.wrappers: list[Optimizer] = []
        # Registered containers' tensors, which the program may replace rather than change.
        self.loose: list[Tensor] = []
        # What LocalSGD or DiLoCo trains.
        self.synced: list[Tensor] = []
        # The position among the wrappers of the one that calls for the vote, if one does.
        self.voter = -1
        self.scaler_seen = False
        # Any that has taken a step, and whether it trains our parameters.
        self._seen: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        # Those that train our parameters, named or not, in the same order on all replicas.
        self._found: list[Optimizer] = []
        self.unregistered: Unregistered | None = None
        self._checks_left = _CHECKED_STEPS
        self._items_at_begin: list[tuple[str, object]] = []
        self._group_counts: list[int] = []
        self._unwrapped: list[Tensor] = []
        self._after_loop: dict[str, Memento] = {}
        _open_guards.add(self)

    def close(self) -> None:
        _open_guards.discard(self)
        if self.unregistered is not None:
            self.unregistered.close()

    def check_before_first_step(self, inventory: Inventory, flats: dict[Piece, Flat]) -> None:
        """`flats` has the registered state."""
        self._found = list(inventory.optimizers.values())
        self._check_state(flats)
        self._check_schedulers(inventory, flats)
        self._check_optimizers(inventory, flats)

    def loop_ended(self) -> None:
        shared = (p for p in self._registry if p.name != OWN and (self._loop.local or not p.local))
        self._after_loop = {piece.name: Memento(piece) for piece in shared}

    def changed_since_loop(self) -> bool:
        return any(memento.changed() for memento in self._after_loop.values())

    def loop_begins(self) -> None:
        mementos, self._after_loop = self._after_loop, {}
        for name, memento in mementos.items():
            if memento.changed():
                raise BadArgumentError(
                    f"{name!r} was changed between two loops over Manager.steps, which a restarted "
                    "replica would repeat; use one loop, and change it `if step.ends_epoch:`"
                )

    def before_start(self) -> None:
        counts = [len(optimizer.param_groups) for optimizer in self.optimizers]
        if not self._loop.started:
            self._group_counts = counts
        elif counts != self._group_counts:
            raise BadArgumentError(
                "an optimizer has gained a group of parameters, which a restarted replica would "
                "lack; give it all of them from the start, frozen if need be"
            )

    def begin(self) -> None:
        self.voter = -1
        if self._checks_left:
            self._items_at_begin = self._items()
            self._unwrapped = self._find_unwrapped()
            if self._loop.local:
                self._check_registered(self._items_at_begin)

    def before_vote(self) -> None:
        if self._loop.local:
            return
        if not self._loop.activity.communicated and any(
            p.grad is not None for p in self._unwrapped
        ):
            raise BadArgumentError(
                "nothing averages the gradients of some parameters; wrap all that is trained in "
                "stayline.DistributedDataParallel"
            )
        if self._checks_left:
            self._check_registered(self._items_at_begin)
            self._check_schedules()
        if self._found:
            self._check_same_update()

    def end(self, committed: bool) -> None:
        self._items_at_begin = []
        if committed and self._checks_left:
            self._checks_left -= 1

    def _items(self) -> list[tuple[str, object]]:
        return [item for p in self._registry if p.name != OWN for item in p.flatten().items]

    def _known_parameters(self) -> set[Tensor]:
        return {p for module in self._registry.modules for p in module.parameters()}

    def _all_optimizers(self) -> set[Optimizer]:
        # Any thread's optimizer adds to those, so this takes a copy.
        seen = (reference() for reference in self._seen.keyrefs())
        return {*self.optimizers, *(o for o in seen if o is not None and self._seen[o])}

    def _find_unwrapped(self) -> list[Tensor]:
        """A teacher may get gradients that nobody uses. An optimizer tells which ones are."""
        trained = {p for o in self._all_optimizers() for g in o.param_groups for p in g["params"]}
        wrapped = set(self._gradients.parameters)
        return list(trained - wrapped if wrapped else trained | self._known_parameters())

    def _before_optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._seen:
            ours = self._known_parameters()
            groups = optimizer.param_groups
            self._seen[optimizer] = any(p in ours for group in groups for p in group["params"])
            if self._seen[optimizer]:
                self._checks_left = _CHECKED_STEPS
                callers = {frame.f_code for frame, _ in traceback.walk_stack(None)}
                self.scaler_seen |= torch.amp.GradScaler.step.__code__ in callers
        if not self._seen[optimizer] and self.unregistered is not None:
            self.unregistered.check_optimizer(optimizer)
        if self._seen[optimizer]:
            _cuda.refuse_capture("an optimizer's step", "which would bypass the vote and healing")
        # PyTorch's distributed state_dict takes an empty step, and the audit calls it at the vote.
        loop = self._loop
        early = loop.is_open and self._seen[optimizer] and not (loop.local or loop.healing)
        if early and not (
            self._update.is_running or needs_closure(optimizer) or _is_container(optimizer)
        ):
            raise BadArgumentError(
                "the optimizer took a step that has not committed; call it after `with step:`, "
                "`if step.committed:`, or wrap it in a stayline.Optimizer"
            )

    def _check_schedulers(self, inventory: Inventory, flats: dict[Piece, Flat]) -> None:
        """Inside a state_dict of the program's a scheduler is known by its keys. One there may
        stand for several that are alike, so it is enough that one is unaccounted for."""
        parts = [part for part in self._registry.parts if isinstance(part, LRScheduler)]
        registered = {id(inner) for part in parts for inner in nested_schedulers(part)}
        items = [item for flat in flats.values() for item in flat.items]
        theirs = [item for part in parts for item in Flat("", part.state_dict()).items]
        for scheduler in inventory.schedulers.values():
            if isinstance(scheduler, LRScheduler) and id(scheduler) not in registered:
                key = "num_bad_epochs" if hasattr(scheduler, "num_bad_epochs") else "last_epoch"
                if len(_named(key, items)) <= len(_named(key, theirs)):
                    raise BadArgumentError(
                        f"the scheduler would not heal: give the {type(scheduler).__name__} to "
                        "Manager.register, or put it in the Manager's state_dict"
                    )

    def _check_optimizers(self, inventory: Inventory, flats: dict[Piece, Flat]) -> None:
        state = [leaf.tensor for flat in flats.values() for leaf in flat.leaves]
        in_modules = set(inventory.parameters)
        named = {p for optimizer in self.optimizers for p in parameters_of(optimizer)}
        for optimizer in self._found:
            kind, trained = type(optimizer).__name__, parameters_of(optimizer)
            for tensor in trained:
                outside = tensor.requires_grad and tensor not in in_modules
                if outside and not inventory.is_among(tensor, state):
                    raise BadArgumentError(
                        f"the {kind} trains a tensor of shape {list(tensor.shape)} that is in no "
                        "known module, so nothing averages or heals it; make it a parameter of a "
                        "registered module that is wrapped in stayline.DistributedDataParallel"
                    )
            # Any other is caught once it has state.
            unsaved = all(piece.transparent for piece in flats) and named.isdisjoint(trained)
            if unsaved and _will_have_state(optimizer):
                raise BadArgumentError(f"the optimizer would not heal: {_REGISTER}")

    def _check_state(self, flats: dict[Piece, Flat]) -> None:
        pieces = [
            [leaf.tensor for leaf in flat.leaves]
            for piece, flat in flats.items()
            if piece.name != SYNCS
        ]
        parameters = {local_of(p).data_ptr() for p in self._known_parameters()}
        trained = {*self._gradients.parameters, *self.synced}
        # A state_dict may give copies, so the model is known only by its size.
        others = parameters - {local_of(p).data_ptr() for p in trained}
        size = sum(t.numel() for piece in pieces for t in piece if t.data_ptr() not in others)
        if size < sum(local_of(p).numel() for p in trained if p.requires_grad):
            raise BadArgumentError(f"the model would not heal: {_REGISTER}")
        # Healing fills tensors in place. Two that are one here may be two on the others by then.
        uses = Counter(address for piece in pieces for address in {t.data_ptr() for t in piece})
        addresses = (t.data_ptr() for t in self.loose if t.numel())
        if any(uses[address] > 1 or address in parameters for address in addresses):
            raise BadArgumentError(
                "a tensor in a registered dict or list shares its memory with other state; clone "
                "it, or use copy.deepcopy on a state_dict"
            )

    def _check_registered(self, items: list[tuple[str, object]]) -> None:
        """The state may be copied or rearranged on its way to us, so it is known by its keys."""
        optimizers = self._all_optimizers()
        keys = Counter(key for o in optimizers for entry in o.state.values() for key in entry)
        needs = [("the optimizer", key, count) for key, count in keys.items()]
        if any(hasattr(o.step, "_wrapped_by_lr_sched") for o in (*optimizers, *self.wrappers)):
            needs.append(("the scheduler", "last_epoch", 1))
        if self.scaler_seen:
            needs.append(("the GradScaler", "_growth_tracker", 1))
        for owner, key, count in needs:
            if len(_named(key, items)) < count:
                raise BadArgumentError(f"{owner} would not heal: {_REGISTER}")

    def _check_schedules(self) -> None:
        # A shard's state_dict may run collectives, and only some shards may get here.
        if self._loop.info.shard_count > 1:
            return
        if _named("last_epoch", self._items()) != _named("last_epoch", self._items_at_begin):
            raise BadArgumentError(
                "a scheduler took its step inside an open one; call it right after the optimizer's"
            )

    def _check_same_update(self) -> None:
        rates = [group.get("lr", 0) for o in self._found for group in o.param_groups]
        rates = [rate for rate in rates if not isinstance(rate, Tensor) and rate is not None]
        self._loop.core.require_equal("learning rates", str([float(rate) for rate in rates]))
        if len(self.wrappers) > 1:
            self._loop.core.require_equal("optimizer that steps", str(self.voter))


def _will_have_state(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, torch.optim.SGD):
        return any(group["momentum"] for group in optimizer.param_groups)
    return type(optimizer).__module__.startswith("torch.optim.")


def _named(key: str, items: list[tuple[str, object]]) -> list[object]:
    return [value for name, value in items if name.rpartition(".")[2] == key]
