"""Collectives that torch.distributed has no function for, under torchft's names."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from stayline._communication._collectives import operator_in
from stayline._communication._group import ProcessGroup
from stayline._core import Kind, Operation
from stayline._tensors._operands import Operands, reducing
from stayline.errors import BadArgumentError
from stayline.work import Work

__all__ = ["allreduce_quantized"]


def allreduce_quantized(
    tensors: Tensor | Sequence[Tensor],
    opts: Any = dist.ReduceOp.SUM,
    process_group: dist.ProcessGroup | None = None,
    sync_stream: object = None,
) -> Work:
    """Starts a SUM or an AVG of floats in place, with 8 bits on the wire for each element.
    docs/collectives.md gives the error. The group is one of Stayline's, by default the default one.
    `sync_stream` has no effect."""
    group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(group, ProcessGroup):
        raise BadArgumentError(f"the group is {group!r}, and not one of Stayline's")
    use = Operands()
    operations = []
    for buffer in use.write_all([tensors] if isinstance(tensors, Tensor) else tensors):
        operations.append(reducing(Operation(Kind.all_reduce, buffer, buffer), operator_in(opts)))
        operations[-1].quantized = True
    return group._run_all(operations, use, opts)
