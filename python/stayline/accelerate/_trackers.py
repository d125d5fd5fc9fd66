"""Has Accelerate's trackers follow the leader."""

import os
from collections.abc import Iterator
from typing import Any

import accelerate

from stayline._tensors._packing import try_pack
from stayline._trainers import _log
from stayline._trainers._log import Key, Writer

# Among an entry's values.
OPTIONS = "stayline.log_kwargs"


class Trackers(Writer):
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        # Those of `init_trackers`, which a program often calls on the main process alone.
        self._arguments: tuple[str, Any, Any] | None = None
        self._goes_on: bool | None = None

    def begin(self, project_name: str, config: Any, init_kwargs: Any) -> None:
        self._arguments = project_name, config, init_kwargs
        if self._goes_on is not None:
            self.open(self._goes_on)

    def state_dict(self) -> Any:
        if self._arguments is None:
            return None
        name, _, options = self._arguments
        return name, None, options if try_pack(options) else None

    def load_state_dict(self, arguments: Any) -> None:
        self._arguments = self._arguments or arguments

    def open(self, goes_on: bool) -> None:
        self._goes_on = goes_on
        if self._arguments is not None and not self._accelerator.trackers:
            name, config, options = self._arguments
            config = None if goes_on else config
            accelerate.Accelerator.init_trackers(self._accelerator, name, config, options)

    def write(self, step: int | None, values: dict[str, Any]) -> None:
        options = values.pop(OPTIONS, None)
        accelerate.Accelerator.log(self._accelerator, values, step, options)

    def close(self) -> None:
        self._goes_on = None
        for tracker in self._accelerator.trackers:
            tracker.finish()
        self._accelerator.trackers = []

    def written(self) -> Iterator[Key]:
        return (key for folder in self._folders() for key in _log.in_event_files(folder))

    def mark(self) -> object:
        return [_log.event_files(folder) for folder in self._folders()]

    def _folders(self) -> list[str]:
        trackers = self._accelerator.trackers
        return [os.fspath(t.logging_dir) for t in trackers if t.name == "tensorboard"]
