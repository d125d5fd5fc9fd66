"""Schedulers that the program has not prepared, as one that it makes from the prepared loader's
length. They step whenever it says, so they heal and are put back as its counters are."""

import gc
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from stayline._state._inventory import nested_schedulers
from stayline._tensors import _heap


def unprepared(optimizers: list[Any], prepared: list[LRScheduler]) -> list[LRScheduler]:
    """In an order that is the same on all replicas."""
    places = {id(o): i for i, outer in enumerate(optimizers) for o in (outer, outer.optimizer)}

    def search() -> list[LRScheduler]:
        every = _heap.instances_of(LRScheduler)
        ours = [s for s in every if id(getattr(s, "optimizer", None)) in places]
        inner = [part for s in ours for part in list(nested_schedulers(s))[1:]]
        return [s for s in ours if s not in prepared and s not in inner]

    def key(scheduler: LRScheduler) -> tuple[int, str]:
        numbers = {k: v for k, v in vars(scheduler).items() if isinstance(v, int | float)}
        return places[id(scheduler.optimizer)], f"{type(scheduler).__name__} {numbers}"

    if not search():
        return []
    gc.collect()  # One that the program has dropped may live on in a cycle, on some replicas only.
    return sorted(search(), key=key)


class Schedules:
    """Those schedulers as they are now, with their optimizers' settings."""

    def __init__(self, schedulers: list[LRScheduler]) -> None:
        self._states = [(s, s.state_dict()) for s in schedulers]
        self._groups = [(g, dict(g)) for s in schedulers for g in s.optimizer.param_groups]

    def restore(self) -> None:
        for scheduler, state in self._states:
            scheduler.load_state_dict(dict(state))
        for group, settings in self._groups:
            group.update(settings)
