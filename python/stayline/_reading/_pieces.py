"""What one shard's file holds under a registered name, with its tensors left unread.

The Python package describes its state in JSON. A C++ program, and the sampler, have buffers and
bytes of their own. Nothing here trusts the file: each size is checked against its length.
"""

import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stayline import _core
from stayline._reading._lazy import LazyTensor
from stayline._tensors import _tree
from stayline._tensors._operands import buffer_of

_PYTHON_STATE = re.compile(rb'\{"format": \d+, "tensors": ')
_SAMPLER_SIGNATURE = re.compile(rb"\d+ (shuffled|ordered) samples in batches")


class StoredBuffer(NamedTuple):
    place: int
    name: bytes
    dtype: str
    size: int


@dataclass(frozen=True)
class LocalPart:
    """One shard's part of a DTensor."""

    local: LazyTensor
    shape: list[int]
    stride: list[int]
    # The shards, nested as the mesh's dimensions are.
    mesh: list[Any]
    mesh_names: list[str]
    placements: list[list[Any]]


@dataclass(frozen=True)
class StoredPiece:
    file: _core.ShardFile | _core.SavedState
    name: str
    signature: bytes
    metadata: bytes
    buffers: list[StoredBuffer]

    def decode(self) -> object:
        if _PYTHON_STATE.match(self.metadata):
            return self._python_state(self.metadata.decode())
        if _SAMPLER_SIGNATURE.match(self.signature):
            return {"position": self.metadata.hex()}
        tensors = {os.fsdecode(buffer.name): self._flat(buffer) for buffer in self.buffers}
        if self.metadata:
            return {"metadata": self.metadata, "buffers": tensors}
        return tensors[self.name] if list(tensors) == [self.name] else tensors

    def _python_state(self, text: str) -> object:
        return _tree.assemble(
            text,
            [self._lazy(*pair) for pair in zip(_tree.specs_in(text), self.buffers, strict=True)],
            dtensor=lambda parts: LocalPart(*parts),
            numpy=lambda parts: _array(*parts),
            sparse=lambda parts: _sparse(*parts),
        )

    def _flat(self, buffer: StoredBuffer) -> LazyTensor:
        name = "uint8" if buffer.dtype == "raw" else buffer.dtype
        count = buffer.size // _tree.dtype_named(name).itemsize
        return self._lazy(_tree.Spec(self.name, name, [count], [0], False, False), buffer)

    def _lazy(self, spec: _tree.Spec, buffer: StoredBuffer) -> LazyTensor:
        dtype = _tree.dtype_named(spec.dtype)
        model = torch.empty_permuted(spec.shape, spec.order, dtype=dtype, device="meta")
        if model.nbytes != buffer.size:
            raise ValueError(f"{spec.name!r} has shape {spec.shape}, and {buffer.size} bytes")

        def read() -> Tensor:
            leaf = _tree.Leaf.to_fill(spec, None, torch.device("cpu"))
            self.file.read(buffer.place, buffer_of(leaf.memory))
            return leaf.tensor

        return LazyTensor(dtype, model.shape, read, spec=spec)


def _array(data: LazyTensor, code: str, shape: list[int] | None) -> object:
    """One that could be a tensor is left unread."""
    kind = np.dtype(code)
    dtype = vars(torch).get(kind.name) if kind.isnative else None
    if shape is None or not isinstance(dtype, torch.dtype):
        return _tree.BUILDERS["numpy"]([data.read(), code, shape])
    model = torch.empty(shape, dtype=dtype, device="meta")
    if model.nbytes != data.nbytes:
        raise ValueError(f"an array has shape {shape}, and {data.nbytes} bytes")

    def read() -> Tensor:
        return torch.from_numpy(data.read().numpy().view(kind).reshape(shape))

    return LazyTensor(dtype, model.shape, read, is_array=True, spec=data.spec)


def _sparse(indices: LazyTensor, values: LazyTensor, *rest: object) -> object:
    return _tree.BUILDERS["sparse"]([indices.read(), values.read(), *rest])


def pieces_of(file: _core.ShardFile) -> dict[str, StoredPiece]:
    pieces = (
        StoredPiece(
            file, os.fsdecode(name), signature, metadata, [StoredBuffer(*b) for b in stored]
        )
        for name, signature, metadata, stored in file.pieces()
    )
    return {piece.name: piece for piece in pieces}


def piece_of(name: str, saved: _core.SavedState) -> StoredPiece:
    signature, metadata, stored = saved.piece()
    return StoredPiece(saved, name, signature, metadata, [StoredBuffer(*b) for b in stored])
