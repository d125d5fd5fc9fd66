"""A value of the kinds that state may hold, as one string of bytes for a peer."""

import contextlib
import struct
from typing import Any

import torch

from stayline import _core
from stayline._tensors import _tree
from stayline._tensors._operands import buffer_of

_HEADER = struct.Struct("<Q")


def pack(value: object) -> bytes:
    """Raises TypeError for what cannot travel."""
    flat = _tree.Flat("", value)
    text = flat.text.encode()
    tensors = (leaf.memory.cpu().numpy().data for leaf in flat.leaves)
    return b"".join([_HEADER.pack(len(text)), text, *tensors])


def try_pack(value: object) -> bytes | None:
    with contextlib.suppress(TypeError):
        return pack(value)
    return None


def unpack(packed: bytes, gpu: torch.device | None = None) -> Any:
    """Tensors that were on a GPU go to `gpu`."""
    offset = _HEADER.size + _HEADER.unpack_from(packed)[0]
    text, tensors = packed[_HEADER.size : offset].decode(), []
    for spec in _tree.specs_in(text):
        leaf = _tree.Leaf.to_fill(spec, None, torch.device("cpu"))
        end = offset + len(leaf.memory)
        leaf.memory.numpy().data[:] = memoryview(packed)[offset:end]
        tensors.append(leaf.tensor.to(gpu) if spec.on_gpu and gpu else leaf.tensor)
        offset = end
    return _tree.assemble(text, tensors)


def digest_of(value: object) -> int:
    """Of the parts of `value` that can travel."""
    packed = bytearray(try_pack(plain_containers(value)) or b"\0")
    return _core.digest(buffer_of(torch.frombuffer(packed, dtype=torch.uint8)))


def plain_containers(value: Any) -> Any:
    """With dicts and lists for all kinds of mapping and sequence."""
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return {key: plain_containers(value[key]) for key in list(value.keys())}
    return list(map(plain_containers, value)) if isinstance(value, list | tuple) else value
