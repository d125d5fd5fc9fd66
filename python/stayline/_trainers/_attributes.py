"""The state of a trainer's callbacks, of which most keep some that no state_dict has."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from stayline._state._attributes import storage_of
from stayline._state._scopes import Scopes
from stayline._state._unlisted import Attributes


def attributes_of(
    owners: Mapping[str, object], model: nn.Module, is_left_out: Callable[[Any, str], bool]
) -> Attributes:
    """Those that are data heal as a module's do. `is_left_out` gets an owner and a name."""
    scopes = Scopes({storage_of(parameter) for parameter in model.parameters()})
    for name, owner in owners.items():
        scopes.add_updater(name, owner)
    return Attributes(scopes.found, lambda scope, key: is_left_out(owners.get(scope.name), key))


def modules_of(owners: Mapping[str, object], model: nn.Module) -> dict[str, nn.Module]:
    """Those that they hold beside `model`, such as an average of its weights or a metric."""
    known = set(model.modules())
    return {
        f"{name}.{key}": value
        for name, owner in owners.items()
        for key, value in vars(owner).items()
        if isinstance(value, nn.Module) and value not in known
    }


def numbered(things: list[Any]) -> dict[str, Any]:
    """Under names that are the same on all replicas."""
    kinds = [type(thing).__name__ for thing in things]
    names = (kind + f" {kinds[:i].count(kind) or ''}".rstrip() for i, kind in enumerate(kinds))
    return dict(zip(names, things, strict=True))
