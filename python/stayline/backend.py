"""The torch.distributed backend "stayline". It needs no lighthouse, and tolerates no failure."""

import ipaddress
import socket
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from stayline._communication._group import DEVICES, ProcessGroup
from stayline._gradients._comm_hook import BUILT_IN_HOOKS
from stayline._runtime import setting
from stayline.process_group import ProcessGroupWrapper

_REGISTER_IN_CPP: Callable[..., None] = DistributedDataParallel._register_builtin_comm_hook


def register() -> None:
    """Importing the package does this."""
    dist.Backend.register_backend("stayline", _create, extended_api=True, devices=DEVICES)


def _create(options: Any, _backend_options: object) -> ProcessGroupWrapper:
    DistributedDataParallel._register_builtin_comm_hook = _register_builtin_comm_hook  # type: ignore[method-assign]
    group = ProcessGroupWrapper(options.timeout, route_to=_master())
    if not getattr(options, "enable_reconfigure", False):
        name = f"group {options.group_id}"
        group._connect(options.store, name, options.group_rank, options.group_size, "")
    return group


def _register_builtin_comm_hook(self: DistributedDataParallel, comm_hook_type: Any) -> None:
    """The hooks in C++ need a kind of future that no group in Python can make. Each has a twin."""
    if not isinstance(self.process_group, ProcessGroup):
        return _REGISTER_IN_CPP(self, comm_hook_type)
    self.register_comm_hook(self.process_group, BUILT_IN_HOOKS[comm_hook_type])


def _master() -> str:
    """The address of the store, if the route to it leads to the other ranks too."""
    host = setting("MASTER_ADDR")
    if not host:
        return ""
    # Debian resolves a machine's own name to loopback, where other machines do not find it.
    if host.partition(".")[0] == socket.gethostname().partition(".")[0]:
        address = socket.getaddrinfo(host, None)[0][4][0]
        if ipaddress.ip_address(address).is_loopback:
            return ""
    return f"[{host}]:1" if ":" in host else f"{host}:1"
