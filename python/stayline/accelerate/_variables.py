"""The numbers in the variables of the program's own loop, such as a count of steps or a best loss.

With Accelerate nothing else knows when to stop or save, so they are part of the job's state. One
counts if it is a number or a tensor of one, in a function on the way to the loader's loop or in a
script's top level, and has changed since the first batch.
"""

import ctypes
import dis
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

Values = dict[str, dict[str, Any]]

_LIBRARIES = (sys.stdlib_module_names | {"accelerate", "rich", "stayline", "tqdm"}) - {"__main__"}
# No bool, which is more likely to say whether this is the main process.
_NUMBERS = frozenset({int, float, np.float32, np.float64, np.int64})


def stack() -> Iterator[FrameType]:
    """From the caller outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frames() -> Iterator[tuple[str, FrameType]]:
    counts: Counter[str] = Counter()
    for frame in stack():
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _LIBRARIES:
            counts[name := f"{module}.{frame.f_code.co_name}"] += 1
            yield f"{name} {counts[name]}", frame


def _has_a_copy_of_locals(frame: FrameType) -> bool:
    is_function = frame.f_code.co_flags & 1
    return bool(is_function) and sys.version_info < (3, 13)


def place_in_program() -> tuple[tuple[str, int], ...]:
    return tuple((name, frame.f_lineno) for name, frame in _frames())


def generators() -> set[CodeType]:
    """The program's own, on the way to this call."""
    return {f.f_code for _, f in _frames() if f.f_code.co_flags & inspect.CO_GENERATOR}


def read() -> Values:
    values: Values = {}
    for name, frame in _frames():
        variables = frame.f_locals
        values[name] = {
            key: value if type(value) in _NUMBERS else value.detach().clone()
            for key, value in variables.items()
            if type(value) in _NUMBERS or (type(value) is Tensor and _is_a_figure(value))
        }
        if _has_a_copy_of_locals(frame):
            variables.clear()  # It would keep the last batch's tensors alive.
    return values


def _is_a_figure(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and not tensor.requires_grad


def changed(values: Values, first: Values) -> Values:
    def differs(new: Any, old: Any) -> bool:
        return isinstance(new, Tensor) or type(new) is not type(old) or bool(new != old)

    return {
        name: {k: v for k, v in some.items() if differs(v, first.get(name, {}).get(k))}
        for name, some in values.items()
    }


def counted_by_a_loop(before: Values) -> str | None:
    """A number that a `for` statement around this call has set anew since then."""
    now = changed(read(), before)
    for name, frame in _frames():
        steps = [i for i in dis.get_instructions(frame.f_code) if i.opname != "EXTENDED_ARG"]
        stores = [i for i in steps if i.opname.startswith("STORE_")]
        for loop, target in itertools.pairwise(steps):
            if loop.opname != "FOR_ITER" or not loop.offset < frame.f_lasti < loop.argval:
                continue
            key, body = target.argval, range(loop.offset, loop.argval)
            is_only_store = [i for i in stores if i.argval == key and i.offset in body] == [target]
            if is_only_store and key in before.get(name, {}) and type(now[name].get(key)) is int:
                return str(key)
    return None


def write(values: Values) -> None:
    for name, frame in _frames():
        if some := values.get(name):
            variables = frame.f_locals
            for key, value in some.items():
                variables[key] = torch.clone(value) if isinstance(value, Tensor) else value
            if _has_a_copy_of_locals(frame):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
