"""Accelerate's own saves, which appear whole or not at all."""

import contextlib
import inspect
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, Sampler

from stayline.torch_loader import TorchLoader

# Beside Accelerate's files: where the loader stands.
_POSITION = "stayline_position.pt"
_DRAFT = ".saving."  # torch.save refuses a name whose only dot is at its start.
_HEAL_ANYWAY = (
    *(nn.Module, optim.Optimizer, torch.amp.GradScaler, DataLoader, Dataset, Sampler),
    *(optim.lr_scheduler.LRScheduler, AcceleratedScheduler),
)


def write_file(path: str | os.PathLike[str], write: Callable[[str], object]) -> None:
    final = Path(path)
    draft = final.with_name(_DRAFT + final.name)
    write(str(draft))
    draft.replace(final)


def write_folder(path: str | os.PathLike[str], write: Callable[[str], object]) -> None:
    """Files that the folder has already stay, unless they are written anew."""
    final = Path(path).absolute()
    draft = final.with_name(_DRAFT + final.name)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    write(str(draft))
    if not final.exists():
        draft.rename(final)
        return
    for part in sorted(draft.rglob("*")):
        target = final / part.relative_to(draft)
        target.mkdir(exist_ok=True) if part.is_dir() else part.replace(target)
    shutil.rmtree(draft)


def write_state(
    save: Callable[[str], object], configuration: Any, loader: TorchLoader | None, folder: str
) -> None:
    """`save` is Accelerate's `save_state`, which would number the folder by itself."""
    before = configuration.automatic_checkpoint_naming, configuration.iteration
    configuration.automatic_checkpoint_naming = False
    try:
        save(folder)
    finally:
        configuration.automatic_checkpoint_naming, configuration.iteration = before
    if loader is not None:
        torch.save(loader.state_dict(), os.path.join(folder, _POSITION))


def saved_by(hooks: Iterable[Any], but: list[Any]) -> list[Any]:
    """What the program's hooks for `save_state` refer to that has state and does not heal anyway,
    such as the average of the weights in Diffusers' scripts."""
    found = []
    for hook in filter(inspect.isfunction, hooks):
        found += [hook.__globals__.get(name) for name in hook.__code__.co_names]
        for cell in hook.__closure__ or ():
            with contextlib.suppress(ValueError):  # A variable that was never set.
                found.append(cell.cell_contents)
    stateful = (t for t in found if hasattr(type(t), "load_state_dict") and t not in but)
    return list({id(t): t for t in stateful if not isinstance(t, _HEAL_ANYWAY)}.values())


def load_position(loader: TorchLoader, folder: str | os.PathLike[str]) -> None:
    """A checkpoint that Accelerate has saved by itself has none."""
    if (path := Path(folder, _POSITION).expanduser()).exists():
        loader.load_state_dict(torch.load(path))


def count_on(configuration: Any) -> None:
    """Earlier leaders have counted their saves by themselves."""
    for last in numbered_folders(configuration)[-1:]:
        configuration.iteration = max(configuration.iteration, _number_of(last) + 1)


def remove_old_states(configuration: Any) -> None:
    if configuration.automatic_checkpoint_naming and configuration.total_limit:
        for old in numbered_folders(configuration)[: -configuration.total_limit]:
            shutil.rmtree(old, ignore_errors=True)


def numbered_folder(configuration: Any) -> Path:
    """The next of `automatic_checkpoint_naming`."""
    return Path(configuration.project_dir, "checkpoints", f"checkpoint_{configuration.iteration}")


def numbered_folders(configuration: Any) -> list[Path]:
    """Those that exist, oldest first."""
    found = numbered_folder(configuration).parent.glob("checkpoint_*")
    whole = (path for path in found if re.fullmatch(r"checkpoint_\d+", path.name))
    return sorted(whole, key=_number_of)


def _number_of(folder: Path) -> int:
    return int(folder.name.rpartition("_")[2])
