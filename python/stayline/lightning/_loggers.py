"""Has Lightning's loggers and progress bar follow the leader."""

import contextlib
import csv
import io
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from stayline._trainers import _log
from stayline._trainers._log import JobLog, Key, Writer
from stayline.lightning._api import pl

# Those that an earlier `fit`, `validate` or the like has had, so that their files are this run's.
used: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _Recorder:
    """Stands in for a logger's `experiment` until it is known who writes, and notes all calls."""

    def __init__(self, calls: list[Callable[[], None]], find: Callable[[], Any]) -> None:
        self._calls, self._find = calls, find

    def __getattr__(self, name: str) -> "_Recorder":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Recorder(self._calls, lambda: getattr(self._find(), name))

    def __call__(self, *args: Any, **kwargs: Any) -> "_Recorder":
        results: list[Any] = []
        self._calls.append(lambda: results.append(self._find()(*args, **kwargs)))
        return _Recorder(self._calls, lambda: results[0])


class _AnyLogger(Writer):
    """One that keeps its log elsewhere, and is opened by its first use."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def open(self, goes_on: bool) -> None:
        pass

    def write(self, step: int | None, values: dict[str, Any]) -> None:
        type(self.logger).log_metrics(self.logger, values, step)
        self.logger.save()

    def name_of(self, key: str) -> str:
        prefix = getattr(self.logger, "_prefix", "")
        return f"{prefix}{self.logger.LOGGER_JOIN_CHAR}{key}" if prefix else key


class _FolderLogger(_AnyLogger):
    """Its `version` names its folder, and so is part of the job's state."""

    def __init__(self, logger: Any, log: JobLog) -> None:
        super().__init__(logger)
        self._log = log
        self._early: list[Callable[[], None]] = []
        if logger._experiment is None:
            logger._experiment = _Recorder(self._early, lambda: logger.experiment)

    def open(self, goes_on: bool) -> None:
        self.close()
        early, self._early = self._early, []
        self._open(self._log.begun or self.logger in used)
        for recorded in () if self._log.begun else early:
            recorded()

    def close(self) -> None:
        self.logger._experiment = None

    def _open(self, goes_on: bool) -> None:
        _ = self.logger.experiment


class _TensorBoard(_FolderLogger):
    def close(self) -> None:
        if self.logger._experiment is not None:
            self.logger._experiment.close()
        super().close()

    def written(self) -> Iterator[Key]:
        # Lightning also writes with tensorboardX alone.
        return _log.in_event_files(self.logger.log_dir) if find_spec("tensorboard") else iter(())

    def mark(self) -> object:
        return _log.event_files(self.logger.log_dir)


class _KeepingWriter(pl.loggers.csv_logs.ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """It would delete the file."""


class _Csv(_FolderLogger):
    def written(self) -> Iterator[Key]:
        return _log.in_csv(self._text())

    def mark(self) -> object:
        experiment = self.logger.experiment
        with contextlib.suppress(FileNotFoundError):
            return experiment._fs.size(experiment.metrics_file_path)
        return None

    def _open(self, goes_on: bool) -> None:
        if not goes_on:
            return super()._open(goes_on)
        self.logger._experiment = experiment = _KeepingWriter(self.logger.log_dir)
        text = self._text()
        # The last writer may have died in the middle of a line.
        whole_lines = text[: text.rfind("\n") + 1]
        if not whole_lines and experiment._fs.isfile(experiment.metrics_file_path):
            experiment._fs.rm_file(experiment.metrics_file_path)
        elif whole_lines != text:
            experiment._fs.pipe(experiment.metrics_file_path, whole_lines.encode())
        experiment.metrics_keys = next(csv.reader(io.StringIO(whole_lines)), [])

    def _text(self) -> str:
        experiment = self.logger.experiment
        with contextlib.suppress(FileNotFoundError):
            return bytes(experiment._fs.cat(experiment.metrics_file_path)).decode(errors="replace")
        return ""


class _Hyperparameters(Writer):
    """Lightning logs them before the first step, when no logger is open."""

    def __init__(self, trainer: Any, log: JobLog) -> None:
        self._trainer, self._log = trainer, log

    def open(self, goes_on: bool) -> None:
        if not self._log.begun:
            pl.loggers.utilities._log_hyperparams(self._trainer)


class Loggers:
    """Sends the trainer's `log_metrics` through the job's log. It is an Accumulator too."""

    def __init__(self, trainer: Any, log: JobLog) -> None:
        self._trainer, self._log = trainer, log
        self._writers = [_writer_for(logger, log) for logger in trainer.loggers]
        self._in_batch: list[tuple[int, int | None, dict[str, Any]]] | None = None
        for writer in self._writers:
            writer.logger.log_metrics = partial(self._log_metrics, writer, log.add_writer(writer))
        self._autolog, trainer.enable_autolog_hparams = trainer.enable_autolog_hparams, False
        if self._autolog:
            log.add_writer(_Hyperparameters(trainer, log))
        self._folders = [w for w in self._writers if isinstance(w, _FolderLogger)]

    def release(self) -> None:
        self._trainer.enable_autolog_hparams = self._autolog
        for writer in self._writers:
            del writer.logger.log_metrics
            if isinstance(getattr(writer.logger, "_experiment", None), _Recorder):
                writer.logger._experiment = None

    def state_dict(self) -> list[int | str]:
        return [writer.logger.version for writer in self._folders]

    def load_state_dict(self, versions: list[int | str]) -> None:
        for writer, version in zip(self._folders, versions, strict=False):
            writer.logger._version = version

    def mark(self) -> None:
        self._in_batch = []

    def take(self) -> object:
        entries, self._in_batch = self._in_batch, None
        return entries

    def apply(self, change: list[tuple[int, int | None, dict[str, Any]]]) -> None:
        for entry in change:
            self._log.append(*entry)

    def _log_metrics(
        self, writer: Writer, number: int, metrics: dict[str, Any], step: int | None = None
    ) -> None:
        if step is None and isinstance(writer, _TensorBoard):
            step = 0  # As its files will have it.
        if self._in_batch is None:
            self._log.append(number, step, metrics)
        else:
            self._in_batch.append((number, step, dict(metrics)))


def _writer_for(logger: Any, log: JobLog) -> _AnyLogger:
    if isinstance(logger, pl.loggers.TensorBoardLogger):
        return _TensorBoard(logger, log)
    return _Csv(logger, log) if isinstance(logger, pl.loggers.CSVLogger) else _AnyLogger(logger)


class ProgressBar:
    """Shows the trainer's bar on the leader alone, from wherever the job is."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._bar = trainer, trainer.progress_bar_callback
        self._is_shown = False
        if self._bar is not None:
            self._bar.disable()

    def show(self, on: bool) -> None:
        bar, arguments = self._bar, (self._trainer, self._trainer.lightning_module)
        if bar is None or on == self._is_shown:
            return
        self._is_shown = on
        bar.on_train_end(*arguments)
        bar.teardown(*arguments, "fit")
        bar.enable() if on else bar.disable()
        bar.on_train_start(*arguments)
        bar.on_train_epoch_start(*arguments)
        if isinstance(bar, pl.callbacks.TQDMProgressBar):
            # The batches that others have shown say nothing of the rate.
            done = self._trainer.fit_loop.epoch_loop.batch_progress.current.completed
            bar.train_progress_bar.n = bar.train_progress_bar.initial = done
