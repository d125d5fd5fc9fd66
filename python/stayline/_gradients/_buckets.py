"""Flat tensors that hold the gradients of several parameters, and are reduced in one operation."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stayline._tensors import _cuda
from stayline._tensors._dtensors import like, local_of

# How a parameter's gradient has come. Over all replicas the greatest counts.
UNUSED, SPARSE, DENSE = range(3)

_ALIGNMENT = 16  # Elements. Fused optimizers are slow on gradients that are not aligned.


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def accumulation_dtype(parameter: Tensor) -> torch.dtype:
    """A sum over many samples would overflow float16, and its terms would vanish in bfloat16."""
    dtype = gradient_dtype(parameter)
    return torch.float32 if dtype.itemsize < 4 else dtype


def _weights_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype is torch.float16 else parameter.dtype


class Slot:
    """One parameter's part of a bucket: a weighted sum of its gradients on this replica. Of a
    DTensor it holds this shard's piece.

    What has been added is open, and can be discarded, until it is settled.
    """

    __slots__ = (
        *("_direct", "_dtype", "_offset", "_open", "_open_factor", "_settled"),
        *("arrived", "bucket", "mean", "parameter", "sums", "use", "view"),
    )
    view: Tensor

    def __init__(self, parameter: Tensor, bucket: "Bucket", offset: int) -> None:
        self.parameter = parameter
        self.bucket = bucket
        self._offset = offset
        self._dtype = gradient_dtype(parameter)
        self.locate()
        self._direct = (self.view.dtype, self.view.device) == (
            self._dtype,
            local_of(parameter).device,
        )
        # `view` is undefined while this is UNUSED.
        self.use = UNUSED
        self.arrived = False
        # Once `view` holds settled gradients, the open ones wait beside it.
        self._settled = False
        self._open: Tensor | None = None
        self._open_factor = 1

    @property
    def is_open(self) -> bool:
        return self._open is not None if self._settled else self.use != UNUSED

    def locate(self) -> None:
        """Finds its place in the bucket's memory."""
        local = local_of(self.parameter)
        strides = torch.empty_like(local, device="meta").stride()
        self.sums, self.mean = (
            flat.as_strided(local.shape, strides, flat.storage_offset() + self._offset)
            for flat in (self.bucket.sums, self.bucket.mean)
        )
        self.view = self.mean

    def add(self, gradient: Tensor, factor: int) -> None:
        """Adds `gradient` times `factor`. It is never changed, but may be read until `settle`."""
        if factor == 0:
            return
        gradient = local_of(gradient)
        if gradient.requires_grad:
            gradient = gradient.detach()
        if not self._settled:
            self._accumulate(gradient, factor)
        elif self._open is None:
            # The next replay of a CUDA graph writes to the same memory.
            if _cuda.current_stream(gradient.device) is not None:
                gradient = gradient.clone()
            self._open, self._open_factor = gradient, factor
        else:
            terms = self._open.to(self.view) * self._open_factor, gradient.to(self.view) * factor
            # Only a dense tensor can have the other kind added to it.
            self._open = terms[1] + terms[0] if terms[0].is_sparse else terms[0] + terms[1]
            self._open_factor = 1

    def take(self, factor: int) -> None:
        """Moves the parameter's gradient here, if it has one."""
        if (gradient := self.parameter.grad) is not None:
            self.parameter.grad = None
            self.add(gradient, factor)

    def read(self, weight: int) -> Tensor:
        """A copy of what is open, divided by `weight`, in the form of a gradient."""
        if self._open is None:
            return self._as_gradient(self.view / weight, self.use)
        return self._as_gradient(self._open * (self._open_factor / weight), DENSE)

    def discard(self) -> None:
        self._open = None
        if not self._settled:
            self.use = UNUSED

    def settle(self) -> None:
        if self._open is not None:
            self._accumulate(self._open, self._open_factor)
            _cuda.keep_for_current_stream(self._open)
            self._open = None
        self._settled = self.use != UNUSED

    def empty(self) -> None:
        self.use, self._open = UNUSED, None
        self._settled = self.arrived = False

    def publish(self, use: int) -> Tensor | None:
        """Makes the average the parameter's gradient, which it returns, and starts afresh."""
        self.empty()
        if use == UNUSED:
            return None
        # Unlike `detach`, `data` gives each gradient a version counter of its own.
        self.parameter.grad = gradient = self._as_gradient(self.mean.data, use)
        return gradient

    def _as_gradient(self, values: Tensor, use: int) -> Tensor:
        if not self._direct:
            values = values.to(local_of(self.parameter).device, self._dtype)
        return like(self.parameter, values if use == DENSE else values.to_sparse(1))

    def _accumulate(self, gradient: Tensor, factor: int) -> None:
        if self.bucket.state is State.REDUCED:
            self.use = max(self.use, SPARSE if gradient.is_sparse else DENSE)
            return
        if self.use == UNUSED and not gradient.is_sparse:
            if factor != 1 and self._direct and gradient.dtype is self._dtype:
                torch.mul(gradient, factor, out=self.view)
            else:
                self.view.copy_(gradient)
                if factor != 1:
                    self.view.mul_(factor)
            self.use = DENSE
            return
        view = self.view.zero_() if self.use == UNUSED else self.view
        view.add_(gradient if self._direct else gradient.to(view), alpha=factor)
        self.use = max(self.use, SPARSE if gradient.is_sparse else DENSE)


