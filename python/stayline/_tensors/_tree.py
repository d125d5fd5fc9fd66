"""A nested state_dict as JSON and a list of tensors, and back. Nothing is pickled.

None, bools, numbers, strings and lists stand as they are. Any other value is an object with one
member, whose name gives its type. Checkpoints hold this: docs/reference/checkpoint-format.md.
"""

import base64
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stayline._tensors import _dtensors
from stayline.errors import CorruptError

_FORMAT = 1
_AS_THEY_ARE = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {t.__name__: t for t in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {t.__name__: t for t in (dict, Counter, OrderedDict)}
_FACTORIES: dict[str, Any] = {t.__name__: t for t in (dict, float, int, list, set)}


def is_dense(tensor: Tensor) -> bool:
    """It has memory of its own, with its elements at strides."""
    has_memory = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return has_memory and plain and (tensor.is_cpu or tensor.is_cuda)


def has_known_factory(container: object) -> bool:
    return (
        not isinstance(container, defaultdict) or container.default_factory in _FACTORIES.values()
    )


class Spec(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    # The dimensions as they lie in memory, outermost first.
    order: list[int]
    on_gpu: bool
    # It may change during a step.
    copied: bool


@dataclass
class Leaf:
    spec: Spec
    tensor: Tensor
    # The tensor's bytes: its own if `in_place`, else a copy.
    memory: Tensor
    in_place: bool

    @staticmethod
    def of(name: str, tensor: Tensor, copied: bool) -> "Leaf":
        order = list(range(tensor.dim()))
        dense = tensor.detach()
        if not dense.is_contiguous():
            order.sort(key=tensor.stride().__getitem__, reverse=True)
            dense = dense.permute(order)
        plain = dense.resolve_conj().resolve_neg().contiguous()
        dtype = str(tensor.dtype).removeprefix("torch.")
        spec = Spec(name, dtype, list(tensor.shape), order, tensor.is_cuda, copied)
        memory = plain.as_strided([plain.numel()], [1]).view(torch.uint8)
        return Leaf(spec, tensor, memory, in_place=plain is dense)

    @staticmethod
    def to_fill(spec: Spec, twin: "Leaf | None", device: torch.device) -> "Leaf":
        """The twin itself if it fits, so that healing needs no memory. `device` is for one that has
        no twin."""
        if twin is not None and twin.in_place and twin.spec[:4] == spec[:4]:
            return Leaf(spec, twin.tensor, twin.memory, in_place=True)
        tensor = torch.empty_permuted(
            spec.shape,
            spec.order,
            dtype=dtype_named(spec.dtype),
            device=device if twin is None else twin.tensor.device,
        )
        return Leaf(spec, tensor, Leaf.of(spec.name, tensor, spec.copied).memory, in_place=True)


class Flat:
    """`value`, taken apart. `changes` says whether the tensor with an address and a name may
    change during a step, or differ between replicas."""

    def __init__(
        self, name: str, value: object, changes: Callable[[int, str], bool] = lambda *_: False
    ) -> None:
        self.leaves: list[Leaf] = []
        # Each string key at any depth, with its value.
        self.items: list[tuple[str, object]] = []
        self._changes = changes
        self._tied: dict[object, int] = {}
        tree = self._encode(value, name)
        specs = [leaf.spec for leaf in self.leaves]
        self.text = json.dumps({"format": _FORMAT, "tensors": specs, "tree": tree})

    def _encode(self, value: Any, path: str) -> object:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if isinstance(value, Tensor):
            return self._encode_tensor(value, path)
        if kind is list:
            return [self._encode(item, f"{path}[{i}]") for i, item in enumerate(value)]
        if kind in _SEQUENCES.values():
            return {kind.__name__: self._encode(list(value), path)}
        if kind is OrderedDict and hasattr(value, "_metadata"):
            return {"module": [self._pairs(value, path), self._encode(value._metadata, path)]}
        if kind in _MAPPINGS.values():
            return {kind.__name__: self._pairs(value, path)}
        if kind is defaultdict and has_known_factory(value):
            return {"defaultdict": [value.default_factory.__name__, self._pairs(value, path)]}
        if kind is deque:
            return {"deque": [self._encode(list(value), path), value.maxlen]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind in (torch.dtype, torch.device):
            return {kind.__name__: str(value).removeprefix("torch.")}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
            data = self._encode(torch.tensor(np.frombuffer(value.tobytes(), np.uint8)), path)
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": [data, value.dtype.str, shape]}
        raise TypeError(
            f"{path} is a {kind.__qualname__}, and state may hold only tensors, arrays, plain "
            "values and the built-in containers; convert it in state_dict, or leave it out"
        )

    def _pairs(self, mapping: dict[object, object], path: str) -> list[object]:
        self.items += [(key, value) for key, value in mapping.items() if isinstance(key, str)]
        return [
            [self._encode(key, f"a key of {path}"), self._encode(value, f"{path}[{key!r}]")]
            for key, value in mapping.items()
        ]

    def _encode_tensor(self, tensor: Tensor, path: str) -> object:
        if _dtensors.is_dtensor(tensor):
            local, *layout = _dtensors.take_apart(tensor)
            return {"dtensor": [self._encode(local, path), *layout]}
        if tensor.is_sparse:
            parts = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self._encode(parts, path)}
        if not is_dense(tensor):
            raise TypeError(
                f"{path} is a {type(tensor).__name__} of {tensor.dtype} on {tensor.device} in "
                f"layout {tensor.layout}; state may hold dense and COO tensors on the CPU or a GPU"
            )
        address = tensor.data_ptr()
        view = (address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())
        index = self._tied.setdefault(view, len(self.leaves)) if address else len(self.leaves)
        if index == len(self.leaves):
            copied = self._changes(address, path)
            self.leaves.append(Leaf.of(path, tensor, copied))
        return {"tensor": index}


def specs_in(text: str) -> list[Spec]:
    return [Spec(*fields) for fields in _parse(text)["tensors"]]


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CorruptError(f"PyTorch {torch.__version__} has no dtype {name!r}")
    return dtype


def assemble(text: str, tensors: Sequence[object], **own_builders: Callable[[Any], object]) -> Any:
    """The value that `text` was made from, around these tensors or whatever stands for them."""
    builders = BUILDERS | {"tensor": tensors.__getitem__} | own_builders

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return [decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        return builders[kind](decode(content))

    return decode(_parse(text)["tree"])


def _parse(text: str) -> Any:
    whole = json.loads(text)
    if whole["format"] != _FORMAT:
        raise CorruptError(f"the state has format {whole['format']}, and needs a newer Stayline")
    return whole


def _module_state(pairs: list[Any], metadata: object) -> OrderedDict[str, object]:
    state = OrderedDict(pairs)
    vars(state)["_metadata"] = metadata
    return state


def _array(data: Tensor, dtype: str, shape: list[int] | None) -> object:
    flat = np.frombuffer(bytearray(data.numpy()), dtype)
    return flat[0] if shape is None else flat.reshape(shape)


def _sparse(indices: Tensor, values: Tensor, shape: list[int], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    )


BUILDERS: dict[str, Callable[[Any], object]] = {
    **_SEQUENCES,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "module": lambda parts: _module_state(*parts),
    "defaultdict": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    "deque": lambda parts: deque(*parts),
    "bytes": base64.b64decode,
    "complex": lambda parts: complex(*parts),
    "dtype": dtype_named,
    "device": torch.device,
    "numpy": lambda parts: _array(*parts),
    "dtensor": lambda parts: _dtensors.put_together(*parts),
    "sparse": lambda parts: _sparse(*parts),
}
