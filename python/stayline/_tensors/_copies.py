"""Copies of what tensors hold, which tell whether a step has changed them and can put them back."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from stayline._tensors import _tree
from stayline._tensors._dtensors import local_of

_LARGE_BYTES = 256 * 1024


def memory_of(array: Any) -> Tensor | None:
    """A dense tensor over the memory of a tensor or of a NumPy array, if there can be one."""
    if isinstance(array, Tensor):
        return local if _tree.is_dense(local := local_of(array)) else None
    try:
        return torch.from_numpy(array) if array.flags.writeable else None
    except (TypeError, ValueError):
        return None


def _bytes_of(tensor: Tensor) -> Tensor:
    return _tree.Leaf.of("", tensor.detach().contiguous(), False).memory


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    ours, theirs = _bytes_of(a), _bytes_of(b.to(a.device))
    if not (len(ours) % 8 or ours.storage_offset() % 8 or theirs.storage_offset() % 8):
        ours, theirs = ours.view(torch.int64), theirs.view(torch.int64)
    return torch.equal(ours, theirs)


def write(target: Any, source: Any) -> bool:
    """Gives `target` the values of `source`, and a plain tensor its shape and dtype too. Returns
    whether it could."""
    own, theirs = memory_of(target), memory_of(source)
    if own is None or theirs is None or isinstance(target, Tensor) != isinstance(source, Tensor):
        return False
    if same_bits(own, theirs):
        return True
    expanded = any(step == 0 and n > 1 for step, n in zip(own.stride(), own.shape, strict=True))
    with torch.inference_mode(own.is_inference()), torch.no_grad():
        if (own.shape, own.dtype) == (theirs.shape, theirs.dtype) and not expanded:
            own.copy_(theirs)
        elif own is target:
            own.data = theirs.to(own.device, copy=True)
        else:
            return False
    return True


class Packed:
    """Dense tensors as they are now, in one flat tensor for each dtype and device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self.layout = [(t.dtype, t.device, t.shape) for t in tensors]
        groups: dict[object, list[Tensor]] = {}
        for tensor, (dtype, device, _) in zip(tensors, self.layout, strict=True):
            groups.setdefault((dtype, device), []).append(tensor)
        self._groups = list(groups.values())
        flats = [_flatten_dense_tensors(group).detach() for group in self._groups]
        # A group of one gives a view.
        self.flats = [
            flat if len(group) > 1 else flat.clone()
            for flat, group in zip(flats, self._groups, strict=True)
        ]

    def altered(self) -> list[Tensor]:
        """Those that differ from their copies."""
        if self._fits() and all(
            same_bits(_flatten_dense_tensors(group), flat)
            for group, flat in zip(self._groups, self.flats, strict=True)
        ):
            return []
        return [tensor for tensor, old in self._pairs() if not same_bits(tensor, old)]

    def restore(self, ids: Container[int] | None = None) -> None:
        """Writes to those that differ, of all or of the tensors with these ids."""
        for tensor, old in self._pairs():
            if ids is None or id(tensor) in ids:
                write(tensor, old)

    def unpack(self) -> None:
        """As `restore`, and quicker if most of them differ."""
        if not self._fits():
            return self.restore()
        try:
            with torch.no_grad():
                for group, flat in zip(self._groups, self.flats, strict=True):
                    torch._foreach_copy_(group, _unflatten_dense_tensors(flat, group))
        except RuntimeError:  # One is expanded, or was made in inference mode.
            self.restore()

    def _fits(self) -> bool:
        return self.layout == [(t.dtype, t.device, t.shape) for t in self._tensors]

    def _pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        shapes = {id(t): shape for t, (_, _, shape) in zip(self._tensors, self.layout, strict=True)}
        for group, flat in zip(self._groups, self.flats, strict=True):
            parts = flat.split([shapes[id(tensor)].numel() for tensor in group])
            for tensor, part in zip(group, parts, strict=True):
                yield tensor, part.view(shapes[id(tensor)])


class _Large:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.retake()

    def retake(self) -> None:
        self.copy, self._stamp = Packed([self.tensor]), self._read_stamp()

    def written(self) -> bool:
        return self._stamp != self._read_stamp()

    def _read_stamp(self) -> tuple[int, int]:
        return 0 if self.tensor.is_inference() else self.tensor._version, self.tensor.data_ptr()


class Watch:
    """Tensors that a step seldom changes, such as masks and rotary tables.

    Small ones are copied for each step. A large one keeps its copy until its version counter moves.
    Writes by way of `.data` or NumPy pass the counter by, so a `thorough` step compares all of it,
    and one that is found changed is treated as a small one from then on.
    """

    def __init__(self) -> None:
        self._small: list[Tensor] = []
        self._large: dict[int, _Large] = {}
        self._changing: dict[int, Tensor] = {}
        self._copy = Packed([])
        self._thorough = False
        # Changed at some time since their last comparison, perhaps by a step.
        self._suspects: list[Tensor] = []

    def follow(self, tensors: Iterable[Tensor]) -> None:
        unique = {id(tensor): tensor for tensor in tensors}
        self._changing = {key: t for key, t in self._changing.items() if key in unique}
        self._large = {
            key: self._large.get(key) or _Large(tensor)
            for key, tensor in unique.items()
            if tensor.nbytes > _LARGE_BYTES and key not in self._changing
        }
        self._small = [tensor for key, tensor in unique.items() if key not in self._large]

    def begin(self, thorough: bool) -> None:
        self._thorough, self._suspects = thorough, []
        for large in self._large.values():
            if large.written():
                large.retake()
            elif thorough:
                self._suspects += large.copy.altered()
        self.expect_changes(self._suspects)
        if self._small or self._copy.flats:
            self._copy = Packed(list(self._small))

    def altered(self) -> list[Tensor]:
        found = self._suspects + (self._copy.altered() if self._copy.flats else [])
        for large in self._large.values():
            if large.written() or self._thorough:
                found += large.copy.altered()
        return found

    def restore(self, tensors: Iterable[Tensor]) -> None:
        wanted = set(map(id, tensors))
        if altered := wanted.intersection(map(id, self._copy.altered())):
            self._copy.restore(altered)
        for key, large in self._large.items():
            if key in wanted and (large.written() or self._thorough):
                large.copy.restore()

    def expect_changes(self, tensors: Iterable[Tensor]) -> None:
        """From the next step on these are copied each time, whatever their size."""
        for tensor in tensors:
            if self._large.pop(id(tensor), None):
                self._changing[id(tensor)] = tensor
                self._small.append(tensor)
