"""Finds out what a program has done to `.grad` since Gradients last set it.

PyTorch has no hook for `zero_grad`, which may be an optimizer's, a module's or a loop of the
program's own. So `.grad` is compared with what was left there: an average, or a placeholder for a
sum that only this replica has.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from stayline._tensors._dtensors import local_of

# What `zero_grad` and PyTorch's compiler ask of a gradient, which needs no values.
_METADATA = {
    *("device", "dtype", "grad", "grad_fn", "is_leaf", "layout", "ndim", "requires_grad", "shape"),
    *("dim", "is_sparse", "numel", "requires_grad_", "size"),
}


@dataclass
class Edits:
    """Parameters, by position."""

    cleared: list[int] = field(default_factory=list)
    """The gradient is now None, or zeros."""
    changed: list[int] = field(default_factory=list)
    """It was computed from the old one, as by clipping."""
    assigned: list[int] = field(default_factory=list)
    """It is another tensor, which may have been computed from this replica's samples."""

    def __bool__(self) -> bool:
        return bool(self.cleared or self.changed or self.assigned)


class Placeholder(Tensor):
    """Stands in `.grad` for a sum that has not been averaged. It has no memory of its own: the
    first function that needs values gets a copy of the sum, and so do all later ones."""

    read: Callable[[], Tensor]
    copy: Tensor | None
    zeroed: bool

    @staticmethod
    def of(parameter: Tensor, dtype: torch.dtype, read: Callable[[], Tensor]) -> "Placeholder":
        element = torch.zeros((), dtype=dtype, device=parameter.device)
        placeholder = element.expand(parameter.shape).as_subclass(Placeholder)
        placeholder.read, placeholder.copy, placeholder.zeroed = read, None, False
        return placeholder

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if name in ("zero_", "_foreach_zero_"):
            for leaf in tree_leaves(args):
                if isinstance(leaf, Placeholder):
                    leaf.zeroed = True
        args, kwargs = tree_map_only(Placeholder, Placeholder._copied, (args, kwargs or {}))
        return func(*args, **kwargs or {})

    def _copied(self) -> Tensor:
        if self.copy is None:
            self.copy = self.read()
        return self.copy


def of_placeholders(left: Mapping[int, Placeholder], now: list[Tensor | None]) -> Edits:
    """`now` has each parameter's `.grad`. Placeholders in it are replaced by their copies, if any,
    and are as new afterwards."""
    edits = Edits()
    for index, placeholder in left.items():
        if (copy := placeholder.copy) is None and now[index] is placeholder:
            continue
        zeroed = placeholder.zeroed
        placeholder.copy, placeholder.zeroed = None, False
        if now[index] is None:
            edits.cleared.append(index)
            continue
        gradient = now[index] = copy if now[index] is placeholder else now[index]
        assert gradient is not None
        if copy is not None and not zeroed and _equal(gradient, placeholder.read()):
            continue
        if _is_zero(gradient):
            edits.cleared.append(index)
        else:
            (edits.assigned if copy is None or zeroed else edits.changed).append(index)
    return edits


class Averages:
    """Gradients that were left in `.grad` as plain tensors.

    A change in place shows in the version counter, unless it goes through `.data`. To see that too
    takes a pass over the values, which is made only if `thorough`.
    """

    def __init__(self, gradients: dict[int, Tensor], thorough: bool = False) -> None:
        self.gradients = gradients
        self._versions = [gradient._version for gradient in gradients.values()]
        self._norms = {i: _norm(g) for i, g in gradients.items()} if thorough else {}

    def edits(self, now: list[Tensor | None], ignored: int | None = None) -> Edits:
        """Autograd has added to the gradient at `ignored`, which hides a change in place."""
        edits = Edits()
        for (index, left), version in zip(self.gradients.items(), self._versions, strict=True):
            gradient = now[index]
            if gradient is not left:
                cleared = gradient is None or index == ignored
                (edits.cleared if cleared else edits.assigned).append(index)
            elif index != ignored and (
                left._version != version
                or (self._norms and not _equal(_norm(left), self._norms[index]))
            ):
                edits.changed.append(index)
        # Clipping also passes over gradients that are zero anyway, but leaves others that are not.
        if edits.changed and all(_is_zero(self.gradients[index]) for index in edits.changed):
            edits.cleared, edits.changed = edits.cleared + edits.changed, []
        return edits


def _dense(tensor: Tensor) -> Tensor:
    return local_of(tensor).detach().to_dense()


def _norm(tensor: Tensor) -> Tensor:
    values = _dense(tensor)
    wide = torch.promote_types(values.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm


def _is_zero(tensor: Tensor) -> bool:
    return not _dense(tensor).any()


def _equal(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(_dense(one), _dense(other), rtol=0, atol=0, equal_nan=True)
