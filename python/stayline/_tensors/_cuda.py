"""What the package asks of CUDA's streams and graphs. On the CPU all of it is nothing."""

from typing import Any

import torch
from torch import Tensor

from stayline.errors import UnsupportedError

GRAPH_ADVICE = (
    "graph only the model, with torch.cuda.make_graphed_callables or "
    'torch.compile(mode="reduce-overhead"), and call backward and the optimizer as usual'
)


def current_stream(device: torch.device) -> Any:
    """None for a device that does its work at once."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def keep_for_current_stream(tensor: Tensor) -> None:
    """Its memory is not reused before that has read it, whichever stream it was made on."""
    if tensor.is_cuda:
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            part.record_stream(current_stream(part.device))


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(what: str, because: str) -> None:
    if is_capturing():
        raise UnsupportedError(
            f"{what} is being captured into a CUDA graph, {because}; {GRAPH_ADVICE}"
        )


class Writers:
    """The streams that have written to some tensors. Autograd runs each node, hooks included, on
    the stream of its forward pass, and FSDP has streams of its own."""

    def __init__(self) -> None:
        self._streams: dict[Any, torch.device] = {}

    def note(self, written: Tensor) -> None:
        if (stream := current_stream(written.device)) is not None:
            self._streams[stream] = written.device

    def join(self) -> None:
        """What the current stream gets from now on comes after their writes."""
        for stream, device in self._streams.items():
            if stream != (current := current_stream(device)):
                current.wait_stream(stream)

    def clear(self) -> None:
        self._streams.clear()
