"""When replicas that train by themselves sync, and how one joins them.

A sync is one step of the Manager's, and the step's number says whose turn it is among the
fragments. It is sent `delay` inner steps before the end of its period, and voted on at the end. If
it fails it is sent again at once, so the survivors lose nothing.

All this happens inside the inner optimizer's `step`, or inside a call of `sync`, and so that is
where peers stand when a joiner copies their state. _replay.py says how it gets there too.
"""

import logging
from collections.abc import Sequence
from functools import partial
from time import monotonic
from types import TracebackType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stayline import _core
from stayline._gradients._finite import InnerStepCheck, are_finite
from stayline._gradients._shards import reshard
from stayline._local_sgd._fragments import Fragment
from stayline._local_sgd._replay import Place, Replay
from stayline._replica import Replica, SelfRegistering, Wrapper
from stayline._state import _stateful
from stayline._state._registry import SYNCS
from stayline._tensors._operands import all_reduce_of
from stayline._tensors._optimizers import parameters_of
from stayline.errors import BadArgumentError, DeadlineError, NonFiniteError

_Self = TypeVar("_Self", bound="Syncs")

# A live replica is awaited for this many periods, on top of the timeouts.
_SLACK_IN_PERIODS = 2


def share_out(modules: Sequence[nn.Module], optimizer: Optimizer) -> list[list[Tensor]]:
    """Each module's parameters that are trained. A tied one goes with the first that has it."""
    if isinstance(optimizer, Wrapper):
        raise BadArgumentError("give a plain optimizer; a stayline.Optimizer syncs at every step")
    unplaced = set(parameters_of(optimizer))
    placed: set[Tensor] = set()
    shares: list[list[Tensor]] = []
    for module in modules:
        reshard(module)
        trained = [p for p in module.parameters() if p.requires_grad or p in unplaced]
        shares.append([p for p in trained if p not in placed])
        placed.update(trained)
    if missing := [p for p in unplaced - placed if p.requires_grad]:
        raise BadArgumentError(
            f"{len(missing)} of the optimizer's parameters, such as one of shape "
            f"{list(missing[0].shape)}, are in no module that was given, and would never be synced"
        )
    return shares


