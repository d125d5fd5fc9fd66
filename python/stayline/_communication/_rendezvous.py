"""Passing handles around through one of PyTorch's stores.

The store may have outlived an earlier group of the same name, as when torchrun restarts its
workers. So beside its handle each rank publishes a digest of all the entries that it has read, and
goes on once all have the same. An entry from before cannot have covered this rank's fresh nonce.
"""

import hashlib
import json
import secrets
import time

import torch.distributed as dist

from stayline import _core
from stayline.errors import DeadlineError

_LONGEST_PAUSE = 0.05


def connect(
    group: _core.Group, store: dist.Store, name: str, rank: int, size: int, timeout: float
) -> None:
    keys = [f"stayline/{peer}" for peer in range(size)]
    own, published = [group.handle(), secrets.token_hex(8)], ""
    store.set(keys[rank], json.dumps([*own, published]))
    begun, agreeing = time.monotonic(), set[int]()
    # The store's own wait would ignore Ctrl-C, and not say who is missing.
    while True:
        if store.check(keys):
            entries = [json.loads(entry) for entry in store.multi_get(keys)]
            digest = hashlib.sha256(json.dumps([e[:2] for e in entries]).encode()).hexdigest()
            if digest != published:
                store.set(keys[rank], json.dumps([*own, published := digest]))
            agreeing = {rank} | {peer for peer, entry in enumerate(entries) if entry[2] == digest}
            if len(agreeing) == size:
                return group.configure(name, [entry[0] for entry in entries], timeout)
        if (waited := time.monotonic() - begun) > timeout:
            present = agreeing or {peer for peer, key in enumerate(keys) if store.check([key])}
            missing = sorted(set(range(size)) - present)
            raise DeadlineError(f"ranks {missing} did not join {name} within {timeout:g} s")
        time.sleep(min(waited / 4, _LONGEST_PAUSE))
