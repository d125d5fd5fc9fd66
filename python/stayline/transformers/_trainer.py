"""The subclass of Trainer, which hands its loop, its evaluation and its saves to this package."""

import contextlib
import time
from typing import Any

import transformers

from stayline._trainers import _replicas, _sequence, _sharding
from stayline._trainers._attributes import modules_of
from stayline._trainers._job import Job
from stayline._trainers._loader_view import LoaderView
from stayline._trainers._one_process import make_alone
from stayline.errors import UnsupportedError
from stayline.transformers import _callbacks, _checkpoints, _evaluation
from stayline.transformers._state import TrainerState
from stayline.transformers._steps import Steps

_REFUSED = {
    "auto_find_batch_size": "the global batch cannot change",
    "deepspeed": "`stayline run --shards N` shards the model",
    "enable_jit_checkpoint": "SIGTERM saves the job's state anyway",
    "fsdp": "`stayline run --shards N` shards the model",
}


class Trainer(transformers.Trainer):
    """Trains as one process would with batches of `global_batch`, on whichever replicas are up.

    By default that is `per_device_train_batch_size`, times `gradient_accumulation_steps`, times the
    replicas that the job was started with. `elastic` is TorchLoader's, and `manager_options` go to
    the Manager. docs/guides/trainers.md has the rest.
    """

    _job: Job | None = None
    _missing_checkpoint: object = None
    # The job's time up to its last update, and when it would have begun with no pause.
    _seconds_trained = _start_time = 0.0

    def __init__(
        self,
        *args: Any,
        global_batch: int | None = None,
        elastic: bool = False,
        manager_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._job_arguments = global_batch, elastic, manager_options or {}
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        for name, advice in _REFUSED.items():
            if getattr(self.args, name, None):
                raise UnsupportedError(f"{name} does not work under Stayline: {advice}")
        _ = self.args.device  # It finds out about the process at the first call.
        # With several GPUs in sight it would use DataParallel, and a larger batch.
        self.args._n_gpu = min(self.args.n_gpu, 1)
        make_alone(_replicas.is_first_process())
        super().create_accelerator_and_postprocess()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        given, self._missing_checkpoint = resume_from_checkpoint, None
        if _sequence.is_gone(given) and _sequence.coming_job_has_begun(self._job_arguments[2]):
            given, self._missing_checkpoint = None, given
        if args:
            return super().train(given, *args, **kwargs)
        return super().train(resume_from_checkpoint=given, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("trial") is not None:
            raise UnsupportedError("give each trial of a search a `stayline run` of its own")
        self._job = job = Job(*self._job_arguments, self.args.device, self._lead)
        job.missing_checkpoint = self._missing_checkpoint
        handler = self.callback_handler
        handler.callbacks = [
            _callbacks.reporter_for(self, c, job.log) if _callbacks.is_reporter(c) else c
            for c in handler.callbacks
        ]
        self._resumes = kwargs.get("resume_from_checkpoint") is not None
        self._ignore_keys = kwargs.get("ignore_keys_for_eval")
        try:
            with job.running():
                return super()._inner_training_loop(*args, **kwargs)
        finally:
            handler.callbacks = _callbacks.unwrapped(handler.callbacks)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        assert self._job is not None
        original = getattr(dataloader, "base_dataloader", dataloader)
        loader = self._job.take_over(
            original, args.gradient_accumulation_steps, split=self.accelerator.split_batches
        )
        self._rounds = LoaderView(dataloader, loader)
        return super().set_initial_training_values(args, self._rounds)

    def get_total_train_batch_size(self, args: Any) -> int:
        own = super().get_total_train_batch_size(args)
        return int(own if self._job is None else self._job.global_batch(own))

    def _prepare_for_training(self, max_steps: int, _: Any, resume_from_checkpoint: Any) -> Any:
        assert self._job is not None
        if self._job.is_sharded and self.optimizer is not None:
            raise UnsupportedError(
                "shards need an optimizer that is made after the model has been sharded; give "
                "optimizer_cls_and_kwargs in place of optimizers"
            )
        if self._job.is_sharded:
            _sharding.parallelize(self._job, self.model)
            _sharding.load_whole_tensors(self.model, [self.create_optimizer()])
        model, loader = super()._prepare_for_training(
            max_steps, self._rounds, resume_from_checkpoint
        )
        self._trained = model if self._job.is_sharded else _sharding.parallelize(self._job, model)
        return model, loader

    def _run_epoch(self, model: Any, epoch: int, train_dataloader: Any, **others: Any) -> None:
        """Runs all epochs, as a heal may lead to any."""
        self._start_time = others["start_time"]
        self._seconds_trained = time.time() - self._start_time
        self._rounds.loader.seek(epoch, others["steps_trained_in_current_epoch"])
        self._train_to_the_end()

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        # A checkpoint of the Trainer's own may have left no epoch to run, while the job has some.
        if self._job is not None and not self._job.loop.finished:
            self.control.should_training_stop, self._start_time = True, start_time
            self._train_to_the_end()
        return super()._finalize_training(trial, num_train_samples, self._start_time)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        loss_only = (
            self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        )
        with _evaluation.shared(self, self._job, dataloader, loss_only, ignore_keys) as loader:
            output = super().evaluation_loop(
                loader, description, loss_only, ignore_keys, *args, **kwargs
            )
        job = self._job
        if job and job.is_apart and description == "Evaluation" and _callbacks.is_in_callback():
            raise UnsupportedError(
                "evaluate changes the Trainer's state, so call it on all replicas, or call predict"
            )
        if job and job.is_running and not (job.loop.is_open or _callbacks.is_in_callback()):
            self._rounds.loader.note_other_pass()
        return output

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        assert self._job is not None
        with _checkpoints.in_place_of_theirs(self._job):
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        whole = _sharding.gathered(self._job, [self.model])
        with contextlib.nullcontext() if "state_dict" in vars(self.model) else whole:
            super().save_model(output_dir, _internal_call)
        if not _internal_call:
            _sequence.wait_for_leader("save_model")  # The program may go on to load it.

    def _train_to_the_end(self) -> None:
        job, loader = self._job, self._rounds.loader
        assert job is not None
        state = TrainerState(self, _callbacks.unwrapped(self.callback_handler.callbacks))
        job.register(
            state,
            from_checkpoint=self._resumes,
            model=self.model,
            optimizer=self.optimizer.optimizer,
            scheduler=self.lr_scheduler,
            scaler=self.accelerator.scaler,
            loader=loader,
        )
        job.manager.register_local(**modules_of(state.callbacks, self.model))
        Steps(self, job, loader, self._trained, self._report).run()

    def _report(self, norm: Any, rate: Any) -> None:
        place = (self._trained, None, int(self.state.epoch), self._ignore_keys, self._start_time)
        self._maybe_log_save_evaluate(self._tr_loss, norm, *place, learning_rate=rate)
        self._seconds_trained = time.time() - self._start_time

    def _lead(self, leads: bool) -> None:
        make_alone(leads)
        self.state.is_world_process_zero = self.state.is_local_process_zero = leads


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """Any other subclass of transformers' Trainer can be combined with Stayline's like this."""
