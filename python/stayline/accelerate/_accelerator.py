"""The subclass of Accelerator, which ties what the program prepares to a job."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from stayline._tensors._packing import try_pack
from stayline._trainers import _replicas, _sharding
from stayline._trainers._job import Job
from stayline._trainers._one_process import make_alone
from stayline.accelerate import _branches, _saving, _schedulers, _trackers, _variables
from stayline.accelerate._ending import Ending
from stayline.accelerate._lengths import WATCH, lengths_of
from stayline.accelerate._loaders import Loaders
from stayline.accelerate._passes import Passes
from stayline.accelerate._steps import Batch, Steps
from stayline.accelerate._updates import Optimizer, Scheduler
from stayline.errors import BadArgumentError, UnsupportedError
from stayline.manager import Manager


class _State:
    def __init__(self, accelerator: "Accelerator", passes: Passes) -> None:
        self._accelerator, self._passes = accelerator, passes

    def state_dict(self) -> dict[str, Any]:
        return {
            "loop": self._passes.state_dict(),
            "trackers": self._accelerator._trackers.state_dict(),
            "saves": self._accelerator.project_configuration.iteration,
            "trained": self._accelerator._has_trained_in_train_mode,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passes.load_state_dict(state["loop"])
        self._accelerator._trackers.load_state_dict(state["trackers"])
        self._accelerator.project_configuration.iteration = state["saves"]
        self._accelerator._has_trained_in_train_mode = state["trained"]


class Accelerator(accelerate.Accelerator):
    """Trains as one process would with batches of `global_batch`, on whichever replicas are up.

    By default that is the DataLoader's batch size, times `gradient_accumulation_steps`, times the
    replicas that the job was started with. `elastic` is TorchLoader's, and `manager_options` go to
    the Manager. docs/guides/trainers.md has the rest.
    """

    flag_tensor: Tensor | None

    def __init__(
        self,
        *args: Any,
        global_batch: int | None = None,
        elastic: bool = False,
        manager_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._passes: Passes | None = None
        super().__init__(*args, **kwargs)
        if any(
            getattr(self.state, f"{k}_plugin", None) for k in ("fsdp", "megatron_lm", "deepspeed")
        ):
            raise UnsupportedError(
                "leave the plugin out; `stayline run --shards N` shards the model"
            )
        self._job = job = Job(global_batch, elastic, manager_options or {}, self.device, make_alone)
        make_alone(job.leads)
        self._trackers = _trackers.Trackers(self)
        self._writer = job.log.add_writer(self._trackers)
        self._loaders = Loaders(self, job)
        self._trained: list[nn.Module] = []
        self._sharded: dict[Tensor, Tensor] = {}
        self._has_trained_in_train_mode = self._has_loaded = self._skips = False
        self._other_passes: tuple[int, ...] = ()  # As of the last outcome.
        self._training_places: set[object] = set()
        self._ending = Ending(job, self._trained, self.end_training)

    @property
    def manager(self) -> Manager:
        return self._job.manager

    @property
    def completed_steps(self) -> int:
        """The steps that the job has committed."""
        return self._job.loop.number if self._passes is None else self._passes.completed_steps()

    @property
    def sync_gradients(self) -> bool:
        """After `backward`: the step has committed, and this batch ends with its update."""
        if (steps := self._steps()) is not None:
            steps.settle()
        return bool(self.gradient_state.sync_gradients)

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    # Preparing.

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for thing in args:
            if isinstance(thing, DataLoader):
                self._loaders.consider(thing)
        return super().prepare(*args, **kwargs)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        self._loaders.consider(data_loader)
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        return self._loaders.adapt(data_loader, prepared)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if getattr(model, "_is_accelerate_prepared", False) or evaluation_mode:
            return super().prepare_model(model, device_placement, evaluation_mode)
        before = dict(model.named_parameters())
        if self._job.is_sharded:
            _sharding.parallelize(self._job, model)
            _sharding.load_whole_tensors(model, [])
            self._sharded |= {before[name]: new for name, new in model.named_parameters()}
        prepared: nn.Module = super().prepare_model(model, device_placement)
        self._trained.append(model)
        if not self._job.is_sharded and any(p.requires_grad for p in before.values()):
            # The program gets its own model back, which so needs no unwrapping.
            replica = self._job.replica
            replica.add_model(model, 25 * 2**20)
            model.register_forward_hook(_AfterForward(replica.after_forward))
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, device_placement)
        # A deep copy would follow a bound method into the job.
        prepared.__class__, prepared.steps = Optimizer, lambda: self._steps()
        prepared.on_update = lambda: self._ending.note_possible_end()
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        self._require_no_start("prepare a scheduler")
        prepared = super().prepare_scheduler(scheduler)
        prepared.__class__, prepared.steps = Scheduler, lambda: self._steps()
        return prepared

    def register_for_checkpointing(self, *objects: Any) -> None:
        self._require_no_start("call register_for_checkpointing")
        super().register_for_checkpointing(*objects)

    # In the loop.

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """The loader knows which batch is a step's last."""
        yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self._passes is None:
            raise BadArgumentError("backward belongs in the loop over a prepared DataLoader")
        if self._passes.note_backward():
            self._has_trained_in_train_mode |= any(model.training for model in self._trained)
            (loss if self.scaler is None else self.scaler.scale(loss)).backward(**kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.sync_gradients:
            super().unscale_gradients(optimizer)

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        return super().clip_grad_norm_(*args, **kwargs) if self.sync_gradients else torch.zeros(())

    def clip_grad_value_(self, *args: Any, **kwargs: Any) -> None:
        if self.sync_gradients:
            super().clip_grad_value_(*args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        """After a step's last batch it has each replica's. Elsewhere all have the same anyway."""
        self._loaders.note_gather()
        parts = self._from_all(tensor)
        return tree_map(lambda *each: torch.cat([torch.atleast_1d(t) for t in each]), *parts)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        parts = self._from_all(tensor)
        factor = scale / (len(parts) if reduction == "mean" else 1)
        return tree_map(lambda *each: sum(each) if factor == 1 else sum(each) * factor, *parts)

    def check_trigger(self) -> bool:
        if self._is_in_batch() and not self.sync_gradients:
            return False
        is_set = bool(self.flag_tensor)
        self.flag_tensor = None
        return any(self._between_steps(lambda: self._job.gather("trigger", is_set), [False]))

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        view = self._loaders.view
        if view is None or dataloader is not view:
            return super().skip_first_batches(dataloader, num_batches)
        if not self._job.loop.started:
            view.loader.seek(view.loader.epoch, num_batches)
            self._skips = True
        return dataloader

    # What one process does for all.

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if self.is_main_process else None

        return guarded

    on_local_main_process = on_main_process

    def main_process_first(self) -> contextlib.AbstractContextManager[object]:
        return _replicas.in_turn()

    local_main_process_first = main_process_first

    def wait_for_everyone(self) -> None:
        """Inside a step, and outside the job, there is nobody to wait for."""
        if (self.sync_gradients or not self._is_in_batch()) and not _branches.only_main_is_here():
            self._between_steps(lambda: self._job.gather("barrier", None), None)

    def init_trackers(self, project_name: str, config: Any = None, init_kwargs: Any = None) -> None:
        self._trackers.begin(project_name, config, init_kwargs)

    def log(self, values: dict[str, Any], step: int | None = None, log_kwargs: Any = None) -> None:
        entry = values | ({_trackers.OPTIONS: log_kwargs} if log_kwargs else {})
        (self._job.log.append if self._passes is None else self._passes.log)(
            self._writer, step, entry
        )

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        save = functools.partial(
            super().save, _sharding.whole(obj), safe_serialization=safe_serialization
        )
        if self.is_main_process:
            _saving.write_file(f, save) if isinstance(f, str | os.PathLike) else save(f)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        return _sharding.whole(super().get_state_dict(model, unwrap))

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        save = functools.partial(super().save_model, model)
        self._write(save_directory, [model], lambda draft: save(draft, *args, **kwargs))

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        configuration, save = self.project_configuration, super().save_state
        is_numbered = configuration.automatic_checkpoint_naming
        if is_numbered and _branches.only_main_is_here():
            _saving.count_on(configuration)
        folder = _saving.numbered_folder(configuration) if is_numbered else output_dir
        write = functools.partial(
            _saving.write_state,
            lambda draft: save(draft, *args, **kwargs),
            configuration,
            self._loaders.training,
        )
        if self._write(folder, [*self._models, *self._optimizers], write):
            configuration.iteration += 1
        if self.is_main_process:
            _saving.remove_old_states(configuration)
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            input_dir = next(reversed(_saving.numbered_folders(self.project_configuration)), None)
        if self._passes is not None and not self._passes.has_begun:
            self._require_no_start("call load_state")
        self._adopt_shards()
        super().load_state(input_dir, *args, **kwargs)
        if not self._job.loop.started:
            self._has_loaded = True
            if (loader := self._loaders.training) is not None:
                _saving.load_position(loader, input_dir)

    def end_training(self) -> None:
        """Finishes the job, as a clean exit does too."""
        WATCH.stop()
        self._ending.finish(self._passes)
        self._job.log.set_writing(False)

    # The job.

    def _begin_pass(self) -> Passes | None:
        """None for a pass over the training data that is not for training."""
        if self._job.loop.finished or not torch.is_grad_enabled() or not self._optimizers:
            return None
        # A training loop may leave eval mode only in its body, or forget to.
        place = _variables.place_in_program()
        in_eval_mode = not any(model.training for model in self._trained)
        if self._has_trained_in_train_mode and in_eval_mode and place not in self._training_places:
            return None
        self._training_places.add(place)
        if self._passes is None:
            self._passes = self._register()
        return self._passes

    def _require_no_start(self, action: str) -> None:
        if self._job.is_running:
            raise BadArgumentError(
                f"{action} before the first loop over the training loader, which starts the job; "
                "to look at a batch before that, write `next(iter(loader))`"
            )

    def _register(self) -> Passes:
        loader, own_epoch = self._loaders.training, self._loaders.steps_in_own_epoch
        assert loader is not None
        WATCH.stop()
        self._adopt_shards()
        prepared = [scheduler.scheduler for scheduler in self._schedulers]
        others = _schedulers.unprepared(self._optimizers, prepared)
        passes = Passes(self._job, loader, others, self._skips, self._note_outcome)
        for scheduler in self._schedulers:
            lengths = list(lengths_of(scheduler.scheduler))
            if any(n > 0 and n % steps == 0 for n in lengths for steps in own_epoch):
                scheduler.stride = loader.batches_in_round
        models = {f"model_{i}" if i else "model": model for i, model in enumerate(self._trained)}
        self._job.register(
            _State(self, passes),
            from_checkpoint=self._has_loaded,
            optimizers=[optimizer.optimizer for optimizer in self._optimizers],
            schedulers=prepared + others,
            scaler=self.scaler,
            loader=loader,
            **models,
        )
        self.manager.register_local(registered=list(self._custom_objects))
        hooks = self._save_model_state_pre_hook.values()
        self.manager.register_local(hooked=_saving.saved_by(hooks, but=self._custom_objects))
        return passes

    def _adopt_shards(self) -> None:
        """Optimizers have been made over the parameters that the models had before."""
        sharded, self._sharded = self._sharded, {}
        if sharded:
            for optimizer in self._optimizers:
                optimizer._switch_parameters(sharded)
            _sharding.load_whole_tensors(nn.Module(), [o.optimizer for o in self._optimizers])

    def _note_outcome(self, updates: bool) -> None:
        is_outside = not self._is_in_batch()
        self._other_passes = self._loaders.other_passes
        self.gradient_state._set_sync_gradients(updates or is_outside)
        if is_outside:
            self._ending.note_possible_end()

    def _steps(self) -> Steps | None:
        return None if self._passes is None else self._passes.steps

    def _is_in_batch(self) -> bool:
        return (steps := self._steps()) is not None and steps.batch is not Batch.NONE

    def _from_all(self, value: Any) -> list[Any]:
        steps = self._steps()
        if (
            steps is None
            or not (self._is_in_batch() and self.sync_gradients)
            or self._other_passes != self._loaders.other_passes  # Each runs all of a validation.
            or not try_pack(value)
        ):
            return [value]
        own = [value] if steps.batch is Batch.OWN else []
        parts = self._between_steps(lambda: self._job.gather("gather", own), [])
        return [part for some in parts for part in some] or [value]

    def _between_steps(self, action: Callable[[], Any], otherwise: Any) -> Any:
        return action() if self._passes is None else self._passes.between_steps(action, otherwise)

    def _write(self, folder: Any, things: list[Any], write: Callable[[str], object]) -> bool:
        """False if this is no time to save."""
        if self._passes is not None and not self._passes.steps.may_save:
            return False

        def save() -> None:
            with _sharding.gathered(self._job, things):
                if self.is_main_process:
                    _saving.write_folder(folder, write)

        return self._between_steps(lambda: self._once(save), False) is None

    def _once(self, action: Callable[[], object]) -> None:
        if _branches.only_main_is_here() and not self._job.is_sharded:
            action()
        else:
            self._job.once("save", action)


class _AfterForward:
    """A model's hook. A copy of the model, as for an average of the weights, has none."""

    def __init__(self, watch: Callable[[object], None] | None) -> None:
        self._watch = watch

    def __call__(self, module: nn.Module, inputs: object, output: object) -> None:
        if self._watch is not None:
            self._watch(output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _AfterForward, (None,)
