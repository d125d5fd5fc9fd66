"""A prepared optimizer and scheduler, which act only on a step that has committed."""

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from stayline._tensors._optimizers import needs_closure
from stayline.accelerate._steps import Batch, Steps
from stayline.errors import BadArgumentError, UnsupportedError


class Optimizer(AcceleratedOptimizer):
    steps: Callable[[], Steps | None]
    on_update: Callable[[], None]

    def step(self, closure: Any = None) -> None:
        if closure is not None or needs_closure(self.optimizer):
            raise UnsupportedError("an optimizer with a closure needs a loop with stayline.Manager")
        steps = self.steps()
        if steps is None or steps.batch is Batch.NONE:
            raise BadArgumentError(
                "the optimizer's step belongs in the loop over the training loader"
            )
        steps.settle(needs_outcome=True)
        steps.has_updated |= steps.updates
        super().step()
        if steps.updates:
            self.on_update()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Each step starts with no gradients, and those of an open one are not to be lost."""
        if (steps := self.steps()) is None or not steps.is_open:
            super().zero_grad(set_to_none)


class Scheduler(AcceleratedScheduler):
    steps: Callable[[], Steps | None]
    # Its steps for each update.
    stride = 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        steps = self.steps()
        if steps is not None and steps.batch is not Batch.NONE:
            steps.settle(needs_outcome=True)
            overflowed = self.step_with_optimizer and any(
                o.step_was_skipped for o in self.optimizers
            )
            if not steps.updates or overflowed:
                return
        for _ in range(self.stride if steps and steps.batch is not Batch.NONE else 1):
            # OneCycleLR raises past its end.
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                self.scheduler.step(*args, **kwargs)
