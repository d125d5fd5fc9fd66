"""One replica's place in a fault-tolerant job."""

import logging
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from torch.utils.data import Dataset

from stayline import _core, _evaluation, _runtime, _standalone
from stayline._communication import _messages
from stayline._progress import Progress
from stayline._replica import Replica, SelfRegistering
from stayline._runtime import Duration, setting
from stayline._step import _exit, _signals
from stayline._torchft import TorchftMethods, WorldSizeMode
from stayline.errors import BadArgumentError, JobFinished, LeftJob, StaylineError
from stayline.loader import Loader
from stayline.process_group import ManagedProcessGroup, ProcessGroupWrapper
from stayline.step import Step

__all__ = ["Manager", "WorldSizeMode"]

_log = logging.getLogger("stayline")
_WAIT_AT_EXIT = 3600.0
_waiting_for_exit: list["Manager"] = []
# By job. A notebook's cell that is run again makes a Manager to take the place of its last.
_standalone_managers: weakref.WeakValueDictionary[str, "Manager"] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_standalone_managers.clear)


def _torchft_setting(name: str, given: Duration | None) -> Duration | None:
    """As in torchft, the variable wins over the argument."""
    try:
        return float(text) if (text := setting(name)) else given
    except ValueError:
        raise BadArgumentError(f"{name} is {text!r}; expected a number of seconds") from None


def _seconds(*durations: Duration | None) -> float | None:
    """The longest of those that are given."""
    return max((_runtime.seconds(d) for d in durations if d is not None), default=None)


