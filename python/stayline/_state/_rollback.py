"""Keeps a step that did not commit from changing the state.

A loop that calls scheduler.step() or scaler.update() whatever the vote said would drift from a run
without failures. Such changes are undone. Of a large tensor that all replicas hold alike, such as a
weight, only a digest is kept, so a change to one is an error.
"""

import logging
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from stayline import _core
from stayline._state._registry import Piece
from stayline._step._loop import Loop, Participant
from stayline._tensors import _tree
from stayline._tensors._operands import buffer_of
from stayline.errors import BadArgumentError

_COPIED_WHOLE = 16 * 1024


def digest(memory: Tensor) -> int:
    """Of all the bytes in a contiguous tensor of uint8."""
    return _core.digest(buffer_of(memory))


class Memento:
    """A piece of state as it is now. Its large tensors that may change in a step, such as buffers,
    are copied `with_buffers`, and otherwise are free to change."""

    def __init__(self, piece: Piece, with_buffers: bool = False) -> None:
        self._piece = piece
        self._flat = piece.flatten()
        self._records = [_record(leaf, with_buffers) for leaf in self._flat.leaves]

    def changed(self) -> bool:
        now = self._piece.flatten()
        return now.text != self._flat.text or any(self._compare(now))

    def undo(self) -> bool:
        """Returns whether there was anything to undo."""
        now = self._piece.flatten()
        changed = list(self._compare(now))
        if now.text == self._flat.text and not any(changed):
            return False
        present = {leaf.spec.name: leaf for leaf in now.leaves}
        tensors = [
            _restored(old, record) if differs else present.get(old.spec.name, old).tensor
            for old, record, differs in zip(self._flat.leaves, self._records, changed, strict=True)
        ]
        self._piece.load_state_dict(_tree.assemble(self._flat.text, tensors))
        return True

    def _compare(self, now: _tree.Flat) -> Iterator[bool]:
        """Whether each of the old tensors has changed."""
        present = {leaf.spec.name: leaf for leaf in now.leaves}
        for old, record in zip(self._flat.leaves, self._records, strict=True):
            new = present.get(old.spec.name, old)
            if record is None or new.spec != old.spec:
                yield record is not None
            elif isinstance(record, Tensor):
                yield not torch.equal(new.memory, record)
            else:
                yield digest(new.memory) != record


def _record(leaf: _tree.Leaf, with_buffers: bool) -> Tensor | int | None:
    if len(leaf.memory) <= _COPIED_WHOLE or (leaf.spec.copied and with_buffers):
        return leaf.memory.clone()
    return None if leaf.spec.copied else digest(leaf.memory)


def _restored(old: _tree.Leaf, record: Tensor | int | None) -> Tensor:
    if not isinstance(record, Tensor):
        raise BadArgumentError(
            f"{old.spec.name} was changed after a step that did not commit; change state only "
            "`if step.committed:` or `if optimizer.committed:`"
        )
    copy = _tree.Leaf.to_fill(old.spec, None, old.tensor.device)
    copy.memory.copy_(record)
    return copy.tensor


class Rollback(Participant):
    def __init__(
        self, loop: Loop, pieces: Callable[[], Iterable[Piece]], parts: list[object]
    ) -> None:
        self._loop = loop
        self._parts = parts
        self._pieces = pieces
        self._mementos: dict[str, Memento] = {}
        self._failed = False

    def end(self, committed: bool) -> None:
        self._failed = not committed
        if self._loop.reason is not None:
            # Replicas that train by themselves send a failed sync again at once.
            with_buffers = not self._loop.local
            self._mementos = {piece.name: Memento(piece, with_buffers) for piece in self._pieces()}

    def before_start(self) -> None:
        for part in self._parts if self._failed else ():
            # It remembers `unscale_` until `update`, which a failed step does not get to.
            if isinstance(part, torch.amp.GradScaler) and part.is_enabled():
                part._per_optimizer_states.clear()
        for name, memento in self._mementos.items():
            if memento.undo():
                logging.getLogger("stayline").info("undid what a failed step did to %r", name)
        self._mementos = {}
