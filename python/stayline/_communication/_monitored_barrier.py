"""A barrier at which rank 0 takes a roll of the others, so that all hear who is missing.

Programs match these errors by the words that PyTorch documents, so they have those.
"""

import contextlib
import time
from datetime import timedelta
from types import SimpleNamespace

import torch

from stayline._communication._collectives import Collectives
from stayline._core import Kind, Operation
from stayline._tensors._operands import Operands
from stayline.errors import DeadlineError, StaylineError
from stayline.work import Work

# Programs' own tags fit in 32 bits.
_TAG = 1 << 40
_NO_TIME = timedelta(microseconds=1)


def lead(group: Collectives, size: int, timeout: timedelta, name_all: bool) -> None:
    """On rank 0. A barrier that fails leaves receives behind, so the group is to be aborted."""
    if not timeout and size > 1:
        raise DeadlineError("Rank 0 timed out in monitoredBarrier, whose timeout is zero")
    deadline = time.monotonic() + timeout.total_seconds()
    arrivals = {rank: _pass(group, Kind.recv, rank, 2 * timeout) for rank in range(1, size)}
    for work in arrivals.values():
        with contextlib.suppress(StaylineError):
            work.wait(max(timedelta(seconds=deadline - time.monotonic()), _NO_TIME))
    if missing := [rank for rank, work in arrivals.items() if not work.is_success()]:
        who = f"Ranks {', '.join(map(str, missing))}" if name_all else f"Rank {missing[0]}"
        raise DeadlineError(
            f"{who} failed to pass monitoredBarrier in {timeout.total_seconds():g} s"
        )
    for work in [_pass(group, Kind.send, rank, timeout) for rank in arrivals]:
        work.wait()


def follow(group: Collectives, rank: int, timeout: timedelta) -> None:
    """On any other rank."""
    try:
        _pass(group, Kind.send, 0, timeout).wait()
        _pass(group, Kind.recv, 0, timeout).wait()
    except StaylineError as error:
        raise type(error)(
            f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting "
            f"for send/recv from rank 0, which names any rank that is missing: {error}"
        ) from None


def _pass(group: Collectives, kind: Kind, peer: int, timeout: timedelta) -> Work:
    """Sends or receives a token."""
    use = Operands()
    token = use.write(torch.zeros(1, device="cpu"))
    sent, received = (token, None) if kind is Kind.send else (None, token)
    operation = Operation(kind, sent, received, root=peer, tag=_TAG)
    return group._run(operation, use, SimpleNamespace(timeout=timeout))