class Manager(TorchftMethods):
    """Joins the job. Under `stayline run` no argument is needed. With no launcher and no
    lighthouse named, the program runs as one replica by itself.

    One thread drives the steps; `leave` and the collectives may be called from any. Durations are
    seconds or timedeltas. Most arguments default to what the launcher's flag or the STAYLINE_
    variable of that name says. Those not listed here are torchft's: see docs/guides/torchft.md.

    Args:
        min_replica_size: Training waits while fewer replicas are up. By default 1.
        timeout: The longest wait for the other replicas, by default ten minutes. One that has died
            or frozen is noticed far sooner.
        connect_timeout: How long to try to reach the lighthouse, by default 5 seconds.
        lighthouse_addr: Its host:port, or several with commas between them.
        replica_id: This replica's name, unless the launcher has given it one.
        init_sync: A new job copies the first replica's state to all. Turn it off only if they
            start out equal.
        job: The job's name. Replicas with one name and one lighthouse train together.
        max_replicas: Replicas beyond this many wait as spares.
        audit_steps: Compare the replicas' whole state every so many steps, besides a part in each.
        checkpoint_dir: Save the job's state in this folder, and resume from it.
        checkpoint_every: Save this often. By default every ten minutes.
        checkpoint_steps: Save at each multiple of this step.
        checkpoint_keep: How many checkpoints to keep. By default 2.
        resume_anyway: Resume from a checkpoint that was saved with other settings.
        drain_on_sigterm: SIGTERM and a first Ctrl-C make the replica leave between two steps, and
            save if it is the last. On by default.
        watchdog: How long the process may live on after its replica has lost a shard or its GPU
            has hung, by default 30 seconds. With `math.inf` no hung process is ended.
        keep_steps: If a replica dies in a step, commit it with fewer samples, and use the lost
            ones in the next. By default the others make them up within the step.
        auto_save: With no `checkpoint_dir`, or if that fails, save in a folder of the run. On by
            default.
        max_skipped_samples: Leave out this many samples that fail on every replica, and stop at
            the next.
    """

    def __init__(
        self,
        pg: ProcessGroupWrapper | None = None,
        load_state_dict: Callable[[Any], object] | None = None,
        state_dict: Callable[[], object] | None = None,
        min_replica_size: int | None = None,
        use_async_quorum: bool = True,
        timeout: Duration | None = None,
        quorum_timeout: Duration | None = None,
        connect_timeout: Duration | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        world_size_mode: WorldSizeMode = WorldSizeMode.DYNAMIC,
        store_addr: str | None = None,
        store_port: int | None = None,
        lighthouse_addr: str | None = None,
        replica_id: str | None = None,
        port: int | None = None,
        hostname: str | None = None,
        heartbeat_interval: Duration | None = None,
        checkpoint_transport: object = None,
        init_sync: bool = True,
        max_retries: int | None = None,
        quorum_retries: int = 0,
        *,
        job: str = "",
        max_replicas: int | None = None,
        audit_steps: int = 0,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: Duration | None = None,
        checkpoint_steps: int = 0,
        checkpoint_keep: int | None = None,
        resume_anyway: bool | None = None,
        drain_on_sigterm: bool | None = None,
        watchdog: Duration | None = None,
        keep_steps: bool | None = None,
        auto_save: bool | None = None,
        max_skipped_samples: int = 0,
    ) -> None:
        if (load_state_dict is None) != (state_dict is None):
            raise BadArgumentError("give both load_state_dict and state_dict, or neither")
        if pg is not None and not isinstance(pg, ProcessGroupWrapper):
            raise BadArgumentError(f"pg is a {type(pg).__name__}, and not one of Stayline's groups")
        if checkpoint_dir == "" and not setting("STAYLINE_CHECKPOINT_DIR"):
            raise BadArgumentError("checkpoint_dir is empty; name a folder, or give None")
        while _waiting_for_exit:
            _waiting_for_exit.pop()._shut_down(wait=True, is_done=True)
        if world_size_mode is WorldSizeMode.FIXED_WITH_SPARES:
            max_replicas = max_replicas or min_replica_size
        lighthouse = (
            lighthouse_addr or setting("STAYLINE_LIGHTHOUSE") or setting("TORCHFT_LIGHTHOUSE")
        )
        self._is_interactive = False
        if not lighthouse:
            _standalone.check()
            if earlier := _standalone_managers.pop(job, None):
                earlier._shut_down(wait=True, is_done=False)
            is_chosen = drain_on_sigterm is not None or setting("STAYLINE_DRAIN_ON_SIGTERM")
            if _standalone.is_interactive() and not is_chosen:
                self._is_interactive, drain_on_sigterm = True, False
        timeout = _torchft_setting("TORCHFT_TIMEOUT_SEC", timeout)
        quorum_timeout = _torchft_setting("TORCHFT_QUORUM_TIMEOUT_SEC", quorum_timeout)
        connect_timeout = _torchft_setting("TORCHFT_CONNECT_TIMEOUT_SEC", connect_timeout)
        options = _core.ManagerOptions(
            lighthouse=lighthouse,
            job=job,
            # The launcher knows a replica by the name that it gave.
            replica="" if setting("STAYLINE_REPLICA") else replica_id or "",
            shard=(int(setting("RANK") or 0) if rank is None else rank) if world_size else 0,
            shard_count=world_size or 0,
            min_replicas=min_replica_size or 0,
            max_replicas=max_replicas or 0,
            init_sync=init_sync,
            timeout=_seconds(timeout, quorum_timeout),
            connect_timeout=_seconds(connect_timeout),
            audit_steps=audit_steps,
            checkpoint_dir=os.path.expanduser(checkpoint_dir or ""),
            checkpoint_every=_seconds(checkpoint_every),
            checkpoint_steps=checkpoint_steps,
            checkpoint_keep=checkpoint_keep,
            resume_anyway=resume_anyway,
            drain_on_sigterm=drain_on_sigterm,
            watchdog=_seconds(watchdog),
            keep_steps=keep_steps,
            auto_save=auto_save,
            max_skipped_samples=max_skipped_samples,
        )
        # torchtitan reads this.
        self._timeout = timedelta(
            seconds=min(_seconds(timeout, quorum_timeout) or _core.DEFAULT_TIMEOUT, 2**31)
        )
        self._pg = ProcessGroupWrapper() if pg is None else pg
        group = self._pg._group(lighthouse or _standalone.ROUTE)
        core = _core.Manager.create(group, options)
        self._replica = Replica(core, group, self._pg._launches_nccl, max_retries)
        self._loop = self._replica.loop
        self._last_step: Step | None = None
        self.group = ManagedProcessGroup(self)
        """The members of the open step, for any function of torch.distributed."""
        if load_state_dict is not None and state_dict is not None:
            self.set_state_dict_fns(load_state_dict, state_dict)
        if not lighthouse:
            _standalone_managers[job] = self
        _signals.spare_workers()
        _runtime.call_at_exit(self._at_exit)

    def register(self, **state: object) -> None:
        """Names all that a step changes, before the first one, so that it heals and is saved.

        Each may be an object with state_dict and load_state_dict (a model, an optimizer, a
        scheduler, a GradScaler), a loader, a tensor, a torch.Generator, or a dict or list of those
        and of plain values. None is passed over.
        """
        for name, thing in state.items():
            if isinstance(thing, Loader):
                self._replica.add_loader(name, thing)
            elif thing is not None and not isinstance(thing, SelfRegistering):
                self._replica.add_state(name, thing)

    def register_local(self, **state: object) -> None:
        """As `register`, for state that is each replica's own, such as a running loss or a
        generator. The audit does not compare it, a commit leaves a module's buffers as they are,
        and a joiner starts from one peer's."""
        for name, thing in state.items():
            if isinstance(thing, Loader | SelfRegistering):
                raise BadArgumentError(f"{name!r} is the job's; give it to Manager.register")
            if thing is not None:
                self._replica.add_state(name, thing, local=True)

    def register_settings(self, **values: object) -> None:
        """Adds to what makes this job this job, before the first step. A replica or a checkpoint
        with another value is refused. Those of models, optimizers, schedulers and the loader are
        recorded without this. Values are compared by their `repr`."""
        for name, value in values.items():
            self._loop.core.register_setting(f"the setting {name}", repr(value))

    def steps(self, until: int | None = None, *, epochs: int | None = None) -> Iterator[Step]:
        """Training steps, until the job has committed `until` of them or the loader has done
        `epochs`, whichever is first. A step that does not commit comes again. A tqdm bar over
        these shows the job's step, whatever this replica has missed."""
        if epochs is not None and self._replica.loader is None:
            raise BadArgumentError("counting epochs needs a loader; give one to Manager.register")
        self._replica.begin_loop()
        with (
            Progress(self._loop, sys._getframe()) as progress,
            _standalone.DeferredInterrupt(self._is_interactive) as interrupt,
        ):
            while True:
                interrupt.check()
                self._last_step = None
                step = Step(self._replica, self.group, self._loop.start())
                progress.show(self._end_of_loop(until, epochs))
                if (
                    self._replica.peers_have_stopped()
                    or (until is not None and step.number >= until)
                    or (epochs is not None and step.epoch >= epochs)
                ):
                    self._replica.end_loop()
                    interrupt.check()
                    return
                self._last_step = step
                yield step
                if step._committed is None:
                    raise BadArgumentError("each step of the loop must be entered, by `with step:`")

    def read_only_step(self, label: str = "") -> Step:
        """A step that changes no state, to be repeated until it commits. Give those that follow
        each other different labels: after a failure, replicas may be at different ones."""
        return Step(self._replica, self.group, self._loop.start(label))

    def evaluate(
        self,
        measure: Callable[[Any], Mapping[str, object]],
        dataset: Dataset[Any],
        batch_size: int = 1,
        *,
        label: str = "",
        **loader_options: Any,
    ) -> dict[str, Any]:
        """Runs `measure` on each batch of `dataset`, on one replica or another, and gives all the
        totals: numbers and tensors are added up, and lists are joined in the data's order.

        Known models are in eval mode meanwhile, and gradients are off. If a replica dies the others
        begin again, so `measure` should have no effect but its result. After `finish`, the caller
        does all of the work alone.
        """
        part_of = _evaluation.Measurement(measure, dataset, batch_size, loader_options).part
        evaluating = partial(_evaluation.evaluating, self._replica.registry.modules)
        if self._loop.finished:
            with evaluating():
                return _evaluation.total([part_of(None)])
        while True:
            # State moves when the step starts, and is to have the modes in which the models train.
            with self.read_only_step(label) as step, evaluating():
                own = part_of(step)
                parts = _messages.all_gather(self._loop, own)
            if step.committed:
                return _evaluation.total(parts)

    def once(self, action: Callable[[], object]) -> None:
        """Does something once for the job, such as saving the best model. Call it between steps on
        all replicas: the leader runs `action` while the rest wait. If the leader dies in it, its
        successor runs it again, so it has to bear repeating. It must not change registered state.

        An exception from `action` is raised on the leader. One that has no peer left raises it from
        its next training step or from `finish` instead, once it has saved the state.
        """
        if self._loop.finished:
            raise BadArgumentError("after finish nobody can take over; call once before it")
        while True:
            with self.read_only_step("once") as step:
                self._loop.run_on_leader(action)
            if step.committed:
                return

    @property
    def is_leader(self) -> bool:
        """As of the last step. After `finish` it is true on one of the replicas that finished."""
        return self._loop.info.is_leader

    def await_change(self, timeout: Duration = math.inf) -> None:
        """Between steps, sleeps until a replica joins, leaves or dies, or raises DeadlineError. A
        join or a leave takes effect after the next step."""
        self._loop.core.await_change(_runtime.seconds(timeout))

    def leave(self) -> None:
        """Asks to leave at no cost to the others. Go on with the loop until it raises LeftJob."""
        self._loop.core.leave()

    def set_shrink_only(self, on: bool = True) -> None:
        """While any member has this set, joiners wait, unless the minimum needs them."""
        self._loop.core.set_shrink_only(on)

    def finish(self) -> None:
        """Ends the job: all that get here hold its last state, which has been audited, and a
        replica that is restarted too late gets JobFinished. Raises LeftJob if the others train on.
        """
        self._finish(audit=True)

    def shutdown(self, wait: bool = True) -> None:
        """Disconnects, as happens at exit. Unless this replica has finished or left, the others see
        a failure. With `wait` it first finishes, if `steps` has run to its end and nothing has gone
        wrong; and otherwise saves the state, if that is whole and no other replica has it."""
        if wait and self._is_torchft_s and isinstance(sys.exc_info()[1], SystemExit | None):
            _waiting_for_exit.append(self)  # Only the exit status will tell whether it is done.
        else:
            self._shut_down(wait, is_done=False)

    def __enter__(self) -> "Manager":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._finish_at_exit() if error is None else self._replica.give_up(error)
        finally:
            self._shut_down(wait=False, is_done=False)

    def _end_of_loop(self, until: int | None, epochs: int | None) -> int | None:
        """The step at which `steps` will stop, if that is known."""
        loader = self._replica.loader
        length = None if epochs is None or loader is None else loader._epoch_length
        by_epochs = math.inf if epochs is None or length is None else epochs * length
        end = min(math.inf if until is None else until, by_epochs)
        return math.ceil(end) if 0 < end < 2**63 else None

    @property
    def _is_torchft_s(self) -> bool:
        """The program was written for torchft, and its job has begun and not ended."""
        loop = self._loop
        return _exit.is_watched() and loop.started and not (loop.driven_by_steps or loop.finished)

    @property
    def _was_interrupted(self) -> bool:
        """As when the program has caught an error, or its training thread has died of one."""
        loop = self._loop
        is_in_step = loop.is_open and loop.activity.touched and not loop.local
        return is_in_step or loop.thread is not threading.main_thread()

    def _at_exit(self) -> None:
        if status := self._shut_down(wait=True, is_done=_exit.is_success()):
            _core.replace_success(status)

    def _shut_down(self, wait: bool, is_done: bool) -> int:
        """Returns the exit status that an attempt to finish has earned. `is_done` says that one of
        torchft's programs has come to its end."""
        failing = sys.exc_info()[1] or getattr(sys, "last_value", None)
        try:
            if is_done and self._is_torchft_s and not self._was_interrupted:
                self._finish_torchft_s_loop()
            elif wait and self._replica.is_complete and not failing:
                self._finish_at_exit()
            elif wait:
                self._replica.give_up(failing)
        except (JobFinished, LeftJob, Exception) as error:
            ours = isinstance(error, JobFinished | LeftJob | StaylineError)
            _log.warning("the job was not finished: %s", error, exc_info=not ours)
            return error._STATUS if isinstance(error, JobFinished | LeftJob) else 1
        finally:
            _runtime.forget_at_exit(self._at_exit)
            self._replica.close()
            self._pg.shutdown()
        return 0

    def _finish(self, audit: bool) -> None:
        if not self._loop.finished:
            broke_out = self._last_step is not None and self._last_step._committed is not None
            self._replica.finish(audit, broke_out)

    def _finish_torchft_s_loop(self) -> None:
        """One replica may have long work after its loop, and may change the state in that."""
        if self._loop.is_open:
            self._loop.abandon("the program has ended")
        self._loop.core.set_slack(_WAIT_AT_EXIT)
        self._finish(audit=not _exit.has_changed_weights())

    def _finish_at_exit(self) -> None:
        """What follows the loop may be for one replica alone, as when it loads the best weights."""
        if not self._loop.finished:
            self._finish(audit=not self._replica.guards.changed_since_loop())
