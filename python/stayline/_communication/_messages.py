"""Gives all members of the open step each other's bytes, however many those are."""

import struct

import torch

from stayline import _core
from stayline._step._loop import Loop
from stayline._tensors._operands import buffer_of

_LENGTH = struct.Struct("<Q")
# This much goes along with the lengths, so that short messages take one collective.
_INLINE = 1024 - _LENGTH.size


def all_gather(loop: Loop, own: bytes) -> list[bytes]:
    """In rank order. Empty if the step has failed."""
    heads = _gather_equal(loop, _LENGTH.pack(len(own)) + own[:_INLINE].ljust(_INLINE))
    lengths = [_LENGTH.unpack_from(head)[0] for head in heads]
    messages = [head[_LENGTH.size :] for head in heads]
    if (rest := max(lengths, default=0) - _INLINE) > 0:
        tails = _gather_equal(loop, own[_INLINE:].ljust(rest))
        messages = [head + tail for head, tail in zip(messages, tails, strict=False)]
    return [message[:length] for message, length in zip(messages, lengths, strict=False)]


def _gather_equal(loop: Loop, own: bytes) -> list[bytes]:
    if loop.core.error() is not None:
        return []
    sent = torch.frombuffer(bytearray(own), dtype=torch.uint8)
    received = sent.new_empty(len(loop.info.members), len(own))
    operation = _core.Operation(
        _core.Kind.all_gather, buffer_of(sent), outputs=[buffer_of(received)]
    )
    operation.blocking = True
    # A group that swallows errors shows them only in its status.
    failed = loop.submit(operation).wait() or loop.core.error()
    return [] if failed else [row.tobytes() for row in received.numpy()]
