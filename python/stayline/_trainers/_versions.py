"""Refuses a release of a trainer that lacks something which its adapter builds on."""

import inspect
from collections.abc import Mapping
from importlib import import_module

from stayline.errors import UnsupportedError


def require(package: str, tested: str, needs: Mapping[str, str]) -> None:
    """Each key of `needs` is a module under `package`, a colon and an attribute's path. Its value
    has the names of that function's first parameters. A property or a constant has none."""
    for where, wanted in needs.items():
        module, _, path = where.partition(":")
        try:
            thing = import_module(f"{package}.{module}".rstrip("."))
            for name in path.split("."):
                thing = getattr(thing, name)
        except (AttributeError, ImportError):
            change = "is gone"
        else:
            if not callable(thing) or not wanted:
                continue
            found = [name for name in inspect.signature(thing).parameters if name != "self"]
            if found[: len(wanted.split())] == wanted.split():
                continue
            change = f"takes ({', '.join(found)}), and not ({', '.join(wanted.split())})"
        name = package.partition(".")[0]
        raise UnsupportedError(
            f"Stayline cannot work with {name} {import_module(name).__version__}: it builds on "
            f"{path}, which {change}. Install {name}=={tested}.*, with which it was tested"
        )
