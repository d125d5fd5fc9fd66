"""This shard's state, from a checkpoint that was divided otherwise.

The saved shards are merged into one state, which is left unread. Each of its tensors is then spread
as the first of these that there is: the tensor in the same place of this replica's own state; for
an optimizer's state, its parameter; the tensor as it was saved, on the one mesh of the parameters.
"""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stayline import _core
from stayline._reading._checkpoint import with_plain_keys
from stayline._reading._lazy import SEQUENCES, LazyTensor, with_items
from stayline._reading._merging import Merger, box_of
from stayline._reading._pieces import piece_of
from stayline._state._registry import OWN, Piece
from stayline._tensors import _dtensors
from stayline._tensors._optimizers import parameters_of
from stayline.errors import RanksDisagreeError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def reshard(
    piece: Piece, shards: list[_core.SavedState], optimizers: Iterable[Optimizer]
) -> object:
    values = {shard: piece_of(piece.name, saved).decode() for shard, saved in enumerate(shards)}
    whole = _StrictMerger(piece.name).merge(values, piece.name)
    own = None if piece.name == OWN else piece.state_dict()
    _check_same_tensors(whole, own, piece.name)
    return _Spreader(piece, list(optimizers)).spread(whole, own, piece.name)


def _check_same_tensors(saved: object, own: object, name: str) -> None:
    """What the signature of a tensor or a module says, apart from how they are spread."""
    pairs = [(name, saved, own)] if isinstance(own, Tensor) else []
    if isinstance(saved, dict) and isinstance(own, dict) and hasattr(own, "_metadata"):
        pairs = [(f"{name}[{key!r}]", saved.get(key), item) for key, item in own.items()]
    for path, there, here in pairs:
        if not (isinstance(there, LazyTensor) and isinstance(here, Tensor)):
            continue
        may_change = here is not own and there.spec is not None and there.spec.copied
        if (there.dtype, there.shape) != (here.dtype, here.shape) and not may_change:
            raise _mismatch(path, there, here)


def _mismatch(path: str, saved: LazyTensor, own: Tensor) -> Exception:
    here, there = (f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in (own, saved))
    return RanksDisagreeError(
        f"this replica's state differs from the checkpoint's: {path} is {here} here, and {there} "
        "there; to start over, use another folder"
    )


class _StrictMerger(Merger):
    """To go on with the first shard's weights in place of all would be a wrong result."""

    def _note_different_tensors(self, path: str, first: LazyTensor) -> None:
        if first.spec is None or not first.spec.copied:
            raise RanksDisagreeError(
                f"cannot reshard the checkpoint: {path} differs between its shards and is no "
                "DTensor; resume with the number of shards that saved it"
            )
        self._note_difference(path)

    def _note_difference(self, path: str) -> None:
        if not self._warned and self._name != OWN:
            self._warned = True
            logging.getLogger("stayline").warning(
                "%s differs between the checkpoint's shards, so all take the first one's", path
            )


class _Spreader:
    def __init__(self, piece: Piece, optimizers: list[Optimizer]) -> None:
        self._places = piece.registry.places()
        self._optimizers = optimizers
        parameters = (p for module in piece.registry.modules for p in module.parameters())
        self._meshes = {p.device_mesh for p in parameters if _dtensors.is_dtensor(p)}
        # So that those which are tied stay so.
        self._made: dict[LazyTensor, object] = {}

    def spread(self, saved: Any, own: Any, path: str) -> object:
        if isinstance(saved, LazyTensor):
            if saved not in self._made:
                self._made[saved] = self._tensor(saved, own, path)
            return self._made[saved]
        if isinstance(saved, SEQUENCES):
            twins = iter(own if isinstance(own, SEQUENCES) else ())
            items = [self.spread(x, next(twins, None), f"{path}[{i}]") for i, x in enumerate(saved)]
            return with_items(saved, items)
        if not isinstance(saved, dict):
            return saved
        own = own if isinstance(own, dict) else {}
        saved = _with_keys_of(own, saved)
        if saved.keys() == {"state", "param_groups"}:
            own = {**own, "state": self._parameters_for(saved) or own.get("state")}
        return with_items(
            saved, {k: self.spread(x, own.get(k), f"{path}[{k!r}]") for k, x in saved.items()}
        )

    def _parameters_for(self, saved: dict[str, Any]) -> dict[int, dict[str, Tensor]]:
        """An optimizer has no state before its first step, so its parameters stand in."""
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        matches = [
            {
                index: {
                    key: parameter
                    for key, item in saved["state"].get(index, {}).items()
                    if isinstance(item, LazyTensor) and item.shape == parameter.shape
                    if key != "step"
                }
                for index, parameter in enumerate(parameters_of(optimizer))
            }
            for optimizer in self._optimizers
            if [len(group["params"]) for group in optimizer.param_groups] == sizes
        ]
        best = max(matches, key=lambda match: sum(map(len, match.values())), default={})
        return best if any(best.values()) else {}

    def _tensor(self, saved: LazyTensor, own: object, path: str) -> object:
        if saved.is_array or saved.spec is None:
            return saved.load()
        if not isinstance(own, Tensor):
            device = self._places.device_for(saved.spec)
            meshes = [mesh for mesh in self._meshes if mesh.ndim == len(saved.placements or ())]
            if saved.placements is None or len(meshes) != 1:
                return saved.read().to(device)
            return _part_of(saved, meshes[0], saved.placements, device, path)
        if own.shape != saved.shape and (_dtensors.is_dtensor(own) or not saved.spec.copied):
            raise _mismatch(path, saved, own)
        device = _dtensors.local_of(own).device
        if not _dtensors.is_dtensor(own):
            return saved.read().to(device)
        return _part_of(saved, own.device_mesh, _dtensors.placements_of(own), device, path)


def _part_of(
    saved: LazyTensor,
    mesh: "DeviceMesh",
    placements: list[list[Any]],
    device: torch.device,
    path: str,
) -> Tensor:
    box = box_of(saved.shape, placements, mesh.shape, mesh.get_coordinate() or (), path)
    local = saved.read_box(box) if saved.read_box else saved.read()[box].clone()
    stride = torch.empty(saved.shape, device="meta").stride()
    return _dtensors.on_mesh(local.to(device), saved.shape, stride, mesh, placements)


def _with_keys_of(own: dict[Any, Any], saved: dict[Any, Any]) -> dict[Any, Any]:
    """The keys of a module's state_dict depend on what it is wrapped in."""
    if own.keys() == saved.keys() or not (
        hasattr(own, "_metadata") and hasattr(saved, "_metadata")
    ):
        return saved
    plain = with_plain_keys(saved, may_be_wrapped=True)
    names = dict(zip(own, with_plain_keys(own, may_be_wrapped=True), strict=True))
    if set(names.values()) != plain.keys():
        return saved
    renamed: dict[Any, Any] = with_items(own, {key: plain[name] for key, name in names.items()})
    return renamed
