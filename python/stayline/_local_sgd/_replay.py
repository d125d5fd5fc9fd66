"""Under LocalSGD and DiLoCo, brings a replica that has healed to where its state was taken.

State is taken in the middle of an iteration of the program's loop, and the replica that loads it
may stand anywhere else, as a joiner stands before the loop. If it just went on, it would step a
scheduler once more or once less than its peers. So it runs the program up to the same place in the
same iteration, with no update, and there loads the state again. Whatever the program has done to
registered state on the way does not count.
"""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from stayline._state._registry import OWN, SYNCS, Piece, Registry
from stayline._step._loop import Loop, Participant
from stayline._tensors import _tree
from stayline._tensors._dtensors import local_of

# A scheduler's tensors are smaller. A larger one keeps what the repeated iteration does to it.
_COPIED_BYTES = 16 * 1024


class Place(enum.Enum):
    # In the inner optimizer's `step`, after the update.
    STEP = enum.auto()
    # In the program's call of `sync`.
    SYNC = enum.auto()
    # Between two iterations, as before and after the loop.
    ELSEWHERE = enum.auto()


class _Snapshot:
    """A piece as it is now, but for the tensors that are large or at the addresses `weights`."""

    def __init__(self, piece: Piece, weights: set[int]) -> None:
        self._piece = piece
        flat = piece.flatten()
        self._text = flat.text
        self._tensors = [leaf.tensor for leaf in flat.leaves]
        self._copies = {
            i: leaf.tensor.detach().clone()
            for i, leaf in enumerate(flat.leaves)
            if len(leaf.memory) <= _COPIED_BYTES and leaf.tensor.data_ptr() not in weights
        }

    def load(self) -> None:
        for i, copy in self._copies.items():
            self._tensors[i].detach().copy_(copy)
        self._piece.load_state_dict(_tree.assemble(self._text, self._tensors))

    def leave_room_for_a_step(self) -> None:
        """A scheduler that has come to its end, as OneCycleLR can, refuses to be stepped again."""
        state = _tree.assemble(self._text, self._tensors)
        if ended := list(_ended_schedules(state)):
            for schedule in ended:
                schedule["last_epoch"] -= 1
            self._piece.load_state_dict(state)


def _ended_schedules(state: object) -> Iterator[dict[str, Any]]:
    if isinstance(state, dict):
        if "last_epoch" in state and state["last_epoch"] == state.get("total_steps"):
            yield state
        state = list(state.values())
    for part in state if isinstance(state, list | tuple) else ():
        yield from _ended_schedules(part)


class Replay(Participant):
    def __init__(self, loop: Loop, registry: Registry) -> None:
        self._loop = loop
        self._registry = registry
        # The inner step that comes next is one that the state has had.
        self.repeats_step = False
        self._here = Place.ELSEWHERE
        # Where the state was taken, until the program gets there.
        self._goal: Place | None = None
        # By the pieces' names: as they were taken, and as they were at the repeated inner step.
        self._taken: dict[str, _Snapshot] = {}
        self._at_step: dict[str, _Snapshot] = {}
        self._watching = False
        self._loading = False

    @property
    def place(self) -> Place:
        """Where the state belongs that would be served or saved now."""
        return self._goal or self._here

    def loaded(self, place: Place) -> None:
        """The state is being replaced by one that was taken at `place`."""
        self._goal = None if place is self._here else place
        # From an inner step the program comes to the rest of its iteration by itself.
        self.repeats_step = self._goal in (Place.STEP, Place.SYNC) and self._here is not Place.STEP
        self._at_step = {}

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """The program has come to `place`, where the replica may sync and heal."""
        if self._goal is not None:
            self._load(self._taken.values())
            if not self.repeats_step:
                self._goal = None
        self._taken, self._at_step = {}, {}
        self._here = place
        try:
            yield
        finally:
            self._here = Place.ELSEWHERE
        self._taken = self._snapshots() if self._goal is not None else {}
        self._load(self._taken.values(), _Snapshot.leave_room_for_a_step)

    def before_new_step(self) -> None:
        """If the program has not called `sync` again, that was between two iterations."""
        if self._goal is not None:
            self._load((self._at_step or self._taken).values())
            self._goal, self._taken, self._at_step = None, {}, {}

    def after_step(self) -> bool:
        """Returns whether the state is now that of an inner step."""
        self.repeats_step = False
        if self._goal is not Place.SYNC:
            return True
        self._at_step = self._snapshots()
        return False

    def before_start(self) -> None:
        if not self._watching:
            self._watching = True
            for piece in self._pieces():
                piece.load_state_dict = partial(self._heal, piece, piece.load_state_dict)
        self._load(self._taken.values() if self._goal is not None else ())

    def _heal(self, piece: Piece, load: Callable[[Any], object], state: object) -> None:
        """A heal in a read-only step is followed by no call of ours, so its state is noted here."""
        load(state)
        if self._here is Place.ELSEWHERE and not self._loading:
            self._taken[piece.name] = _Snapshot(piece, self._weights())

    def _load(
        self, snapshots: Iterable[_Snapshot], how: Callable[[_Snapshot], None] = _Snapshot.load
    ) -> None:
        self._loading = True
        try:
            with self._loop.loading():
                for snapshot in snapshots:
                    how(snapshot)
        finally:
            self._loading = False

    def _snapshots(self) -> dict[str, _Snapshot]:
        weights = self._weights()
        return {piece.name: _Snapshot(piece, weights) for piece in self._pieces()}

    def _pieces(self) -> list[Piece]:
        return [piece for piece in self._registry if piece.name not in (OWN, SYNCS)]

    def _weights(self) -> set[int]:
        modules = self._registry.modules
        return {local_of(p).data_ptr() for module in modules for p in module.parameters()}
