"""The state that heals, in named pieces, as the library's hooks want it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stayline import _core, _tree
from stayline._dtensors import local_of
from stayline._loop import Loop, Participant
from stayline._operands import buffer_of
from stayline.errors import BadArgumentError

# The names of the pieces that the Manager, and LocalSGD or DiLoCo, keep for themselves.
OWN = "stayline.averaged"
SYNCS = "stayline.syncs"

_Described = tuple[str, list[tuple[str, _core.Buffer, bool]]]


@dataclass
class Piece:
    name: str
    state_dict: Callable[[], object]
    load_state_dict: Callable[[Any], object]
    signature: Callable[[], str]
    modules: list[nn.Module]
    # Each replica has its own, and a joiner starts from one peer's.
    local: bool = False
    _incoming: list[_tree.Leaf] = field(default_factory=list)

    def flatten(self) -> _tree.Flat:
        if self.local:
            return _tree.Flat(self.name, self.state_dict(), lambda _: True)
        buffers = (local_of(buffer) for module in self.modules for buffer in module.buffers())
        changing = {buffer.data_ptr() for buffer in buffers if buffer.layout is torch.strided}
        return _tree.Flat(self.name, self.state_dict(), changing.__contains__)

    def save(self) -> _Described:
        flat = self.flatten()
        return flat.text, _describe(flat.leaves)

    def allocate(self, metadata: str) -> _Described:
        twins = {leaf.spec.name: leaf for leaf in self.flatten().leaves}
        specs = _tree.specs_in(metadata)
        self._incoming = [_tree.Leaf.to_fill(spec, twins.get(spec.name)) for spec in specs]
        return metadata, _describe(self._incoming)

    def load(self, metadata: str) -> None:
        leaves, self._incoming = self._incoming, []
        self.load_state_dict(_tree.assemble(metadata, [leaf.tensor for leaf in leaves]))


def _describe(leaves: list[_tree.Leaf]) -> list[tuple[str, _core.Buffer, bool]]:
    return [(leaf.spec.name, buffer_of(leaf.memory), not leaf.spec.copied) for leaf in leaves]


class Registry(Participant):
    """Hands the pieces over just before the first step. Until then they need not be ready."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._pieces: dict[str, Piece] = {}
        # All that are known, whether or not they are a piece of their own.
        self.modules: list[nn.Module] = []

    def __iter__(self) -> Iterator[Piece]:
        return iter(self._pieces.values())

    def add(
        self,
        name: str,
        state_dict: Callable[[], object],
        load_state_dict: Callable[[Any], object],
        signature: Callable[[], str] = str,
        replace: bool = False,
    ) -> None:
        self.check_open(f"state {name!r}")
        if name in self._pieces and not replace:
            raise BadArgumentError(f"state {name!r} is already registered")
        self._pieces[name] = Piece(name, state_dict, load_state_dict, signature, self.modules)

    def check_open(self, what: str) -> None:
        if self._loop.started:
            raise BadArgumentError(f"{what} must be registered before the first step")

    def before_start(self) -> None:
        if self._loop.started:
            return
        # State that cannot travel is to show now, and not when the first replica fails.
        for piece in self:
            piece.local = self._loop.local and piece.name != SYNCS
            piece.flatten()
        for piece in self:
            self._loop.core.register_state(piece.name, piece.signature(), piece)
        self._loop.started = True
