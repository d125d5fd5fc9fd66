"""Where a replica's program stands. It is in one phase at a time, and only Loop moves it on.

    BETWEEN_STEPS -> STARTING_TRAINING or STARTING_OTHER -> BETWEEN_STEPS    Loop.start, Loop.finish
    BETWEEN_STEPS -> OPEN -> VOTING -> BETWEEN_STEPS                         Loop.begin, Loop.vote

A step that nothing has touched may be dropped, from OPEN. A program can give up in any phase.
"""

import enum
from dataclasses import dataclass, field

from stayline import _core
from stayline.errors import BadArgumentError


class Phase(enum.Enum):
    # What the Manager is doing; whether a step is open; whether the library may read or load state.
    BETWEEN_STEPS = "is between steps", False, False
    STARTING_TRAINING = "is starting a training step", False, True
    STARTING_OTHER = "is starting a read-only step, or finishing", False, True
    OPEN = "has a step open", True, False
    VOTING = "is voting on a step", True, True
    GIVING_UP = "is leaving the job", False, True
    FINISHED = "has finished or shut down", False, False

    def __init__(self, doing: str, is_open: bool, uses_state: bool) -> None:
        self.doing, self.is_open, self.uses_state = doing, is_open, uses_state

    def check_next(self, wanted: "Phase") -> None:
        if (needed := _ONLY_AFTER.get(wanted)) is not None and self is not needed[0]:
            raise BadArgumentError(f"cannot {needed[1]} now: the Manager {self.doing}")


_ONLY_AFTER = {
    Phase.STARTING_TRAINING: (Phase.BETWEEN_STEPS, "start a step"),
    Phase.STARTING_OTHER: (Phase.BETWEEN_STEPS, "start a read-only step, or finish"),
    Phase.OPEN: (Phase.BETWEEN_STEPS, "enter a step"),
    Phase.VOTING: (Phase.OPEN, "vote"),
}


@dataclass(slots=True)
class Activity:
    """What the program has done in the open step, or else in the last one."""

    # A `with` block is going to vote on it.
    scoped: bool = False
    # Dropping it would lose something.
    touched: bool = False
    vetoed: bool = False
    # The program has issued collectives of its own, and these are their operations.
    communicated: bool = False
    operations: list[_core.Work] = field(default_factory=list)
    # It is in a loader's loop, or has left that by an exception.
    among_samples: bool = False
