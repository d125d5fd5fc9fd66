"""Averages the gradients of a Manager's models while the backward pass runs.

PyTorch's reducer will not do: it rearranges its buckets by a broadcast that a restarted replica
would make alone, it cannot weigh replicas, and it needs a backward pass on a replica with no data.

Gradients is what the rest of the package sees. AutogradHooks follows the backward passes, and
SampleWeights what they stand for. Both keep the replica's own gradients in Sums, and ask Rounds to
have them averaged, which the Reducer does.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from stayline._gradients._buckets import gradient_dtype
from stayline._gradients._comm_hook import CommHook, Hook
from stayline._gradients._gathered import GatheredParameters
from stayline._gradients._hooks import AutogradHooks
from stayline._gradients._reducer import Reducer
from stayline._gradients._rounds import LoaderPhase, Rounds
from stayline._gradients._shards import Shards
from stayline._gradients._sums import Sums
from stayline._gradients._weights import SampleWeights
from stayline._step._loop import Loop, Participant
from stayline._tensors import _cuda, _heap, _malloc
from stayline.errors import BadArgumentError, UnsupportedError


def _may_have_been_captured(parameters: list[Tensor]) -> bool:
    """A capture from before the first step has met no hook, but it has left gradients behind."""
    has_gradients = any(parameter.grad is not None for parameter in parameters)
    return has_gradients and bool(_heap.instances_of(torch.cuda.CUDAGraph))


class Gradients(Participant):
    """Any number of backward passes add to a step's gradients. One that is not held ends with their
    average in `.grad`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.parameters: list[Tensor] = []
        self.shards: Shards | None = None
        self._reducer = Reducer(loop, self.parameters)
        self._sums = Sums(self.parameters, self._reducer)
        self._rounds = Rounds(loop, self.parameters, self._reducer, self._sums)
        self._weights = SampleWeights(loop, self._reducer, self._sums, self._rounds)
        self._hooks = AutogradHooks(
            loop, self.parameters, self._reducer, self._sums, self._rounds, self._weights
        )
        self._cap_bytes = 0
        self._layout: list[tuple[bool, torch.dtype, torch.device]] = []
        self._may_be_graphed = False
        # Each model's parameters by position.
        self._positions: dict[nn.Module, frozenset[int]] = {}
        # What each of a loader's batches has counted for. None until its loop has begun.
        self.batch_weights: list[int] | None = None
        self._reset(committed=False)

    def add(self, module: nn.Module, cap_bytes: int, shards: Shards | None = None) -> None:
        if self.parameters and shards != self.shards:
            raise BadArgumentError(
                "the models of one Manager must all be under DistributedDataParallel, or all under "
                "hybrid_shard on one mesh"
            )
        self.shards = self._hooks.shards = shards
        known, own = set(self.parameters), set(module.parameters())
        self.parameters += [p for p in module.parameters() if p not in known]
        self._positions[module] = frozenset(i for i, p in enumerate(self.parameters) if p in own)
        self._cap_bytes = max(cap_bytes, 1)
        if shards is not None:
            if self._sums.gathered is None:
                self._sums.gathered = GatheredParameters(
                    shards, self.parameters, self._hooks.reach_whole
                )
            self._sums.gathered.add(module)

    @property
    def passes(self) -> int:
        """Counts the backward passes that have reached a parameter."""
        return self._hooks.passes

    @property
    def weight(self) -> int:
        """The samples of which this replica has gradients in the open step."""
        return self._sums.weight

    def first_with_samples(self) -> str | None:
        """Of the members, as the step's last round has told all of them."""
        return self._reducer.first_with_samples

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

    @property
    def has_comm_hook(self) -> bool:
        return self._reducer.comm_hook is not None

    def set_comm_hook(self, state: object, hook: Hook) -> None:
        if self.has_comm_hook:
            raise BadArgumentError(
                "a Manager's models share one communication hook, and have it; register it once"
            )
        self._reducer.comm_hook = CommHook(self._loop, state, hook)
        self._loop.participants.append(self._reducer.comm_hook)

    def on_send(self, inspect: Callable[[Tensor], None] | None) -> None:
        """`inspect` is given this replica's part of each bucket, before that is averaged."""
        self._reducer.inspect = inspect

    @property
    def accumulating(self) -> bool:
        return self._weights.accumulating

    def held(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """A backward pass in here ends in a round only if it reaches another model too."""
        return self._hooks.held(self._positions[module])

    def watch(self, outputs: object) -> None:
        self._hooks.watch(outputs)

    def weigh(self, count: int, own: int) -> None:
        """The next backward passes are over `count` samples, of which this shard has `own`."""
        self._weights.check_can_weigh()
        if not self._weights.starts_batch() and not self._loop.activity.vetoed:
            self._weights.collect(self._sums.hide())
            self._hooks.show_placeholders()
        self._weights.weigh(count, own)

    @contextlib.contextmanager
    def batch(self, count: int, own: int, last: bool) -> Iterator[None]:
        """The program is at work on a loader's batch of `count` samples, `own` on this shard."""
        self._enter_loader()
        weights = self._weights
        before = self.weight
        batch = weights.begin_batch(count, own, last)
        try:
            yield
            if weights.batch is batch:
                self._hooks.veto_if_interrupted()
                weights.end_batch(batch, self._loop.activity.vetoed)
                self.batch_weights = self.batch_weights or []
                self.batch_weights.append(self.weight - before)
        finally:
            # A loader that was left by `break` may be closed in a later step.
            if weights.batch is batch:
                weights.batch = None

    def flush(self) -> bool:
        """Ends a loader's loop with the average in `.grad`, also on a replica that had no batch.
        Returns false if a lost share has to be made up first: then `resume`, and go on."""
        self._enter_loader()
        self.batch_weights = self.batch_weights or []
        if not self._reducer.incomplete:
            self._end_phase(needs_round=True)
        if self._reducer.incomplete:
            return False
        self._weights.leave_loader()
        return True

    def resume(self, finished: int) -> None:
        """That many buckets need none of the gradients that are going to be made up."""
        self._rounds.resume(finished)

    def restart(self) -> None:
        """Forgets the open step's gradients, for a program that computes them again."""
        self._reset(committed=False)
        self._clear()

    def begin(self) -> None:
        layout = [(p.requires_grad, gradient_dtype(p), p.device) for p in self.parameters]
        if not self._layout:
            self._may_be_graphed = _may_have_been_captured(self.parameters)
            if self.parameters and all(parameter.is_cpu for parameter in self.parameters):
                _malloc.keep_freed_memory()
        if layout != self._layout:
            self._layout = layout
            self._reducer.plan(self._cap_bytes)
            self._sums.forget_layout()
            self._hooks.install()
        self._reducer.begin_step()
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
        if not committed and self._loop.activity.touched:
            for parameter, (trained, *_) in zip(self.parameters, self._layout, strict=True):
                if parameter.requires_grad != trained:
                    parameter.requires_grad_(trained)

    def close(self) -> None:
        self._hooks.remove()

    def _reset(self, committed: bool) -> None:
        self.batch_weights = None
        self._sums.reset()
        self._rounds.reset(committed)
        self._weights.reset()
        self._hooks.reset()

    def _clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _enter_loader(self) -> None:
        if self._rounds.phase is not LoaderPhase.IN_LOADER:
            self._end_phase(needs_round=False)
            self._weights.enter_loader()

    def _end_phase(self, needs_round: bool) -> None:
        sums, rounds = self._sums, self._rounds
        self._hooks.veto_if_interrupted()
        if not self.parameters or self._loop.activity.vetoed:
            return
        if sums.averages is None and (needs_round or rounds.averaged):
            self._weights.collect(sums.hide())
        if sums.gathered is not None and sums.gathered.unreduced():
            raise BadArgumentError(
                "FSDP still holds gradients; call set_requires_gradient_sync(True) before the last "
                "backward pass, and leave it on in a loader's batches if one may be skipped"
            )
        if needs_round and not rounds.averaged:
            rounds.average(in_backward=False)
        rounds.end_phase()
