"""Reads a job's checkpoints, with no job, lighthouse or GPU."""

import os
from collections.abc import Iterable
from typing import Any

from stayline._reading._checkpoint import Checkpoint
from stayline._reading._lazy import LazyTensor, replace_tensors

__all__ = ["load_checkpoint"]


def load_checkpoint(
    path: str | os.PathLike[str],
    names: str | Iterable[str] | None = None,
    *,
    shard: int | None = None,
) -> dict[str, Any]:
    """Gives `{registered name: its state_dict}`, with whole tensors on the CPU. A model's keys are
    those of the plain module, whatever it was wrapped in.

    `path` is a checkpoint's file, or a folder, of which the newest complete one is taken. With
    `names`, nothing but those is read. With `shard`, the state is that shard's own, and each
    DTensor is its part.
    """
    checkpoint = Checkpoint(path, shard)
    chosen = checkpoint.names if names is None else [names] if isinstance(names, str) else names
    states = {name: checkpoint.state(name) for name in chosen}
    loaded: dict[str, Any] = replace_tensors(states, LazyTensor.load)
    return loaded
