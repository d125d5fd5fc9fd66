"""The strategy, through which Lightning reaches the rest of this package."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stayline._trainers import _replicas, _sequence, _sharding
from stayline.ddp import DistributedDataParallel
from stayline.errors import UnsupportedError
from stayline.lightning import _loggers, _loops
from stayline.lightning._api import pl
from stayline.lightning._fit import Fit
from stayline.lightning._manual import ManualBatches

# In one of Lightning's own checkpoints.
_POSITION = "stayline_position"


class _Steps(nn.Module):
    """Makes a call of the module's `training_step`, or the like, a forward pass."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.module, name)(*args, **kwargs)


class StaylineStrategy(pl.strategies.Strategy):
    """Trains as one process would with batches of `global_batch`, on whichever replicas are up.

    By default that is the DataLoader's batch size, times `accumulate_grad_batches`, times the
    replicas that the job was started with. `elastic` is TorchLoader's, and `options` go to the
    Manager. docs/guides/trainers.md has the rest.
    """

    strategy_name = "stayline"
    # The Trainer fills these in.
    parallel_devices: list[torch.device] | None = None
    _layer_sync: object = None

    def __init__(
        self, global_batch: int | None = None, *, elastic: bool = False, **options: Any
    ) -> None:
        super().__init__()
        self._arguments = global_batch, elastic, options
        self._fit: Fit | None = None
        self._steps: nn.Module | None = None
        pl.utilities.rank_zero_only.rank = self.global_rank

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        description = "Fault-tolerant data parallelism, under `stayline run`"
        strategy_registry.register(cls.strategy_name, cls, description, override=True)

    @property
    def is_global_zero(self) -> bool:
        """True on the leader, which may be another replica later."""
        return _replicas.is_first_process() if self._fit is None else self._fit.job.leads

    @property
    def global_rank(self) -> int:
        return int(not self.is_global_zero)

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices or [torch.device("cpu")]
        return devices[int(os.environ.get("LOCAL_RANK", 0)) % len(devices)]

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self.lightning_module.trainer
        if self._layer_sync is not None:
            raise UnsupportedError(
                "sync_batchnorm needs all replicas to have a batch at once; turn it off"
            )
        connector = trainer._data_connector
        connector.prepare_data = partial(_in_turn, partial(type(connector).prepare_data, connector))
        if trainer.state.fn == "fit":
            self._fit = Fit(trainer, *self._arguments)
            _loops.install(trainer, self._fit)
            trainer._checkpoint_connector.resume_start = self._fit.resume_start
            # Its handler for SIGTERM would raise in the middle of a drain.
            trainer._signal_connector.register_signal_handlers = lambda: None

    def setup(self, trainer: Any) -> None:
        if (fit := self._fit) is None:
            return super().setup(trainer)
        module = self.precision_plugin.convert_module(self.lightning_module)
        if fit.job.is_sharded:
            self._steps = _sharding.parallelize(fit.job, _Steps(module))
        super().setup(trainer)
        if fit.job.is_sharded:
            _sharding.load_whole_tensors(module, self.optimizers)
        elif not fit.updates_in_step:
            self._steps = DistributedDataParallel(fit.job.manager, _Steps(module))

    def teardown(self) -> None:
        if (module := self.lightning_module) is None:
            return super().teardown()
        trainer = module.trainer
        _loggers.used.update(trainer.loggers)
        if (fit := self._fit) is not None:
            self._fit = None
            fit.job.manager.shutdown()
            fit.loggers.release()
            _loops.install(trainer, None)
            del trainer._checkpoint_connector.resume_start
            del trainer._signal_connector.register_signal_handlers
            if fit.job.is_sharded:
                return  # FSDP's parameters cannot be moved to the CPU.
            self._steps = None
        super().teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        is_for_training = self._fit is not None and self._fit.wants_train_loader
        return self._fit.take_over(dataloader) if self._fit and is_for_training else dataloader

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("training_step", self.precision_plugin.train_step_context, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("validation_step", self.precision_plugin.val_step_context, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("test_step", self.precision_plugin.test_step_context, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("predict_step", self.precision_plugin.predict_step_context, args, kwargs)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`on_after_backward` waits for the whole gradient, as a rule until the step commits."""
        plugin, module = self.precision_plugin, self.lightning_module

        def run() -> Tensor:
            loss: Tensor = plugin.pre_backward(closure_loss, module)
            plugin.backward(loss, module, *args, **kwargs)
            return loss

        if (manual := self._manual()) is None:
            return run().detach()
        return plugin.post_backward(manual.backward(run), module)

    def optimizer_step(self, optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        if (manual := self._manual()) is not None:
            closure = partial(manual.over_all, closure)
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    # All replicas hold the values of the whole job, so there is nothing to reduce or gather.

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._fit is not None and self._fit.job.loop.training:
            raise UnsupportedError(
                "all_gather inside a training batch would lack the other replicas' batches, which "
                "do not run in step with this one; use self.log for a metric of the whole step"
            )
        return tensor

    def barrier(self, name: str | None = None) -> None:
        if self._fit is None or not self._fit.job.is_running:
            _sequence.wait_for_leader(name or "")
        # A save has waited for its file already, and one that heals makes its loaders by itself.
        elif not (name or "").endswith(("save_checkpoint", "_dataloader()")):
            self._fit.job.gather("barrier", None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._fit is None else self._fit.job.gather("broadcast", obj)[0]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = (
            [decision] if self._fit is None else self._fit.job.gather("decision", bool(decision))
        )
        return bool(min(decisions) if all else max(decisions))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        fit = self._fit
        if fit is not None and fit.job.is_running and "optimizer_states" in checkpoint:
            checkpoint[_POSITION] = fit.loader.state_dict()

        def save() -> None:
            whole = _sharding.whole(checkpoint)
            if self.is_global_zero:
                self.checkpoint_io.save_checkpoint(whole, filepath, storage_options=storage_options)

        save() if fit is None else fit.job.once("checkpoint", save)

    def remove_checkpoint(self, filepath: Any) -> None:
        remove = partial(super().remove_checkpoint, filepath)
        remove() if self._fit is None else self._fit.job.once("removal", remove)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = super().load_checkpoint(*args, **kwargs)
        if self._fit is not None:
            self._fit.saved_position = checkpoint.get(_POSITION)
        return checkpoint

    def _run(
        self,
        name: str,
        context: Callable[[], contextlib.AbstractContextManager[object]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        with context():
            if self._steps is None:
                return getattr(self.lightning_module, name)(*args, **kwargs)
            return self._steps(name, *args, **kwargs)

    def _manual(self) -> ManualBatches | None:
        batches = getattr(self._fit, "batches", None)
        return batches if isinstance(batches, ManualBatches) else None


def _in_turn(action: Callable[[], None]) -> None:
    with _replicas.in_turn():
        action()
