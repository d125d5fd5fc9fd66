"""Has PyTorch's DataLoader load batches, each sample under its own stream of random numbers.

The loader and Manager.evaluate say which samples and streams in a Request. PyTorch takes that for a
list of indices, and hands it to a wrapper of the data set.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data._utils import signal_handling

from stayline import _core
from stayline._data._collation import Collated, Collator
from stayline._data._randomness import SampleSeeder, Seed, Seeded

_T = TypeVar("_T")
# Indexing these runs none of the program's code.
_PLAIN = (data.TensorDataset, Tensor, np.ndarray, list, tuple, range)


class Request(NamedTuple):
    """A batch to load."""

    indices: Sequence[Any]
    # The stream of the sample at place 0. The others follow.
    sample_streams: int
    collate_stream: int
    # By default a sample's place is its index.
    places: Sequence[int] | None = None


class SeededDataset(data.Dataset[Any]):
    """Loads and collates a Request, in a worker or in the training process."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self._dataset = dataset
        self.collate = Collator(options.get("collate_fn") or data.default_collate)
        self._replica = os.getpid()
        self._init_worker = options.get("worker_init_fn")
        # A Subset has __getitems__ whether or not that is of any use.
        while type(dataset) is data.Subset:
            dataset = dataset.dataset
        self._batched = bool(getattr(dataset, "__getitems__", None))
        self._may_draw = type(dataset) not in _PLAIN
        # False once __getitems__ has given anything but a list of samples.
        self._separable = True
        self._seeder = SampleSeeder(probe=not self._batched)

    def __getitems__(self, request: Request) -> Collated:
        load = partial(self._samples, request)
        samples = self._seeder.load(load) if self._may_draw else load(None)
        return self.collate(samples, request.collate_stream)

    def init_worker(self, worker: int) -> None:
        """The program expects to find its own data set in the worker's info."""
        _core.leave_stop_signals_to(self._replica)
        object.__setattr__(data.get_worker_info(), "dataset", self._dataset)
        if self._init_worker is not None:
            self._init_worker(worker)

    def _samples(self, request: Request, seed: Seed | None) -> Any:
        dataset, (indices, first, _, places) = self._dataset, request
        if seed is None:
            return dataset.__getitems__(indices) if self._batched else [dataset[i] for i in indices]
        samples, places = [], indices if places is None else places
        for index, place in zip(indices, places, strict=True) if self._separable else ():
            seed(first + place)
            one = dataset.__getitems__([index]) if self._batched else [dataset[index]]
            if not isinstance(one, list | tuple) or len(one) != 1:
                self._separable = False
                break
            samples.append(one[0])
        if self._separable:
            return samples
        seed(first + places[0])
        return dataset.__getitems__(indices)


class RequestLoader:
    """PyTorch's DataLoader with `options`, for batches that are given as Requests."""

    def __init__(
        self, dataset: Any, requests: Callable[[], Iterator[Request]], options: dict[str, Any]
    ) -> None:
        seeded = SeededDataset(dataset, options)
        ours: dict[str, Any] = {"collate_fn": _as_it_is, "worker_init_fn": seeded.init_worker}
        self._loader = data.DataLoader(seeded, batch_sampler=_Sampler(requests), **options | ours)
        self.may_drop = seeded.collate.may_drop

    def start(self, stream: int) -> Iterator[Collated]:
        """The workers' own seeds are drawn from `stream`."""
        with Seeded(stream):
            results = iter(self._loader)
        return _Watched(results) if hasattr(results, "_workers") else results

    def forget_workers(self) -> None:
        """Even persistent ones start anew next time."""
        self._loader._iterator = None


class _Watched(Iterator[Collated]):
    """PyTorch raises for a worker's death wherever the program is, which may be in the middle of an
    update. This lets it do so only while a batch is awaited."""

    def __init__(self, results: Any) -> None:
        self._results = results
        self._pids = tuple(worker.pid for worker in results._workers)
        self._stop_watching()

    def __next__(self) -> Collated:
        try:
            signal_handling._set_worker_pids(id(self._results), self._pids)
            self._results._worker_pids_set = True
            signal_handling._error_if_any_worker_fails()
            collated: Collated = next(self._results)
            return collated
        finally:
            self._stop_watching()

    def _stop_watching(self) -> None:
        if self._results._worker_pids_set:
            self._results._worker_pids_set = False
            signal_handling._remove_worker_pids(id(self._results))


class _Sampler(data.Sampler[Any]):
    def __init__(self, requests: Callable[[], Iterator[Request]]) -> None:
        self._requests = requests

    def __iter__(self) -> Iterator[Request]:
        return self._requests()


def _as_it_is(batch: _T) -> _T:
    return batch
