"""Lets optimizers step inside an open step, as those must whose next gradient needs the update.

They work on copies of the weights and of their own state. The originals are never written to, so a
snapshot may go on reading them, and they take the copies' values only if the step commits.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stayline._state._unlisted import hyperparameters_of, set_hyperparameters
from stayline._step._loop import Participant
from stayline._tensors._dtensors import is_dtensor
from stayline.errors import BadArgumentError, UnsupportedError


class _Values(NamedTuple):
    weights: list[Tensor]
    states: list[Any]
    groups: list[dict[str, Any]]
    others: list[Any]


class TentativeUpdate(Participant):
    def __init__(self) -> None:
        self._parameters: list[Tensor] = []
        self._optimizers: list[Optimizer] = []
        self._others: list[Any] = []
        self._original: _Values | None = None
        self._result: _Values | None = None

    @property
    def is_running(self) -> bool:
        return self._original is not None

    def enter(
        self,
        parameters: Iterable[Tensor],
        optimizers: Iterable[Optimizer],
        others: Iterable[Any] = (),
    ) -> None:
        """`others` are small things with a state_dict that may change too, such as schedulers."""
        if self._original is not None or self._result is not None:
            raise BadArgumentError("a step has one update; give each its own step")
        self._parameters, self._optimizers = list(parameters), list(optimizers)
        self._others = list(others)
        if any(map(is_dtensor, self._parameters)):
            raise UnsupportedError("a sharded model cannot be updated inside a step")
        self._original = original = self._read()
        for parameter, weights in zip(self._parameters, original.weights, strict=True):
            parameter.data = weights.clone()
        for optimizer, state in zip(self._optimizers, original.states, strict=True):
            optimizer.state = defaultdict(dict, {p: copy.deepcopy(s) for p, s in state.items()})

    def leave(self) -> None:
        """Sets the result aside until the vote."""
        if (original := self._original) is not None:
            self._result, self._original = self._read(), None
            for parameter, weights in zip(self._parameters, original.weights, strict=True):
                parameter.data = weights
            self._adopt(original)

    def end(self, committed: bool) -> None:
        self.leave()
        result, self._result = self._result, None
        if committed and result is not None:
            with torch.no_grad():
                for parameter, weights in zip(self._parameters, result.weights, strict=True):
                    parameter.copy_(weights)
            self._adopt(result)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _read(self) -> _Values:
        return _Values(
            [parameter.data for parameter in self._parameters],
            [optimizer.state for optimizer in self._optimizers],
            copy.deepcopy([hyperparameters_of(group) for group in self._groups()]),
            copy.deepcopy([other.state_dict() for other in self._others]),
        )

    def _adopt(self, values: _Values) -> None:
        """All but the weights."""
        for optimizer, state in zip(self._optimizers, values.states, strict=True):
            optimizer.state = state
        for group, hyperparameters in zip(self._groups(), values.groups, strict=True):
            set_hyperparameters(group, hyperparameters)
        for other, state in zip(self._others, values.others, strict=True):
            other.load_state_dict(state)
