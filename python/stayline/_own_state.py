"""The Manager's own piece of state. docs/reference/checkpoint-format.md lists its keys."""

from functools import partial
from typing import Any

from stayline._data._dataset_changes import DatasetChanges
from stayline._data._samplers import Samplers
from stayline._gradients._gradients import Gradients
from stayline._state import _stateful
from stayline._state._buffers import Buffers
from stayline._state._registry import OWN, Piece, Registry
from stayline._state._unlisted import Unlisted
from stayline._step._loop import Loop


class OwnState:
    def __init__(
        self,
        loop: Loop,
        registry: Registry,
        gradients: Gradients,
        buffers: Buffers,
        samplers: Samplers,
    ) -> None:
        self._loop, self._registry = loop, registry
        self._gradients, self._buffers, self._samplers = gradients, buffers, samplers
        self.unlisted: Unlisted | None = None
        self.dataset: DatasetChanges | None = None
        # This replica is finishing after a `break`, which a restarted one would never come to.
        self.stopping = False
        # So were the peers from which this replica has healed.
        self.peers_stopped = False
        signature = partial(_stateful.describe, gradients.parameters)
        registry.add(OWN, self._save, self._load, signature).reshards = True

    def undoable_pieces(self) -> list[Piece]:
        """All registered state, for Rollback. Where a step opens at the forward pass, what the
        program has set in a module since the last may be meant for this one."""
        pieces = [piece for piece in self._registry if piece.name != OWN]
        if (unlisted := self.unlisted) is None:
            return pieces

        def state() -> dict[str, object]:
            modules = unlisted.save_modules() if self._loop.driven_by_steps else {}
            return self._counters() | unlisted.save_updaters() | modules

        return [*pieces, Piece(OWN, state, self._load, str, self._registry)]

    def _counters(self) -> dict[str, object]:
        trained = [p.requires_grad for p in self._gradients.parameters]
        return {"batches": self._loop.batches, "trained": trained, "stopping": self.stopping}

    def _save(self) -> dict[str, object]:
        state = self._counters() | {"exchange": [self._buffers.exchanging, self._buffers.needed]}
        if self.dataset is not None:
            state["dataset"] = self.dataset.for_training
        if self._samplers.is_on:
            state["samplers"] = self._samplers.state_dict()
        return state | (self.unlisted.save() if self.unlisted else {})

    def _load(self, state: dict[str, Any]) -> None:
        self._loop.set_counters(state["batches"])
        self.peers_stopped = state.get("stopping", False)
        for parameter, trained in zip(self._gradients.parameters, state["trained"], strict=True):
            parameter.requires_grad_(trained)
        if "exchange" in state:
            self._buffers.exchanging, self._buffers.needed = state["exchange"]
            self._samplers.load_state_dict(state.get("samplers"))
        if "dataset" in state and self.dataset is not None:
            self.dataset.load(state["dataset"])
        if self.unlisted is not None:
            self.unlisted.load(state)
