"""Has the callbacks that report to TensorBoard and the like, and the progress bar, follow the
leader. They would open their files when training begins, before it is known who that is."""

import copy
import os
import traceback
from collections.abc import Iterator
from typing import Any

from transformers import ProgressCallback
from transformers.integrations import TensorBoardCallback, rewrite_logs
from transformers.integrations.integration_utils import default_logdir
from transformers.trainer_callback import CallbackHandler

from stayline._trainers import _log
from stayline._trainers._log import JobLog, Key, Writer


def is_reporter(callback: object) -> bool:
    packages = (kind.__module__ for kind in type(callback).mro())
    integrates = any(name.startswith("transformers.integrations") for name in packages)
    return integrates or isinstance(callback, ProgressCallback)


def is_in_callback() -> bool:
    """Code there may be running on the leader alone."""
    dispatch = CallbackHandler.call_event.__code__
    return any(frame.f_code is dispatch for frame, _ in traceback.walk_stack(None))


class Reporter(Writer):
    """Takes the callback's place in the trainer's list."""

    def __init__(self, trainer: Any, callback: Any, log: JobLog) -> None:
        self._trainer, self.callback, self._log = trainer, callback, log
        self._is_open = self._has_begun = False
        self._number = log.add_writer(self)

    def __getattr__(self, event: str) -> Any:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return getattr(self.callback, event) if self._is_open else lambda *_, **__: None

    def on_train_begin(self, *_: object, **__: object) -> None:
        """That waits for `open`."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._log.append(self._number, state.global_step, logs)

    def open(self, goes_on: bool) -> None:
        self._is_open = True
        if not self._has_begun:
            self._has_begun = True
            self._call("on_train_begin")

    def write(self, step: int | None, values: dict[str, Any]) -> None:
        self._call("on_log", step, logs=values)

    def close(self) -> None:
        self._is_open = False

    def _call(self, event: str, step: int | None = None, **arguments: Any) -> None:
        trainer = self._trainer
        state, handler = copy.copy(trainer.state), copy.copy(trainer.callback_handler)
        state.global_step = state.global_step if step is None else step
        state.is_world_process_zero, handler.callbacks = True, [self.callback]
        handler.call_event(event, trainer.args, state, trainer.control, **arguments)


class _Reopening(Reporter):
    def close(self) -> None:
        super().close()
        self._has_begun = False
        self._call("on_train_end")


class _Bar(_Reopening):
    def open(self, goes_on: bool) -> None:
        is_new = not self._has_begun
        super().open(goes_on)
        if is_new and (bar := self.callback.training_bar) is not None:
            # A jump from 0 would count towards the rate, and tqdm would then draw far too rarely.
            step = self.callback.current_step = self._trainer.state.global_step
            bar.n = bar.initial = bar.last_print_n = step
            bar.refresh()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        if self._is_open:
            self.callback.on_log(*args, **kwargs)


class _TensorBoard(_Reopening):
    def __init__(self, trainer: Any, callback: Any, log: JobLog) -> None:
        super().__init__(trainer, callback, log)
        # Its name has the time and the host in it, so it is part of the job's state.
        fresh = os.path.join(trainer.args.output_dir, default_logdir())
        callback.logging_dir = self._folder_in_use() or callback.logging_dir or fresh

    def open(self, goes_on: bool) -> None:
        self._has_begun |= goes_on
        if self._folder_in_use() not in (None, self.callback.logging_dir):
            self._call("on_train_end")
        if goes_on and self.callback.tb_writer is None:
            self.callback._init_summary_writer(self._trainer.args)
        super().open(goes_on)

    def name_of(self, key: str) -> str:
        return str(next(iter(rewrite_logs({key: None}))))

    def written(self) -> Iterator[Key]:
        return _log.in_event_files(self.callback.logging_dir)

    def mark(self) -> object:
        return _log.event_files(self.callback.logging_dir)

    def _folder_in_use(self) -> str | None:
        """By a writer that the program has given, or that an evaluation has opened."""
        if (writer := self.callback.tb_writer) is None:
            return None
        return str(getattr(writer, "log_dir", None) or writer.logdir)


def unwrapped(callbacks: list[Any]) -> list[Any]:
    return [each.callback if isinstance(each, Reporter) else each for each in callbacks]


def reporter_for(trainer: Any, callback: Any, log: JobLog) -> Reporter:
    kinds = {TensorBoardCallback: _TensorBoard, ProgressCallback: _Bar}
    kind = next((ours for theirs, ours in kinds.items() if isinstance(callback, theirs)), Reporter)
    return kind(trainer, callback, log)
