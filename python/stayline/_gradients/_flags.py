"""Small numbers that ride at the end of a round's last bucket, and so cost no collective.

A bucket is averaged, but of these the greatest is wanted. So each, which is 0, 1 or 2, travels as
two elements that say whether it is above 0 and above 1. An average of those is zero or it is not.
"""

import numpy as np
from torch import Tensor

_THRESHOLDS = np.array([[0], [1]], dtype=np.uint8)


def room_for(count: int) -> int:
    return len(_THRESHOLDS) * count


class Flags:
    """The last `room_for(count)` elements of a host tensor, and of that which gets its average."""

    def __init__(self, count: int, sent: Tensor, received: Tensor) -> None:
        self.sent, self.received = sent, received
        self._own, self._all = (
            tensor[-room_for(count) :].numpy().reshape(-1, count) for tensor in (sent, received)
        )

    def write(self, own: bytearray) -> None:
        np.greater(np.frombuffer(own, dtype=np.uint8), _THRESHOLDS, out=self._own)

    def greatest(self) -> bytes:
        """Over the members whose weight is not 0."""
        above = (self._all != 0).view(np.uint8)
        return bytes(above[0] + above[1])
