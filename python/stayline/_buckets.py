"""Flat tensors that hold the gradients of several parameters, and are reduced in one operation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stayline._dtensors import like, local_of

# How a parameter's gradient has come. Over all replicas the greatest counts.
UNUSED, SPARSE, DENSE = range(3)

_ALIGNMENT = 16  # Elements. Fused optimizers are slow on gradients that are not aligned.


class Slot:
    """One parameter's part of a bucket. Of a DTensor it holds this shard's piece."""

    __slots__ = ("arrived", "bucket", "direct", "mean", "parameter", "use", "view")

    def __init__(self, parameter: Tensor, bucket: "Bucket", offset: int) -> None:
        self.parameter = parameter
        self.bucket = bucket
        local = local_of(parameter)
        strides = torch.empty_like(local, device="meta").stride()
        self.view = bucket.flat.as_strided(local.shape, strides, offset)
        self.mean = bucket.mean.as_strided(local.shape, strides, offset)
        self.direct = (self.view.dtype, self.view.device) == (local.dtype, local.device)
        self.use = UNUSED
        self.arrived = False

    def fold(self, factor: int) -> None:
        """Moves the parameter's gradient here, times `factor`."""
        gradient, self.parameter.grad = self.parameter.grad, None
        if gradient is None or factor == 0:
            return
        gradient = local_of(gradient)
        if gradient.requires_grad:
            gradient = gradient.detach()
        if not self.direct:
            gradient = gradient.to(self.view)
        if self.use == UNUSED and not gradient.is_sparse:
            torch.mul(gradient, factor, out=self.view)
        else:
            (self.view.zero_() if self.use == UNUSED else self.view).add_(gradient, alpha=factor)
        self.use = max(self.use, SPARSE if gradient.is_sparse else DENSE)

    def publish(self, use: int) -> None:
        """Makes the average the parameter's gradient, and starts afresh."""
        self.use = UNUSED
        if use != UNUSED:
            gradient = self.mean.detach() if self.direct else self.mean.to(local_of(self.parameter))
            gradient = gradient if use == DENSE else gradient.to_sparse(1)
            self.parameter.grad = like(self.parameter, gradient)


class Bucket:
    """`flat` is averaged into `mean`, which is the same tensor unless they are to be `apart`."""

    def __init__(
        self, parameters: list[Tensor], dtype: torch.dtype, device: torch.device, apart: bool
    ) -> None:
        offsets = [0]
        for parameter in parameters:
            size = local_of(parameter).numel()
            offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
        self.flat = torch.zeros(offsets.pop(), dtype=dtype, device=device)
        self.mean = torch.zeros_like(self.flat) if apart else self.flat
        self.slots = [Slot(p, self, offset) for p, offset in zip(parameters, offsets, strict=True)]
        self.awaited = len(self.slots)

    def complete(self, factor: int) -> None:
        """Takes what gradients the backward pass did not bring, and zeros for the rest."""
        for slot in self.slots if self.awaited else ():
            slot.fold(factor)
        for slot in self.slots:
            if slot.use == UNUSED:
                slot.view.zero_()

    def await_all(self) -> None:
        self.awaited = len(self.slots)
        for slot in self.slots:
            slot.arrived = False


def plan(parameters: Sequence[Tensor], cap_bytes: int, apart: bool = False) -> list[Bucket]:
    """Buckets in the order in which a backward pass is likely to fill them. The layout follows from
    the parameters alone, so a replica that has just started has the same as the others."""
    gpu = next((p.device for p in parameters if p.is_cuda), None)
    groups: list[tuple[list[Tensor], torch.dtype, torch.device]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        # A sum over many samples would overflow float16, and a group drives only one GPU.
        dtype = torch.float32 if parameter.dtype is torch.float16 else parameter.dtype
        device = gpu if gpu is not None and parameter.is_cuda else parameter.device
        members, size = filling.get((dtype, device), ([], cap_bytes))
        if size >= cap_bytes:
            members, size = [], 0
            groups.append((members, dtype, device))
        members.append(parameter)
        filling[dtype, device] = members, size + local_of(parameter).numel() * dtype.itemsize
    position = {id(parameter): i for i, parameter in enumerate(parameters)}
    groups.sort(key=lambda group: -position[id(group[0][-1])])
    return [Bucket(*group, apart) for group in groups]
