"""Keeps the samples' order that of one process, where each pass over a DataLoader draws from the
generator which shuffles the next epoch."""

from typing import Any

from torch.utils import data

from stayline._data._sources import IndexedSource
from stayline.torch_loader import TorchLoader


def note_validation(own: TorchLoader, other: Any, is_first: bool) -> None:
    """Workers that persist get their seed in the first pass."""
    if isinstance(other, data.DataLoader):
        _note(own, other, is_first or not other.persistent_workers, is_read=True)


def note_new_loader(own: TorchLoader, original: Any) -> None:
    """After the first epoch Lightning begins a pass over it, and drops that for another."""
    if isinstance(original, data.DataLoader):
        _note(own, original, seeds_workers=True, is_read=original.num_workers > 0)


def begin_at(own: TorchLoader, epoch: int) -> None:
    """The epochs before it were an earlier fit's, which has drawn for them."""
    own.load_state_dict(own.state_dict() | {"epoch": epoch})


def hand_back(own: TorchLoader) -> None:
    """Leaves the generators where the job's epochs have brought them, for a later fit."""
    if isinstance(source := own._source, IndexedSource):
        own.seek(own.epoch + bool(own.rounds_done))
        states = own.state_dict()["states"]
        for generator, state in zip(source.sampling._generators, states, strict=False):
            generator.set_state(state.clone())


def _note(
    own: TorchLoader, other: data.DataLoader[Any], seeds_workers: bool, is_read: bool
) -> None:
    shuffles = type(other.sampler) is data.RandomSampler and other.sampler.generator is None
    for _ in range((seeds_workers and other.generator is None) + (is_read and shuffles)):
        own.note_other_pass()
