"""Lightning, under whichever of its two names the program has imported it."""

import sys
from importlib import import_module
from typing import Any

from stayline._trainers._versions import require

_has_only_old_name = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
pl: Any = import_module("pytorch_lightning" if _has_only_old_name else "lightning.pytorch")

_EPOCH = "loops:_TrainingEpochLoop."
_VALIDATION = "loops:_EvaluationLoop."
_CONNECTOR = "trainer.connectors.logger_connector:_LoggerConnector."
require(
    pl.__name__,
    "2.6",
    {
        "loops:_FitLoop.on_advance_start": "",
        "loops:_FitLoop.on_advance_end": "",
        "loops:_FitLoop.on_iteration_done": "",
        "loops:_FitLoop.setup_data": "",
        _EPOCH + "advance": "data_fetcher",
        _EPOCH + "update_lr_schedulers": "interval update_plateau_schedulers",
        _EPOCH + "_build_kwargs": "kwargs batch batch_idx",
        _EPOCH + "_num_ready_batches_reached": "",
        _EPOCH + "_should_accumulate": "",
        _EPOCH + "_should_check_val_fx": "data_fetcher",
        _VALIDATION + "_build_kwargs": "batch batch_idx dataloader_idx",
        _VALIDATION + "_build_step_args_from_hook_kwargs": "hook_kwargs step_hook_name",
        _VALIDATION + "_evaluation_step": "batch batch_idx dataloader_idx dataloader_iter",
        _VALIDATION + "_on_evaluation_model_train": "",
        _VALIDATION + "_store_dataloader_outputs": "",
        "loops:_AutomaticOptimization._on_before_zero_grad": "optimizer",
        "loops:_AutomaticOptimization._optimizer_step": "batch_idx train_step_and_backward_closure",
        "loops:_ManualOptimization.run": "kwargs",
        "loops.optimization.automatic:ClosureResult.from_training_step_output": "",
        "loggers.csv_logs:ExperimentWriter._check_log_dir_exists": "",
        "loggers.utilities:_log_hyperparams": "trainer",
        _CONNECTOR + "on_batch_start": "batch dataloader_idx",
        _CONNECTOR + "should_reset_tensors": "fx",
        _CONNECTOR + "update_eval_step_metrics": "step",
        _CONNECTOR + "update_train_step_metrics": "",
        "trainer.connectors.checkpoint_connector:_CheckpointConnector.resume_start": "",
        "trainer.connectors.logger_connector.result:_ResultCollection.log": "fx name value",
        "trainer.connectors.signal_connector:_SignalConnector.register_signal_handlers": "",
        "trainer.call:_call_callback_hooks": "trainer hook_name",
        "trainer.call:_call_lightning_module_hook": "trainer hook_name",
        "trainer.call:_call_strategy_hook": "trainer hook_name",
    },
)

call = pl.trainer.call


def call_hooks(trainer: Any, name: str, *arguments: object) -> Any:
    """The callbacks', and then the module's, whose result it returns."""
    call._call_callback_hooks(trainer, name, *arguments)
    return call._call_lightning_module_hook(trainer, name, *arguments)


def to_device(trainer: Any, batch: Any, loader: int = 0) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
    return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=loader)


def is_the_program_s(callback: object) -> bool:
    """It is not one of Lightning's, nor a progress bar."""
    theirs = type(callback).__module__.startswith(pl.__name__ + ".")
    return not (theirs or isinstance(callback, pl.callbacks.ProgressBar))
