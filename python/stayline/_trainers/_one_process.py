"""Has Accelerate, on which transformers builds too, take this process for the only one."""

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState


def make_alone(is_main: bool) -> None:
    """It has taken a replica's shards, if there are any, for the whole job."""
    alone = {"distributed_type": DistributedType.NO, "num_processes": 1}
    alone |= dict.fromkeys(("process_index", "local_process_index"), int(not is_main))
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state:
            state.update(alone)
