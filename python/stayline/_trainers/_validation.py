"""Shares out the batches of a validation, and gives every replica the result of each, in order.

None is padded or left out, and each is the batch that one process would get. If a member is lost,
the rest begin again.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stayline._data._randomness import Seeded, family
from stayline._data._requests import Request, RequestLoader
from stayline._data._sampling import is_indexed
from stayline._data._sources import IndexedSource
from stayline._tensors._packing import digest_of, try_pack
from stayline._trainers._job import Job
from stayline.errors import UnsupportedError
from stayline.step import Step

_reasons_given: set[str] = set()


class CannotShareError(Exception):
    """A batch has had an effect that cannot travel. The text names it."""


def shared_results(
    job: Job,
    loader: Any,
    limit: float,
    measure: Callable[[int, Any], object],
    check: Callable[[], None] = lambda: None,
    what: str = "validation",
) -> list[Any] | None:
    """What `measure` gives for each of the first `limit` batches, from its number and itself. If it
    has had any other effect, `check` undoes that and raises CannotShareError. The result is then
    None, and each replica has to go through all batches by itself."""
    if not job.is_running or job.loop.is_open:
        return None
    parts = job.read_only(what, partial(_attempt, job, loader, limit, measure, check))
    reasons = [part for part in parts if isinstance(part, str)]
    if not reasons and len({order for order, _ in parts}) > 1:
        reasons = ["their loaders give different batches"]
    if not reasons:
        numbered = itertools.chain.from_iterable(results for _, results in parts)
        return [result for _, result in sorted(numbered, key=lambda pair: pair[0])]
    if job.leads and reasons[0] not in _reasons_given:
        _reasons_given.add(reasons[0])
        logging.getLogger("stayline").warning(
            "each replica runs the whole validation, which is slower, because %s", reasons[0]
        )
    return None


def _attempt(
    job: Job,
    loader: Any,
    limit: float,
    measure: Callable[[int, Any], object],
    check: Callable[[], None],
    step: Step,
) -> list[Any]:
    # The leader gets the first batch, of which a program often logs a picture.
    leaders = job.exchange(step.is_leader)
    count = len(step.members)
    place = (step.rank - (leaders.index(True) if True in leaders else 0)) % count
    order: list[int] = []
    own: object
    try:
        results = []
        batches = _indexed if is_indexed(loader) else _streamed
        for number, batch in batches(loader, limit, slice(place, None, count), order):
            if job.loop.may_stop_early:
                break
            with Seeded(family("validation", "compute") + number):
                results.append((number, measure(number, batch)))
            if len(results) == 1:
                check()
        check()
        own = (hash(tuple(order)), results)
        if try_pack(own) is None:
            own = "its results are of a type that cannot travel"
    except CannotShareError as reason:
        own = str(reason)
    return job.exchange(own)


def _indexed(loader: Any, limit: float, own: slice, order: list[int]) -> Iterator[tuple[int, Any]]:
    try:
        source = IndexedSource(loader)
    except UnsupportedError as error:
        raise CannotShareError(str(error)) from None
    source.open(0, 0, source.sampling.neutral_states())
    size = source.batch_size or 1 if source.has_samples else 1
    positions = range(len(source.order))
    starts = positions[: len(positions) - size + 1 if source.drop_last else None : size]
    numbers = range(int(min(len(starts), limit)))[own]
    order.append(digest_of([list(source.settings.values()), list(source.order[:size])]))
    requests = []
    for number in numbers:
        samples = source.samples_at(list(positions[starts[number] :][:size]))
        indices, places = zip(*samples, strict=True)
        streams = family("validation", "samples"), family("validation", "collate") + number
        requests.append(Request(list(indices), *streams, places))
    options = source.options | {"persistent_workers": False}
    loaded = RequestLoader(source.dataset, requests.__iter__, options).start(family("validation"))
    for number, collated in zip(numbers, loaded, strict=True):
        yield number, collated.batch


def _streamed(loader: Any, limit: float, own: slice, order: list[int]) -> Iterator[tuple[int, Any]]:
    with Seeded(family("validation", "stream")):
        for number, batch in enumerate(loader):
            if number >= limit:
                return
            order.append(digest_of(batch))
            if number % own.step == own.start:
                yield number, batch
