"""The jobs that one program runs, one after another, and what lies between them."""

import contextlib
import logging
import os
from typing import Any

import torch.distributed as dist

from stayline import _core
from stayline._reading._lazy import LazyTensor, replace_tensors
from stayline._reading._pieces import pieces_of
from stayline._runtime import setting
from stayline._state._registry import Registry
from stayline._trainers import _replicas
from stayline._trainers._barriers import Barriers
from stayline.errors import StaylineError
from stayline.manager import Manager

_jobs_made = 0
# Those of the last job, from its end until the next one's first step.
_barriers: Barriers | None = None


class Place:
    """A job's place among them. `options` are for its Manager."""

    def __init__(self, options: dict[str, Any]) -> None:
        global _jobs_made
        _jobs_made += 1
        self.ordinal, self._given = _jobs_made, options
        self.options = _options_for(options, self.ordinal)
        if self.ordinal > 1 and setting("STAYLINE_RUN_ID"):
            # This tells a restarted replica that the program goes on after the last job.
            with contextlib.suppress(OSError):
                os.makedirs(_replicas.run_folder(self.options), 0o700)

    def connect(self) -> Manager:
        """A job waits for replica 0, to start from its state. A later one must not, for that may
        have been lost at the end of the last. So its Manager is not told of an index."""
        index = os.environ.pop("REPLICA_GROUP_ID", None) if self.ordinal > 1 else None
        try:
            return Manager(**self.options)
        finally:
            if index is not None:
                os.environ["REPLICA_GROUP_ID"] = index

    @property
    def next_has_begun(self) -> bool:
        return os.path.isdir(_replicas.run_folder(_options_for(self._given, self.ordinal + 1)))

    def load_last_save(self, registry: Registry) -> bool:
        """Says whether there is one. For a replica of one shard."""
        if not (files := _saves_of(self.options)):
            logging.getLogger("stayline").warning(
                "this replica cannot go on to the program's next job, as it has no save of the "
                "last; give a --checkpoint_dir that all machines share"
            )
            return False
        saved = pieces_of(max(files, key=lambda file: file.step))
        for piece in registry:
            registry.arrive(
                piece.name, replace_tensors(saved[piece.name].decode(), LazyTensor.load)
            )
        return True


def coming_job_has_begun(options: dict[str, Any]) -> bool:
    """The one that this process is about to join, in this run or in one that it resumes."""
    is_marked = _jobs_made == 0 and _replicas.first_job_has_begun()
    return is_marked or bool(_saves_of(_options_for(options, _jobs_made + 1)))


def is_gone(checkpoint: object) -> bool:
    """A trainer may have rotated away the checkpoint of its own from which a job began."""
    is_local = isinstance(checkpoint, str | os.PathLike) and "://" not in str(checkpoint)
    return is_local and not os.path.exists(os.path.expanduser(str(checkpoint)))


def set_barriers(barriers: Barriers | None) -> None:
    global _barriers
    if _barriers is not None:
        _barriers.release()
    _barriers = barriers


def wait_for_leader(name: str) -> None:
    """Until the last job's leader has called this as often with that name, or has ended."""
    if _barriers is not None:
        _barriers.wait(name)
        if dist.is_initialized():
            dist.barrier()  # Only a replica's first shard shares the leader's file.


def _saves_of(options: dict[str, Any]) -> list[Any]:
    files = []
    for folder in _replicas.save_folders(options):
        with contextlib.suppress(StaylineError):
            files += _core.open_shard_files(os.fsencode(folder))
    return files


def _options_for(options: dict[str, Any], ordinal: int) -> dict[str, Any]:
    """A finished job cannot be joined again, and its checkpoints are not the next one's."""
    if ordinal == 1:
        return options
    folder = _replicas.checkpoint_folder(options)
    return options | {
        "job": f"{_replicas.job_name(options)}-{ordinal}",
        "checkpoint_dir": os.path.join(folder, f"job-{ordinal}") if folder else None,
    }
