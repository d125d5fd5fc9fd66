"""Optimizers that call a closure again and again within one update, as LBFGS does.

Such an update runs inside the step, and takes effect if that commits. Each call of the closure
gives the gradient and the loss over all of the step's samples, so all members make the same calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stayline import _core
from stayline._gradients._gradients import Gradients
from stayline._state._tentative import TentativeUpdate
from stayline._step._loop import Loop
from stayline._tensors._operands import all_reduce_of
from stayline._tensors._optimizers import parameters_of
from stayline.errors import BadArgumentError

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def mean_loss(loop: Loop, loss: float, weight: int) -> float:
    """Over the members, each of which has that mean over `weight` samples."""
    mean = torch.tensor([loss * weight if weight else 0.0], dtype=torch.float64, device="cpu")
    operation = all_reduce_of(mean, _core.ReduceOp.AVG)
    operation.weight, operation.blocking = weight, True
    failed = loop.submit(operation).wait() or loop.core.error()
    return 0.0 if failed else float(mean)


class Closures:
    def __init__(self, loop: Loop, gradients: Gradients, update: TentativeUpdate) -> None:
        self._loop, self._gradients, self._update = loop, gradients, update
        self._is_ours = False

    def follow(self, optimizer: Optimizer) -> None:
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        self._is_ours = self._loop.training and not self._update.is_running
        if not self._is_ours:
            return None
        if self._loop.activity.among_samples:
            raise BadArgumentError(
                f"{type(optimizer).__name__} steps inside the loader's loop, which a replica with "
                "no batch does not run; put that loop inside the closure"
            )
        self._update.enter(parameters_of(optimizer), [optimizer])
        closure = kwargs["closure"] if "closure" in kwargs else args[1]
        return (optimizer, partial(self._evaluate, closure)), {}

    def _after_step(self, *_: object) -> None:
        if self._is_ours:
            self._update.leave()

    def _evaluate(self, closure: Callable[[], Any]) -> Tensor:
        gradients = self._gradients
        gradients.restart()
        returned = closure()
        weights = [gradients.weight] if gradients.batch_weights is None else gradients.batch_weights
        gradients.before_vote()
        losses = returned if isinstance(returned, list) else [returned][: len(weights)]
        if len(losses) != len(weights):
            raise BadArgumentError(
                f"the closure has had {len(weights)} batches, and has returned {len(losses)} "
                "losses; return a list with each batch's"
            )
        pairs = zip(losses, weights, strict=True)
        total = sum(torch.as_tensor(loss).item() * weight for loss, weight in pairs if weight)
        mean = mean_loss(self._loop, total / (sum(weights) or 1), sum(weights))
        return torch.tensor(mean, dtype=torch.float64)
