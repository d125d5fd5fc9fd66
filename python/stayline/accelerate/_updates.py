"""A prepared optimizer and scheduler, which act only on a step that has committed."""

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from stayline._tensors._optimizers import needs_closure
from stayline.accelerate._passes import Batch, Passes
from stayline.errors import BadArgumentError, UnsupportedError


class Optimizer(AcceleratedOptimizer):
    passes: Callable[[], Passes | None]

    def step(self, closure: Any = None) -> None:
        if closure is not None or needs_closure(self.optimizer):
            raise UnsupportedError("an optimizer with a closure needs a loop with stayline.Manager")
        passes = self.passes()
        if passes is None or passes.batch is Batch.NONE:
            raise BadArgumentError(
                "the optimizer's step belongs in the loop over the training loader"
            )
        passes.settle(needs_outcome=True)
        passes.has_updated |= passes.updates
        super().step()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Each step starts with no gradients, and those of an open one are not to be lost."""
        if (passes := self.passes()) is None or not passes.is_open:
            super().zero_grad(set_to_none)


class Scheduler(AcceleratedScheduler):
    passes: Callable[[], Passes | None]
    # Its steps for each update.
    stride = 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        passes = self.passes()
        if passes is not None and passes.batch is not Batch.NONE:
            passes.settle(needs_outcome=True)
            overflowed = self.step_with_optimizer and any(
                o.step_was_skipped for o in self.optimizers
            )
            if not passes.updates or overflowed:
                return
        for _ in range(self.stride if passes and passes.batch is not Batch.NONE else 1):
            # OneCycleLR raises past its end.
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                self.scheduler.step(*args, **kwargs)
