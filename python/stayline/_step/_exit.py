"""How one of torchft's programs is ending, since it has no way to say that it is done.

Python does not tell its exit handlers the status. So this looks at how the main program was left,
and notes what `exit` was called with. `raise SystemExit(main())` passes for success: should its
status not be 0, the job has finished with its state saved, and the run fails.
"""

import builtins
import dis
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from stayline._tensors._optimizers import parameters_of

_outermost: FrameType | None = None
_exited_with_zero = False
_versions: "weakref.WeakKeyDictionary[Optimizer, list[int]]" = weakref.WeakKeyDictionary()


def watch() -> None:
    global _outermost
    _outermost = sys._current_frames()[threading.main_thread().ident or 0]
    while _outermost.f_back is not None:
        _outermost = _outermost.f_back
    for owner, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        setattr(owner, name, _noting(getattr(owner, name)))
    register_optimizer_step_post_hook(_note_update)


def is_watched() -> bool:
    return _outermost is not None


def is_success() -> bool:
    """For an exit handler. False unless watched."""
    if _outermost is None or getattr(sys, "last_value", None) is not None:
        return False
    last = dis.opname[_outermost.f_code.co_code[_outermost.f_lasti]]
    return last.startswith(("RETURN", "RAISE")) or _exited_with_zero


def has_changed_weights() -> bool:
    """Since the last update, as by loading the best ones."""
    latest: dict[Tensor, int] = {}
    for optimizer, versions in _versions.items():
        for parameter, version in zip(parameters_of(optimizer), versions, strict=False):
            latest[parameter] = max(latest.get(parameter, 0), version)
    return any(parameter._version != version for parameter, version in latest.items())


def _note_update(optimizer: Optimizer, *_: object) -> None:
    _versions[optimizer] = [parameter._version for parameter in parameters_of(optimizer)]


def _noting(exit: Callable[[object], NoReturn]) -> Callable[[object], NoReturn]:
    def noting(code: object = None) -> NoReturn:
        global _exited_with_zero
        if threading.current_thread() is threading.main_thread():
            _exited_with_zero = not code
        exit(code)

    return noting
