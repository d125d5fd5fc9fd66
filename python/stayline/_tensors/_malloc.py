"""Keeps glibc from giving a training step's memory back to the kernel after each step.

It trims the top of its heap once that is free. Under PyTorch's DDP the gradients lie there and keep
it. Here they go into buckets at once, so each forward pass would fault its activations in again.
"""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 512 << 20
# Setting either threshold stops glibc from raising this one by itself, which it does up to here.
_LARGEST_ON_HEAP = 32 << 20


def keep_freed_memory() -> None:
    """Unless the user has tuned the allocator."""
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_"}
    if tuned.isdisjoint(os.environ) and "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
