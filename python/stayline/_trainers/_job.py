"""A trainer's place in a job: its steps, its leadership, and the state that it has of its own."""

import contextlib
import logging
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stayline._communication import _messages
from stayline._data._sampling import Sampling, is_indexed
from stayline._replica import replica_of
from stayline._state._rollback import Memento
from stayline._tensors._packing import pack, unpack
from stayline._trainers import _replicas, _sequence
from stayline._trainers._barriers import Barriers
from stayline._trainers._log import JobLog
from stayline.errors import BadArgumentError, LeftJob, RanksDisagreeError
from stayline.step import Step
from stayline.torch_loader import TorchLoader

_log = logging.getLogger("stayline")
_SMALL = 1024
_APART = "the replicas are at different places in the program"


class StateReplaced(Exception):
    """This replica has healed, and is now where the job is: about to take a training step, or done.
    Whatever it was in the middle of is over."""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


class Job:
    """`options` are the Manager's. `on_leading` is told whenever `leads` may have changed."""

    def __init__(
        self,
        global_batch: int | None,
        elastic: bool,
        options: dict[str, Any],
        device: torch.device,
        on_leading: Callable[[bool], None],
    ) -> None:
        self._place = _sequence.Place(options)
        options = self._place.options
        self.manager = self._place.connect()
        self.replica = replica_of(self.manager)
        self.loop = loop = self.replica.loop
        loop.drive_by_steps()
        self.device = device
        self._global_batch, self._elastic = global_batch, elastic
        self._replicas = _replicas.replicas_at_start(options)
        self._run_id = secrets.token_hex(4)
        self.log = JobLog(loop, goes_on=self._place.ordinal > 1)
        loop.participants.append(self.log)
        self.leads = _replicas.is_first_process()
        """This process writes the job's files. Before the first step that is only a guess."""
        self.has_stopped = False
        """A step could not be started: the job has stopped, or this replica has left it."""
        self.is_apart = False
        """The last read-only step was this replica's alone, as the others are elsewhere."""
        self.missing_checkpoint: object = None
        """One that the program has asked for. The first step has to bring a state instead."""
        self._on_leading = on_leading
        self._trainer: Stateful | None = None
        self._unused: Step | None = None
        # The label of the read-only step that is starting, and of that from which state has come.
        self._label = self._served_at = ""
        self._open_label = b""
        self._counts: Counter[str] = Counter()
        self._warned_of_idlers = self._is_alone = False

    @property
    def is_running(self) -> bool:
        """Between the first step and the end, and not `alone`, so there may be peers."""
        return self.loop.started and not (self.loop.finished or self._is_alone)

    @property
    def is_sharded(self) -> bool:
        return self.loop.info.shard_count > 1

    def global_batch(self, of_one_replica: int) -> int:
        return self._global_batch or of_one_replica * self._replicas

    def take_over(
        self, loader: Any, rounds: int, set_epoch: bool = True, split: bool = False
    ) -> TorchLoader:
        """`rounds` is the trainer's gradient accumulation. With `split`, each of the loader's
        batches is meant for all replicas together."""
        batches, total = rounds * (1 if split else self._replicas), self._global_batch
        size = Sampling(loader).batch_size if is_indexed(loader) else None
        too_few = bool(total and size and total < size * self._replicas)
        return TorchLoader(
            loader,
            global_batch=total,
            batches=batches if total is None else None,
            elastic=self._elastic or too_few or split,
            rounds=rounds,
            set_epoch=set_epoch,
        )

    def register(self, trainer: Stateful, from_checkpoint: bool, **shared: object) -> None:
        """`trainer` has the counters, and may differ in small ways between replicas. With
        `from_checkpoint`, all has been loaded from one of the trainer's own."""
        self._trainer = trainer
        self.manager.register(**shared)
        self.manager.register_local(**{_replicas.JOB: self})
        if from_checkpoint:
            self.manager.load_state_dict({"step": 0, "batches_committed": 0})

    def state_dict(self) -> dict[str, Any]:
        assert self._trainer is not None
        return {
            "replicas": self._replicas,
            "run_id": self._run_id,
            "served_at": self._label,
            "log": self.log.state_dict(),
            # A heal fills tensors in place, and a trainer may hold one score in several places.
            "trainer": tree_map_only(Tensor, _unshared, self._trainer.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self._trainer is not None
        self._replicas, self._run_id = state["replicas"], state["run_id"]
        self._served_at = state["served_at"]
        self.log.load_state_dict(state["log"])
        self._trainer.load_state_dict(state["trainer"])

    # Training steps.

    def next_step(self) -> Step:
        """Starts one, or raises StateReplaced; the next call then returns the same step."""
        if (step := self._unused) is not None:
            self._unused = None
            return step
        self._counts.clear()
        self.is_apart = False
        step, replaced = self._start(None)
        self._check_members(step)
        missing, self.missing_checkpoint = self.missing_checkpoint, None
        if missing is not None and not step.number:
            raise BadArgumentError(f"there is no checkpoint {missing} to resume from")
        if replaced:
            self._unused = step
            raise StateReplaced
        return step

    def exchange(self, own: object) -> list[Any]:
        """What each process of each member has given in the open step. Empty if that fails."""
        parts: list[Any] = [pack(own)]
        if self.is_sharded and self.loop.training:
            mine, parts = parts[0], [b""] * dist.get_world_size()
            dist.all_gather_object(parts, mine)
            gathered = self._all_gather(pack(parts))
            return [unpack(part, self.device) for each in gathered for part in unpack(each)]
        return [unpack(each, self.device) for each in self._all_gather(parts[0])]

    def meet(self) -> None:
        """Waits until all members of the open step have come here, or it has failed."""
        self._all_gather(b"")

    def follow_leader(self) -> None:
        """For after a vote, as a step that loses its leader may commit with another."""
        info = self.loop.info
        _replicas.note_leading(info.is_leader)
        self._set_leading(info.is_leader and info.shard == 0)

    def stand_back(self) -> None:
        """This process writes nothing until `follow_leader`, or the next step."""
        self._set_leading(False)

    # Between training steps, on some replicas only.

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Nothing in here waits for the others."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For code that the job has run before. It writes nothing, and the state is put back."""
        mementos = [Memento(piece, with_buffers=True) for piece in self.replica.registry]
        self.stand_back()
        with self.alone():
            yield
        with self.loop.loading():
            for memento in mementos:
                memento.undo()
        self.follow_leader()

    # Between training steps, on all replicas. Each may raise StateReplaced.

    def read_only(self, what: str, action: Callable[[Step], Any]) -> Any:
        """Runs `action` in a read-only step until that commits, and returns its last result.

        It has to begin with an `exchange`. That fails the step if only some replicas have come
        here, and they then take it by themselves while the others wait.
        """
        self._unused = None
        self._counts[what] += 1
        label = f"{what} {self._counts[what]} after step {self.loop.number}"
        while True:
            step, replaced = self._start(label)
            if replaced and self._served_at != label:
                raise StateReplaced
            with step:
                result = action(step)
            if step.committed:
                self.is_apart &= len(step.members) == 1
                self._counts[what] -= self.is_apart  # The others have not counted it.
                return result
            reason = step.reason
            self.is_apart |= isinstance(reason, RanksDisagreeError) or _APART in str(reason)

    def gather(self, what: str, own: object) -> list[Any]:
        """Each member's value, with the leader's first."""
        if not self.is_running or self.loop.is_open:
            return [own]
        values = self.read_only(what, lambda step: self.exchange((not step.is_leader, own)))
        return [value for _, value in sorted(values, key=lambda pair: pair[0])]

    def once(self, what: str, action: Callable[[], object]) -> None:
        """All shards of the leader run it. If that dies meanwhile, its successor does so again."""

        def attempt(_: Step) -> None:
            if self.exchange(None):
                self.loop.run_on_leader(action)

        if self.is_running and not self.loop.is_open:
            self.read_only(what, attempt)
        elif self._is_alone:
            return
        elif self.loop.info.is_leader if self.loop.started else _replicas.is_first_replica():
            action()

    # The end.

    def finish(self) -> None:
        if self.log.pending:
            self.gather("log", None)  # Whoever leads in it has written them.
        _sequence.set_barriers(barriers := Barriers(self._run_id))
        self.manager.finish()
        self.follow_leader()
        if not self.leads:
            barriers.release()

    def finish_late(self) -> bool:
        """For a replica that has got JobFinished. If the others have gone on to the program's next
        job it takes this one's last state, to follow them there. Says whether it has."""
        if self.is_sharded or not self._place.next_has_begun:
            return False
        self.stand_back()
        with self.loop.loading():
            if not self._place.load_last_save(self.replica.registry):
                return False
        _log.warning("this replica has loaded the finished job's last state, to go on to the next")
        self.manager.shutdown(wait=False)
        _replicas.note_leading(False)
        return True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """An exception saves the state before the trainer can tear it down."""
        try:
            with self.manager:
                yield
        except LeftJob as left:
            # One for Ctrl-C is a KeyboardInterrupt too, which a trainer would turn into a failure.
            raise LeftJob(str(left)) from None

    def _start(self, label: str | None) -> tuple[Step, bool]:
        """Says also whether the state has been replaced."""
        number, self._label = self.loop.number, label or ""
        self._open_label = f"{self._label}\n".encode()
        _sequence.set_barriers(None)
        try:
            step = Step(self.replica, self.manager.group, self.loop.start(label))
        except BaseException:
            self.has_stopped = True
            raise
        finally:
            self._label = ""
        if replaced := step.healed or step.number != number:
            self._set_leading(False)  # The job's log may have entries that this one lacks.
        self.follow_leader()
        return step, replaced

    def _all_gather(self, own: bytes) -> list[bytes]:
        messages = _messages.all_gather(self.loop, self._open_label + own)
        if not all(message.startswith(self._open_label) for message in messages):
            self.loop.veto(_APART)
            return []
        return [message.removeprefix(self._open_label) for message in messages]

    def _set_leading(self, leads: bool) -> None:
        if leads and not self.log.is_writing:
            # Weights & Biases goes on with the run of that id.
            os.environ.setdefault("WANDB_RUN_ID", self._run_id)
            os.environ.setdefault("WANDB_RESUME", "allow")
        self.leads = leads
        self._on_leading(leads)
        self.log.set_writing(leads)

    def _check_members(self, step: Step) -> None:
        if self._global_batch is not None or (members := len(step.members)) <= self._replicas:
            return
        problem = (
            f"the job has {members} replicas, but its global batch was chosen for "
            f"{self._replicas}; give global_batch, or set NUM_REPLICA_GROUPS to their number"
        )
        if step.number == 0:
            raise BadArgumentError(problem)
        if self.leads and not self._warned_of_idlers:
            self._warned_of_idlers = True
            _log.warning("%s", problem)


def _unshared(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if tensor.numel() <= _SMALL else tensor
