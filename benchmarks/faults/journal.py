"""What the replicas of a benchmark have done, in a file to which all of them append."""

import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

Kind = Literal["start", "share", "commit", "abort"]


@dataclass(frozen=True)
class Entry:
    """A process has started; a step in which it has a share has begun; or any step has ended."""

    kind: Kind
    replica: int
    pid: int
    began: float
    at: float
    step: int
    contributes: bool
    contributors: int
    # Of the whole step.
    samples: int


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._offset = 0
        self._entries: list[Entry] = []

    def note(
        self,
        kind: Kind,
        replica: int,
        began: float,
        step: int = 0,
        contributes: bool = True,
        contributors: int = 0,
        samples: int = 0,
    ) -> None:
        facts = step, contributes, contributors, samples
        entry = Entry(kind, replica, os.getpid(), began, time.monotonic(), *facts)
        os.write(self._file, json.dumps(asdict(entry)).encode() + b"\n")

    def read(self) -> list[Entry]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        self._entries += [Entry(**json.loads(line)) for line in lines]
        return self._entries
