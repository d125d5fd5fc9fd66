"""Names what a training batch adds up by hand, which cannot travel as `self.log` does.

A sum over samples cannot be told from a count of steps, so neither can be merged.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator

from torch import Tensor

from stayline._trainers._job import Job


class Tallies:
    def __init__(self, module: object, job: Job) -> None:
        self._module, self._job = module, job
        self._named: set[str] = set()

    @contextlib.contextmanager
    def watching(self, stamp: Callable[[object], object]) -> Iterator[None]:
        """`stamp` tells an attribute's value from its next, or gives None to pass it over."""
        now = vars(self._module) if self._job.leads else {}
        before = {name: old for name, value in now.items() if (old := stamp(value)) is not None}
        yield
        for name, old in before.items():
            if name not in self._named and stamp(now.get(name)) != old:
                self._named.add(name)
                logging.getLogger("stayline").warning(
                    "training_step changes self.%s, and only one replica's batches count for that; "
                    "use self.log, torchmetrics or a list of tensors and plain values, and count "
                    "steps with self.global_step",
                    name,
                )


def of_number(value: object) -> object:
    """A tensor's value is not read, which would wait for its GPU."""
    if type(value) is Tensor and not value.dim() and not value.is_inference():
        return id(value), value._version
    return repr(value) if type(value) in (int, float) else None


def of_sequence(value: object) -> object:
    return len(value) if isinstance(value, list | deque) else None
