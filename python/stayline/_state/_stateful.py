"""Reading and restoring the kinds of object that Manager.register takes."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from stayline._tensors import _dtensors


def check(name: str, thing: object) -> None:
    if isinstance(thing, DataLoader) and not hasattr(thing, "load_state_dict"):
        raise TypeError(f"{name} is PyTorch's DataLoader; use stayline.DataLoader, which heals")
    if not hasattr(thing, "load_state_dict") and not isinstance(
        thing, Tensor | torch.Generator | dict | list
    ):
        raise TypeError(
            f"{name} is a {type(thing).__qualname__}, which cannot be restored in place; give it "
            "state_dict and load_state_dict, or keep it in a dict and register that"
        )


def parts_of(thing: Any) -> Iterator[object]:
    if type(thing) in (dict, list):
        for item in thing.values() if isinstance(thing, dict) else thing:
            yield from parts_of(item)
    else:
        yield thing


def is_transparent(part: object) -> bool:
    """Its state is its own, and cannot be that of some optimizer of which we do not know."""
    if isinstance(part, nn.Module):
        return True
    return not hasattr(part, "load_state_dict") or type(part).__module__.startswith("torch.")


def loose_tensors(thing: object) -> list[Tensor]:
    """Those that lie in dicts and lists, other than parameters."""
    leaves = tree_leaves(thing) if isinstance(thing, dict | list) else []
    return [t for t in leaves if type(t) is Tensor and t.layout is torch.strided]


def state_of(thing: Any) -> Any:
    if hasattr(thing, "load_state_dict"):
        return thing.state_dict()
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    if type(thing) is dict:
        return {key: state_of(item) for key, item in thing.items()}
    if type(thing) is list:
        return [state_of(item) for item in thing]
    return thing


def restore(thing: Any, state: Any) -> None:
    _restore(thing, state, {})


def _restore(thing: Any, state: Any, filled: dict[int, Tensor]) -> object:
    """Returns `thing` if it could be changed in place, else what has to replace it. A tensor that
    stands in two places takes only the first of two values."""
    if hasattr(thing, "load_state_dict"):
        thing.load_state_dict(state)
    elif isinstance(thing, torch.Generator):
        thing.set_state(state)
    elif isinstance(thing, Tensor) and isinstance(state, Tensor) and _alike(thing, state):
        if filled.setdefault(id(thing), state) is not state:
            return state
        with torch.no_grad():
            thing.copy_(state)
    elif isinstance(thing, dict) and isinstance(state, dict):
        restored = {key: _restore(thing.get(key), item, filled) for key, item in state.items()}
        thing.clear()
        thing.update(restored)
    elif isinstance(thing, list) and isinstance(state, list):
        old = iter(thing)
        thing[:] = [_restore(next(old, None), item, filled) for item in state]
    else:
        return state
    return thing


def signature_of(thing: object) -> str:
    """What must be equal on two replicas for them to exchange this."""
    if isinstance(thing, nn.Module):
        return describe(thing.parameters())
    return describe([thing]) if isinstance(thing, Tensor) else ""


def describe(tensors: Iterable[Tensor]) -> str:
    listed = list(tensors)
    layouts: list[object] = [
        (t.dtype, t.shape, t.is_sparse or t.is_contiguous() or t.stride()) for t in listed
    ]
    layouts += [_dtensors.placements_of(t) for t in listed if _dtensors.is_dtensor(t)]
    digest = hashlib.sha256(repr(layouts).encode()).hexdigest()[:12]
    return f"{sum(t.numel() for t in listed)} elements in {len(listed)} tensors, layout {digest}"


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.layout) == (b.shape, b.dtype, b.layout)
