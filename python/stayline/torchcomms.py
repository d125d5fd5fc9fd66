"""torchft's name for a group over torchcomms."""

from typing import Any

from stayline.errors import UnsupportedError
from stayline.process_group import ProcessGroupWrapper

__all__ = ["ProcessGroupTorchComms"]


class ProcessGroupTorchComms(ProcessGroupWrapper):
    """Can be imported, and not made."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError("Stayline does not run over torchcomms; use ProcessGroupNCCL")
