"""Checks that each C++ layer includes only what its stayline_layer declares.

A header may include the layers in USES, and what those use. A source may also include the layers
in PRIVATE. A file belongs to the layer that has a source of its name, or else one in its folder.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOTS = [Path("src"), Path("wrappers"), Path("lighthouse"), Path("cli")]


@dataclass
class Layer:
    sources: list[Path]
    uses: list[str]
    private: list[str]


def read_layers() -> dict[str, Layer]:
    layers = {}
    for root in ROOTS:
        text = (root / "CMakeLists.txt").read_text()
        for name, rest in re.findall(r"^stayline_layer\((\w+)([^)]*)\)", text, re.MULTILINE):
            parts = dict(
                re.findall(r"\b(SOURCES|USES|PRIVATE)\b(.*?)(?=USES|PRIVATE|\Z)", rest, re.DOTALL)
            )
            layers[name] = Layer(
                [root / source for source in parts["SOURCES"].split()],
                re.findall(r"stayline_(\w+)", parts.get("USES", "")),
                re.findall(r"stayline_(\w+)", parts.get("PRIVATE", "")),
            )
    return layers


LAYERS = read_layers()


def layer_of(file: Path) -> str | None:
    """None for the public headers, and for programs, which may use any layer that they link."""
    if file.name == "main.cc" or "child" in file.parts:
        return None
    by_name = {s.with_suffix(""): name for name, layer in LAYERS.items() for s in layer.sources}
    by_folder = {source.parent: name for source, name in by_name.items()}
    owners = (by_name.get(file.with_suffix("")), *map(by_folder.get, file.parents))
    return next(filter(None, owners), None)


def closure(names: list[str]) -> Iterator[str]:
    for name in names:
        yield name
        yield from closure(LAYERS[name].uses if name in LAYERS else [])


def violations() -> Iterator[str]:
    for file in sorted(f for root in ROOTS for kind in ("*.h", "*.cc") for f in root.rglob(kind)):
        if (name := layer_of(file)) is None:
            continue
        allowed = set(closure([name, *(LAYERS[name].private if file.suffix == ".cc" else [])]))
        for include in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            path = next((p for p in (Path("src", include), Path(include)) if p.exists()), None)
            other = layer_of(path) if path else None
            if generated := re.match(r"stayline/wire/(\w+)", include):
                other = None if generated[1] == "version" else f"{generated[1]}_proto"
            if other is not None and other not in allowed:
                yield f"{file} includes {include}, but the layer {name} does not declare {other}"


if __name__ == "__main__":
    sys.exit("\n".join(violations()) or None)
