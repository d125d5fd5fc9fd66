"""One call of `Trainer.fit` as a job: what its strategy and its loops share."""

from typing import Any

from torch import nn

from stayline._state._scopes import is_metric
from stayline._tensors._optimizers import needs_closure
from stayline._trainers import _sequence
from stayline._trainers._attributes import modules_of
from stayline._trainers._effects import Effects, Hyperparameters, Lists
from stayline._trainers._job import Job
from stayline._trainers._loader_view import LoaderView
from stayline._trainers._metrics import Metrics
from stayline.errors import UnsupportedError
from stayline.lightning._api import is_the_program_s, pl
from stayline.lightning._batches import Batches
from stayline.lightning._epoch_starts import EpochStarts
from stayline.lightning._logged import Logged
from stayline.lightning._loggers import Loggers, ProgressBar
from stayline.lightning._manual import ManualBatches
from stayline.lightning._state import TrainerState, callbacks_of
from stayline.torch_loader import TorchLoader

_REFUSED = {
    "BackboneFinetuning": "give the optimizer all parameters, and unfreeze them in a hook",
    "BatchSizeFinder": "tune it in a run of its own",
    "GradientAccumulationScheduler": "the global batch cannot change",
    "LearningRateFinder": "tune it in a run of its own",
    "ModelPruning": "a restarted replica would lack its masks; prune before or after the fit",
    "StochasticWeightAveraging": "it replaces the scheduler as it goes; use WeightAveraging",
}


class Fit:
    loader: TorchLoader
    original: Any
    batches: Batches

    def __init__(self, trainer: Any, global_batch: int | None, elastic: bool, options: Any) -> None:
        self._has_begun = _sequence.coming_job_has_begun(options)
        for callback in trainer.callbacks:
            for kind in type(callback).mro():
                if kind.__name__ in _REFUSED:
                    raise UnsupportedError(
                        f"{kind.__name__} does not work under Stayline: {_REFUSED[kind.__name__]}"
                    )
                if kind.__name__ == "SaveConfigCallback" and self._has_begun:
                    callback.already_saved = True  # LightningCLI's would refuse its own file.
        self._trainer = trainer
        self._bar = ProgressBar(trainer)
        strategy = trainer.strategy
        self.job = Job(global_batch, elastic, options, strategy.root_device, self._lead)
        self.loggers = Loggers(trainer, self.job.log)
        self.epoch_starts = EpochStarts(trainer, self.job)
        self.wants_train_loader = False
        # What one of Lightning's own checkpoints has said of the loader.
        self.saved_position: dict[str, Any] | None = None
        self.owners = [trainer.lightning_module, *filter(is_the_program_s, trainer.callbacks)]

    @property
    def updates_in_step(self) -> bool:
        trainer = self._trainer
        by_closure = any(map(needs_closure, trainer.optimizers))
        return by_closure or not trainer.lightning_module.automatic_optimization

    def resume_start(self, path: Any = None, *args: Any, **kwargs: Any) -> None:
        """In the place of the checkpoint connector's."""
        if self._has_begun and _sequence.is_gone(path):
            self.job.missing_checkpoint, path = path, None
        connector = self._trainer._checkpoint_connector
        type(connector).resume_start(connector, path, *args, **kwargs)

    def take_over(self, original: Any) -> LoaderView:
        self.original = original
        if hasattr(self, "loader"):
            self.loader.replace(original)
        else:
            rounds = self._trainer.accumulate_grad_batches
            self.loader = self.job.take_over(original, rounds, set_epoch=False)
        return LoaderView(original, self.loader)

    def register(self) -> None:
        """For just before the first step, when all hooks have set up what they need."""
        trainer, module = self._trainer, self._trainer.lightning_module
        # `self.log` would note these ids later, and they would heal.
        named = dict(module.named_modules())
        module._metric_attributes = {id(m): name for name, m in named.items() if is_metric(m)}
        others = modules_of(callbacks_of(trainer), module)
        self.metrics = Metrics(_metrics_in([module, *others.values()]))
        self.effects = Effects(
            lists=Lists(self.owners),
            metrics=self.metrics,
            hyperparameters=Hyperparameters(trainer.optimizers),
            entries=self.loggers,
            logged=Logged(trainer),
        )
        kind = ManualBatches if self.updates_in_step else Batches
        self.batches = kind(trainer, self.job, self.loader, self.effects)
        self.job.register(
            TrainerState(trainer, self.loggers),
            from_checkpoint=bool(trainer.ckpt_path),
            model=module,
            optimizers=list(trainer.optimizers),
            schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            gradients=getattr(self.batches, "gradients", None),
            loader=self.loader,
        )
        self.job.manager.register_local(epoch_starts=self.epoch_starts, **others)
        if self.saved_position is not None:
            self.loader.load_state_dict(self.saved_position)

    def _lead(self, leads: bool) -> None:
        pl.utilities.rank_zero_only.rank = int(not leads)
        self._bar.show(leads)


def _metrics_in(roots: list[nn.Module]) -> list[nn.Module]:
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    return [module for module in modules if is_metric(module) and hasattr(module, "_defaults")]
