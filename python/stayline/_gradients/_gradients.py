"""Averages the gradients of a Manager's models while the backward pass runs.

PyTorch's reducer will not do: it rearranges its buckets by a broadcast that a restarted replica
would make alone, it cannot weigh replicas, and it needs a backward pass on a replica with no data.

This file follows the program: its backward passes, `no_sync`, and a loader's batches. It keeps the
replica's own gradients in Sums, and asks Rounds to have them averaged, which the Reducer does.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from stayline._gradients._buckets import UNUSED, gradient_dtype
from stayline._gradients._gathered import GatheredParameters
from stayline._gradients._reducer import Reducer
from stayline._gradients._rounds import Phase, Rounds
from stayline._gradients._shards import Shards
from stayline._gradients._sums import Sums
from stayline._step._loop import Loop, Participant
from stayline._tensors import _cuda, _heap
from stayline.errors import BadArgumentError, UnsupportedError

_AVERAGED_ALREADY = (
    "the gradients of the loader's batches have been averaged already; take them one at a time, "
    "and call backward for each inside `for batch in loader:`"
)
_NOT_AVERAGED_YET = (
    "a gradient was changed, as by clipping, before it had been averaged; do that after the step's "
    "last backward pass, and outside `for batch in loader:`"
)


@torch._disable_dynamo
def _uncompiled(hook: Callable[..., None], *args: object) -> None:
    """For hooks that run once for each tensor, which the decorator itself would slow down."""
    hook(*args)


def _may_have_been_captured(parameters: list[Tensor]) -> bool:
    """A capture from before the first step has met no hook, but it has left gradients behind."""
    has_gradients = any(parameter.grad is not None for parameter in parameters)
    return has_gradients and _heap.has_instance(torch.cuda.CUDAGraph)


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


@dataclass(slots=True)
class _Batch:
    last: bool
    held: bool
    passes: int = 0
    # What the program has done to gradients that were not averaged yet.
    changed: bool = False
    replaced: bool = False


class Gradients(Participant):
    """Any number of backward passes add to a step's gradients. One that is not held ends with their
    average in `.grad`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.parameters: list[Tensor] = []
        self.shards: Shards | None = None
        self.passes = 0
        """Counts the backward passes that have reached a parameter."""
        self._reducer = Reducer(loop, self.parameters)
        self._sums = Sums(self.parameters, self._reducer)
        self._rounds = Rounds(loop, self.parameters, self._reducer, self._sums)
        self._cap_bytes = 0
        self._layout: list[tuple[bool, torch.dtype, torch.device]] = []
        self._hooks: list[RemovableHandle] = []
        self._has_early_hooks = False
        self._may_be_graphed = False
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        # Each model's parameters by position, and those of the models that are under no_sync.
        self._positions: dict[nn.Module, frozenset[int]] = {}
        self._holds: list[frozenset[int]] = []
        self._reset(committed=False)

    def _reset(self, committed: bool) -> None:
        self._sums.reset()
        self._rounds.reset(committed)
        self._pass: _Pass | None = None
        self._batch: _Batch | None = None
        self._had_batch = self._skipped_batch = False
        # The last pass, of this batch if there is one, did not say that other samples would follow.
        self._pass_was_final = False
        # The gradients from before the loader's loop, with which each of its batches starts.
        self._initial: dict[int, Tensor] = {}

    def add(self, module: nn.Module, cap_bytes: int, shards: Shards | None = None) -> None:
        if self.parameters and shards != self.shards:
            raise BadArgumentError(
                "the models of one Manager must all be under DistributedDataParallel, or all under "
                "hybrid_shard on one mesh"
            )
        self.shards = shards
        known, own = set(self.parameters), set(module.parameters())
        self.parameters += [p for p in module.parameters() if p not in known]
        self._positions[module] = frozenset(i for i, p in enumerate(self.parameters) if p in own)
        self._cap_bytes = max(cap_bytes, 1)
        if shards is not None:
            if self._sums.gathered is None:
                self._sums.gathered = GatheredParameters(shards, self.parameters, self._reach_whole)
            self._sums.gathered.add(module)

    @property
    def weight(self) -> int:
        """The samples of which this replica has gradients in the open step."""
        return self._sums.weight

    def untouched_averages(self) -> list[Tensor] | None:
        """After `before_vote`: flat tensors that are the same on all members, and hold all that is
        in `.grad`. None if the program has changed that, or if it was rounded to float16."""
        published = self._reducer.published
        for index, parameter in enumerate(self.parameters):
            if (gradient := parameter.grad) is not published.get(index):
                return None
            if gradient is not None and (gradient._version or gradient.dtype is torch.float16):
                return None
        return [bucket.mean for bucket in self._reducer.reduced]

    def launch_in_turn(self, stream: torch.cuda.Stream) -> None:
        """For shards on PyTorch's own NCCL, which launches on the caller's thread. Kernels of two
        communicators must be launched in one order on all of them. `stream` is an idle one."""
        self._reducer.launch_stream = stream

    def on_send(self, inspect: Callable[[Tensor], None] | None) -> None:
        """`inspect` is given this replica's part of each bucket, before that is averaged."""
        self._reducer.inspect = inspect

    @property
    def accumulating(self) -> bool:
        """The program is inside a loader's batch, or has gradients that are not averaged yet. With
        an empty share it counts as inside, since that is where the other replicas may be."""
        had_none = self._rounds.phase is Phase.AFTER_LOADER and not self._had_batch
        return had_none or self._batch is not None or bool(self._sums.placeholders)

    @contextlib.contextmanager
    def held(self, module: nn.Module) -> Iterator[None]:
        """A backward pass in here ends in a round only if it reaches another model too."""
        self._holds.append(self._positions[module])
        try:
            yield
        finally:
            self._holds.remove(self._positions[module])

    @contextlib.contextmanager
    def batch(self, count: int, own: int, last: bool) -> Iterator[None]:
        """The program is at work on a loader's batch of `count` samples, `own` on this shard."""
        self._enter_loader()
        self._sums.weigh(count, own)
        self._had_batch, self._pass_was_final = True, False
        if self._initial:
            self._sums.show_copies(self._initial)
        batch = self._batch = _Batch(last, held=not last or self._rounds.deferred)
        try:
            yield
            if self._batch is batch:
                self._end_batch(batch)
        finally:
            # A loader that was left by `break` may be closed in a later step.
            if self._batch is batch:
                self._batch = None

    def weigh(self, count: int, own: int) -> None:
        """The next backward passes are over `count` samples, of which this shard has `own`."""
        sums = self._sums
        if self._rounds.phase is Phase.AFTER_LOADER:
            raise BadArgumentError(_AVERAGED_ALREADY)
        if sums.open and (self._initial or not sums.weighted):
            raise BadArgumentError("weigh must come before the step's first backward pass")
        if not self._starts_batch() and not self._loop.vetoed:
            self._collect(sums.hide())
            self._show_placeholders()
        # It may be meant for further samples, or for another loss on the same ones.
        if sums.open and self._pass_was_final:
            raise BadArgumentError(
                "weigh came after a backward pass that was not inside no_sync(); weigh once for "
                "all the losses on the same samples, and if other samples follow, use no_sync()"
            )
        sums.weigh(count, own)

    def watch(self, outputs: object) -> None:
        """A reentrant checkpoint runs a backward pass of its own. The outputs see the outer one."""
        for output in [outputs] if isinstance(outputs, Tensor) else tree_leaves(outputs):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                self._veto_if_interrupted()
                output.register_hook(partial(self._pass_output, self._batch is not None))

    def flush(self) -> None:
        """Ends a loader's loop with the average in `.grad`, also on a replica that had no batch."""
        self._enter_loader()
        self._end_phase(needs_round=True)
        self._rounds.leave_loader()
        self._initial = {}
        self._sums.open = 0
        self._sums.weigh_equally()

    def begin(self) -> None:
        layout = [(p.requires_grad, gradient_dtype(p), p.device) for p in self.parameters]
        if not self._layout:
            self._may_be_graphed = _may_have_been_captured(self.parameters)
        if layout != self._layout:
            self._layout = layout
            self._rebuild()
        self._clear()

    def before_vote(self) -> None:
        self._end_phase(needs_round=True)
        self._may_be_graphed &= not (self.passes or self._reducer.published)
        if self._may_be_graphed and self._loop.core.error() is None:
            raise UnsupportedError(
                "the step has run no backward pass. If it replays one that was captured into a "
                f"CUDA graph, nothing averages its gradients; {_cuda.GRAPH_ADVICE}. If not, clear "
                "the gradients before the first step"
            )

    def end(self, committed: bool) -> None:
        self._reset(committed)
        if not committed:
            self._clear()
        # The retry starts as this try did, wherever it was broken off.
        if not committed and self._loop.touched:
            for parameter, (trained, *_) in zip(self.parameters, self._layout, strict=True):
                if parameter.requires_grad != trained:
                    parameter.requires_grad_(trained)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._has_early_hooks = [], False

    def _rebuild(self) -> None:
        self.close()
        self._reducer.plan(self._cap_bytes)
        self._sums.forget_layout()
        for index, parameter in self._each_unfrozen():
            hook = partial(self._arrive, index)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _add_early_hooks(self) -> None:
        """For a pass that comes to a parameter without going through a model's outputs. They cost
        time, so they are added only once autograd must not add to what is in `.grad`."""
        if not self._has_early_hooks:
            self._has_early_hooks = True
            self._hooks += [p.register_hook(self._approach) for _, p in self._each_unfrozen()]

    def _each_unfrozen(self) -> Iterator[tuple[int, Tensor]]:
        """Any parameter may be unfrozen for a pass, and only one that is unfrozen takes hooks."""
        for index, p in enumerate(self.parameters):
            if (p.is_floating_point() or p.is_complex()) and not p.is_inference():
                trained = p.requires_grad
                yield index, p.requires_grad_(True)
                p.requires_grad_(trained)

    def _clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    # The phases of a step, and a loader's batches.

    def _enter_loader(self) -> None:
        sums = self._sums
        if self._rounds.phase is Phase.IN_LOADER:
            return
        self._end_phase(needs_round=False)
        found = sums.hide()
        if sums.weighted:
            self._collect(found)
            sums.settle()
        else:
            if sums.placeholders:
                self._collect(found)
                slots = self._reducer.slots
                found = [
                    sums.read(i) if i in slots and slots[i].is_open else None
                    for i in range(len(found))
                ]
            self._initial = {i: g.detach().clone() for i, g in enumerate(found) if g is not None}
            if sums.open or sums.shown:
                sums.reset()
        self._rounds.enter_loader()

    def _starts_batch(self) -> bool:
        """`.grad` has the copies of the initial gradients, which no samples have a part in yet."""
        return self._sums.averages is not None and not self._rounds.averaged

    def _end_batch(self, batch: _Batch) -> None:
        self._veto_if_interrupted()
        self._skipped_batch |= not batch.passes
        if self._rounds.averaged or self._loop.vetoed:
            return
        self._collect(self._sums.hide())
        # With one pass, the last batch makes the same change to the average of all.
        if batch.changed and (batch.passes > 1 or batch.replaced):
            raise BadArgumentError(_NOT_AVERAGED_YET)
        self._rounds.deferred |= batch.replaced and not batch.last
        self._sums.settle()

    def _end_phase(self, needs_round: bool) -> None:
        sums, rounds = self._sums, self._rounds
        self._veto_if_interrupted()
        if not self.parameters or self._loop.vetoed:
            return
        if sums.averages is None and (needs_round or rounds.averaged):
            self._collect(sums.hide())
        if sums.gathered is not None and sums.gathered.unreduced():
            raise BadArgumentError(
                "FSDP still holds gradients; call set_requires_gradient_sync(True) before the last "
                "backward pass, and leave it on in a loader's batches if one may be skipped"
            )
        if needs_round and not rounds.averaged:
            rounds.average(in_backward=False)
        rounds.end_phase()

    def _collect(self, hidden: list[Tensor | None], arrived: int | None = None) -> None:
        sums, batch = self._sums, self._batch
        of_averages, initial = sums.averages is not None, self._starts_batch()
        edits = sums.collect(hidden, arrived)
        if initial:
            return
        if of_averages:
            self._rounds.edits = edits
        elif edits.changed and (batch is None or batch.last):
            raise BadArgumentError(_NOT_AVERAGED_YET)
        elif self._rounds.averaged:
            self._rounds.edits.cleared += edits.cleared
        elif batch is not None:
            batch.changed |= bool(edits.changed)
            batch.replaced |= bool(edits.cleared or edits.assigned)

    def _show_placeholders(self) -> None:
        self._sums.show_placeholders()
        if self._sums.placeholders:
            self._add_early_hooks()

    # Backward passes. Autograd calls these, also from inside a compiled function.

    def _veto_if_interrupted(self) -> None:
        if self._pass is not None and torch._C._current_graph_task_id() == -1:
            self._pass = None
            if self._loop.training:
                self._loop.veto("a backward pass was interrupted")

    def _begin_pass(self) -> _Pass:
        if self._pass is None:
            self._pass = _Pass(self._sums.hide() if self._sums.shown else None)
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)
        return self._pass

    def _pass_output(self, of_batch: bool, gradient: Tensor) -> None:
        if is_dynamo_compiling():
            return _uncompiled(self._pass_output, of_batch, gradient)
        with self._lock:
            running = self._begin_pass()
        running.through_outputs = True
        running.through_batch |= of_batch

    def _approach(self, _: Tensor) -> None:
        if self._pass is None and self._sums.shown:
            _uncompiled(self._begin_early)

    def _begin_early(self) -> None:
        with self._lock:
            self._begin_pass()

    def _reach_whole(self) -> None:
        with self._lock:
            running = self._begin_pass()
            if not running.reached and self._loop.training and not self._loop.vetoed:
                self._reach(running)

    def _reach(self, running: _Pass, arrived: int | None = None) -> None:
        """The pass is about to add its first gradient, or has added the one at `arrived`."""
        sums, batch = self._sums, self._batch
        running.reached = self._loop.touched = True
        self.passes += 1
        if not sums.open:
            sums.count()
        if (hidden := running.hidden) is not None:
            running.hidden = None
            self._collect(hidden, arrived)
            if arrived is not None:
                self.parameters[arrived].grad = hidden[arrived]
        sums.count()
        if batch is not None:
            batch.passes += 1
            running.batch_is_held = batch.held
        running.overlaps = not (self._holds or running.batch_is_held or self._rounds.averaged)

    def _arrive(self, index: int, parameter: Tensor) -> None:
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
        if loop.vetoed:
            return
        with self._lock:
            if (running := self._pass) is None:
                self._reach(running := self._begin_pass(), arrived=index)
            elif not running.reached:
                self._reach(running)
            slot = self._reducer.slot(index)
            if slot.arrived and self._reducer.was_sent(slot):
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
        if rounds.phase is Phase.AFTER_LOADER and self._is_for_a_batch(running):
            raise BadArgumentError(_AVERAGED_ALREADY)
        self._pass_was_final = not (self._holds or (sums.gathered and sums.gathered.unreduced()))
        if not running.ends_round:
            self._show_placeholders()
            return
        if any(p.grad is not None for p in self.parameters):
            self._collect(sums.hide())
        rounds.average(in_backward=True)
        if sums.factor != sums.open:
            self._add_early_hooks()

    def _is_for_a_batch(self, running: _Pass) -> bool:
        """After the loader's loop a pass can no longer be weighed by its samples. That is right for
        a loss that all replicas share, such as a penalty on the weights, and for no batch's."""
        return running.through_batch or (
            self._skipped_batch and (running.through_outputs or not self._reducer.published)
        )
