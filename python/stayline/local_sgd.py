"""Training with rare syncs, for slow links, under torchft's names. See docs/guides/local-sgd.md."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stayline._local_sgd._fragments import Fragment, OuterFragment
from stayline._local_sgd._syncs import Syncs, share_out
from stayline._replica import replica_of
from stayline._state import _stateful
from stayline._step._loop import Participant
from stayline._tensors import _optimizers
from stayline._tensors._optimizers import parameters_of
from stayline.errors import BadArgumentError
from stayline.manager import Manager

__all__ = ["DiLoCo", "LocalSGD"]

_BUCKET_MB = 1024


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise BadArgumentError(complaint)


class LocalSGD(Syncs):
    """Inside this context, the replicas average their weights at every `sync_every`th step of
    `optimizer`. Register the model and the optimizer with the Manager."""

    def __init__(
        self, manager: Manager, model: nn.Module, optimizer: Optimizer, sync_every: int
    ) -> None:
        _require(sync_every >= 1, f"sync_every is {sync_every}; it must be positive")
        [parameters] = share_out([model], optimizer)
        fragment = Fragment(parameters, _BUCKET_MB << 20)
        super().__init__(replica_of(manager), [model], [fragment], optimizer, sync_every)


class DiLoCo(Syncs, Participant):
    """Inside this context, every `sync_every` steps of `inner_optimizer` move the job's global
    weights by one step of `outer_optimizer`, and the replicas go on from those. Both optimizers are
    made over the model's parameters. Register the model and the inner one with the Manager.

    With several `model_fragments` this is Streaming DiLoCo: they sync in turn, evenly spaced, and
    each may have an outer optimizer of its own. A fragment is sent `fragment_sync_delay` steps
    before the result is needed, and keeps `fragment_update_alpha` of its local weights.
    `should_quantize` sends 8 bits for each weight.

    The global weights lie on `backup_device`, by default the CPU. Parameters always travel in
    buckets, so `use_bucketization` has no effect.
    """

    def __init__(
        self,
        manager: Manager,
        model_fragments: nn.Module | Sequence[nn.Module],
        inner_optimizer: Optimizer,
        outer_optimizer: Optimizer | Sequence[Optimizer],
        sync_every: int,
        backup_device: torch.device | str | None = None,
        pin_memory: bool = True,
        use_bucketization: bool = False,
        bucket_cap_mb: float | None = None,
        should_quantize: bool = False,
        fragment_sync_delay: int = 0,
        fragment_update_alpha: float = 0.0,
    ) -> None:
        modules = [model_fragments] if isinstance(model_fragments, nn.Module) else model_fragments
        count, delay, alpha = len(modules), fragment_sync_delay, fragment_update_alpha
        one_for_all = isinstance(outer_optimizer, Optimizer)
        self._outer = (
            [outer_optimizer] if isinstance(outer_optimizer, Optimizer) else list(outer_optimizer)
        )
        _require(count > 0, "model_fragments is empty")
        _require(
            one_for_all or len(self._outer) == count,
            f"there are {len(self._outer)} outer optimizers for {count} fragments",
        )
        _require(inner_optimizer not in self._outer, "the inner optimizer is the outer one too")
        _require(
            sync_every >= count and sync_every % count == 0,
            f"sync_every is {sync_every}; it must be a positive multiple of the {count} fragments",
        )
        period = sync_every // count
        _require(
            0 <= delay < period,
            f"fragment_sync_delay is {delay}; it must be from 0 to {period - 1}, for a fragment "
            "has to arrive before the next is sent",
        )
        _require(0 <= alpha <= 1, f"fragment_update_alpha is {alpha}; it must be from 0 to 1")

        cap_bytes = max(int((bucket_cap_mb or _BUCKET_MB) * 2**20), 1)
        device = torch.device("cpu" if backup_device is None else backup_device)
        pin = pin_memory and device.type == "cpu"
        self._parts: list[OuterFragment] = []
        for index, parameters in enumerate(share_out(modules, inner_optimizer)):
            outer = self._outer[0 if one_for_all else index]
            _require(
                {p for p in parameters if p.requires_grad} <= set(parameters_of(outer)),
                f"the outer optimizer lacks some parameters of fragment {index}",
            )
            self._parts.append(OuterFragment(parameters, cap_bytes, outer, alpha, device, pin))
        self._loaded = False
        settings = f", a delay of {delay} and a mixing factor of {float(alpha)}"
        settings += ", quantised" if should_quantize else ""
        super().__init__(
            replica_of(manager),
            modules,
            self._parts,
            inner_optimizer,
            period,
            delay,
            should_quantize,
            settings,
        )
        self._loop.participants.insert(0, self)
        for optimizer in self._outer:
            _optimizers.keep_dtypes(optimizer, when=lambda: self._loop.healing)

    @contextlib.contextmanager
    def global_weights(self) -> Iterator[None]:
        """In here the model has the job's weights, which are the same on all replicas: to evaluate
        or to save it. Afterwards it has its own again."""
        with contextlib.ExitStack() as stack:
            self._reshard()
            for part in self._parts:
                stack.enter_context(part.global_weights_in_place())
            stack.callback(self._reshard)
            yield

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **_stateful.state_of(self._global_state())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for name, thing in self._global_state().items():
            _stateful.restore(thing, state_dict[name])
        self._loaded = True

    def _global_state(self) -> dict[str, list[Any]]:
        return {"weights": [part.global_weights for part in self._parts], "outer": self._outer}

    def before_start(self) -> None:
        # The program may have loaded weights since this was made.
        if not self._loop.started and not self._loaded:
            for part in self._parts:
                part.adopt_local_weights()
