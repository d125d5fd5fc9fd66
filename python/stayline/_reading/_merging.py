"""Makes one state of those of a replica's shards.

A DTensor is put together from its parts. Dicts are joined, since each stage of a pipeline has keys
of its own. Anything else is the first shard's that has it.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stayline._reading._lazy import SEQUENCES, Box, LazyTensor, with_items
from stayline._reading._pieces import LocalPart
from stayline.errors import UnsupportedError


class Merger:
    def __init__(self, name: str) -> None:
        self._name = name
        # By the parts that each is made of, so that tied ones stay so.
        self._made: dict[object, LazyTensor] = {}
        self._warned = False

    def merge(self, values: dict[int, Any], path: str) -> object:
        """`values` is by shard."""
        first, *others = values.values()
        if any(type(other) is not type(first) for other in others):
            return self._of_first_kind(values, path)
        if isinstance(first, dict):
            keys = dict.fromkeys(key for value in values.values() for key in value)
            return with_items(first, {key: self._merge_at(values, key, path) for key in keys})
        if isinstance(first, SEQUENCES):
            if any(len(other) != len(first) for other in others):
                self._note_difference(path)
                values = {shard: v for shard, v in values.items() if len(v) == len(first)}
            return with_items(first, [self._merge_at(values, i, path) for i in range(len(first))])
        if isinstance(first, LocalPart):
            meshes = {repr(part.mesh): part for part in values.values()}
            return self._first_tensor([self._whole(p, values, path) for p in meshes.values()], path)
        if isinstance(first, LazyTensor):
            return self._first_tensor(list(values.values()), path)
        if any(repr(other) != repr(first) for other in others):
            self._note_difference(path)
        return first

    def _merge_at(self, values: dict[int, Any], key: Any, path: str) -> object:
        items = {s: v[key] for s, v in values.items() if not isinstance(v, dict) or key in v}
        return self.merge(items, f"{path}[{key!r}]")

    def _of_first_kind(self, values: dict[int, Any], path: str) -> object:
        self._note_difference(path)
        kind = type(next(iter(values.values())))
        return self.merge({s: value for s, value in values.items() if type(value) is kind}, path)

    def _first_tensor(self, tensors: list[LazyTensor], path: str) -> LazyTensor:
        first, *others = tensors

        def read() -> Tensor:
            tensor = first.read()
            if not all(_same(tensor, other.read()) for other in others):
                self._note_different_tensors(path, first)
            return tensor

        checked = dataclasses.replace(first, read=read, read_box=None) if others else first
        return self._made.setdefault(tuple(tensors), checked)

    def _whole(self, part: LocalPart, parts: dict[int, LocalPart], path: str) -> LazyTensor:
        mesh = np.array(part.mesh, dtype=np.int64)
        if len(set(mesh.flat)) < mesh.size:
            raise ValueError(f"{path} is on a mesh that has a shard twice")
        boxes: dict[LazyTensor, Box] = {}
        for place, shard in np.ndenumerate(mesh):
            box = box_of(part.shape, part.placements, mesh.shape, place, path)
            if box not in boxes.values():
                boxes[parts[int(shard)].local] = box
        for local, box in boxes.items():
            expected = part.local.dtype, tuple(side.stop - side.start for side in box)
            if (local.dtype, local.shape) != expected:
                raise ValueError(f"the parts of {path} do not make up its shape, {part.shape}")
        read_box = partial(_read_box, part.local.dtype, boxes)
        whole = LazyTensor(
            part.local.dtype,
            torch.Size(part.shape),
            partial(read_box, tuple(slice(0, size) for size in part.shape)),
            spec=part.local.spec,
            placements=part.placements,
            read_box=read_box,
        )
        # Empty parts are never tied.
        key = whole.dtype, whole.shape, *(local for local in boxes if local.nbytes)
        return self._made.setdefault(key, whole)

    def _note_different_tensors(self, path: str, first: LazyTensor) -> None:
        self._note_difference(path)

    def _note_difference(self, path: str) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("stayline").warning(
                "%s differs between the shards and is no DTensor, so %r has the first shard's; ask "
                "for another shard to get its own",
                path,
                self._name,
            )


def _read_box(dtype: torch.dtype, parts: dict[LazyTensor, Box], wanted: Box) -> Tensor:
    result = torch.empty([side.stop - side.start for side in wanted], dtype=dtype, device="cpu")
    for local, box in parts.items():
        common = [
            range(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(box, wanted, strict=True)
        ]
        if all(common):
            result[_within(wanted, common)] = local.read()[_within(box, common)]
    return result


def _within(box: Box, sides: list[range]) -> Box:
    pairs = zip(box, sides, strict=True)
    return tuple(slice(side.start - at.start, side.stop - at.start) for at, side in pairs)


def box_of(
    shape: Sequence[int],
    placements: list[list[Any]],
    counts: Sequence[int],
    place: Sequence[int],
    path: str,
) -> Box:
    """Where the part of the shard at that place in a mesh of `counts` lies.

    Each mesh dimension cuts what the ones before have left, as torch.chunk does. FSDP over tensor
    parallelism is the exception: it comes first in the mesh and cuts last, which is "strided"."""
    dimensions = list(zip(placements, counts, place, strict=True))
    cuts, strided = [], []
    for i, ([kind, *fields], count, index) in enumerate(dimensions):
        later = (n for p, n, _ in dimensions[i + 1 :] if p[:2] == ["Shard", *fields[:1]])
        if kind == "Shard":
            cuts.append((fields[0], count, index))
        elif kind == "_StridedShard" and fields[1] == math.prod(later):
            strided.append((fields[0], count, index))
        elif kind != "Replicate":
            raise UnsupportedError(
                f"{path} is spread as {placements}, which cannot be put together here; ask "
                "for each shard's part"
            )
    sides = [range(size) for size in shape]
    for dim, count, index in cuts + strided:
        length = -(-len(sides[dim]) // count)
        sides[dim] = sides[dim][index * length : (index + 1) * length]
    return tuple(slice(side.start, side.start + len(side)) for side in sides)


def _same(one: Tensor, other: Tensor) -> bool:
    alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return alike and torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (one, other)))
