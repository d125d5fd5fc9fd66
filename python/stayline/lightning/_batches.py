"""Runs this replica's batches of a training step, and gathers what all members' have left.

Lightning counts in *rounds*: what would be one batch of one process, or one batch on each of DDP's
ranks. A step has `accumulate_grad_batches` of them. Each is made of some of the loader's batches.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from stayline._tensors._packing import try_pack
from stayline._trainers._effects import Effects
from stayline._trainers._job import Job
from stayline.lightning._api import call, call_hooks, is_the_program_s, pl, to_device
from stayline.lightning._tallies import Tallies, of_number, of_sequence
from stayline.step import Step
from stayline.torch_loader import TorchLoader

# A batch or an output up to this size travels, if a hook of the program's may want all of them.
_MOST_BYTES = 2**20


@dataclass
class Round:
    is_last: bool
    # One for each batch, in order. Keys other than slot and samples are there if they apply.
    records: list[dict[str, Any]] = field(default_factory=list)
    # A batch that this replica has run, and its outputs.
    own: tuple[Any, dict[str, Any]] | None = None

    @property
    def loss(self) -> Tensor | None:
        parts = [
            (record["samples"], *record["loss"]) for record in self.records if "loss" in record
        ]
        if not (samples := sum(count for count, _, _ in parts)):
            return None
        total = sum(count * loss for count, loss, _ in parts)
        return torch.tensor(total / samples, dtype=parts[0][2])

    def whole(self, key: str) -> Any:
        """All batches' parts of it as one, if they have travelled and fit together; else None."""
        parts = [record[key] for record in self.records if key in record]
        return joined(parts) if parts and len(parts) == len(self.records) else None


def joined(parts: list[Any]) -> Any:
    """Tensors and lists of texts are concatenated, and single numbers averaged. None if they do
    not fit together."""
    leaves, specs = zip(*(tree_flatten(part, _are_texts) for part in parts), strict=True)
    if len(parts) == 1 or any(spec != specs[0] for spec in specs):
        return parts[0] if len(parts) == 1 else None
    columns = []
    for column in zip(*leaves, strict=True):
        if all(map(_are_texts, column)):
            columns.append(type(column[0])(text for texts in column for text in texts))
        elif not isinstance(first := column[0], Tensor):
            if any(value != first for value in column):
                return None
            columns.append(first)
        elif any(tensor.shape[1:] != first.shape[1:] for tensor in column):
            return None
        else:
            columns.append(
                torch.cat(column) if first.dim() else torch.stack(column).double().mean()
            )
    return tree_unflatten(columns, specs[0])


def _are_texts(value: Any) -> bool:
    return type(value) in (list, tuple) and {*map(type, value)} == {str}


class Batches:
    def __init__(self, trainer: Any, job: Job, loader: TorchLoader, effects: Effects) -> None:
        self._trainer, self._job, self._loader, self._effects = trainer, job, loader, effects
        self._epoch_loop = trainer.fit_loop.epoch_loop
        hooked = [(trainer.lightning_module, pl.LightningModule)]
        hooked += [(c, pl.Callback) for c in trainer.callbacks if is_the_program_s(c)]
        self._tallies = Tallies(trainer.lightning_module, job)
        self._is_watched = any(
            type(owner).on_train_batch_end is not base.on_train_batch_end for owner, base in hooked
        )

    def commit_step(self) -> list[Round]:
        """Takes the next step until it commits. Its gradients have yet to be applied."""
        loader = self._loader
        while True:
            own: dict[int, tuple[Any, dict[str, Any]]] = {}
            with (step := self._job.next_step()):
                gathered = self._job.exchange(self._run_share(step, own))
            if step.committed:
                break
        self._job.follow_leader()
        count = loader.rounds_in_step
        rounds = [Round(loader.ends_epoch and i == count - 1, own=own.get(i)) for i in range(count)]
        records = (record for records in gathered for record in records)
        for record in sorted(records, key=lambda record: record["slot"]):
            rounds[loader.round_of(record["slot"])].records.append(record)
        return rounds

    def _run_share(self, step: Step, own: dict[int, Any]) -> list[dict[str, Any]]:
        records = []
        for batch in self._loader:
            slot, samples = self._loader.slot, self._loader._current.own
            record = self._run(step, batch, slot, samples, own, self._compute)
            records += [record] if samples else []
        return records

    def _run(
        self,
        step: Step,
        batch: Any,
        slot: int,
        samples: int,
        own: dict[int, Any],
        compute: Callable[[int, Any], dict[str, Any]],
    ) -> dict[str, Any]:
        trainer, number = self._trainer, self._loader.round_of(slot)
        record: dict[str, Any] = {"slot": slot, "samples": samples}
        outputs: dict[str, Any] = {}
        stopping = trainer.should_stop
        with (
            self._in_round(number) as index,
            self._tallies.watching(of_sequence),
            self._effects.capture() as record["effects"],
        ):
            batch = to_device(trainer, batch)
            if call_hooks(trainer, "on_train_batch_start", batch, index) == -1:
                record["ends_epoch"] = True
            else:
                with self._tallies.watching(of_number):
                    outputs = compute(
                        index, self._epoch_loop._build_kwargs(OrderedDict(), batch, index)
                    )
        if trainer.should_stop and not stopping:
            record["stops"], trainer.should_stop = True, False
        outputs = tree_map_only(Tensor, Tensor.detach, outputs)
        if isinstance(loss := outputs.get("loss"), Tensor) and loss.numel() == 1:
            record["loss"] = loss.item(), outputs.pop("loss").dtype
        own[number] = batch, outputs
        if self._is_watched:
            # A replica with no batch has to be given some outputs.
            some_have_none = min(self._loader.batches_in_step, len(step.contributors)) < len(
                step.members
            )
            record |= _travelling("batch", batch) | _travelling("outputs", outputs, some_have_none)
        return record

    def _compute(self, index: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
        trainer = self._trainer
        output = call._call_strategy_hook(trainer, "training_step", *arguments.values())
        result = pl.loops.optimization.automatic.ClosureResult.from_training_step_output(output)
        if result.closure_loss is None:
            return {}
        call._call_strategy_hook(trainer, "backward", result.closure_loss, trainer.optimizers[0])
        return dict(result.asdict())

    @contextlib.contextmanager
    def _in_round(self, number: int) -> Iterator[int]:
        """The counters are as they will be in that round of the step. Gives its `batch_idx`."""
        progress, loader = self._epoch_loop.batch_progress, self._loader
        was_last = progress.is_last_batch
        progress.is_last_batch = loader.ends_epoch and number == loader.rounds_in_step - 1
        for tracker in (progress.total, progress.current):
            tracker.ready += number + 1
        try:
            yield progress.current.ready - 1
        finally:
            progress.is_last_batch = was_last
            for tracker in (progress.total, progress.current):
                tracker.ready -= number + 1


def _travelling(key: str, value: object, at_any_size: bool = False) -> dict[str, object]:
    size = sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    fits = at_any_size or size <= _MOST_BYTES
    return {key: value} if fits and try_pack(value) is not None else {}