class State(enum.Enum):
    LOCAL = "it has this replica's sums"
    IN_FLIGHT = "it has been sent, and must not change"
    REDUCED = "it has the average over the whole batch, with a lost member's part in it"


class Bucket:
    """`flat` is averaged into `mean`. They are the same tensor, except in a round that may have to
    be sent again: then `flat` is `sums`, which plan may have put apart from `mean`."""

    flat: Tensor
    sums: Tensor
    mean: Tensor

    def __init__(self, parameters: list[Tensor], sums: Tensor, mean: Tensor) -> None:
        """The tensors may have room after the slots."""
        self.state = State.LOCAL
        self._offsets = _offsets(parameters)
        self._use_memory(sums, mean)
        self.slots = [Slot(p, self, at) for p, at in zip(parameters, self._offsets, strict=False)]
        # The slots that the running backward pass has yet to reach.
        self.awaited = len(self.slots)
        self._padding: Tensor | None = None

    def set_apart(self, apart: bool) -> None:
        """Slots must be empty."""
        if self.flat is not (flat := self.sums if apart else self.mean):
            self.flat = flat
            for slot in self.slots:
                slot.view = slot.sums if apart else slot.mean

    def operands(self, room: int) -> tuple[Tensor, Tensor]:
        """`flat` and `mean`, each with that much of the room after it."""
        if not room:
            return self.flat, self.mean
        sums, mean = (memory[: len(self.mean) + room] for memory in self._memory)
        return mean if self.flat is self.mean else sums, mean

    def expect_overwriting(self) -> None:
        """Other buckets' averages go where `sums` is, and so between the slots too."""
        ends = (at + s.mean.numel() for s, at in zip(self.slots, self._offsets, strict=False))
        gaps = (range(*gap) for gap in zip(ends, self._offsets[1:], strict=True))
        if padding := list(itertools.chain.from_iterable(gaps)):
            self._padding = torch.tensor(padding, device=self.mean.device)

    def complete(self) -> None:
        """Makes `flat` the sum of all that the slots were given, with zeros for the unused."""
        writable = self.state is not State.REDUCED
        for slot in self.slots:
            if slot.use != UNUSED:
                slot.settle()
            elif writable:
                slot.view.zero_()
        if writable and self._padding is not None:
            self.flat.index_fill_(0, self._padding, 0)

    def reallocate(self, keep_sums: bool) -> None:
        """Leaves the published gradients to whoever still refers to them. Slots must be empty."""
        sums, old = self._memory
        mean = torch.zeros_like(old)
        self._use_memory(sums if keep_sums and sums is not old else mean, mean)
        for slot in self.slots:
            slot.locate()

    def _use_memory(self, sums: Tensor, mean: Tensor) -> None:
        self._memory = sums, mean
        self.flat = self.mean = mean[: self._offsets[-1]]
        self.sums = self.mean if sums is mean else sums[: self._offsets[-1]]


