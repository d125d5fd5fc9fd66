"""Passing handles around through one of PyTorch's stores."""

import time

import torch.distributed as dist

from stayline import _core
from stayline.errors import DeadlineError

_LONGEST_PAUSE = 0.05


def connect(
    group: _core.Group, store: dist.Store, name: str, rank: int, size: int, timeout: float
) -> None:
    keys = [f"stayline/{peer}" for peer in range(size)]
    store.set(keys[rank], group.handle())
    try:
        _await_keys(store, keys, name, timeout)
        group.configure(name, [handle.decode() for handle in store.multi_get(keys)], timeout)
    finally:
        # The store may outlive the group, and serve another of the same name.
        store.delete_key(keys[rank])
    if error := group.submit(_core.Operation(_core.Kind.barrier)).wait():
        raise error


def _await_keys(store: dist.Store, keys: list[str], name: str, timeout: float) -> None:
    """The store's own wait would ignore Ctrl-C, and not say who is missing."""
    begun = time.monotonic()
    while not store.check(keys):
        waited = time.monotonic() - begun
        if waited > timeout:
            missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
            raise DeadlineError(f"ranks {missing} did not join {name} within {timeout:g} s")
        time.sleep(min(waited / 4, _LONGEST_PAUSE))
