"""Collectives that torch.distributed has no function for, under torchft's names."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stayline._communication._collectives import operator_in
from stayline._communication._group import ProcessGroup
from stayline._core import Kind, Operation
from stayline._tensors._operands import Operands, reducing
from stayline.errors import BadArgumentError
from stayline.work import Work

__all__ = [
    "allocate_reduce_scatter_output",
    "allreduce_quantized",
    "get_padded_sizes",
    "reduce_scatter_quantized",
]


def allreduce_quantized(
    tensors: Tensor | Sequence[Tensor],
    opts: Any = dist.ReduceOp.SUM,
    process_group: dist.ProcessGroup | None = None,
    sync_stream: object = None,
) -> Work:
    """Starts a SUM or an AVG of floats in place, with 8 bits on the wire for each element.
    docs/reference/collectives.md gives the error. The group is one of Stayline's, by default the
    default one.
    `sync_stream` has no effect."""
    group, use = _ours(process_group), Operands()
    operations = []
    for buffer in use.write_all([tensors] if isinstance(tensors, Tensor) else tensors):
        operations.append(reducing(Operation(Kind.all_reduce, buffer, buffer), operator_in(opts)))
        operations[-1].quantized = True
    return group._run_all(operations, use, opts)


def get_padded_sizes(tensors: Sequence[Tensor], world_size: int) -> list[torch.Size]:
    """Each tensor's shape with its rows rounded up to a multiple of `world_size`. A vector counts
    as a column."""
    return [torch.Size([len(t) + -len(t) % world_size, *(t.shape[1:] or [1])]) for t in tensors]


def allocate_reduce_scatter_output(
    tensors: Sequence[Tensor], world_size: int
) -> tuple[Tensor, list[torch.Size]]:
    """The `output` for `reduce_scatter_quantized`, and the padded sizes."""
    sizes = get_padded_sizes(tensors, world_size)
    return tensors[0].new_empty(sum(size.numel() for size in sizes) // world_size), sizes


def reduce_scatter_quantized(
    output: Tensor,
    inputs: Sequence[Tensor],
    opts: Any = dist.ReduceOp.SUM,
    process_group: dist.ProcessGroup | None = None,
    sync_stream: object = None,
) -> Work:
    """Leaves in `output` this rank's rows of each input's reduction, one input after another. It
    has the error and the traffic of `allreduce_quantized`, and returns when it is done."""
    group = _ours(process_group)
    size = group.size()
    padded = [
        torch.cat([t.flatten(), t.new_zeros(shape.numel() - t.numel())]).view(size, -1)
        for t, shape in zip(inputs, get_padded_sizes(inputs, size), strict=True)
    ]
    by_rank = torch.cat(padded, dim=1)
    if output.numel() != by_rank.shape[1]:
        raise BadArgumentError(
            f"output has {output.numel()} elements, and needs {by_rank.shape[1]}; "
            "allocate_reduce_scatter_output makes one"
        )
    allreduce_quantized(by_rank, opts, group).wait()
    output.copy_(by_rank[group.rank()].view_as(output))
    return group._done()


def _ours(process_group: dist.ProcessGroup | None) -> ProcessGroup:
    group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(group, ProcessGroup):
        raise BadArgumentError(f"the group is {group!r}, and not one of Stayline's")
    return group
