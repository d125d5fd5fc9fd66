"""The result of an operation that may still be running."""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from stayline import _core, _runtime
from stayline._step._loop import vote_is_coming
from stayline._tensors._operands import Operands
from stayline.errors import BadArgumentError, DeadlineError, StaylineError, UnsupportedError


class Work(dist.Work):
    """PyTorch's Work for one of Stayline's operations. One that was refused raises at once.

    An operation that belongs to a step raises nothing later: its failure is that of the step.
    """

    sender: int | Tensor | None = None
    """Of a receive."""

    def __init__(
        self, core: _core.Work, operands: Operands, *, in_step: bool, value: Any = None
    ) -> None:
        super().__init__()
        self._core = core
        self._operands = operands
        self._in_step = in_step
        self._value = operands.outputs if value is None else value
        self._future: Future[Any] | None = None
        self._copying = threading.Lock()
        if core.done():
            if isinstance(error := self._settle(), BadArgumentError | UnsupportedError):
                raise error
        elif operands.copies:
            core.on_done(self._settle)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Inside a step, for GPU tensors and with no timeout, it is the current stream that waits,
        as with NCCL. Anywhere else no vote would catch an output that turns out to be garbage, so
        the caller waits for the end."""
        gpu = self._operands.gpu
        if timeout is not None and timeout > timedelta():
            error = self._core.wait(timeout.total_seconds())
            if error is not None and not self._core.done():
                raise error
            error = self._settle()
        elif gpu is not None and not self._operands.copies and vote_is_coming():
            error = self._core.wait(stream=torch.cuda.current_stream(gpu).cuda_stream)
        else:
            error = self._settle()
        if error is None or self._in_step:
            return True
        if isinstance(error, DeadlineError):
            raise DeadlineError(
                f"{error}; if that is only slow, give a longer timeout to the group"
            )
        raise error

    def get_future(self) -> Future[Any]:
        if self._future is None:
            gpu = self._operands.gpu
            source: Future[Any] = Future(devices=None if gpu is None else [gpu])
            # C++ takes what set_exception stores for a value. It does see a callback that raises.
            self._future = source.then(self._deliver)
            # A callback may wait for a future, and would hold up the thread that completes those.
            if self._core.done() or _runtime.in_callback():
                self._complete(source)
            else:
                self._core.on_done(lambda: self._complete(source))
        return self._future

    def is_completed(self) -> bool:
        if not self._core.done():
            return False
        self._settle()
        return True

    def is_success(self) -> bool:
        return self._core.done() and self._settle() is None

    def exception(self) -> StaylineError | None:
        return self._settle() if self._core.done() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._operands.outputs

    def _source_rank(self) -> int:
        if self.sender is None:
            raise BadArgumentError("only a receive has a source rank")
        self.wait()
        return int(self.sender)

    source_rank = _source_rank

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def _settle(self) -> StaylineError | None:
        """Waits until the outputs are in place."""
        error = self._core.wait()
        if error is None and self._operands.copies:
            with self._copying:
                self._operands.copy_back()
        return error

    def _complete(self, source: Future[Any]) -> None:
        self._core.wait()
        source.set_result(None)

    def _deliver(self, _: Future[Any]) -> Any:
        error = self._settle()
        if error is not None and not self._in_step:
            raise error
        return self._value
