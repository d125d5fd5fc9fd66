"""A checkpoint's registered state, as one plain process would have it, and still unread."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from stayline import _core, _runtime
from stayline._reading._lazy import SEQUENCES, map_leaves, with_items
from stayline._reading._merging import Merger
from stayline._reading._pieces import LocalPart, pieces_of
from stayline._state._registry import OWN
from stayline.errors import BadArgumentError, CorruptError, StaylineError


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], shard: int | None = None) -> None:
        """With `shard` it is that one's own state, and a DTensor is its part."""
        _runtime.start()
        self.files = _core.open_shard_files(os.fsencode(os.path.expanduser(path)))
        if shard is not None and not 0 <= shard < len(self.files):
            raise BadArgumentError(
                f"{self.path()} has no shard {shard}; its last is {len(self.files) - 1}"
            )
        self._whole = shard is None
        chosen = range(len(self.files)) if shard is None else [shard]
        self._pieces = {i: pieces_of(self.files[i]) for i in chosen}
        names = (name for pieces in self._pieces.values() for name in pieces)
        self.names = [name for name in dict.fromkeys(names) if name != OWN]

    def path(self, shard: int = 0) -> str:
        return os.fsdecode(self.files[shard].path)

    def state(self, name: str) -> Any:
        """With a LazyTensor in the place of each tensor."""
        if name not in self.names:
            raise BadArgumentError(f"{self.path()} has no {name!r}; it has {self.names}")
        pieces = {i: some[name] for i, some in self._pieces.items() if name in some}
        values = {}
        for shard, piece in pieces.items():
            with self._blaming(shard, name):
                values[shard] = piece.decode()
        first = min(pieces)
        with self._blaming(first, name):
            if self._whole:
                state = Merger(name).merge(values, name)
            else:
                state = map_leaves(
                    lambda x: x.local if isinstance(x, LocalPart) else x, values[first]
                )
            # Only a module that was registered by itself has a signature, and that was unwrapped.
            return with_plain_keys(state, may_be_wrapped=not pieces[first].signature)

    @contextlib.contextmanager
    def _blaming(self, shard: int, name: str) -> Iterator[None]:
        """A description that has passed its checksum can still be nonsense, in any way."""
        try:
            yield
        except Exception as error:
            if (path := self.path(shard)) in str(error):
                raise
            kind = type(error) if isinstance(error, StaylineError) else CorruptError
            raise kind(f"{path}: cannot read {name!r}: {error}") from error


def with_plain_keys(value: Any, may_be_wrapped: bool) -> Any:
    """Takes what torch.compile and DistributedDataParallel add out of modules' state_dicts."""
    if isinstance(value, SEQUENCES):
        return with_items(value, [with_plain_keys(item, True) for item in value])
    if not isinstance(value, dict):
        return value
    if not isinstance(metadata := getattr(value, "_metadata", None), dict):
        return with_items(value, {key: with_plain_keys(item, True) for key, item in value.items()})

    def uncompiled(key: str) -> list[str]:
        return [word for word in key.split(".") if word != "_orig_mod"]

    may_be_wrapped |= "_orig_mod" in metadata
    wrapped = may_be_wrapped and all(uncompiled(key)[:-1][:1] == ["module"] for key in value)

    def renamed(entries: dict[str, Any]) -> dict[str, Any]:
        return {".".join(uncompiled(key)[int(wrapped) :]): item for key, item in entries.items()}

    plain = with_items(value, renamed(value))
    plain._metadata = with_items(metadata, renamed(metadata))
    return plain
