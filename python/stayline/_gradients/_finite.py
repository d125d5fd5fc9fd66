"""Keeps a gradient that has a NaN or an infinity from being applied (G10).

What counts is `.grad` as it is at the vote, however it was averaged. A program's other reductions
may carry anything. The vote decides what follows: a retry, and in the end a stop.
"""

import cmath
import logging
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from stayline._gradients._gradients import Gradients
from stayline._step._loop import Loop, Participant
from stayline._tensors._dtensors import local_of
from stayline._tensors._optimizers import parameters_of
from stayline.errors import NonFiniteError

# By then a GradScaler has halved its scale to nothing, so the cause is no overflow.
_MOST_OVERFLOWS_IN_A_ROW = 100
_MOST_INNER_STEPS_LEFT_OUT = 5


def are_finite(tensors: Iterable[Tensor | None]) -> bool:
    """A sum reads the values once and needs no memory. Only if it overflows is more needed."""
    locals_ = (local_of(tensor).detach() for tensor in tensors if tensor is not None)
    values = [tensor._values() if tensor.is_sparse else tensor for tensor in locals_]
    sums = [part.sum(dtype=torch.float32) if part.itemsize < 4 else part.sum() for part in values]
    return all(
        cmath.isfinite(total.item()) or bool(part.isfinite().all())
        for total, part in zip(sums, values, strict=True)
    )


class InnerStepCheck:
    """Under LocalSGD and DiLoCo no step can be taken again, so a replica leaves the update out."""

    def __init__(self) -> None:
        self._left_out = 0

    def before_step(self, optimizer: Optimizer) -> None:
        # A GradScaler has told a fused optimizer of its overflows.
        if hasattr(optimizer, "found_inf") or are_finite(p.grad for p in parameters_of(optimizer)):
            self._left_out = 0
            return
        self._left_out += 1
        if self._left_out >= _MOST_INNER_STEPS_LEFT_OUT:
            raise NonFiniteError(
                f"the gradient has had a NaN or an infinity in {self._left_out} inner steps in a "
                "row; look at their samples and at the learning rate"
            )
        logging.getLogger("stayline").warning("left out an inner update that was not finite")
        optimizer.zero_grad(set_to_none=True)


class FiniteCheck(Participant):
    """`unwrapped` are the trained parameters whose gradients the program averages by itself.
    `scaled` says that it has a GradScaler, which leaves out an update that has overflowed."""

    def __init__(
        self, loop: Loop, gradients: Gradients, unwrapped: list[Tensor], scaled: bool
    ) -> None:
        self._loop = loop
        self._gradients = gradients
        self._unwrapped = unwrapped
        self._overflows_allowed = _MOST_OVERFLOWS_IN_A_ROW if scaled else 0
        self._overflows = 0
        self._own_is_finite = True

    def before_vote(self) -> None:
        if self._loop.core.error() is not None or are_finite(self._to_search()):
            self._overflows = 0
            return
        self._overflows += 1
        if self._overflows > self._overflows_allowed:
            self._loop.core.report_non_finite(not self._own_is_finite)

    def end(self, committed: bool) -> None:
        # A retry also looks at what this replica sends, so that the error can say whose it was.
        retry = isinstance(self._loop.reason, NonFiniteError)
        if self._loop.info.trial is None:
            self._gradients.on_send(self._search_own if retry else None)
        self._own_is_finite = True

    def _search_own(self, sums: Tensor) -> None:
        self._own_is_finite &= are_finite([sums])

    def _to_search(self) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        if (averages := self._gradients.untouched_averages()) is None:
            found += (parameter.grad for parameter in self._gradients.parameters)
        else:
            # All members have the same bits there, so each searches only its part.
            rank, members = self._loop.info.rank, len(self._loop.info.members)
            for flat in averages:
                size = flat.numel()
                found.append(flat[size * rank // members : size * (rank + 1) // members])
        if self._unwrapped and self._loop.activity.communicated:
            self._loop.await_user_operations()
            found += (parameter.grad for parameter in self._unwrapped)
        return found
