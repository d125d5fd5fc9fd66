"""All that a Lightning Trainer changes as it trains, besides the model and its optimizers."""

import time
from typing import Any

from stayline._state._attributes import is_constant
from stayline._state._unlisted import Attributes
from stayline._trainers._attributes import attributes_of, numbered
from stayline.lightning import _logged
from stayline.lightning._api import pl
from stayline.lightning._loggers import Loggers

_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
# Readings of this machine's clock, and the time that this run is given.
_TIMES = frozenset({"_last_time_checked", "_offset", "_duration"})


def callbacks_of(trainer: Any) -> dict[str, Any]:
    return numbered([c for c in trainer.callbacks if not isinstance(c, pl.callbacks.ProgressBar)])


class TrainerState:
    def __init__(self, trainer: Any, loggers: Loggers) -> None:
        self._trainer, self._loggers = trainer, loggers
        self._epoch_loop = epoch_loop = trainer.fit_loop.epoch_loop
        self._progress = {
            "epochs": trainer.fit_loop.epoch_progress,
            "batches": epoch_loop.batch_progress,
            "schedulers": epoch_loop.scheduler_progress,
            "optimizer": epoch_loop.automatic_optimization.optim_progress,
            "manual": epoch_loop.manual_optimization.optim_step_progress,
            "validation": epoch_loop.val_loop.batch_progress,
        }
        self._owners = callbacks_of(trainer)
        if trainer.datamodule is not None:
            self._owners["datamodule"] = trainer.datamodule
        self._attributes: Attributes = attributes_of(
            self._owners, trainer.lightning_module, self._is_left_out
        )

    def state_dict(self) -> dict[str, Any]:
        trainer, epoch_loop = self._trainer, self._epoch_loop
        connector = trainer._logger_connector
        return {
            "progress": {name: each.state_dict() for name, each in self._progress.items()},
            "batches_that_stepped": epoch_loop._batches_that_stepped,
            "validated": [
                epoch_loop.val_loop._has_run,
                dict(epoch_loop.val_loop._seen_batches_per_dataloader),
            ],
            "loaded_at": [
                trainer.fit_loop._last_train_dl_reload_epoch,
                epoch_loop.val_loop._last_val_dl_reload_epoch,
            ],
            "should_stop": trainer.should_stop,
            "out_of_time": self._is_out_of_time(),
            "metrics": {name: dict(getattr(connector, name)) for name in _METRICS},
            "logging": [connector._first_loop_iter, connector._current_fx],
            "sums": _logged.save_sums(epoch_loop._results),
            "versions": self._loggers.state_dict(),
            "callbacks": {name: owner.state_dict() for name, owner in self._owners.items()},
            "attributes": self._attributes.save(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, epoch_loop = self._trainer, self._epoch_loop
        connector = trainer._logger_connector
        for name, each in self._progress.items():
            each.load_state_dict(state["progress"][name])
        epoch_loop._batches_that_stepped = state["batches_that_stepped"]
        epoch_loop.val_loop._has_run, seen = state["validated"]
        epoch_loop.val_loop._seen_batches_per_dataloader.update(seen)
        trainer.fit_loop._last_train_dl_reload_epoch = state["loaded_at"][0]
        epoch_loop.val_loop._last_val_dl_reload_epoch = state["loaded_at"][1]
        trainer.should_stop = state["should_stop"]
        vars(connector).update({name: dict(each) for name, each in state["metrics"].items()})
        _logged.load_sums(trainer, epoch_loop._results, state["sums"])
        connector._first_loop_iter, connector._current_fx = state["logging"]
        self._loggers.load_state_dict(state["versions"])
        self._attributes.load(state["attributes"])
        for name, owner in self._owners.items():
            if own := state["callbacks"].get(name):
                _load_callback(owner, own)
        if state["out_of_time"] and not self._is_out_of_time():
            trainer.should_stop = False  # The job is resumed with more.

    def _is_out_of_time(self) -> bool:
        timers = (c for c in self._trainer.callbacks if isinstance(c, pl.callbacks.Timer))
        return any((left := t.time_remaining()) is not None and left <= 0 for t in timers)

    def _is_left_out(self, owner: Any, key: str) -> bool:
        # A data module's other attributes are its data.
        is_data = owner is self._trainer.datamodule and not is_constant(getattr(owner, key, None))
        return key in _TIMES or is_data


def _load_callback(callback: Any, state: dict[str, Any]) -> None:
    if isinstance(callback, pl.callbacks.ModelCheckpoint):
        callback.dirpath = state["dirpath"]  # With another it would forget its scores.
    if isinstance(callback, pl.callbacks.Timer):
        callback._start_time[pl.trainer.states.RunningStage.TRAINING] = time.monotonic()
    callback.load_state_dict(state)
