"""torchmetrics' metrics as an Accumulator.

A batch's part of each state is merged by that state's own `dist_reduce_fx`, as among DDP's ranks.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stayline.errors import UnsupportedError

_States = dict[str, Any]
# Of a state with one of these, a batch's part can be told from what was there before.
_SEPARABLE = ("dim_zero_sum", "dim_zero_max", "dim_zero_min", "dim_zero_cat")


def _copied(states: _States) -> _States:
    return {k: v.detach().clone() if isinstance(v, Tensor) else list(v) for k, v in states.items()}


class _Tracked:
    def __init__(self, metric: Any) -> None:
        self._metric = metric
        # Its states are the job's already.
        metric.sync_on_compute = metric._to_sync = metric.dist_sync_on_step = False
        self._stamp: list[object] = []
        self._before: _States = {}
        self._count = 0
        # Keeps the objects alive whose ids are in the stamp.
        self._held: _States = {}

    def forget(self) -> None:
        self._stamp = []

    def mark(self) -> None:
        metric = self._metric
        if self._present_stamp() != self._stamp:
            self._before, self._count = _copied(self._states()), metric._update_count
        if not self._is_separable():
            self._set(_copied(metric._defaults), 0)
        self._note_stamp()

    def take(self) -> tuple[_States, int] | None:
        metric, separable, change = self._metric, self._is_separable(), None
        if self._present_stamp() != self._stamp:
            parts = {
                key: self._part(key, now) if separable else now
                for key, now in self._states().items()
            }
            change = _copied(parts), metric._update_count - (self._count if separable else 0)
        if change is not None or not separable:
            self._set(_copied(self._before), self._count)
            self._note_stamp()
        return change

    def apply(self, parts: _States, updates: int) -> None:
        merged = {key: self._merge(key, old, parts[key]) for key, old in self._states().items()}
        self._set(merged, self._metric._update_count + updates)

    def _states(self) -> _States:
        return {key: getattr(self._metric, key) for key in self._metric._defaults}

    def _set(self, states: _States, count: int) -> None:
        vars(self._metric).update(states, _update_count=count, _computed=None)

    def _present_stamp(self) -> list[object]:
        stamps = (
            (id(state), state._version if isinstance(state, Tensor) else len(state))
            for state in self._states().values()
        )
        return [self._metric._update_count, *stamps]

    def _note_stamp(self) -> None:
        self._stamp, self._held = self._present_stamp(), self._states()

    def _reduction(self, key: str) -> str:
        if isinstance(self._metric._defaults[key], list):
            return "dim_zero_cat"
        return getattr(self._metric._reductions[key], "__name__", "")

    def _is_separable(self) -> bool:
        return all(self._reduction(key) in _SEPARABLE for key in self._metric._defaults)

    def _part(self, key: str, now: Any) -> Any:
        reduction, before = self._reduction(key), self._before[key]
        if reduction == "dim_zero_cat":
            return now[len(before) :]
        return now - before if reduction == "dim_zero_sum" else now

    def _merge(self, key: str, old: Any, part: Any) -> Any:
        metric, reduction = self._metric, self._reduction(key)
        if isinstance(old, list):
            return old + part
        part, count = part.to(old.device), metric._update_count
        if reduction == "dim_zero_cat":
            return torch.cat([old, part])
        if reduction == "dim_zero_sum":
            return old + (part if self._is_separable() else part - metric._defaults[key].to(part))
        if not count:
            return part
        if reduction == "dim_zero_mean":
            return (old * count + part) / (count + 1)
        if (reduce := metric._reductions[key]) is not None:
            return reduce(torch.stack(torch.broadcast_tensors(old, part)))
        # Its `compute` expects the ranks' states one above the other.
        if old.shape[old.dim() - part.dim() :] != part.shape:
            raise UnsupportedError(f"the state {key} of a {type(metric).__name__} cannot be merged")
        return torch.cat([old.reshape(-1, *part.shape), part[None]])


class Metrics:
    def __init__(self, metrics: Iterable[Any]) -> None:
        self._tracked = [_Tracked(metric) for metric in metrics]

    def forget(self) -> None:
        """A heal writes to their tensors, and leaves no trace of that."""
        for tracked in self._tracked:
            tracked.forget()

    def mark(self) -> None:
        for tracked in self._tracked:
            tracked.mark()

    def take(self) -> list[tuple[int, _States, int]]:
        changes = ((i, tracked.take()) for i, tracked in enumerate(self._tracked))
        return [(i, *change) for i, change in changes if change is not None]

    def apply(self, change: list[tuple[int, _States, int]]) -> None:
        for i, parts, updates in change:
            self._tracked[i].apply(parts, updates)
