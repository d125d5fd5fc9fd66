"""torchft's style of loop, in which the optimizer opens and closes the step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stayline._replica import Wrapper, replica_of
from stayline._tensors._optimizers import needs_closure
from stayline.errors import BadArgumentError
from stayline.manager import Manager

__all__ = ["OptimizerWrapper"]


class OptimizerWrapper(torch.optim.Optimizer, Wrapper):
    """`zero_grad` starts a step. `step` votes on it, and applies it if it commits.

    With a DistributedDataParallel model the step opens at the forward pass, or as soon as the
    Manager is asked about it. So `zero_grad` may stand anywhere that it does in plain PyTorch.
    """

    # A GradScaler then calls `step` after an overflow too, so that the replica still votes.
    _step_supports_amp_scaling = True

    def __init__(self, manager: Manager, optim: torch.optim.Optimizer) -> None:
        self.optim = optim
        self.manager = manager
        self.committed = False
        """Whether the last call of `step` committed. Change other state only if so."""
        # The steps that it was last zeroed for and applied in, and the backward passes before that.
        self._zeroed_for = self._applied = self._zeroed_after = 0
        self._replica = replica_of(manager)
        self._replica.add_optimizer(optim)
        self._replica.guards.wrappers.append(self)

    def _unwrapped(self) -> torch.optim.Optimizer:
        return self.optim

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._replica.update.is_running:
            return self.optim.zero_grad(set_to_none)
        loop = self._replica.loop
        self._zeroed_after = self._replica.gradients.passes
        if (
            loop.is_open
            and loop.activity.touched
            and not loop.activity.scoped
            and self._starts_over()
        ):
            loop.abandon("the program cleared its gradients without calling the optimizer's step")
        self.optim.zero_grad(set_to_none)
        if loop.is_open:
            self._zeroed_for = loop.serial
        elif not loop.driven_by_steps:
            self._zeroed_for = loop.serial + 1
            loop.arm()
            if not self._replica.gradients.parameters:
                loop.open()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loop, guards = self._replica.loop, self._replica.guards
        if closure is not None and needs_closure(self.optim):
            return self._step_with_closure(closure)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        overflows: Tensor | None = vars(self).get("found_inf")
        guards.scaler_seen |= overflows is not None
        # Another optimizer, or `with step:`, may have called for the vote.
        if loop.is_open or self._applied == loop.serial:
            loop.require_open("the optimizer's step")
            if loop.activity.scoped:
                raise BadArgumentError("the optimizer's step belongs after `with step:`")
            guards.voter = guards.wrappers.index(self)
            loop.vote()
        self._applied = loop.serial
        self.committed = loop.reason is None
        if self.committed and not overflows:
            if (scale := vars(self).get("grad_scale")) is not None:
                self._unscale(scale)
            self.optim.step()
        return loss

    def _step_with_closure(self, closure: Callable[[], Any]) -> Any:
        loop = self._replica.loop
        if not loop.is_open:
            loop.open()
        loss = self.optim.step(closure)
        if not loop.activity.scoped:
            self.committed, self._applied = loop.vote(), loop.serial
        return loss

    def _starts_over(self) -> bool:
        """Whether a `zero_grad` in the open step is meant for the next one. It is not if it only
        clears one model's gradients, one batch's, or some that no other replica has seen."""
        loop, gradients = self._replica.loop, self._replica.gradients
        if self._zeroed_for != loop.serial:
            return False
        if loop.core.error() is not None:
            return True
        wrappers = [w for w in self._replica.guards.wrappers if isinstance(w, OptimizerWrapper)]
        all_zeroed = all(wrapper._zeroed_after == gradients.passes for wrapper in wrappers)
        return all_zeroed and not gradients.accumulating

    def _unscale(self, scale: Tensor) -> None:
        inverse = scale.double().reciprocal().float()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(inverse.to(parameter.device))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        """The groups, the state, the defaults and the hooks are those of the optimizer inside."""
        if name == "optim":
            raise AttributeError(name)
        return getattr(self.optim, name)