class Syncs(SelfRegistering):
    """The base of LocalSGD and DiLoCo. `settings` says what else must be equal on all replicas."""

    def __init__(
        self,
        replica: Replica,
        modules: Sequence[nn.Module],
        fragments: Sequence[Fragment],
        optimizer: Optimizer,
        period: int,
        delay: int = 0,
        quantized: bool = False,
        settings: str = "",
    ) -> None:
        self._replica, self._loop = replica, replica.loop
        self._modules = list(modules)
        self._fragments = fragments
        self._optimizer = optimizer
        self._period, self._delay = period, delay
        self._quantized = quantized
        self._hooks: list[RemovableHandle] = []
        self._steps = 0
        self._steps_in_period = 0
        self._replay = Replay(self._loop, replica.registry)
        self._inner_check = InnerStepCheck()
        self._period_began = 0.0
        self._longest_period = 0.0

        if self._loop.info.keepable:
            raise BadArgumentError(
                f"keep_steps is not for {type(self).__name__}, where a death costs the others "
                "nothing; turn it off"
            )
        flats = _stateful.describe(flat for fragment in fragments for flat in fragment.flats)
        signature = (
            f"{type(self).__name__} of {flats}, in {len(fragments)} fragments, with a sync every "
            f"{period} steps{settings}"
        )
        replica.registry.add(SYNCS, self.state_dict, self.load_state_dict, partial(str, signature))
        replica.add_local_models(self._modules, optimizer)
        self._loop.participants.insert(0, self._replay)

    @property
    def step(self) -> int:
        """Inner steps that the job has done. It jumps when the replica heals, so the loop should
        follow it rather than a counter of its own."""
        return self._steps - self._replay.repeats_step

    def sync(self) -> None:
        """Ends the period now, if it has had a step. All replicas call it at the same step."""
        if not self._replay.repeats_step:
            with self._replay.at(Place.SYNC):
                self._end_period()

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint of your own. It heals without being registered."""
        return {
            "steps": self._steps,
            "steps_in_period": self._steps_in_period,
            "inside_step": self._replay.place is Place.STEP,
            "inside_sync": self._replay.place is Place.SYNC,
            "longest_period": self._longest_period,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps, self._steps_in_period = state_dict["steps"], state_dict["steps_in_period"]
        if state_dict["inside_step"]:
            self._replay.loaded(Place.STEP)
        else:
            self._replay.loaded(Place.SYNC if state_dict.get("inside_sync") else Place.ELSEWHERE)
        self._longest_period = state_dict["longest_period"]

    def __enter__(self: _Self) -> _Self:
        """Waits for a place in the job, and heals."""
        if self._replica.gradients.parameters or self._replica.loader is not None:
            raise BadArgumentError(
                f"{type(self).__name__} cannot share a Manager with DistributedDataParallel, "
                "hybrid_shard or a loader, which need all replicas at every step"
            )
        if self._hooks:
            raise BadArgumentError(f"this {type(self).__name__} has been entered already")
        with self._replay.at(Place.ELSEWHERE):
            self._join()
            self._period_began = monotonic()
            self._catch_up()
        self._hooks = [
            self._optimizer.register_step_pre_hook(self._before_inner_step),
            self._optimizer.register_step_post_hook(self._after_inner_step),
        ]
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """A sync that is under way is completed."""
        while self._hooks:
            self._hooks.pop().remove()
        if error is None:
            with self._replay.at(Place.ELSEWHERE):
                if self._due():
                    self._end_period()

    def _join(self) -> None:
        # The members take a joiner in at a sync, and nothing tells how far off that is.
        while True:
            try:
                self._loop.start()
                return
            except DeadlineError as error:
                logging.getLogger("stayline").warning("still waiting to join: %s", error)

    def _before_inner_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._replay.repeats_step:
            optimizer.zero_grad(set_to_none=True)
        else:
            self._replay.before_new_step()
            self._inner_check.before_step(optimizer)

    def _after_inner_step(self, *_: Any) -> None:
        if not self._replay.repeats_step:
            self._steps += 1
            self._steps_in_period += 1
        if self._replay.after_step():
            with self._replay.at(Place.STEP):
                self._catch_up()

    def _end_period(self) -> None:
        if self._steps_in_period:
            self._steps_in_period = self._period
            self._catch_up()

    def _catch_up(self) -> None:
        while self._send_if_due() and self._steps_in_period >= self._period:
            fragment = self._fragment()
            if self._loop.vote():
                self._reshard()
                fragment.apply()
                self._steps_in_period = 0
                # Joins and leaves take place here, while no work is unsynced.
                self._loop.start()
            self._period_began = monotonic()

    def _send_if_due(self) -> bool:
        """Returns whether a sync is under way."""
        if not self._loop.training and self._due():
            elapsed = monotonic() - self._period_began
            whole = elapsed * self._period / (self._period - self._delay)
            self._longest_period = max(self._longest_period, whole)
            self._loop.core.set_slack(_SLACK_IN_PERIODS * self._longest_period)
            # The quorum is another if somebody has died. This replica may even heal.
            self._loop.start()
            if self._due():
                self._loop.begin()
                self._send(self._fragment())
        return self._loop.training

    def _send(self, fragment: Fragment) -> None:
        fragment.pack()
        if not are_finite(fragment.flats):
            # The others lose only this replica's work, as if it had died.
            self._loop.abandon("its weights are not finite")
            raise NonFiniteError(
                "this replica's weights have a NaN or an infinity; lower the learning rate, clip "
                "the gradients, or look at its samples"
            )
        for flat in fragment.flats:
            operation = all_reduce_of(flat, _core.ReduceOp.AVG)
            operation.quantized = self._quantized
            self._loop.submit(operation)

    def _due(self) -> bool:
        return self._steps_in_period >= self._period - self._delay

    def _fragment(self) -> Fragment:
        return self._fragments[self._loop.number % len(self._fragments)]

    def _reshard(self) -> None:
        for module in self._modules:
            reshard(module)