def _offsets(parameters: list[Tensor]) -> list[int]:
    """Of each parameter's slot, and of the end."""
    sizes = (local_of(parameter).numel() for parameter in parameters)
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


class Spare(enum.Enum):
    """How much memory there is beside the averages, for sums that may have to be sent again."""

    NONE = enum.auto()
    # The sums lie that much further on than the averages. So a bucket's average overwrites only
    # the sums of those that were sent two turns or more before it, and have finished.
    TWO_BUCKETS = enum.auto()
    ALL = enum.auto()


def gpu_of(parameters: Sequence[Tensor]) -> torch.device | None:
    """A group drives only one GPU: that of the first parameter that is trained, or else of any."""
    on_gpu = [parameter for parameter in parameters if parameter.is_cuda]
    return next((p.device for p in sorted(on_gpu, key=lambda p: not p.requires_grad)), None)


def plan(
    parameters: Sequence[Tensor],
    cap_bytes: int,
    dtype_of: Callable[[Tensor], torch.dtype] = _weights_dtype,
    gpu: torch.device | None = None,
    spare: Spare = Spare.NONE,
    room: int = 0,
) -> list[Bucket]:
    """Buckets in the order in which a backward pass is likely to fill them. The layout follows from
    the parameters alone, so a replica that has just started has the same as the others.

    All CUDA buckets are on `gpu`, by default `gpu_of` the parameters. The last bucket has `room`
    more elements, if that is asked for; and then it is on the host, with no slots if need be.
    """
    gpu = gpu or gpu_of(parameters)
    groups: list[tuple[list[Tensor], torch.dtype, torch.device]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        dtype = dtype_of(parameter)
        device = gpu if gpu is not None and parameter.is_cuda else parameter.device
        members, size = filling.get((dtype, device), ([], cap_bytes))
        if size >= cap_bytes:
            members, size = [], 0
            groups.append((members, dtype, device))
        members.append(parameter)
        filling[dtype, device] = members, size + local_of(parameter).numel() * dtype.itemsize
    position = {id(parameter): i for i, parameter in enumerate(parameters)}
    groups.sort(key=lambda group: -position[id(group[0][-1])])
    if room and (not groups or groups[-1][2].type != "cpu"):
        groups.append(([], torch.float32, torch.device("cpu")))
    sizes = [_offsets(members)[-1] for members, _, _ in groups]
    if room:
        sizes[-1] += room

    kinds = defaultdict(list)
    for i, (_, dtype, device) in enumerate(groups):
        kinds[dtype, device].append(i)
    buckets: dict[int, Bucket] = {}
    for (dtype, device), places in kinds.items():
        own = [sizes[i] for i in places]
        pairs = map(sum, itertools.pairwise([0, *own]))
        shift = {Spare.NONE: 0, Spare.TWO_BUCKETS: max(pairs), Spare.ALL: sum(own)}[spare]
        shared = torch.zeros(sum(own) + shift, dtype=dtype, device=device) if shift else None
        for i, start in zip(places, itertools.accumulate([0, *own]), strict=False):
            if shared is None:
                sums = mean = torch.zeros(sizes[i], dtype=dtype, device=device)
            else:
                sums, mean = (shared[at : at + sizes[i]] for at in (start + shift, start))
            buckets[i] = Bucket(groups[i][0], sums, mean)
            if 0 < shift < sum(own):
                buckets[i].expect_overwriting()
    return [buckets[i] for i in range(len(groups))]
