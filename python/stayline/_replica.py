"""A replica's training, as the package's public modules see it.

DistributedDataParallel, hybrid_shard, the optimizers and LocalSGD tell a Replica what they add to
the steps, and Manager is its face to the program. It knows none of them.
"""

import logging
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stayline import _core
from stayline._checks._guards import Guards
from stayline._checks._unregistered import Unregistered
from stayline._closures import Closures
from stayline._data._samplers import Samplers
from stayline._gradients._buckets import gpu_of
from stayline._gradients._finite import FiniteCheck
from stayline._gradients._gradients import Gradients
from stayline._gradients._shards import Shards
from stayline._own_state import OwnState
from stayline._reading._resharding import reshard
from stayline._state import _settings, _stateful
from stayline._state._attributes import storage_of
from stayline._state._buffers import Buffers
from stayline._state._inventory import Inventory
from stayline._state._registry import OWN, Piece, Registry
from stayline._state._rollback import Rollback
from stayline._state._tentative import TentativeUpdate
from stayline._state._unlisted import Unlisted
from stayline._step._loop import Loop
from stayline._step._phase import Phase
from stayline._tensors import _cuda, _optimizers
from stayline._tensors._heap import Heap
from stayline._tensors._tree import Flat
from stayline.errors import BadArgumentError
from stayline.loader import Loader


class Wrapper:
    """Stands for a model or an optimizer, and it is that which gets registered."""

    def _unwrapped(self) -> Any:
        raise NotImplementedError


class SelfRegistering:
    """Has made itself part of the job's state."""


