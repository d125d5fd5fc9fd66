"""Steps in which the program runs its optimizers itself, or in which one calls its closure again.

A later gradient may depend on an earlier update there. So each replica runs `training_step` once,
on its whole share, all in lockstep, and with updates that count only if the step commits.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stayline import _core
from stayline._closures import mean_loss
from stayline._data._randomness import Seeded, family
from stayline._gradients._buckets import accumulation_dtype
from stayline._gradients._finite import are_finite
from stayline._step._loop import Participant
from stayline._tensors._operands import all_reduce_of
from stayline._trainers._effects import Effects
from stayline._trainers._job import Job
from stayline.errors import UnsupportedError
from stayline.lightning._batches import Batches, joined
from stayline.step import Step
from stayline.torch_loader import TorchLoader


class CarriedGradients(Participant):
    """`.grad` as state: the program may add to it in the next step."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._before: list[Tensor | None] = []
        self._after: list[Tensor | None] | None = None

    def state_dict(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._parameters]

    def load_state_dict(self, gradients: list[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def enter(self) -> None:
        self._before = self.state_dict()
        self.load_state_dict([None if g is None else g.clone() for g in self._before])

    def leave(self) -> None:
        self._after = self.state_dict()
        self.load_state_dict(self._before)

    def end(self, committed: bool) -> None:
        if committed and self._after is not None:
            self.load_state_dict(self._after)
        self._before, self._after = [], None


class ManualBatches(Batches):
    def __init__(self, trainer: Any, job: Job, loader: TorchLoader, effects: Effects) -> None:
        super().__init__(trainer, job, loader, effects)
        if trainer.accumulate_grad_batches > 1 or job.is_sharded:
            raise UnsupportedError(
                "manual optimization and LBFGS work neither with shards nor with "
                "accumulate_grad_batches; use one process for each replica, and set that to 1"
            )
        loader.give_whole_shares()
        self._parameters = list(trainer.lightning_module.parameters())
        self.gradients = CarriedGradients(self._parameters)
        job.loop.participants.append(self.gradients)
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._samples = 0

    def backward(self, run: Callable[[], Tensor]) -> Tensor:
        """Leaves the gradients that `run` has added to averaged. What they had before is the same
        on all members, and so stays."""
        before = self._stamps()
        loss = run()
        reached = [old != new for old, new in zip(before, self._stamps(), strict=True)]
        anywhere = torch.tensor(reached, dtype=torch.uint8, device="cpu")
        if not self._reduce(anywhere, _core.ReduceOp.MAX):
            return loss
        kinds = defaultdict(list)
        for parameter, is_reached in zip(self._parameters, anywhere.tolist(), strict=True):
            if is_reached:
                kinds[accumulation_dtype(parameter), parameter.device].append(parameter)
        for (dtype, _), parameters in kinds.items():
            self._average(parameters, dtype)
        return loss

    def over_all(self, closure: Callable[[], Any]) -> Any:
        """Its loss decides how often it is called."""
        if (loss := closure()) is None:
            return None
        return loss.new_tensor(mean_loss(self._job.loop, loss.item(), self._samples))

    def _run_share(self, step: Step, own: dict[int, Any]) -> list[dict[str, Any]]:
        loader = self._loader
        share = [(batch, loader.slot, loader._current.own) for batch in loader]
        if step.failed:
            return []
        batches, slots, sizes = zip(*share or [(loader.any_batch(), 0, 0)], strict=True)
        if (batch := joined(list(batches))) is None:
            raise UnsupportedError(
                "with manual optimization a replica's batches of a step have to be one, and these "
                "cannot be joined; give the DataLoader a data set with indices, and a batch_size"
            )
        self._samples = sum(sizes)
        with Seeded(family("manual", loader.seed, slots[0]) + step.number):
            record = self._run(step, batch, slots[0], self._samples, own, self._optimize)
        return [record] if self._samples else []

    def _optimize(self, index: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
        trainer, update = self._trainer, self._job.replica.update
        manual = self._epoch_loop.manual_optimization
        automatic = self._epoch_loop.automatic_optimization
        others = [config.scheduler for config in trainer.lr_scheduler_configs]
        others += [manual.optim_step_progress, automatic.optim_progress, trainer.precision_plugin]
        update.enter(self._parameters, trainer.optimizers, others)
        self.gradients.enter()
        try:
            if trainer.lightning_module.automatic_optimization:
                return dict(automatic.run(trainer.optimizers[0], index, arguments))
            return dict(manual.run(arguments))
        finally:
            self.gradients.leave()
            update.leave()

    def _stamps(self) -> list[object]:
        gradients = (parameter.grad for parameter in self._parameters)
        return [None if g is None else (id(g), g._version) for g in gradients]

    def _average(self, parameters: list[Tensor], dtype: torch.dtype) -> None:
        own = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters)
        flat = torch.cat([gradient.reshape(-1).to(dtype) for gradient in own]).mul_(self._samples)
        own_is_finite = not self._samples or are_finite([flat])
        if not self._reduce(flat, _core.ReduceOp.AVG):
            flat.zero_()
        elif self._scaler is None and not are_finite([flat]):
            self._job.loop.core.report_non_finite(not own_is_finite)
        for parameter, part in zip(
            parameters, flat.split([p.numel() for p in parameters]), strict=True
        ):
            was_sparse = parameter.grad is not None and parameter.grad.is_sparse
            gradient = torch.empty_like(parameter).copy_(part.view(parameter.shape))
            parameter.grad = gradient.to_sparse(1) if was_sparse else gradient

    def _reduce(self, tensor: Tensor, op: _core.ReduceOp) -> bool:
        loop, operation = self._job.loop, all_reduce_of(tensor, op)
        operation.weight = self._samples
        return not (loop.submit(operation, by_user=True).wait() or loop.core.error())
