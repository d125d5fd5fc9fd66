"""Finds the fenced blocks of a page, each with the mark that stands above it."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

_BLOCK = re.compile(
    r"^(?: *<!-- (?P<mark>[a-z ]+)(?:: (?P<argument>[^\n]*?))? -->\n)?"
    r"(?P<indent> *)```(?P<language>\S*)\n(?P<text>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    mark: str
    argument: str


def blocks_of(page: Path) -> list[Block]:
    markdown = page.read_text()
    return [
        Block(
            place=f"{page}:{len(markdown[: found.start('text')].splitlines())}",
            language=found["language"],
            text=textwrap.dedent(found["text"]),
            mark=found["mark"] or "",
            argument=found["argument"] or "",
        )
        for found in _BLOCK.finditer(markdown)
    ]
