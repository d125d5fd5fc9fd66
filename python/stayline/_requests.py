"""Has PyTorch's DataLoader load batches, each sample under its own stream of random numbers.

The loader and Manager.evaluate say which samples and streams in a Request. PyTorch takes that for a
list of indices, and hands it to a wrapper of the data set.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor
from torch.utils import data

from stayline._randomness import SampleSeeder, Seed, Seeded, collate

_T = TypeVar("_T")
# Indexing these runs none of the program's code.
_PLAIN = (data.TensorDataset, Tensor, np.ndarray, list, tuple, range)


class Request(NamedTuple):
    """A batch to load."""

    indices: Sequence[int]
    # The stream of the sample with index 0. The others follow.
    sample_streams: int
    collate_stream: int


class SeededDataset(data.Dataset[Any]):
    """Loads and collates a Request, in a worker or in the training process."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self._dataset = dataset
        self._collate = options.get("collate_fn") or data.default_collate
        self._init_worker = options.get("worker_init_fn")
        # A Subset has __getitems__ whether or not that is of any use.
        while type(dataset) is data.Subset:
            dataset = dataset.dataset
        self._batched = bool(getattr(dataset, "__getitems__", None))
        self._may_draw = type(dataset) not in _PLAIN
        # False once __getitems__ has given anything but a list of samples.
        self._separable = True
        self._seeder = SampleSeeder(probe=not self._batched)

    def __getitems__(self, request: Request) -> Any:
        load = partial(self._samples, request)
        samples = self._seeder.load(load) if self._may_draw else load(None)
        return collate(self._collate, samples, request.collate_stream)

    def init_worker(self, worker: int) -> None:
        """The program expects to find its own data set in the worker's info."""
        object.__setattr__(data.get_worker_info(), "dataset", self._dataset)
        if self._init_worker is not None:
            self._init_worker(worker)

    def _samples(self, request: Request, seed: Seed | None) -> Any:
        dataset, (indices, first, _) = self._dataset, request
        if seed is None:
            return dataset.__getitems__(indices) if self._batched else [dataset[i] for i in indices]
        samples = []
        for index in indices if self._separable else ():
            seed(first + index)
            one = dataset.__getitems__([index]) if self._batched else [dataset[index]]
            if not isinstance(one, list | tuple) or len(one) != 1:
                self._separable = False
                break
            samples.append(one[0])
        if self._separable:
            return samples
        seed(first + indices[0])
        return dataset.__getitems__(indices)


class RequestLoader:
    """PyTorch's DataLoader with `options`, for batches that are given as Requests."""

    def __init__(
        self, dataset: Any, requests: Callable[[], Iterator[Request]], options: dict[str, Any]
    ) -> None:
        seeded = SeededDataset(dataset, options)
        ours: dict[str, Any] = {"collate_fn": _as_it_is, "worker_init_fn": seeded.init_worker}
        self._loader = data.DataLoader(seeded, batch_sampler=_Sampler(requests), **options | ours)

    def start(self, stream: int) -> Iterator[Any]:
        """The workers' own seeds are drawn from `stream`."""
        with Seeded(stream):
            return iter(self._loader)


class _Sampler(data.Sampler[Any]):
    def __init__(self, requests: Callable[[], Iterator[Request]]) -> None:
        self._requests = requests

    def __iter__(self) -> Iterator[Request]:
        return self._requests()


def _as_it_is(batch: _T) -> _T:
    return batch
