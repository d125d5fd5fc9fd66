"""One log for a job, with each entry once, though its writer may die at any moment.

All replicas get the same entries, and keep them until a vote has said that the leader has written
them. A new leader writes those that it still has. It first reads what the log holds, where it can,
and leaves out what its predecessor got to write, or what was written before the job went back.
"""

import csv
import io
import os
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from stayline._step._loop import Loop, Participant
from stayline._tensors._packing import try_pack

# A value's step, and its name in the log.
Key = tuple[int | None, str]
# So many of a log's last values are remembered. A job goes back by far fewer.
_MOST_KEYS = 1_000_000
# A record of an event file has its length and a checksum before it, and a checksum after it.
_HEADER, _FOOTER_BYTES = struct.Struct("<QI"), 4
_LARGEST_SCALAR_EVENT = 4096


class Writer:
    """One of a trainer's loggers. Only the leader has it open."""

    def open(self, goes_on: bool) -> None:
        """With `goes_on` the job has begun this log before, and what it holds must stay."""
        raise NotImplementedError

    def write(self, step: int | None, values: dict[str, Any]) -> None:
        """Returns once the operating system has them."""
        raise NotImplementedError

    def close(self) -> None:
        """Another replica goes on with the log."""

    def name_of(self, key: str) -> str:
        return key

    def written(self) -> Iterator[Key]:
        """What the log holds, in order. Nothing, if it cannot be read back."""
        return iter(())

    def mark(self) -> object:
        """Changes when another process writes to the log."""
        return None


def event_files(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*tfevents*"))


def in_event_files(folder: str) -> Iterator[Key]:
    """TensorBoard's own reader checks each byte in Python, and would take minutes."""
    from tensorboard.compat.proto.event_pb2 import Event

    for path in event_files(folder):
        with path.open("rb") as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length = _HEADER.unpack(header)[0]
                if length > _LARGEST_SCALAR_EVENT:
                    file.seek(length + _FOOTER_BYTES, os.SEEK_CUR)
                elif len(record := file.read(length + _FOOTER_BYTES)) == length + _FOOTER_BYTES:
                    event = Event.FromString(record[:length])
                    yield from ((event.step, value.tag) for value in event.summary.value)


def in_csv(text: str) -> Iterator[Key]:
    for row in csv.DictReader(io.StringIO(text)):
        yield from ((int(row["step"]), name) for name, value in row.items() if value)


class _OpenWriter:
    _mark: object
    _written: set[Key]

    def __init__(self, writer: Writer, goes_on: bool, may_repeat: bool) -> None:
        self.writer = writer
        self._open(goes_on, may_repeat)

    def write(self, step: int | None, values: dict[str, Any]) -> None:
        # A leader that was frozen may get here before it learns that it has a successor.
        if self.writer.mark() != self._mark:
            self.writer.close()
            self._open(goes_on=True, may_repeat=True)
        if self._written and all((step, self.writer.name_of(k)) in self._written for k in values):
            return
        self._written = set()
        self.writer.write(step, dict(values))
        self._mark = self.writer.mark()

    def _open(self, goes_on: bool, may_repeat: bool) -> None:
        self.writer.open(goes_on)
        self._written = set(deque(self.writer.written(), _MOST_KEYS) if may_repeat else ())
        self._mark = self.writer.mark()


class JobLog(Participant):
    """With `goes_on`, an earlier job of this program may have written to the same logs."""

    def __init__(self, loop: Loop, goes_on: bool) -> None:
        self._loop, self._goes_on = loop, goes_on
        self._tally_at = loop.core.extend_tally(1)
        self._writers: list[Writer] = []
        self._open: list[_OpenWriter] | None = None
        # Each has its writer's number, its step and its values.
        self.pending: list[tuple[int, int | None, dict[str, Any]]] = []
        self._pending_at_begin = 0
        # Some leader is known to have opened the logs.
        self.begun = False
        # One may have, as this process has been in a step.
        self._has_had_leader = False

    @property
    def is_writing(self) -> bool:
        return self._open is not None

    def add_writer(self, writer: Writer) -> int:
        self._writers.append(writer)
        if self._open is not None:
            self._open.append(self._opened(writer))
        return len(self._writers) - 1

    def append(self, writer: int, step: int | None, values: Mapping[str, Any]) -> None:
        plain = {key: _plain(value) for key, value in values.items()}
        is_simple = all(isinstance(value, int | float | str) for value in plain.values())
        if not self._loop.finished and (is_simple or try_pack(plain) is not None):
            self.pending.append((writer, step, plain))
        if self._open is not None:
            self._open[writer].write(step, plain)

    def set_writing(self, on: bool) -> None:
        if on and self._open is None:
            self._open, kept = [], len(self.pending)
            for each in self._writers:
                self._open.append(self._opened(each))
            del self.pending[kept:]  # What is logged in opening is each leader's own.
            for writer, step, values in self.pending:
                self._open[writer].write(step, values)
        elif not on and self._open is not None:
            self._open = None
            for each in self._writers:
                each.close()

    def state_dict(self) -> dict[str, Any]:
        return {"pending": list(self.pending), "begun": self.begun}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pending, self.begun = list(state["pending"]), state["begun"]

    def begin(self) -> None:
        self._pending_at_begin, self._has_had_leader = len(self.pending), True

    def before_vote(self) -> None:
        if self._open is not None:
            self._loop.core.add_to_tally(self._tally_at, [1])

    def end(self, committed: bool) -> None:
        if committed and self._loop.tally[self._tally_at]:
            del self.pending[: self._pending_at_begin]
            self.begun = True

    def _opened(self, writer: Writer) -> _OpenWriter:
        return _OpenWriter(writer, self._goes_on or self.begun, self.begun or self._has_had_leader)


def _plain(value: Any) -> Any:
    is_number = isinstance(value, Tensor) and value.numel() == 1
    return value.item() if is_number or getattr(value, "ndim", None) == 0 else value
