"""The module `torchft` under `stayline run --as_torchft`."""

import sys
from importlib import import_module
from types import ModuleType

import stayline
from stayline import _torchtitan
from stayline._step import _exit

_MODULES = (
    *("checkpointing", "checkpointing.http_transport", "checkpointing.pg_transport"),
    *("checkpointing.transport", "collectives", "coordination", "data", "ddp", "futures"),
    *("local_sgd", "manager", "optim", "parameter_server", "process_group", "torchcomms"),
)


def fill(torchft: ModuleType) -> None:
    vars(torchft).update({name: getattr(stayline, name) for name in stayline.__all__})
    for name in _MODULES:
        module = sys.modules[f"torchft.{name}"] = import_module(f"stayline.{name}")
        if "." not in name:
            setattr(torchft, name, module)
    # The extension module from which torchft's own tests import the lighthouse.
    sys.modules["torchft._torchft"] = sys.modules["torchft.coordination"]
    if "torchtitan" in sys.modules:
        vars(torchft)["Manager"] = _torchtitan.Manager
    _exit.watch()
