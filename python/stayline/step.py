"""One step of a training loop, as a context that always ends in a vote."""

import operator
from bdb import BdbQuit
from types import TracebackType
from typing import SupportsIndex

from torch import Tensor
from torch.distributed import ProcessGroup

from stayline import _core, metrics
from stayline._replica import Replica
from stayline._step._failure import is_lasting, summary_of
from stayline.errors import BadArgumentError, StaylineError


class Step:
    """Compute and communicate inside `with step:`. Change state after it, `if step.committed:`.

    The death of a peer raises nothing: the step does not commit, and the loop brings it again. An
    exception from the block vetoes the step and goes on its way, unless it is from inside a
    loader's loop: then the job first finds out whether a sample or this replica is to blame.
    """

    def __init__(self, replica: Replica, group: ProcessGroup, info: _core.StepInfo) -> None:
        self._replica, self._group, self._loop = replica, group, replica.loop
        self._info = self._at_end = info
        self._committed: bool | None = None
        self.number = info.number
        """Training steps committed before this one. It jumps when the replica heals."""
        self.epoch = replica.epoch
        """Whole epochs that the registered loader had done before this step."""
        self.contributes = info.contributes
        """False for a joiner that sits out its first step: what it brings is ignored."""
        self.healed = info.healed
        """The state was replaced just now, by the peers' or by a checkpoint."""
        self.reason: StaylineError | None = None
        """Why the step did not commit."""
        self.ends_epoch = False
        """The step has committed, and was the last of its epoch."""

    @property
    def members(self) -> list[str]:
        """The names of the replicas in this step. If one is lost and the step is kept, a loader's
        loop or a backward pass leaves fewer. All that follows from them changes then too."""
        return self._now.members

    @property
    def membership_changed(self) -> bool:
        """The members or their ranks may differ from those of the step before."""
        return self._now.membership_changed

    @property
    def rank(self) -> int:
        """This replica's position in `members`. It can change from one step to the next."""
        return self._now.rank

    @property
    def is_leader(self) -> bool:
        """True on one replica, on all its shards, which may log and save for the job. While that
        one is left out for being late, it is true on none."""
        return self._now.is_leader

    @property
    def contributors(self) -> list[int]:
        """The ranks that share the step's work."""
        return self._now.contributors

    @property
    def committed(self) -> bool:
        """After `with step:`, whether to apply the update. If not, the step comes again."""
        if self._committed is None:
            raise BadArgumentError("whether a step commits is known only after `with step:`")
        return self._committed

    @property
    def failed(self) -> bool:
        """The step is known not to commit, so a long computation may as well stop. The shards of a
        replica find out at different times."""
        return (
            self._loop.core.error() is not None if self._committed is None else not self.committed
        )

    def weigh(self, count: SupportsIndex) -> None:
        """Says that the losses which follow are means over `count` samples or tokens.

        The step's gradient is then the mean over all of those, on all replicas. A loader says this
        of each batch's samples. With 0 the gradients are ignored, even if they are NaN. Call it
        once for all the losses on the same samples.
        Under hybrid_shard all shards call it, each with its own count.
        """
        self._require_open("weigh")
        if (whole := operator.index(count)) < 0:
            raise BadArgumentError(f"weigh was given {whole}, which is no count")
        shards = (gradients := self._replica.gradients).shards
        gradients.weigh(whole if shards is None else shards.total(whole), whole)

    def veto(self, reason: str = "no reason given") -> None:
        """Keeps the step from committing anywhere. It comes again, with the same samples."""
        self._require_open("veto")
        self._loop.veto(reason)

    def split(self, count: int) -> range:
        """This replica's part when `count` items are split evenly among the contributors."""
        return range(*_core.split_evenly(count, self._info))

    def all_reduce_item(self, value: float | Tensor, op: metrics.Operator = "sum") -> float:
        """Combines a number from each replica that has samples. All members must call it, and the
        result means something only if the step commits."""
        self._require_open("all_reduce_item")
        with self._loop.only_numbers():
            return metrics.all_reduce_item(value, op, self._group)

    def __enter__(self) -> "Step":
        if (
            self._loop.assigned is not self._info
            or self._loop.is_open
            or self._committed is not None
        ):
            raise BadArgumentError("a step can be entered once, and only before the next is taken")
        self._loop.begin(scoped=True)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        loop = self._loop
        self._committed = False
        loop.leave_scope()
        if error is not None and (not isinstance(error, Exception) or isinstance(error, BdbQuit)):
            self._replica.give_up(error)  # It is ending, and a vote might keep it waiting.
            return False
        # After a peer's failure the block may have tripped over the undefined result of an
        # operation. If the exception has another cause, the retry will show it.
        excused = error is not None and not loop.activity.vetoed and loop.core.error() is not None
        if error is None:
            self._committed = loop.vote()
        else:
            # A shard cannot leave its siblings in the middle of their collectives, and go on.
            if not excused and loop.activity.among_samples and loop.info.shard_count == 1:
                excused = not isinstance(error, StaylineError)
                if excused:
                    loop.failure.keep(error)
                if excused and is_lasting(error):
                    loop.suspect_further_batches()
            loop.abandon(summary_of(error), is_lasting(error))
        self._at_end = loop.info
        self.reason = loop.reason
        self.ends_epoch = self._replica.epoch > self.epoch
        return excused

    @property
    def _now(self) -> _core.StepInfo:
        return self._loop.info if self._loop.assigned is self._info else self._at_end

    def _require_open(self, what: str) -> None:
        if not self._loop.activity.scoped or self._loop.assigned is not self._info:
            raise BadArgumentError(f"step.{what} belongs inside `with step:`")
