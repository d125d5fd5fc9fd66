"""Single numbers across a group, for logging. With no group and none initialised, a process is
alone, so the same code serves a run on one machine."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from stayline.errors import BadArgumentError

Operator = Literal["sum", "mean", "min", "max", "product"]

_OPERATORS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.AVG,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "product": dist.ReduceOp.PRODUCT,
}


def _resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    return dist.group.WORLD if group is None and dist.is_initialized() else group


def _name_of(op: Any) -> str:
    for name, operator in _OPERATORS.items():
        if op.strip().lower() == name if isinstance(op, str) else op == operator:
            return name
    raise BadArgumentError(f"op is {op!r}; expected one of {', '.join(_OPERATORS)}")


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    """As in PyTorch, it is -1 in a process that is not in the group, and so is the size."""
    group = _resolve(group)
    return 0 if group is None else -1 if isinstance(group, int) else group.rank()


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    """The size of `group`, or else of the default group, or 1 if there is none."""
    group = _resolve(group)
    return 1 if group is None else -1 if isinstance(group, int) else group.size()


def barrier(group: dist.ProcessGroup | None = None) -> None:
    """Waits for all of `group`, or else of the default group if there is one."""
    if (group := _resolve(group)) is not None:
        dist.barrier(group)


def all_reduce_item(
    value: float | Tensor,
    op: Operator | dist.ReduceOp.RedOpType = "sum",
    group: dist.ProcessGroup | None = None,
) -> float:
    """Combines one number from each rank, in float64. The group may be of any backend.

    The ranks' types need not match, so a rank with no data may pass 0. An int comes back as one if
    the result is whole and the operator is not the mean.
    """
    name = _name_of(op)
    number = value.item() if isinstance(value, Tensor) else value
    total = torch.tensor([number], dtype=torch.float64)
    if (group := _resolve(group)) is not None:
        if group.name() == "nccl":
            total = total.cuda()
        # Gloo has no mean.
        divide = name == "mean" and group.name() == "gloo"
        dist.all_reduce(total, _OPERATORS["sum" if divide else name], group)
        total /= group.size() if divide else 1
    result = float(total)
    whole = isinstance(number, int) and name != "mean" and result.is_integer()
    return int(result) if whole else result