class Replica:
    def __init__(
        self, core: _core.Manager, group: _core.Group, uses_nccl: bool, max_retries: int | None
    ) -> None:
        self.loop = loop = Loop(core, max_retries, self._before_first_step)
        self.registry = Registry(loop, self._reshard)
        self.gradients = Gradients(loop)
        self.update = TentativeUpdate()
        self.guards = Guards(loop, self.registry, self.gradients, self.update)
        self.loader: Loader | None = None
        self.uses_nccl = uses_nccl
        self._group = group
        self._buffers = Buffers(
            loop,
            self.registry,
            lambda: self.gradients.weight > 0,
            self.gradients.first_with_samples,
        )
        self._samplers = Samplers(loop)
        self._own = OwnState(loop, self.registry, self.gradients, self._buffers, self._samplers)
        self._tensors: dict[str, torch.Tensor] = {}  # Those that are registered by themselves.
        self._heap = Heap()
        self._inventory: Inventory | None = None
        self._loaded_own_checkpoint = False
        # The number of the step at which a loop has run to its end.
        self._complete_at: int | None = None
        self.undoable_pieces = self._own.undoable_pieces
        rollback = Rollback(loop, self.undoable_pieces, self.registry.parts)
        loop.participants += [self.update, self.gradients, self._buffers]
        loop.participants += [self.guards, self.registry, rollback, self._samplers]

    # Before the first step.

    def add_model(
        self,
        module: nn.Module,
        bucket_bytes: int,
        shards: Shards | None = None,
        share_buffers: bool = True,
    ) -> None:
        """Has its gradients averaged. Call `before_forward` and `after_forward` around it."""
        self.registry.modules.append(module)
        self.gradients.add(module, bucket_bytes, shards)
        if share_buffers:
            self._buffers.add(module)

    def add_local_models(self, modules: list[nn.Module], optimizer: Optimizer) -> None:
        """Each replica trains these by itself, and the steps are their syncs."""
        self.registry.modules += modules
        self.guards.synced += [p for module in modules for p in module.parameters()]
        self.add_optimizer(optimizer)
        optimizer.register_step_pre_hook(lambda *_: self._samplers.note_training())
        self.loop.train_locally()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.registry.check_open("an optimizer")
        optimizer = optimizer._unwrapped() if isinstance(optimizer, Wrapper) else optimizer
        if optimizer not in self.guards.optimizers:
            self.guards.optimizers.append(optimizer)
            _optimizers.keep_dtypes(optimizer, when=lambda: self.loop.healing)
            self._heap.search_ahead()

    def add_loader(self, name: str, loader: Loader) -> None:
        self.registry.check_open("a loader")
        if self.loader is not None:
            raise BadArgumentError(
                f"{name!r} is a second loader, and a step has only one batch; combine the data "
                "sets, as with StackDataset, and give validation data to Manager.evaluate"
            )
        loader._attach(name, self.loop, self.registry, self.gradients)
        self.loader, self._own.dataset = loader, loader._dataset_changes

    def add_state(self, name: str, thing: object, local: bool = False) -> None:
        if isinstance(thing, Wrapper) and isinstance(thing, nn.Module):
            thing = thing._unwrapped()
        _stateful.check(name, thing)
        piece = self.registry.add(
            name,
            partial(_stateful.state_of, thing),
            partial(_stateful.restore, thing),
            partial(_stateful.signature_of, thing),
        )
        self.guards.loose += _stateful.loose_tensors(thing)
        if isinstance(thing, torch.Tensor):
            self._tensors[name] = thing
        piece.reshards = True
        parts = list(_stateful.parts_of(thing))
        piece.local, piece.transparent = local, all(map(_stateful.is_transparent, parts))
        self.registry.parts += parts
        self.registry.local_parts += parts if local else []
        for i, part in enumerate(parts):
            if isinstance(part, Loader):
                raise BadArgumentError(
                    f"a loader needs a name of its own, and is inside {name!r}; write "
                    "manager.register(loader=loader)"
                )
            if isinstance(part, nn.Module):
                self.registry.modules.append(part)
                self.registry.module_names.setdefault(
                    part, name if part is thing else f"{name}[{i}]"
                )
            elif isinstance(part, Optimizer):
                self.add_optimizer(part)
            elif isinstance(part, torch.amp.GradScaler) and part.is_enabled():
                # It makes its scale on first use, and a joiner's first step has no loss to scale.
                part.scale(torch.zeros((), device=part._device))

    def load_counters(self, step: int, batches: int) -> None:
        """From a checkpoint of the program's own, or from state that heals."""
        self.loop.set_counters(batches, None if self.loop.healing else step)
        self._loaded_own_checkpoint |= not self.loop.healing

    def settings(self) -> dict[str, str]:
        """What makes this job this job. For before the first step, which may replace the state."""
        inventory = self._inventory or self._take_inventory(
            self._heap.objects(), (p.flatten() for p in self.registry if p.name != OWN)
        )
        of_data = {} if self.loader is None else self.loader.settings()
        return of_data | _settings.settings_of(
            inventory.modules,
            inventory.optimizers,
            inventory.schedulers,
            self._tensors,
            moved_on=self._loaded_own_checkpoint,
        )

    # In the steps.

    @property
    def epoch(self) -> int:
        return 0 if self.loader is None else self.loader.epoch

    @torch._disable_dynamo
    def before_forward(self, module: nn.Module) -> None:
        loop = self.loop
        opens = self.guards.wrappers and not loop.driven_by_steps and module.training
        if (
            (opens or loop.armed)
            and torch.is_grad_enabled()
            and loop.phase is Phase.BETWEEN_STEPS
            and not _cuda.is_capturing()
        ):
            loop.open()
        if module.training:
            self._samplers.note_training()

    @torch._disable_dynamo
    def after_forward(self, output: object) -> None:
        if torch.is_grad_enabled():
            self.gradients.watch(output)

    def begin_loop(self) -> None:
        self.loop.drive_by_steps()
        self.guards.loop_begins()

    def peers_have_stopped(self) -> bool:
        """Whether the step that has just started has come from peers that broke out of the loop."""
        self._own.peers_stopped &= not self.loop.info.resumed
        return self._own.peers_stopped

    def end_loop(self) -> None:
        self._complete_at = self.loop.number
        self.guards.loop_ended()

    # At the end.

    @property
    def is_complete(self) -> bool:
        """A loop has run to its end, and no step has committed since."""
        return self._complete_at == self.loop.number

    def finish(self, audit: bool, broke_out: bool) -> None:
        self._own.stopping = broke_out or self._own.peers_stopped
        self.loop.finish(audit)
        self._samplers.report_unused()
        if self.guards.unregistered is not None:
            self.guards.unregistered.close()

    def give_up(self, error: BaseException | None) -> None:
        """The program is ending, for `error` if there is one, and the job has not finished."""
        loop, driver = self.loop, self.loop.thread
        busy = driver is not threading.current_thread() and driver.is_alive()
        if loop.finished or not loop.started or busy:
            return
        try:
            after_loop = self.is_complete and not loop.local
            loop.give_up(error, (loop.whole or after_loop) and not self.guards.changed_since_loop())
        except Exception as failure:
            logging.getLogger("stayline").warning("the state was not saved: %s", failure)

    def close(self) -> None:
        self.loop.close()
        self.guards.close()
        self.gradients.close()
        self._samplers.close()
        if self.loader is not None:
            self.loader.close()

    def _before_first_step(self) -> None:
        """Finds all that takes part in training, and refuses what would not heal. It runs again if
        it has raised."""
        objects = self._heap.objects()
        # State that cannot travel is to show now, and not when the first replica fails.
        flats = {piece: piece.flatten() for piece in self.registry if piece.name != OWN}
        inventory = self._inventory = self._take_inventory(objects, flats.values())
        self.guards.check_before_first_step(inventory, flats)
        unlisted = self._own.unlisted = Unlisted(self.loop, inventory)
        self._buffers.follow(unlisted.module_scopes)
        self.registry.changes_in_a_step = self._buffers.changes_in_a_step
        self.registry.prepare = unlisted.prepare
        self.guards.unregistered = Unregistered(self.loop, self.registry, inventory)
        self.loop.participants += [unlisted, self.guards.unregistered]
        if not self.loop.local:
            unwrapped = self._unwrapped(inventory)
            self.loop.participants.append(self._finite_check(unwrapped, flats.values()))
            repeating = list(filter(_optimizers.needs_closure, inventory.optimizers.values()))
            for optimizer in repeating:
                Closures(self.loop, self.gradients, self.update).follow(optimizer)
            # Gradients that the program averages by itself, or has used, cannot be sent again.
            if (
                self.loader is not None
                and self.gradients.parameters
                and not (unwrapped or repeating or self.gradients.has_comm_hook)
            ):
                self.loop.set_loss_policy(self.loader._on_loss)
        for name, value in self.settings().items():
            self.loop.core.register_setting(name, value)
        # So NCCL is set up along with each quorum, and not in the middle of a backward pass.
        if (gpu := gpu_of(self.gradients.parameters or self.guards.synced)) is not None:
            self._group.use_gpu(gpu.index)

    def _reshard(self, piece: Piece, shards: list[_core.SavedState]) -> object:
        assert self._inventory is not None
        return reshard(piece, shards, self._inventory.optimizers.values())

    def _unwrapped(self, inventory: Inventory) -> list[torch.Tensor]:
        trained = [p for o in inventory.optimizers.values() for p in _optimizers.parameters_of(o)]
        wrapped = set(self.gradients.parameters)
        return [p for p in trained or inventory.parameters if p not in wrapped]

    def _finite_check(self, unwrapped: list[torch.Tensor], flats: Iterable[Flat]) -> FiniteCheck:
        # A scaler may be inside a state_dict of the program's.
        keys = (key for flat in flats for key, _ in flat.items)
        scaled = any(key.endswith("_growth_tracker") for key in keys)
        return FiniteCheck(self.loop, self.gradients, unwrapped, scaled)

    def _take_inventory(self, objects: list[Any], flats: Iterable[Flat]) -> Inventory:
        leaves = [leaf for flat in flats for leaf in flat.leaves]
        storages = {storage_of(leaf.tensor): leaf.spec.name for leaf in reversed(leaves)}
        averaged = [*self.gradients.parameters, *self.guards.synced]
        return Inventory(objects, self.registry, averaged, self.guards.optimizers, storages)


class HasReplica:
    """A Manager, for the modules that it imports itself."""

    _replica: Replica


def replica_of(manager: HasReplica) -> Replica:
    return manager._replica
