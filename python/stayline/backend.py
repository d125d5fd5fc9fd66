"""The torch.distributed backend "stayline". It needs no lighthouse, and tolerates no failure."""

import ipaddress
import os
import socket
from typing import Any

import torch.distributed as dist

from stayline._communication._group import DEVICES
from stayline.process_group import ProcessGroupWrapper


def register() -> None:
    """Importing the package does this."""
    dist.Backend.register_backend("stayline", _create, extended_api=True, devices=DEVICES)


def _create(options: Any, _backend_options: object) -> ProcessGroupWrapper:
    group = ProcessGroupWrapper(options.timeout, route_to=_master())
    if not getattr(options, "enable_reconfigure", False):
        name = f"group {options.group_id}"
        group._connect(options.store, name, options.group_rank, options.group_size, "")
    return group


def _master() -> str:
    """The address of the store, if the route to it leads to the other ranks too."""
    host = os.environ.get("MASTER_ADDR", "").strip()
    if not host:
        return ""
    # Debian resolves a machine's own name to loopback, where other machines do not find it.
    if host.partition(".")[0] == socket.gethostname().partition(".")[0]:
        address = socket.getaddrinfo(host, None)[0][4][0]
        if ipaddress.ip_address(address).is_loopback:
            return ""
    return f"[{host}]:1" if ":" in host else f"{host}:1"
