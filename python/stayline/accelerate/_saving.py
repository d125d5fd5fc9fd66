"""Accelerate's own saves, which appear whole or not at all."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stayline.torch_loader import TorchLoader

# Beside Accelerate's files: where the loader stands.
_POSITION = "stayline_position.pt"
_DRAFT = ".saving-"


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
    for file in draft.iterdir():
        file.replace(final / file.name)
    draft.rmdir()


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
