"""The state that heals, in named pieces, as the library's hooks want it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from stayline import _core
from stayline._state._places import Places
from stayline._step._loop import Loop, Participant
from stayline._tensors import _tree
from stayline._tensors._operands import buffer_of
from stayline.errors import BadArgumentError

# The names of the pieces that the Manager, and LocalSGD or DiLoCo, keep for themselves.
OWN = "stayline.averaged"
SYNCS = "stayline.syncs"

_Described = tuple[str, list[tuple[str, _core.Buffer, bool]]]


@dataclass(eq=False)
class Piece:
    name: str
    state_dict: Callable[[], object]
    load_state_dict: Callable[[Any], object]
    signature: Callable[[], str]
    registry: "Registry"
    # Each replica has its own, and a joiner starts from one peer's.
    local: bool = False
    # It was given as objects whose state_dicts hold nothing but their own state.
    transparent: bool = False
    # Its signature says nothing that its tensors do not, so it can resume on other shards.
    reshards: bool = False
    _incoming: list[_tree.Leaf] = field(default_factory=list)

    def flatten(self) -> _tree.Flat:
        if self.local or self.name == OWN:
            return _tree.Flat(self.name, self.state_dict(), lambda *_: True)
        return _tree.Flat(self.name, self.state_dict(), self.registry.changes_in_a_step())

    def save(self) -> _Described:
        """Has no effect on the state, and may be called inside a step."""
        flat = self.flatten()
        return flat.text, _describe(flat.leaves)

    def allocate(self, metadata: str) -> _Described:
        self.registry.forget_arrival(self.name)
        # A tensor that a module merely points to, such as its last input, must not be written to.
        own = [] if self.name == OWN else self.flatten().leaves
        twins = {leaf.spec.name: leaf for leaf in own}
        specs = _tree.specs_in(metadata)
        # What an interrupted heal has filled in part is filled further.
        wanted = {spec.name: spec for spec in specs}
        twins |= {
            leaf.spec.name: leaf
            for leaf in self._incoming
            if wanted.get(leaf.spec.name) == leaf.spec
        }
        places = self.registry.places()
        self._incoming = [
            _tree.Leaf.to_fill(spec, twins.get(spec.name), places.device_for(spec))
            for spec in specs
        ]
        return metadata, _describe(self._incoming)

    def load(self, metadata: str) -> None:
        leaves, self._incoming = self._incoming, []
        self.registry.arrive(self.name, _tree.assemble(metadata, [leaf.tensor for leaf in leaves]))

    def reshard(self, shards: list[_core.SavedState]) -> None:
        self.registry.arrive(self.name, self.registry.reshard(self, shards))


def _describe(leaves: list[_tree.Leaf]) -> list[tuple[str, _core.Buffer, bool]]:
    return [(leaf.spec.name, buffer_of(leaf.memory), not leaf.spec.copied) for leaf in leaves]


class Registry(Participant):
    """Hands the pieces over just before the first step. Until then they need not be ready."""

    def __init__(
        self, loop: Loop, reshard: Callable[[Piece, list[_core.SavedState]], object]
    ) -> None:
        self._loop = loop
        # Gives this shard's state of a piece, from what other shards have saved.
        self.reshard = reshard
        self._handed_over = False
        self._pieces: dict[str, Piece] = {}
        self._arrived: dict[str, Any] = {}
        # All that are known, whether or not they are a piece of their own.
        self.modules: list[nn.Module] = []
        # What was registered, with dicts and lists taken apart, and the modules' names.
        self.parts: list[object] = []
        self.local_parts: list[object] = []
        self.module_names: dict[nn.Module, str] = {}
        # Gives the test of whether a tensor, by its address and name, may change during a step.
        self.changes_in_a_step: Callable[[], Callable[[int, str], bool]] = lambda: lambda *_: False
        # Is given the state of the piece OWN before any is loaded.
        self.prepare: Callable[[Any], None] = lambda _: None

    def __iter__(self) -> Iterator[Piece]:
        """OWN comes last, for it has the last word on what the others load."""
        return iter(sorted(self._pieces.values(), key=lambda piece: piece.name == OWN))

    def add(
        self,
        name: str,
        state_dict: Callable[[], object],
        load_state_dict: Callable[[Any], object],
        signature: Callable[[], str] = str,
        replace: bool = False,
    ) -> Piece:
        self.check_open(f"state {name!r}")
        if name in self._pieces and not replace:
            raise BadArgumentError(f"state {name!r} is already registered; use another name")
        self._pieces[name] = Piece(name, state_dict, load_state_dict, signature, self)
        return self._pieces[name]

    def places(self) -> Places:
        return Places(self.modules, self.parts)

    def check_open(self, what: str) -> None:
        if self._handed_over:
            raise BadArgumentError(
                f"{what} must be registered before the first step; move that above the loop"
            )

    def forget_arrival(self, name: str) -> None:
        self._arrived.pop(name, None)

    def arrive(self, name: str, state: object) -> None:
        """The library hands over all pieces in turn. They are loaded once the last is here."""
        self._arrived[name] = state
        if len(self._arrived) < len(self._pieces):
            return
        states, self._arrived = self._arrived, {}
        self.prepare(states[OWN])
        for key in sorted(states, key=lambda key: (key == OWN, key)):
            self._pieces[key].load_state_dict(states.pop(key))

    def before_start(self) -> None:
        if self._handed_over:
            return
        for piece in self:
            piece.local |= self._loop.local and piece.name != SYNCS
        for piece in self:
            self._loop.core.register_state(piece.name, piece.signature(), piece, piece.reshards)
        self._handed_over = True
