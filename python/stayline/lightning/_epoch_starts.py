"""The objects that `on_train_epoch_start` makes, such as a loss or a transform for that epoch.

They are not data, and so do not heal. A replica that lacks one runs the hook of its epoch again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from stayline._state._attributes import is_constant, is_data
from stayline._trainers._job import Job
from stayline.lightning._api import call_hooks, is_the_program_s


class EpochStarts:
    def __init__(self, trainer: Any, job: Job) -> None:
        self._trainer, self._job = trainer, job
        # For each attribute, the last epoch that has set it: in the job, and in this process.
        self._of_the_job: dict[str, int] = {}
        self._own: dict[str, int] = {}

    def state_dict(self) -> dict[str, int]:
        return dict(self._of_the_job)

    def load_state_dict(self, epochs: dict[str, int]) -> None:
        self._of_the_job = dict(epochs)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = [(name, now, dict(now), heals) for name, now, heals in self._holders()]
        yield
        for name, now, old, heals in before:
            for key, value in now.items():
                if value is not old.get(key) and not heals(value):
                    path = f"{name}.{key}"
                    self._own[path] = self._of_the_job[path] = self._trainer.current_epoch

    def catch_up(self) -> None:
        for name, epoch in sorted(self._of_the_job.items(), key=lambda pair: pair[1]):
            if self._own.get(name) != epoch:
                with self._job.aside(), as_of_epoch(self._trainer, epoch), self.watching():
                    call_hooks(self._trainer, "on_train_epoch_start")
                self._own[name] = epoch

    def _holders(self) -> Iterator[tuple[str, dict[str, Any], Callable[[Any], bool]]]:
        """Each comes with the test of whether a value in it heals."""
        trainer = self._trainer
        for name, module in trainer.lightning_module.named_modules(prefix="module"):
            yield name, vars(module), is_data
            yield name, module._modules, is_data
        for i, callback in enumerate(filter(is_the_program_s, trainer.callbacks)):
            yield f"callback {i}", vars(callback), is_data
        yield "datamodule", getattr(trainer.datamodule, "__dict__", {}), is_constant
        name, holder = "loader", trainer.train_dataloader
        while (inner := getattr(holder, "dataset", holder)) is not holder:
            name, holder = f"{name}.dataset", inner
            yield name, getattr(holder, "__dict__", {}), is_constant


@contextlib.contextmanager
def as_of_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    progress = trainer.fit_loop.epoch_progress.current
    present = progress.processed, progress.completed
    progress.processed = progress.completed = epoch
    try:
        yield
    finally:
        progress.processed, progress.completed = present
