"""Writes a state in other programs' formats, with one tensor in memory at a time."""

import bisect
import json
import pickle
import tempfile
import zipfile
from collections import defaultdict, deque
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from stayline._reading._lazy import LazyTensor, leaves, replace_tensors, with_items
from stayline._tensors._tree import Leaf
from stayline.errors import UnsupportedError

_ZIP64_HEADER_BYTES = 50
_SAFETENSORS_TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


def write_safetensors(state: dict[Any, Any], path: Path) -> None:
    """Its library wants all tensors in memory at once. The format is the length of a JSON header,
    that header, and the tensors' bytes with no gaps. Tied tensors are repeated."""
    tensors: dict[str, LazyTensor] = {}
    for key, leaf in leaves(_portable(state)):
        if not isinstance(leaf, LazyTensor) or leaf.dtype not in _SAFETENSORS_TYPES:
            kind = leaf.dtype if isinstance(leaf, LazyTensor) else type(leaf).__name__
            raise UnsupportedError(
                f"safetensors cannot hold {key}, of type {kind}; write a .pt file"
            )
        if key in tensors or key == "__metadata__":
            raise UnsupportedError(f"two entries would be called {key}; write a .pt file")
        tensors[key] = leaf
    # With the widest first, all are aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        dtype = _SAFETENSORS_TYPES[tensor.dtype]
        header[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(_bytes_of(tensor))


def write_torch(state: object, path: Path) -> None:
    """The file is a zip archive with a record for each tensor. PyTorch writes it with gaps for
    those, and says where they are. That is then copied, with the tensors in the gaps."""
    with tempfile.TemporaryFile(dir=path.parent) as outline:
        gaps = _write_outline(_portable(state), outline)
        with zipfile.ZipFile(outline) as source, path.open("wb") as file:
            starts = [record.header_offset for record in source.filelist]
            tensors = {bisect.bisect(starts, offset) - 1: tensor for tensor, offset in gaps.items()}
            with zipfile.ZipFile(file, "w") as archive:
                for i, record in enumerate(source.filelist):
                    # This one promises the very offsets that PyTorch's own writer would choose.
                    if not record.filename.endswith("/.format_version"):
                        entry = _aligned(record.filename, file.tell())
                        with archive.open(entry, "w", force_zip64=True) as target:
                            target.write(
                                _bytes_of(tensors[i]) if i in tensors else source.read(record)
                            )


def _write_outline(state: object, file: IO[bytes]) -> dict[LazyTensor, int]:
    """Returns where each tensor's bytes belong."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        fake = replace_tensors(state, lambda t: torch.empty(t.shape, dtype=t.dtype, device="cpu"))
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(fake, file)
    file.seek(0)
    try:
        with FakeTensorMode():
            fake = torch.load(file, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnsupportedError(
            f"torch.load(weights_only=True) would refuse a value: {error.__context__}"
        ) from error
    return {
        tensor: gap.untyped_storage()._checkpoint_offset
        for (_, tensor), (_, gap) in zip(leaves(state), leaves(fake), strict=True)
        if isinstance(tensor, LazyTensor) and tensor.nbytes
    }


def _aligned(name: str, offset: int) -> zipfile.ZipInfo:
    """For a record at `offset`, so that `torch.load(mmap=True)` gives tensors that are aligned."""
    entry = zipfile.ZipInfo(name)
    padding = -(offset + _ZIP64_HEADER_BYTES + len(name) + 4) % 64
    entry.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
    return entry


def _bytes_of(tensor: LazyTensor) -> memoryview:
    return Leaf.of("", tensor.read().contiguous(), copied=False).memory.numpy().data


def _portable_key(key: object) -> object:
    return key.item() if isinstance(key, np.generic) else key


def _portable(value: Any, path: str = "the state") -> Any:
    """In the types that `torch.load(weights_only=True)` takes."""
    if isinstance(value, dict):
        items = {
            _portable_key(key): _portable(item, f"{path}[{key!r}]") for key, item in value.items()
        }
        return items if isinstance(value, defaultdict) else with_items(value, items)
    if isinstance(value, list | tuple | deque):
        listed = [_portable(item, f"{path}[{i}]") for i, item in enumerate(value)]
        return listed if isinstance(value, deque) else with_items(value, listed)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Tensor):
        raise UnsupportedError(f"{path} is a sparse tensor; use stayline.load_checkpoint")
    return set(map(_portable_key, value)) if isinstance(value, set | frozenset) else value
