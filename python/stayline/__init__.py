"""Fault-tolerant distributed training. Importing this adds the torch.distributed backend."""

from importlib import import_module
from types import ModuleType

from stayline import _core, backend, collectives, local_sgd
from stayline.checkpoints import load_checkpoint
from stayline.data import DistributedSampler
from stayline.ddp import DistributedDataParallel
from stayline.errors import (
    AbortedError,
    BadArgumentError,
    BadSampleError,
    CorruptError,
    DeadlineError,
    ExhaustedError,
    GpuError,
    JobFinished,
    LeftJob,
    NameTakenError,
    NonFiniteError,
    PeerLostError,
    RanksDisagreeError,
    StaylineError,
    UnsupportedError,
)
from stayline.hsdp import hybrid_shard
from stayline.loader import DataLoader
from stayline.local_sgd import DiLoCo, LocalSGD
from stayline.manager import Manager, WorldSizeMode
from stayline.metrics import all_reduce_item, barrier, get_rank, get_world_size
from stayline.optim import OptimizerWrapper as Optimizer
from stayline.process_group import (
    ErrorSwallowingProcessGroupWrapper,
    ManagedProcessGroup,
    ProcessGroup,
    ProcessGroupBaby,
    ProcessGroupBabyGloo,
    ProcessGroupBabyNCCL,
    ProcessGroupBabyXCCL,
    ProcessGroupDummy,
    ProcessGroupGloo,
    ProcessGroupNCCL,
    ProcessGroupWrapper,
    ProcessGroupXCCL,
)
from stayline.step import Step
from stayline.streams import StreamLoader
from stayline.torch_loader import TorchLoader

__version__ = _core.VERSION
__all__ = [
    "AbortedError",
    "BadArgumentError",
    "BadSampleError",
    "CorruptError",
    "DataLoader",
    "DeadlineError",
    "DiLoCo",
    "DistributedDataParallel",
    "DistributedSampler",
    "ErrorSwallowingProcessGroupWrapper",
    "ExhaustedError",
    "GpuError",
    "JobFinished",
    "LeftJob",
    "LocalSGD",
    "ManagedProcessGroup",
    "Manager",
    "NameTakenError",
    "NonFiniteError",
    "Optimizer",
    "PeerLostError",
    "ProcessGroup",
    "ProcessGroupBaby",
    "ProcessGroupBabyGloo",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupDummy",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupWrapper",
    "ProcessGroupXCCL",
    "RanksDisagreeError",
    "StaylineError",
    "Step",
    "StreamLoader",
    "TorchLoader",
    "UnsupportedError",
    "WorldSizeMode",
    "all_reduce_item",
    "barrier",
    "collectives",
    "get_rank",
    "get_world_size",
    "hybrid_shard",
    "load_checkpoint",
    "local_sgd",
]


def __getattr__(name: str) -> ModuleType:
    """Each trainer's adapter needs that trainer, and so is imported at its first use."""
    if name not in ("accelerate", "lightning", "transformers"):
        raise AttributeError(f"module 'stayline' has no attribute {name!r}")
    return import_module(f"stayline.{name}")


backend.register()
