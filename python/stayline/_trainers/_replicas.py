"""What a trainer has to know of the job before it can take part in a step."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from filelock import FileLock

from stayline import _core
from stayline._runtime import setting
from stayline.checkpoints import load_checkpoint
from stayline.errors import StaylineError

# The piece of state that has the key "replicas".
JOB = "stayline.job"
# Whether this replica has led the last step that it knows of. None before the first.
_led: bool | None = None


def job_name(options: Mapping[str, Any]) -> str:
    return options.get("job") or setting("STAYLINE_JOB") or "default"


def checkpoint_folder(options: Mapping[str, Any]) -> str:
    return os.fspath(options.get("checkpoint_dir") or setting("STAYLINE_CHECKPOINT_DIR"))


def run_folder(options: Mapping[str, Any]) -> str:
    return os.fsdecode(_core.run_folder(job_name(options), setting("STAYLINE_RUN_ID")))


def save_folders(options: Mapping[str, Any]) -> list[str]:
    return list(filter(None, (checkpoint_folder(options), run_folder(options))))


def note_leading(leads: bool) -> None:
    global _led
    if _led is None:
        with contextlib.suppress(OSError):  # With no launcher there is no folder around it.
            os.mkdir(_mark_of_beginning())
    _led = leads


def _mark_of_beginning() -> str:
    """An empty folder, which is removed along with the run's."""
    return os.path.join(run_folder({}), f"begun-{_as_name(setting('STAYLINE_RUN_ID'))}")


def _as_name(text: str) -> str:
    return text.encode(errors="replace").hex()[:64]


def first_job_has_begun() -> bool:
    """In this run."""
    return os.path.isdir(_mark_of_beginning())


def is_first_replica() -> bool:
    """It stands in for the leader while there is no job. One that is restarted after the job has
    begun does not, for the files that it would write on its way there have been written."""
    if _led is not None:
        return _led
    has_peers = setting("NUM_REPLICA_GROUPS") not in ("", "1")
    is_late = has_peers and first_job_has_begun()
    return setting("REPLICA_GROUP_ID") in ("", "0") and not is_late


def is_first_process() -> bool:
    return is_first_replica() and setting("RANK") in ("", "0")


def replicas_at_start(options: Mapping[str, Any]) -> int:
    """Those that the job was started with, whatever it is resumed with."""
    for folder in save_folders(options):
        with contextlib.suppress(StaylineError):  # There is none, or the job itself will say why.
            return int(load_checkpoint(folder, JOB, shard=0)[JOB]["replicas"])
    least = options.get("min_replica_size") or int(setting("STAYLINE_MIN_REPLICAS") or 1)
    launched = max(int(setting("NUM_REPLICA_GROUPS") or 1), least)
    most = options.get("max_replicas") or int(setting("STAYLINE_MAX_REPLICAS") or launched)
    return min(launched, most)


def in_turn() -> contextlib.AbstractContextManager[object]:
    """This host's processes run the block one after another, so the first can fill a cache. None is
    relied on to be the first, for any may be dead or come late."""
    job = _as_name(job_name({}))
    return FileLock(os.path.join(tempfile.gettempdir(), f"stayline-{os.getuid()}-{job}.lock"))
