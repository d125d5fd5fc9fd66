"""This replica's gradients between rounds: sums over its samples, and how many those are.

The program sees and changes them through `.grad`, as it would in one process. That holds the
average after a round, and a placeholder after a backward pass that has not ended in one. Before
anything is added, `collect` takes all of that back into the Reducer's slots.

A loader's batch is settled when it ends. Nothing that the program does to `.grad` later can reach
it, so the result does not depend on how a share is cut.
"""

from functools import partial

import torch
from torch import Tensor

from stayline._gradients import _edits
from stayline._gradients._buckets import UNUSED, gradient_dtype
from stayline._gradients._edits import Averages, Edits, Placeholder
from stayline._gradients._gathered import GatheredParameters
from stayline._gradients._reducer import Reducer
from stayline._tensors._dtensors import local_of
from stayline.errors import BadArgumentError


class Sums:
    def __init__(self, parameters: list[Tensor], reducer: Reducer) -> None:
        self._parameters = parameters
        self._reducer = reducer
        self.gathered: GatheredParameters | None = None
        self.placeholders: dict[int, Placeholder] = {}
        # All that have been made, to be used again.
        self._spare: dict[int, Placeholder] = {}
        self.reset()

    def reset(self) -> None:
        # What is in `.grad`: one of the two, or neither.
        self.averages: Averages | None = None
        for placeholder in self.placeholders.values():
            placeholder.copy, placeholder.zeroed = None, False
        self.placeholders = {}
        # The samples of the settled batches, and of the gradients that are still open.
        self.settled = self.open = 0
        # FSDP holds gradients of a settled batch.
        self._carried = False
        self._reducer.reset()
        if self.gathered is not None:
            self.gathered.reset()
        self.weigh_equally()

    def forget_layout(self) -> None:
        self._spare = {}

    @property
    def weight(self) -> int:
        return self.settled + self.open

    @property
    def shown(self) -> bool:
        return self.averages is not None or bool(self.placeholders)

    def weigh(self, count: int, own: int) -> None:
        """The next gradients are means over `count` samples. Those count once one has come."""
        self.weighted = True
        self._count = self._uncounted = count
        self.factor = count if self.gathered is None else self.gathered.weigh(count, own)

    def weigh_equally(self) -> None:
        """The next gradients count as much as any other replica's."""
        self.weighted = False
        self._count = self._uncounted = self.factor = 1
        if self.gathered is not None:
            self.gathered.weigh_equally()

    def count(self) -> None:
        self.open += self._uncounted
        self._uncounted = 0

    def look(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._parameters]

    def hide(self) -> list[Tensor | None]:
        """Takes all out of `.grad`, so that autograd has nothing to add to."""
        found = self.look()
        for parameter, gradient in zip(self._parameters, found, strict=True):
            if gradient is not None:
                parameter.grad = None
        return found

    def put_back(self, hidden: list[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, hidden, strict=True):
            if gradient is not None and parameter.grad is None:
                parameter.grad = gradient

    def show_placeholders(self, settled_too: bool = False) -> None:
        for index, slot in self._reducer.slots.items():
            shown = slot.is_open or (settled_too and slot.use != UNUSED)
            if shown and slot.parameter.grad is None:
                if (placeholder := self._spare.get(index)) is None:
                    placeholder = self._spare[index] = Placeholder.of(
                        slot.parameter, gradient_dtype(slot.parameter), partial(self.read, index)
                    )
                slot.parameter.grad = self.placeholders[index] = placeholder

    def show_copies(self, gradients: dict[int, Tensor]) -> None:
        copies = {index: gradient.clone() for index, gradient in gradients.items()}
        for index, copy in copies.items():
            self._parameters[index].grad = copy
        self.averages = Averages(copies)

    def read(self, index: int) -> Tensor:
        slot = self._reducer.slots[index]
        return slot.read((self.open if slot.is_open else self.weight) or 1)

    def edits(self, found: list[Tensor | None], arrived: int | None = None) -> Edits:
        """What the program has done to make `.grad` as `found`."""
        left = self.placeholders if self.averages is None else self.averages.gradients
        if self.averages is None:
            edits = _edits.of_placeholders(self.placeholders, found)
        else:
            edits = self.averages.edits(found, arrived)
        edits.assigned += [
            i for i, new in enumerate(found) if new is not None and i not in left and i != arrived
        ]
        return edits

    def collect(self, hidden: list[Tensor | None], arrived: int | None = None) -> Edits:
        """Takes over what `hide` has returned. Changes to placeholders are only reported.

        Autograd has added to the gradient at `arrived` already, and it is left to the caller.
        """
        edits = self.edits(hidden, arrived)
        averages, self.averages = self.averages, None
        placeholders, self.placeholders = self.placeholders, {}
        if edits.assigned and not (averages and self.open):
            self.count()
        for index in edits.cleared + edits.assigned if placeholders else ():
            self._discard(index)
        if averages is None:
            taken = edits.assigned
        else:
            if edits.cleared or edits.assigned:
                self._reducer.reallocate()
            cleared = set(edits.cleared)
            taken = [i for i, g in enumerate(hidden) if g is not None and i not in cleared]
        for index in taken:
            if index != arrived and (gradient := hidden[index]) is not None:
                whole = averages is not None or index in placeholders
                self._reducer.slot(index).add(gradient, self.open if whole else self._count)
        if edits.cleared and not any(slot.is_open for slot in self._reducer.slots.values()):
            # Samples of which no gradient is left are no part of the mean.
            self.open, self._uncounted = 0, self._count
        # An optimizer steps a parameter whose gradient is zero, unlike one that has none.
        for index in edits.cleared:
            if index != arrived and (zeros := hidden[index]) is not None:
                self._reducer.slot(index).add(zeros, 1)
        return edits

    def offer_averages(self, offered: bool) -> None:
        """Fills the slots for a round that only makes `.grad` the same on all replicas."""
        for index, gradient in enumerate(self.hide()):
            if offered and gradient is not None:
                self._reducer.slot(index).add(gradient, 1)
        self.averages = None

    def settle(self) -> None:
        for slot in self._reducer.slots.values():
            slot.settle()
        self.settled, self.open, self._uncounted = self.weight, 0, 0
        self._carried = self.gathered is not None and self.gathered.unreduced()

    def mark_used(self, used: set[int], new: set[int]) -> None:
        """After a pass over shards. FSDP has delivered the first gradient for each of `new`, be it
        only zeros, and may still hold those of some that were `used`."""
        for index in new - used:
            self._reducer.slots[index].empty()
        for index in used:
            slot = self._reducer.slot(index)
            if not (slot.is_open or slot.arrived):
                slot.add(torch.zeros_like(local_of(slot.parameter)), 1)

    def _discard(self, index: int) -> None:
        self._reducer.slot(index).discard()
        if self.gathered is not None:
            if self._carried:
                raise BadArgumentError(
                    "the gradients of a batch were cleared while FSDP held those of an earlier "
                    "one; leave set_requires_gradient_sync on for each batch's last backward pass"
                )
            self.gathered.discard(index)
