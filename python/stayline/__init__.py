"""Fault-tolerant distributed training. Importing this adds the torch.distributed backend."""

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
    ProcessGroupDummy,
    ProcessGroupGloo,
    ProcessGroupNCCL,
    ProcessGroupWrapper,
)
from stayline.step import Step
from stayline.streams import StreamLoader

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
    "ProcessGroupDummy",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupWrapper",
    "RanksDisagreeError",
    "StaylineError",
    "Step",
    "StreamLoader",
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

backend.register()
