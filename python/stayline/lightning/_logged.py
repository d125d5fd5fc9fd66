"""What a batch gives to `self.log` or to a logger, as an Accumulator; and the sums that Lightning
keeps of that over an epoch, as state."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stayline._tensors._tree import dtype_named

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")
_SUMS = ("value", "cumulated_batch_size")
_COUNTS = ("_forward_cache", "_computed", "_update_count", "has_reset")


class Call(NamedTuple):
    """One of `self.log`. For a metric, `value` is what its `forward` gave, if that was called."""

    hook: str
    name: str
    value: float | None
    dtype: str
    metric: str | None
    reduction: str
    batch_size: int | None
    options: list[bool]


class Logged:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._calls: list[tuple[Any, ...]] = []
        self._outside: tuple[object, object] = (None, None)
        self._results: Any = None

    def mark(self) -> None:
        connector, self._results = self._connector, self._trainer._results
        self._calls, self._outside = [], (connector._first_loop_iter, connector._current_fx)
        # At an epoch's first batch it would reset the sums.
        connector._first_loop_iter = False
        self._results.log = self._record

    def take(self) -> list[tuple[Any, ...]]:
        del self._results.log
        self._connector._first_loop_iter, self._connector._current_fx = self._outside
        return self._calls

    def apply(self, change: Iterable[tuple[Any, ...]]) -> None:
        results = self._trainer._results
        for logged in map(Call._make, change):
            if self._connector.should_reset_tensors(logged.hook):
                results.reset(metrics=False, fx=logged.hook)
            _log(self._trainer, results, logged)
            self._connector._current_fx = logged.hook

    @torch.compiler.disable  # type: ignore[misc]
    def _record(self, hook: str, name: str, value: Any, **options: Any) -> None:
        metric = None if isinstance(value, Tensor) else options["metric_attribute"]
        value = value if metric is None else value._forward_cache
        has_value = isinstance(value, Tensor) and value.numel() == 1
        reduce = options["reduce_fx"]
        logged = Call(
            hook,
            name,
            value.item() if has_value else None,
            str(value.dtype if has_value else torch.float32).removeprefix("torch."),
            metric,
            getattr(reduce, "__name__", reduce).lower().replace("avg", "mean"),
            options["batch_size"] and int(options["batch_size"]),
            [bool(options[key]) for key in _OPTIONS],
        )
        self._calls.append(tuple(logged))


def _log(trainer: Any, results: Any, logged: Call) -> None:
    module = trainer.lightning_module
    value: Any = None
    if logged.value is not None:
        dtype = dtype_named(logged.dtype)
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        value = torch.tensor(logged.value, dtype=dtype, device=module.device)
    if logged.metric is not None:
        metric = module.get_submodule(logged.metric)
        metric._forward_cache, value = value, metric
    results.log(
        logged.hook,
        logged.name,
        value,
        reduce_fx=logged.reduction,
        batch_size=logged.batch_size,
        metric_attribute=logged.metric,
        sync_dist_fn=trainer.strategy.reduce,
        **dict(zip(_OPTIONS, logged.options, strict=True)),
    )


def merged(batches: Iterable[tuple[int, list[tuple[Any, ...]]]]) -> list[tuple[Any, ...]]:
    """The calls that one batch would make with the samples of all these, of which each is given
    with its number of samples."""
    alike: dict[tuple[str, str, int], list[Call]] = {}
    for samples, calls in batches:
        seen: list[tuple[str, str]] = []
        for logged in map(Call._make, calls):
            key = (logged.hook, logged.name)
            sized = logged._replace(batch_size=logged.batch_size or samples)
            alike.setdefault((*key, seen.count(key)), []).append(sized)
            seen.append(key)
    return [tuple(_combined(calls)) for calls in alike.values()]


def _combined(calls: list[Call]) -> Call:
    first, size = calls[0], sum(logged.batch_size or 0 for logged in calls)
    values = [logged.value for logged in calls if logged.value is not None]
    if len(calls) == 1 or len(values) < len(calls):
        return first._replace(batch_size=size)
    if first.reduction == "mean":
        total = sum((logged.value or 0) * (logged.batch_size or 0) for logged in calls)
        return first._replace(value=total / (size or 1), batch_size=size)
    reduce: Any = {"sum": sum, "max": max, "min": min}[first.reduction]
    return first._replace(value=reduce(values), batch_size=size)


def save_sums(results: Any) -> list[tuple[Any, ...]]:
    saved = []
    for result in results.values():
        meta = result.meta
        logged = Call(
            meta.fx,
            meta.name,
            0.0,
            "float32",
            meta.metric_attribute,
            meta.reduce_fx.__name__,
            1,
            [getattr(meta, key) for key in _OPTIONS],
        )
        keys = (*_COUNTS, *_SUMS) if result.is_tensor else _COUNTS
        saved.append((tuple(logged), {k: getattr(result, k) for k in keys if hasattr(result, k)}))
    return saved


def load_sums(trainer: Any, results: Any, saved: list[tuple[Any, ...]]) -> None:
    results.clear()
    for logged, attributes in saved:
        _log(trainer, results, Call._make(logged))
        vars(list(results.values())[-1]).update(attributes)
