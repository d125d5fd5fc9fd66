"""The Trainer's loop over epochs and updates, with the batches shared out."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.optimization import GreedyLR

from stayline._tensors._dtensors import is_dtensor
from stayline._trainers._effects import Effects, Hyperparameters, Lists
from stayline._trainers._job import Job, StateReplaced
from stayline.errors import JobFinished
from stayline.step import Step
from stayline.torch_loader import TorchLoader
from stayline.transformers import _logged

_IGNORED_LABEL = -100
_STEPPED_BY_EVALUATION = (torch.optim.lr_scheduler.ReduceLROnPlateau, GreedyLR)


class _Record(NamedTuple):
    """What a batch has for all replicas."""

    slot: int
    weight: int
    loss: float
    flos: float
    tokens: int
    effects: dict[str, Any]
    logged: list[_logged.Entry]
    adds_means: bool


class _WatchedCount(Tensor):
    """A `num_items_in_batch` that shows whether the loss has used it."""

    was_used = False

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        cls.was_used = True
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class Steps:
    """`report` logs, evaluates and saves as is due, given the gradient's norm and the rate."""

    def __init__(
        self,
        trainer: Any,
        job: Job,
        loader: TorchLoader,
        model: nn.Module,
        report: Callable[[Any, Any], None],
    ) -> None:
        self._trainer, self._job, self._loader = trainer, job, loader
        self._model, self._report = model, report
        # A loss may be given the step's number of labels and take its own mean anyway, as BERT's
        # does. The Trainer then adds up the means of an accumulation. None until that is known.
        self._adds_means: bool | None = None if loader.rounds > 1 else False
        self._effects = Effects(
            lists=Lists([trainer]), hyperparameters=Hyperparameters([trainer.optimizer])
        )

    def run(self) -> None:
        """Until the job has finished. The first epoch has been begun."""
        self._job.loop.core.expect_steps(self._trainer.state.max_steps)
        self._begin_step()
        while not self._job.loop.finished:
            try:
                step = self._job.next_step()
                if self._trainer.control.should_training_stop:
                    self._job.finish()
                else:
                    self._take(step)
            except StateReplaced:
                pass
            except JobFinished:
                if not self._job.finish_late():
                    raise

    def _take(self, step: Step) -> None:
        loader, epoch, done = self._loader, self._loader.epoch, self._loader.rounds_done
        with step:
            gathered = self._job.exchange([self._run_batch(step, inputs) for inputs in loader])
        if not step.committed:
            return
        self._job.follow_leader()
        trainer = self._trainer
        records = sorted((_Record(*r) for own in gathered for r in own), key=lambda r: r.slot)
        factor = loader.rounds_in_step if any(record.adds_means for record in records) else 1
        self._add_up(records, factor)
        for parameter in trainer.model.parameters() if factor > 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        for _, some in itertools.groupby(records, lambda record: loader.round_of(record.slot)):
            for entry in _logged.merged([(record.weight, record.logged) for record in some]):
                trainer.log(entry)
        for _ in range(loader.rounds_in_step - 1):
            self._call("on_substep_end")
        figures = self._update()
        rounds = loader.rounds_per_epoch or trainer.state.max_steps * loader.rounds
        trainer.state.global_step += 1
        trainer.state.epoch = epoch + (done + loader.rounds_in_step) / rounds
        self._call("on_step_end")
        self._report(*figures)
        control = trainer.control
        if loader.ends_epoch or control.should_epoch_stop or control.should_training_stop:
            self._end_epoch(epoch, figures)
        self._begin_step()

    def _run_batch(self, step: Step, inputs: Any) -> tuple[Any, ...]:
        """Returns the fields of a _Record."""
        trainer, samples = self._trainer, self._loader._current.own
        items = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        weight = (self._labels_in(inputs) if items is None else int(items)) if samples else 0
        weight = samples if weight is None else weight
        step.weigh(weight)
        flos, tokens = float(trainer.floating_point_ops(inputs)), self._tokens_in(inputs)
        # The loss is this batch's own mean, which the step weighs.
        trainer.current_gradient_accumulation_steps = 1
        if is_watched := self._adds_means is None and items is not None:
            items, _WatchedCount.was_used = torch.as_tensor(items).as_subclass(_WatchedCount), False
        with self._effects.capture() as effects, _logged.held_back(trainer) as logged:
            loss = trainer.training_step(self._model, inputs, items)
        if is_watched:
            self._adds_means = not _WatchedCount.was_used
        counted = (flos, tokens, effects, logged) if samples else (0.0, 0, {}, [])
        return (
            self._loader.slot,
            weight,
            loss.item() if weight else 0.0,
            *counted,
            bool(self._adds_means),
        )

    def _labels_in(self, inputs: Any) -> int | None:
        """For a model that is not told their number, and takes the mean over them itself."""
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.dim() < 2:
            return None
        labels = labels[..., 1:] if self._trainer._loss_shifts_labels else labels
        return int(labels.ne(_IGNORED_LABEL).sum())

    def _tokens_in(self, inputs: Any) -> int:
        state = self._trainer.state
        before = state.num_input_tokens_seen
        self._trainer._track_num_input_tokens(inputs)
        tokens, state.num_input_tokens_seen = state.num_input_tokens_seen - before, before
        return int(tokens)

    def _add_up(self, records: list[_Record], factor: int) -> None:
        trainer, state = self._trainer, self._trainer.state
        total = items = 0.0
        for record in records:
            total, items = total + record.weight * record.loss, items + record.weight
            trainer.current_flos += record.flos
            state.num_input_tokens_seen += record.tokens
            self._effects.apply(record.effects)
        loss = factor * total / (items or 1)
        if trainer.args.logging_nan_inf_filter and not math.isfinite(loss):
            loss = trainer._tr_loss / (1 + state.global_step - trainer._globalstep_last_logged)
        trainer._tr_loss += loss

    def _update(self) -> tuple[Any, Any]:
        """Returns the gradient's norm and the learning rate."""
        trainer, model = self._trainer, self._model
        clipped = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        norm = trainer._get_grad_norm(model, grad_norm=clipped)
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        rate = trainer._get_learning_rate()
        is_by_steps = not isinstance(trainer.lr_scheduler, _STEPPED_BY_EVALUATION)
        if is_by_steps and not trainer.accelerator.optimizer_step_was_skipped:
            trainer.lr_scheduler.step()
        model.zero_grad()
        return norm.full_tensor() if is_dtensor(norm) else norm, rate

    def _end_epoch(self, epoch: int, figures: tuple[Any, Any]) -> None:
        trainer = self._trainer
        self._call("on_epoch_end")
        self._report(*figures)
        trainer.control.should_training_stop |= epoch + 1 >= trainer.state.num_train_epochs
        if not trainer.control.should_training_stop:
            self._loader.seek(epoch + 1)
            self._call("on_epoch_begin")

    def _begin_step(self) -> None:
        """Before the step starts, so that a retry does not repeat it and a joiner inherits it."""
        trainer = self._trainer
        if trainer.control.should_training_stop:
            return
        trainer.model.train()
        # A schedule-free optimizer changes the weights at this.
        if callable(train := getattr(trainer.optimizer, "train", None)):
            train()
        self._call("on_step_begin")

    def _call(self, event: str) -> None:
        trainer = self._trainer
        hook = getattr(trainer.callback_handler, event)
        trainer.control = hook(trainer.args, trainer.state, trainer.control)
