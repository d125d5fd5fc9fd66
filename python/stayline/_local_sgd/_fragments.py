"""What a sync sends of some parameters, and what it does with the average."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from stayline._gradients import _buckets
from stayline._tensors._dtensors import local_of
from stayline._tensors._optimizers import parameters_of


class Fragment:
    """The replicas' weights become their average."""

    def __init__(self, parameters: list[Tensor], cap_bytes: int) -> None:
        buckets = _buckets.plan(parameters, cap_bytes)
        self.flats = [bucket.flat for bucket in buckets]
        slots = {slot.parameter: slot for bucket in buckets for slot in bucket.slots}
        self._slots = [slots[parameter] for parameter in parameters]

    @torch.no_grad()
    def pack(self) -> None:
        """Fills `flats`. A failed sync may have left anything in their padding."""
        for flat in self.flats:
            flat.zero_()
        for slot in self._slots:
            slot.view.copy_(local_of(slot.parameter))

    @torch.no_grad()
    def apply(self) -> None:
        """`flats` hold the average."""
        for slot in self._slots:
            local_of(slot.parameter).copy_(slot.view)


class OuterFragment(Fragment):
    """How far the replicas have moved from the global weights is, on average, a gradient for an
    outer optimizer of those. Its parameters are the model's, so for its step they stand in them."""

    def __init__(
        self,
        parameters: list[Tensor],
        cap_bytes: int,
        optimizer: Optimizer,
        mixing: float,
        device: torch.device,
        pin: bool,
    ) -> None:
        super().__init__(parameters, cap_bytes)
        self._optimizer = optimizer
        self._mixing = mixing
        self.global_weights = [
            torch.empty_like(own, device=device, pin_memory=pin and own.is_cuda)
            for own in self._local_weights()
        ]
        self.adopt_local_weights()

    def adopt_local_weights(self) -> None:
        _copy(self._local_weights(), self.global_weights)

    @contextlib.contextmanager
    def global_weights_in_place(self) -> Iterator[None]:
        own = [weights.clone() for weights in self._local_weights()]
        _copy(self.global_weights, self._local_weights())
        try:
            yield
        finally:
            _copy(own, self._local_weights())

    @torch.no_grad()
    def pack(self) -> None:
        super().pack()
        for slot, weights in zip(self._slots, self.global_weights, strict=True):
            torch.sub(weights.to(slot.view), slot.view, out=slot.view)

    @torch.no_grad()
    def apply(self) -> None:
        local = self._local_weights()
        own = [weights.clone() for weights in local] if self._mixing else []
        _copy(self.global_weights, local)
        # The optimizer may have other fragments too, which it leaves if they have no gradient.
        inner_gradients = {p: p.grad for p in parameters_of(self._optimizer)}
        for parameter in inner_gradients:
            parameter.grad = None
        for slot in self._slots:
            if slot.parameter in inner_gradients:
                slot.publish(_buckets.DENSE)
        self._optimizer.step()
        for parameter, gradient in inner_gradients.items():
            parameter.grad = gradient
        _copy(local, self.global_weights)
        for weights, before in zip(local, own, strict=False):
            weights.lerp_(before, self._mixing)

    def _local_weights(self) -> list[Tensor]:
        return [local_of(slot.parameter).detach() for slot in self._slots]


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
