"""Takes part in the steps for the DistributedSampler that a program trains on.

Any iteration over a sampler begins with a pool of its own, and so gives a fixed part of the data.
Once all members are seen to train on one such sampler and no other, its pool becomes the job's.
Where they do not, as with two loaders side by side, the parts stay fixed and losses are counted.
"""

import json
import threading
from typing import Any

from stayline import _core
from stayline._communication import _messages
from stayline._data._draws import Draws
from stayline._data._iteration import Iteration
from stayline._data._sample_pool import Report, SamplePool
from stayline._step._loop import Loop, Participant

# What a member draws from, if not from a fresh pool of its own.
_JOB_S, _NONE = "the job's", "none"


class _OfThread(threading.local):
    samplers: "Samplers | None" = None


of_thread = _OfThread()
"""Nothing else ties a sampler to its Manager."""


class Samplers(Participant):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._tally_at = loop.core.extend_tally(1)
        self.is_on = False
        """The tally has shown that a member has a sampler. From then on steps gather reports."""
        self._pool: SamplePool | None = None
        # The draws from the job's pool; all that may be trained on; and the last that were.
        self._following: Draws | None = None
        self._open: list[Draws] = []
        self._training: Draws | None = None
        self._messages: list[bytes] = []
        # For when a step's samples are not known: the sampler's number of parts, this replica's
        # failed steps since the last commit, and the job's losses.
        self._parts = self._failed = 0
        self._lost = {"samples": 0, "batches": 0}
        of_thread.samplers = self

    def begin_iteration(self, fresh: SamplePool, replica: int, epoch: int, shuffles: bool) -> Draws:
        iteration, draws = Iteration(epoch), self._following
        self._parts = fresh.replicas if shuffles else self._parts
        self._open = [other for other in self._open if other.iteration.goes_on_beside(iteration)]
        for other in self._open:
            other.iteration.forget_delivered()
        is_busy = draws in self._open and draws is not None and draws.iteration.is_for_training
        if self._pool is None or self._pool.key != fresh.key or is_busy:
            draws = Draws(fresh, replica, iteration)
        elif draws is None or draws in self._open:
            self._following = draws = Draws(self._pool, replica, iteration)
        else:
            draws.begin(iteration)
        self._open.append(draws)
        return draws

    def note_training(self) -> None:
        """For a forward pass, or anything else that shows which batch is being trained on."""
        used = [draws for draws in self._open if draws.iteration.note_training()]
        for draws in used:
            draws.is_complete &= len(used) == 1 and draws.iteration.is_in_order
            self._training, self._parts = draws, draws.pool.replicas

    def begin(self) -> None:
        if (draws := self._following) is None or not draws.iteration.drop_stale():
            return
        if self._loop.info.contributes and not self._loop.local:
            self._loop.veto("its batch was drawn before it knew the job's place in the data")

    def before_vote(self) -> None:
        self.note_training()
        if not self.is_on:
            if self._parts:
                self._loop.core.add_to_tally(self._tally_at, [1])
            return
        own: dict[str, Any] = {"parts": self._parts, "failed": self._failed}
        if (draws := self._training) is not None and draws.is_complete:
            own["report"] = draws.report(self._loop.info.contributes)
            fresh = f"{draws.pool.key}, epoch {draws.iteration.epoch}"
            own["pool"] = _JOB_S if draws is self._following else fresh
        elif self._loop.info.contributes:
            own["pool"] = _NONE
        self._messages = _messages.all_gather(self._loop, json.dumps(own).encode())

    def end(self, committed: bool) -> None:
        loop, messages, self._messages = self._loop, self._messages, []
        is_reported = committed and self.is_on
        if is_reported:
            self._commit(list(map(json.loads, messages)))
        # Under LocalSGD a replica keeps its work through a sync that fails.
        if self._training is not None and (committed or not loop.local):
            is_followed = is_reported and self._training is self._following
            self._training.is_complete &= is_followed or not is_reported
            if self._training.is_complete:
                self._training.end_step(committed and loop.info.contributes, is_reported)
        self._failed = 0 if is_reported else self._failed + (not committed and not loop.local)
        self.is_on |= committed and loop.tally[self._tally_at] > 0

    def report_unused(self) -> None:
        """At the finish, for the summary."""
        info, draws = self._loop.info, self._following
        samples = self._lost["samples"] + (draws.pool.unused(draws.last_ended) if draws else 0)
        losses = [
            (samples * info.shard_count, "samples", "it ended before they came again"),
            (self._lost["batches"], "batches", "the program does not show which a step uses"),
        ]
        texts = [f"{n} {what} of the DistributedSampler ({why})" for n, what, why in losses if n]
        if texts and info.is_leader and info.shard == 0:
            _core.report_unused(info.members[info.rank], info.number, "; ".join(texts))

    def close(self) -> None:
        if of_thread.samplers is self:
            of_thread.samplers = None

    def state_dict(self) -> dict[str, Any]:
        return {"pool": self._pool and self._pool.state_dict(), "lost": dict(self._lost)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.is_on, self._pool, self._following = state is not None, None, None
        if state is None:
            return
        self._lost = dict(state["lost"])
        if state["pool"] is not None:
            self._pool = pool = SamplePool(**state["pool"])
            alike = [draws for draws in self._open if draws.pool.key == pool.key]
            if alike and (draws := alike[-1]).is_complete:
                self._following = draws
                draws.move_to(pool)

    def _commit(self, members: list[dict[str, Any]]) -> None:
        pools = {member["pool"] for member in members if "pool" in member}
        reports = [_report_in(member["report"]) for member in members if "report" in member]
        if pools != {_JOB_S}:
            self._lost["samples"] += len(self._pool.gaps) if self._pool else 0
            if self._following is not None:
                self._following.is_complete = False
            self._following = (
                self._training if len(pools) == 1 and len(reports) == len(members) else None
            )
            self._pool = None if self._following is None else self._following.pool
        if self._pool is not None:
            self._pool.commit(reports)
        elif parts := min(member["parts"] for member in members):
            absent = max(parts - len(self._loop.info.contributors), 0)
            self._lost["batches"] += absent + sum(member["failed"] for member in members)


def _report_in(fields: list[Any]) -> Report:
    replica, contributes, used, held, *rest = fields
    return Report(replica, contributes, list(map(tuple, used)), list(map(tuple, held)), *rest)
