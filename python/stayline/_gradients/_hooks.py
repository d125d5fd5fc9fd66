"""Follows autograd. Its hooks add each gradient to its bucket, send the buckets that are full, and
end a backward pass with a round unless that is held."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from stayline._gradients._buckets import UNUSED, State
from stayline._gradients._reducer import Reducer
from stayline._gradients._rounds import LoaderPhase, Rounds
from stayline._gradients._shards import Shards
from stayline._gradients._sums import Sums
from stayline._gradients._weights import AVERAGED_ALREADY, SampleWeights
from stayline._step._loop import Loop
from stayline._tensors import _cuda
from stayline.errors import BadArgumentError


@torch._disable_dynamo
def _uncompiled(hook: Callable[..., None], *args: object) -> None:
    """For hooks that run once for each tensor, which the decorator itself would slow down."""
    hook(*args)


def _is_in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)


def _will_get_gradient(parameter: Tensor) -> bool:
    try:
        return parameter.requires_grad and torch._C._will_engine_execute_node(
            torch.autograd.graph.get_gradient_edge(parameter).node
        )
    except RuntimeError:  # The pass is one of torch.autograd.grad.
        return False


@dataclass(slots=True)
class _Pass:
    """One call of `backward`, or of torch.autograd.grad."""

    # What was in `.grad` when it began.
    hidden: list[Tensor | None] | None
    # It has come to a parameter, and to one that is not held.
    reached: bool = False
    ends_round: bool = False
    batch_is_held: bool = False
    # Buckets are sent as soon as they are full.
    overlaps: bool = False
    # It has gone through a model's outputs, and through those for a loader's batch.
    through_outputs: bool = False
    through_batch: bool = False
    # Under FSDP, the parameters to which it has brought the step's first gradient.
    new: set[int] = field(default_factory=set)
    # Under compiled autograd, the parameters that it will reach, and how many it has yet to. They
    # arrive together after the last, so that its graph is not broken at each. That also ends the
    # pass, as it runs no callback.
    deferred: list[int] | None = None
    missing: int = 0


class AutogradHooks:
    def __init__(
        self,
        loop: Loop,
        parameters: list[Tensor],
        reducer: Reducer,
        sums: Sums,
        rounds: Rounds,
        weights: SampleWeights,
    ) -> None:
        self._loop, self._parameters = loop, parameters
        self._reducer, self._sums, self._rounds, self._weights = reducer, sums, rounds, weights
        self.shards: Shards | None = None
        self.passes = 0
        self._hooks: list[RemovableHandle] = []
        self._has_early_hooks = False
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        self._pass: _Pass | None = None
        # The positions of the parameters of each model that is under no_sync.
        self._holds: list[frozenset[int]] = []

    def install(self) -> None:
        self.remove()
        for index, parameter in self._each_unfrozen():
            hook = partial(self._arrive, index)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._has_early_hooks = [], False

    def reset(self) -> None:
        self._pass = None

    @contextlib.contextmanager
    def held(self, positions: frozenset[int]) -> Iterator[None]:
        self._holds.append(positions)
        try:
            yield
        finally:
            self._holds.remove(positions)

    def watch(self, outputs: object) -> None:
        """A reentrant checkpoint runs a backward pass of its own. The outputs see the outer one."""
        for output in [outputs] if isinstance(outputs, Tensor) else tree_leaves(outputs):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                self.veto_if_interrupted()
                output.register_hook(partial(self._pass_output, self._weights.batch is not None))

    def show_placeholders(self, settled_too: bool = False) -> None:
        self._sums.show_placeholders(settled_too)
        if self._sums.placeholders:
            self._add_early_hooks()

    def _add_early_hooks(self) -> None:
        """For a pass that comes to a parameter without going through a model's outputs. They cost
        time, so they are added only once autograd must not add to what is in `.grad`."""
        if not self._has_early_hooks:
            self._has_early_hooks = True
            self._hooks += [p.register_hook(self._approach) for _, p in self._each_unfrozen()]

    def _each_unfrozen(self) -> Iterator[tuple[int, Tensor]]:
        """Any parameter may be unfrozen for a pass, and only one that is unfrozen takes hooks."""
        for index, p in enumerate(self._parameters):
            if (p.is_floating_point() or p.is_complex()) and not p.is_inference():
                trained = p.requires_grad
                yield index, p.requires_grad_(True)
                p.requires_grad_(trained)

    # Backward passes. Autograd calls these, also from inside a compiled function.

    def veto_if_interrupted(self) -> None:
        if self._pass is not None and torch._C._current_graph_task_id() == -1:
            self._pass = None
            if self._loop.training:
                self._loop.veto("a backward pass was interrupted")

    def _begin_pass(self) -> _Pass:
        if self._pass is None:
            self._pass = _Pass(self._sums.hide() if self._sums.shown else None)
            if _is_in_compiled_autograd():
                reached = map(_will_get_gradient, self._parameters)
                self._pass.deferred = [index for index, will in enumerate(reached) if will]
                self._pass.missing = len(self._pass.deferred)
            else:
                torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)
        return self._pass

    def _end_if_all_have_arrived(self, running: _Pass) -> None:
        if (deferred := running.deferred) is not None and not running.missing:
            running.deferred = None
            for index in deferred:
                self._arrive(index, self._parameters[index])
            self._end_pass()

    def _pass_output(self, of_batch: bool, gradient: Tensor) -> None:
        if is_dynamo_compiling():
            return _uncompiled(self._pass_output, of_batch, gradient)
        with self._lock:
            running = self._begin_pass()
        running.through_outputs = True
        running.through_batch |= of_batch
        self._end_if_all_have_arrived(running)

    def _approach(self, _: Tensor) -> None:
        if self._pass is None and self._sums.shown:
            _uncompiled(self._begin_early)

    def _begin_early(self) -> None:
        with self._lock:
            running = self._begin_pass()
        self._end_if_all_have_arrived(running)

    def reach_whole(self) -> None:
        with self._lock:
            running = self._begin_pass()
            if not running.reached and self._loop.training and not self._loop.activity.vetoed:
                self._reach(running)

    def _reach(self, running: _Pass, arrived: int | None = None) -> None:
        """The pass is about to add its first gradient, or has added the one at `arrived`."""
        sums, batch = self._sums, self._weights.batch
        running.reached = True
        self._loop.touch()
        self.passes += 1
        if not sums.open:
            sums.count()
        if (hidden := running.hidden) is not None:
            running.hidden = None
            self._weights.collect(hidden, arrived)
            if arrived is not None:
                self._parameters[arrived].grad = hidden[arrived]
        sums.count()
        if batch is not None:
            batch.passes += 1
            running.batch_is_held = batch.held
        running.overlaps = not (self._holds or running.batch_is_held or self._rounds.averaged)

    def _arrive(self, index: int, parameter: Tensor) -> None:
        if (running := self._pass) is not None and running.deferred is not None:
            running.missing -= 1
            if not running.missing:
                _uncompiled(self._end_if_all_have_arrived, running)
            return None
        if is_dynamo_compiling():
            return _uncompiled(self._arrive, index, parameter)
        loop = self._loop
        if self._pass is None or not self._pass.reached:
            _cuda.refuse_capture("a backward pass", "whose replays would average no gradients")
        if not loop.training:
            if self._pass is not None or loop.armed:
                self._pass = None
                raise BadArgumentError(
                    "backward was called outside a training step; call the DistributedDataParallel "
                    "wrapper inside `with step:`, or with a stayline.Optimizer"
                )
            return
        if loop.activity.vetoed:
            return
        with self._lock:
            if (running := self._pass) is None:
                self._reach(running := self._begin_pass(), arrived=index)
            elif not running.reached:
                self._reach(running)
            slot = self._reducer.slot(index)
            if slot.arrived and slot.bucket.state is State.IN_FLIGHT:
                raise BadArgumentError(
                    "a parameter got a second gradient in one backward pass, after its first had "
                    "been sent; checkpoint with use_reentrant=False"
                )
            if self.shards is not None and slot.use == UNUSED:
                running.new.add(index)
            if self.shards is not None and parameter.is_cpu:
                self.shards.await_offloading()
            slot.take(self._sums.factor)
            self._reducer.writers.note(slot.view)
            if running.overlaps and not slot.arrived:
                running.ends_round = True
                self._reducer.send_ready(slot, self._sums.weight)
            elif not (running.ends_round or running.batch_is_held):
                running.ends_round = not any(index in positions for positions in self._holds)
        if running.deferred is not None:
            running.deferred.remove(index)
            running.missing -= 1
            self._end_if_all_have_arrived(running)

    @torch._disable_dynamo
    def _end_pass(self) -> None:
        sums, rounds = self._sums, self._rounds
        running, self._pass = self._pass, None
        self._reducer.writers.join()
        self._reducer.writers.clear()
        used = None if sums.gathered is None else sums.gathered.end_pass()
        if running is None or not running.reached:
            # torch.autograd.grad leaves `.grad` alone.
            if running is not None and running.hidden is not None:
                sums.put_back(running.hidden)
            return
        if used is not None:
            sums.mark_used(used, running.new)
        if rounds.phase is LoaderPhase.AFTER_LOADER and self._is_for_a_batch(running):
            raise BadArgumentError(AVERAGED_ALREADY)
        self._weights.pass_was_final = not (
            self._holds or (sums.gathered and sums.gathered.unreduced())
        )
        if not running.ends_round:
            self.show_placeholders()
            return
        if any(p.grad is not None for p in self._parameters):
            self._weights.collect(sums.hide())
        rounds.average(in_backward=True)
        if self._reducer.incomplete:
            self._weights.interrupt_batch()
            self.show_placeholders(settled_too=True)
        elif sums.factor != sums.open:
            self._add_early_hooks()

    def _is_for_a_batch(self, running: _Pass) -> bool:
        """After the loader's loop a pass can no longer be weighed by its samples. That is right for
        a loss that all replicas share, such as a penalty on the weights, and for no batch's."""
        return running.through_batch or (
            self._weights.skipped_batch and (running.through_outputs or not self._reducer.published)
        )
