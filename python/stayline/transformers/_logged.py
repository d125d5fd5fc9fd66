"""What a batch gives to `Trainer.log`, as a `compute_loss` of the program's own often does.

It is held back until the step has committed. One process would have had one batch for each round of
accumulation, so the entries of a round's batches are merged.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from stayline._tensors._packing import try_pack

Entry = dict[str, Any]


@contextlib.contextmanager
def held_back(trainer: Any) -> Iterator[list[Entry]]:
    entries: list[Entry] = []

    def hold(logs: Entry, *_: object, **__: object) -> None:
        plain = {k: v.item() if getattr(v, "ndim", None) == 0 else v for k, v in logs.items()}
        entries.append({key: value for key, value in plain.items() if try_pack(value) is not None})

    own = vars(trainer).get("log")
    trainer.log = hold
    try:
        yield entries
    finally:
        del trainer.log
        if own is not None:
            trainer.log = own


def merged(batches: list[tuple[int, list[Entry]]]) -> Iterator[Entry]:
    """Numbers become means, by the batches' weights. Other values are the first batch's."""
    alike: dict[tuple[Any, ...], list[tuple[int, Entry]]] = {}
    for weight, entries in batches:
        for i, entry in enumerate(entries):
            alike.setdefault((i, *entry), []).append((weight, entry))
    for group in alike.values():
        yield {key: _mean([(w, entry[key]) for w, entry in group]) for key in group[0][1]}


def _mean(weighted: list[tuple[int, Any]]) -> Any:
    first, total = weighted[0][1], sum(weight for weight, _ in weighted)
    are_numbers = all(isinstance(value, int | float) for _, value in weighted)
    if not (total and are_numbers) or all(value == first for _, value in weighted):
        return first
    return sum(weight * value for weight, value in weighted if weight) / total
