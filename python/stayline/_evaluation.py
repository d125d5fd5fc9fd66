"""The parts of Manager.evaluate."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from stayline._data._randomness import Seeded, family
from stayline._data._requests import Request, RequestLoader
from stayline.errors import BadArgumentError
from stayline.step import Step


@contextlib.contextmanager
def evaluating(roots: list[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        with torch.no_grad():
            yield
    finally:
        # Parents come first, and set their children.
        for module, training in modes:
            if module.training != training:
                module.train(training)


@dataclass
class Measurement:
    measure: Callable[[Any], Mapping[str, object]]
    dataset: Any
    batch_size: int
    loader_options: dict[str, Any]

    def __post_init__(self) -> None:
        if isinstance(self.dataset, DataLoader):
            raise BadArgumentError(
                "evaluate takes a data set and a batch_size, not a DataLoader; give it the "
                "loader's dataset"
            )
        if self.batch_size < 1:
            raise BadArgumentError(f"batch_size is {self.batch_size}; it must be positive")

    def part(self, step: Step | None) -> bytes:
        """Whole batches are shared out, so each is the same whoever is up. So are the random
        numbers of its samples and of `measure`, which follow from the option `seed`."""
        options = dict(self.loader_options)
        seed = int(options.pop("seed", 0))
        samples, collating, measuring, workers = (
            family("evaluation", purpose, seed)
            for purpose in ("samples", "collate", "compute", "workers")
        )
        indices = range(len(self.dataset))
        starts = indices[:: self.batch_size]
        part = range(len(starts)) if step is None else step.split(len(starts))
        own = starts[part.start : part.stop]
        requests = [
            Request(list(indices[i : i + self.batch_size]), samples, collating + i) for i in own
        ]
        batches = RequestLoader(self.dataset, requests.__iter__, options).start(workers + own.start)
        totals: dict[str, Any] = {}
        for start, collated in zip(own, batches, strict=True):
            if step is not None and step._loop.may_stop_early:
                break
            if not collated.absent:
                with Seeded(measuring + start):
                    _add(totals, self.measure(collated.batch))
        lists = {key: value for key, value in totals.items() if isinstance(value, list)}
        sums = {key: value.tolist() for key, value in totals.items() if key not in lists}
        return json.dumps([part.start, sums, lists], default=lambda array: array.tolist()).encode()


def total(parts: Iterable[bytes]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for _, sums, lists in sorted(map(json.loads, parts), key=lambda part: part[0]):
        _add(totals, {key: np.asarray(value) for key, value in sums.items()} | lists)
    return {
        key: value.item() if isinstance(value, Tensor) and value.dim() == 0 else value
        for key, value in totals.items()
    }


def _add(totals: dict[str, Any], values: Mapping[str, object]) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"measure returned a {type(values).__name__}; expected a dict of sums")
    for key, value in values.items():
        if isinstance(value, list):
            totals.setdefault(key, []).extend(value)
            continue
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        wide = tensor.double() if tensor.is_floating_point() else tensor.long()
        if key in totals and totals[key].shape != wide.shape:
            raise BadArgumentError(
                f"{key!r} has the shapes {list(totals[key].shape)} and {list(wide.shape)}, and "
                "tensors are added up; to keep a value for each sample, return a list"
            )
        totals[key] = totals.get(key, 0) + wide
