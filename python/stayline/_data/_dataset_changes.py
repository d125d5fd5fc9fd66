"""Follows what a program assigns to its data set as it trains, such as an epoch, a size or a
transform, so that a restarted replica loads the same samples as its peers.

Public attributes count, of the data set and of the data sets and transforms that it holds. What
changes while samples are being loaded is a cache, and does not. Plain values travel. Any other
object cannot, so a replica that lacks it raises.
"""

import hashlib
import operator
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType

from torch import Tensor

from stayline._state._attributes import is_constant
from stayline._step._loop import Loop, Participant
from stayline.errors import BadArgumentError

_DEEPEST = 5
_MOST_ITEMS = 64

# By an attribute's path: its plain value, or a list with a digest of the object that it is.
Assignments = dict[str, object]


class DatasetChanges(Participant):
    def __init__(self, dataset: object, loop: Loop) -> None:
        self._dataset = dataset
        self._loop = loop
        # Each object with its path and the attributes that it had. Empty while samples are loaded.
        self._seen: list[tuple[str, object, dict[str, object]]] = []
        self._holders: dict[str, object] = {}
        self._assigned: Assignments = {}
        # As the latest training step had them, whatever is set for a validation since.
        self.for_training: Assignments = {}
        self._healed = self._changed = False

    def before_start(self) -> None:
        self._note()
        self.watch()
        if self._loop.starts_training:
            self.for_training = dict(self._assigned)

    def begin(self) -> None:
        if self._healed:
            for name, value in self._assigned.items():
                path, _, key = name.rpartition(".")
                if path in self._holders and not isinstance(value, list):
                    vars(self._holders[path])[key] = value
                    self._changed = True
            self._seen = []
            self.watch()

    def end(self, committed: bool) -> None:
        self.watch()

    def begin_read_only(self) -> None:
        self._seen = []

    def end_read_only(self) -> None:
        self.watch()

    def follow(self, dataset: object) -> None:
        """The program has made another in the place of the first."""
        if dataset is not self._dataset:
            self._dataset, self._seen, self._holders = dataset, [], {}
            if not self._healed:
                self._assigned = {}
            self._changed = True

    def load(self, assignments: Assignments) -> None:
        """It takes effect when the next training step begins."""
        self._assigned, self.for_training = dict(assignments), dict(assignments)
        self._healed = True

    def before_loading(self) -> bool:
        """Says whether the data set has changed since the last call. Call `watch` afterwards."""
        self._note()
        self._seen = []
        if self._healed:
            self._require_objects()
        self.for_training = dict(self._assigned)
        changed, self._changed, self._healed = self._changed, False, False
        return changed

    def watch(self) -> None:
        if not self._seen:
            self._holders = self._holders or dict(_holders("dataset", self._dataset))
            self._seen = [(path, o, dict(vars(o))) for path, o in self._holders.items()]

    def _note(self) -> None:
        replaced = False
        for path, holder, old in self._seen:
            now = vars(holder)
            if len(now) == len(old) and all(map(operator.is_, now.values(), old.values())):
                continue
            for key, value in now.items():
                before = old.get(key)
                if value is before or key.startswith("_"):
                    continue
                if is_constant(value):
                    self._changed |= not is_constant(before) or value != before
                    replaced |= not is_constant(before)
                    self._assigned[f"{path}.{key}"] = value
                # Data in the place of None has been read on first use.
                elif before is not None or callable(value):
                    self._changed |= not callable(value) or _digest(value) != _digest(before)
                    replaced = True
                    self._assigned[f"{path}.{key}"] = []
            old.update(now)
        if replaced:
            self._seen, self._holders = [], {}
            self.watch()
        if self._changed or replaced:
            self._assigned = {
                name: self._present(name, value)
                for name, value in self._assigned.items()
                if name.rpartition(".")[0] in self._holders
            }

    def _present(self, name: str, noted: object) -> object:
        """What a heal has brought stands until the step has begun and it has been checked."""
        if self._healed and noted != []:
            return noted
        path, _, key = name.rpartition(".")
        value = vars(self._holders[path]).get(key)
        return value if is_constant(value) else [_digest(value)]

    def _require_objects(self) -> None:
        for name, value in self._assigned.items():
            path, _, key = name.rpartition(".")
            own = getattr(self._holders.get(path), key, None)
            if isinstance(value, list) and value != [_digest(own)]:
                raise BadArgumentError(
                    f"the job has replaced {name} while it trained, and this replica has not. Set "
                    "it from step.epoch or step.number, before the loader's loop"
                )


def _holders(path: str, thing: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    if depth > _DEEPEST or isinstance(thing, Tensor | type | FunctionType | ModuleType):
        return
    if isinstance(thing, list | tuple) and len(thing) <= _MOST_ITEMS:
        for i, item in enumerate(thing):
            yield from _holders(f"{path}[{i}]", item, depth + 1)
    elif type(getattr(thing, "__dict__", None)) is dict and (
        callable(thing) or hasattr(type(thing), "__getitem__")
    ):
        yield path, thing
        for key, value in list(vars(thing).items()):
            if not key.startswith("_"):
                yield from _holders(f"{path}.{key}", value, depth + 1)


def _digest(value: object) -> str:
    parts = [value]
    for _, holder in _holders("", value):
        parts += (v for k, v in vars(holder).items() if is_constant(v) or not k.startswith("_"))
    text = re.sub(r" at 0x\w+", "", " ".join(map(_text, parts)))
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _text(value: object) -> str:
    if not isinstance(value, FunctionType):
        return repr(value)
    variables = [cell.cell_contents for cell in value.__closure__ or ()]
    return repr((value.__qualname__, value.__code__.co_firstlineno, value.__defaults__, variables))
