"""What torchtitan's fault-tolerant trainer needs beyond torchft's names, under --as_torchft."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from stayline import manager
from stayline._replica import replica_of

_TRAINER = "torchtitan.experiments.torchft.trainer"


class Manager(manager.Manager):
    """torchtitan makes it while it builds the trainer, and so before it calls `train`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (
            trainer := getattr(sys.modules.get(_TRAINER), "FaultTolerantTrainer", None)
        ) is not None:
            trainer.train = self._prepared(getattr(trainer.train, "own", trainer.train))

    def _prepared(self, train: Callable[[Any], object]) -> Callable[[Any], object]:
        def prepared(trainer: Any) -> object:
            metrics = trainer.metrics_processor
            metrics.log = functools.partial(_log, metrics)
            is_registered = any(piece.name == "default" for piece in replica_of(self).registry)
            if not is_registered and hasattr(trainer, "engine"):
                self._register(trainer.engine)
            return train(trainer)

        vars(prepared)["own"] = train
        return prepared

    def _register(self, engine: Any) -> None:
        """It leaves that to its checkpointer, which a recipe need not have."""
        self.register(
            model=list(engine.model_parts),
            optimizers=list(engine.optim.optimizers.optimizers),
            schedulers=list(engine.optim.lr_schedulers.schedulers),
            ema=engine.optim.ema,
        )
        self.register_local(train_state=engine)


def _log(metrics: Any, step: int, *args: Any, **kwargs: Any) -> None:
    """It divides by the steps since the last entry, and a step that has failed comes again."""
    metrics.step_last_log = min(metrics.step_last_log or 0, step - 1)
    type(metrics).log(metrics, step, *args, **kwargs)
