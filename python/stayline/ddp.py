"""A model whose gradients are averaged over the replicas of each step."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stayline._gradients._comm_hook import BUILT_IN_HOOKS, Hook
from stayline._replica import Replica, Wrapper, replica_of
from stayline.manager import Manager

__all__ = ["DistributedDataParallel", "PureDistributedDataParallel"]

Device = int | str | torch.device


class DistributedDataParallel(nn.parallel.DistributedDataParallel, Wrapper):
    """As PyTorch's, but over whichever replicas are up.

    Each step starts with no gradients, and they are the average by the time `backward` returns.
    `device_ids` is None, which leaves the module and its inputs where they are, or one device, to
    which both are moved. With `broadcast_buffers`, a step that commits leaves all replicas with the
    same buffers. The arguments after `bucket_cap_mb` have no effect.

    It has none of PyTorch's machinery, and is a subclass so that tools unwrap it.
    """

    module: nn.Module
    _replica: Replica | None = None

    def __init__(
        self,
        manager: Manager,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        *,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        init_sync: bool = True,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        if isinstance(manager, nn.Module):
            raise TypeError("the Manager comes first: DistributedDataParallel(manager, module)")
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError(
                f"device_ids is {list(device_ids)}, but a process drives one device; give one, or "
                "None for a module that is spread over several"
            )
        replica = replica_of(manager)
        replica.registry.check_open("a model")
        self.device_ids = list(device_ids) if device_ids else None  # type: ignore[arg-type]
        self._device = torch.device(device_ids[0]) if device_ids else None
        self.module = module if self._device is None else module.to(self._device)
        self._replica = replica
        bucket_bytes = int((25 if bucket_cap_mb is None else bucket_cap_mb) * 2**20)
        replica.add_model(module, bucket_bytes, share_buffers=broadcast_buffers)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._device is not None:
            args, kwargs = tree_map_only(Tensor, lambda t: t.to(self._device), (args, kwargs))
        if self._replica is None or not torch.is_grad_enabled():
            return _run(self.module, args, kwargs)
        self._replica.before_forward(self.module)
        output = _run(self.module, args, kwargs)
        self._replica.after_forward(output)
        return output

    def register_comm_hook(self, state: object, hook: Hook) -> None:
        """For all of the Manager's models, before the first step. The hook gets the step's members
        as its `state` if that is None or a group, and else as `state.process_group`."""
        if self._replica is not None:
            self._replica.registry.check_open("a communication hook")
            self._replica.gradients.set_comm_hook(state, hook)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self.register_comm_hook(None, BUILT_IN_HOOKS[comm_hook_type])

    def join(self, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
        """Does nothing: a replica that has no batch takes part in a step anyway."""
        return contextlib.nullcontext()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """Backward passes in here only add to this replica's gradients of this model. Until those
        are averaged, `.grad` may be read or cleared, but not changed."""
        if self._replica is None:
            return contextlib.nullcontext()
        return self._replica.gradients.held(self.module)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as an average of the weights, is a model that trains with nobody."""
        return {**nn.Module.__getstate__(self), "_replica": None}

    __setstate__ = nn.Module.__setstate__

    def _unwrapped(self) -> nn.Module:
        return self.module


def _run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


# Under torch.compile the wrapper's own frame runs as it is, so `_run` can be one whole graph.
_frames = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    DistributedDataParallel.forward.__code__,
    _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT),
)

PureDistributedDataParallel = DistributedDataParallel
