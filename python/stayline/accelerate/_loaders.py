"""Picks the training loader from those that a program prepares, and has the job take it over."""

import contextlib
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from stayline._data._sampling import Sampling, is_indexed
from stayline._trainers._job import Job
from stayline._trainers._loader_view import LoaderView
from stayline.accelerate._lengths import WATCH
from stayline.accelerate._passes import Passes
from stayline.errors import BadArgumentError
from stayline.torch_loader import TorchLoader

_LOOK = re.compile(r"\bnext\(\s*iter\(")


class _View(LoaderView):
    """The loader as Accelerate has prepared it, once another has become the training one."""

    def __init__(self, accelerator: Any, *args: Any) -> None:
        super().__init__(*args)
        self._accelerator, self._trains = accelerator, True

    def __len__(self) -> int:
        return super().__len__() if self._trains else len(self._original)

    def __iter__(self) -> Iterator[Any]:
        # A look at one batch is not to start the job: a checkpoint may yet be loaded.
        caller = sys._getframe(1)
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        return self._batches(self._trains and not _LOOK.search(line))

    def set_epoch(self, epoch: int) -> None:
        """The job knows its epoch."""
        if not self._trains:
            self._original.set_epoch(epoch)

    def _batches(self, may_train: bool) -> Iterator[Any]:
        accelerator = self._accelerator
        passes: Passes | None = accelerator._begin_pass() if may_train else None
        if passes is None:
            yield from self._original
            return
        device = accelerator.device if accelerator.device_placement else None
        with contextlib.closing(passes.begin()) as batches:
            for batch in batches:
                yield batch if device is None else send_to_device(batch, device)
                if inspect.getgeneratorstate(batches) == inspect.GEN_CLOSED:
                    raise BadArgumentError(
                        "this loop over the training loader has been ended by another, or by "
                        "end_training; to look at a batch, write `next(iter(loader))`"
                    )


class Loaders:
    def __init__(self, accelerator: Any, job: Job) -> None:
        self._accelerator, self._job = accelerator, job
        self.view: _View | None = None
        self.steps_in_own_epoch: set[int] = set()
        """What the program may have worked out from the training loader's own length."""
        self._best: DataLoader[Any] | None = None
        self._foretold: tuple[DataLoader[Any], int | None] | None = None
        self._noted_pass: tuple[int, int] | None = None
        WATCH.start(self._foretell)

    @property
    def training(self) -> TorchLoader | None:
        return None if self.view is None else self.view.loader

    @property
    def other_passes(self) -> tuple[int, ...]:
        """Changes when the program begins a pass that is not for training, as for a validation."""
        unfinished = len(self._accelerator.gradient_state.dataloader_references)
        return unfinished, *(each.iteration for each in self._accelerator._dataloaders)

    def consider(self, loader: DataLoader[Any]) -> None:
        """Those of one call to `prepare` are all considered before any is prepared."""
        if self._job.loop.started or getattr(loader, "_is_accelerate_prepared", False):
            return
        if self._best is None or (_shuffles(loader) and not _shuffles(self._best)):
            self._best = loader
            rounds = self._accelerator.gradient_accumulation_steps
            self.steps_in_own_epoch = WATCH.steps_in_epoch(loader, rounds)
        if _shuffles(self._best):
            WATCH.stop()

    def adapt(self, original: DataLoader[Any], prepared: Any) -> Any:
        """What the program gets in the place of Accelerate's."""
        if isinstance(prepared, DataLoaderDispatcher):
            # It would wait for the main process to send it the batches of a stream.
            device = self._accelerator.device
            prepared.state = SimpleNamespace(process_index=0, num_processes=1, device=device)
        if original is not self._best or self._job.loop.started:
            return prepared
        if self.view is not None:
            self.view._trains = False
        self.view = _View(self._accelerator, prepared, self._take_over(prepared.base_dataloader))
        return self.view

    def note_gather(self) -> None:
        """In one process a validation shifts the next epoch's order. One that gathers is sure to
        run on all replicas, which have to agree on that order."""
        other, loop = self._accelerator.gradient_state.active_dataloader, self._job.loop
        if self.training is None or not self._job.is_running or loop.is_open:
            return
        if other is None or not other.end_of_dataloader:
            return
        if self._noted_pass != (this := (id(other), other.iteration)) and other.generator is None:
            self._noted_pass = this
            self.training.note_other_pass()

    def _take_over(self, loader: DataLoader[Any]) -> TorchLoader:
        rounds = self._accelerator.gradient_accumulation_steps
        return self._job.take_over(loader, rounds, split=self._accelerator.split_batches)

    def _foretell(self, loader: DataLoader[Any]) -> int | None:
        if self._foretold is None and is_indexed(loader) and type(loader.sampler) is RandomSampler:
            self._foretold = loader, self._take_over(loader).rounds_per_epoch
        return self._foretold[1] if self._foretold and self._foretold[0] is loader else None


def _shuffles(loader: DataLoader[Any]) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return False
    return type(Sampling(loader).sampler) is not SequentialSampler
