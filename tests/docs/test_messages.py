"""The messages that the manual quotes are still in the source, so that a search for one finds it.

A page quotes messages as code, in the first column of a table that is headed "message". There `...`
stands for a part that varies.
"""

import ast
import functools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TABLE = re.compile(r"(?m)^\| message \|.*\n\|[-| ]+\n((?:\|.*\n)+)")
# C++ has the names of variables as constants, outside the message's literal.
GAP = re.compile(r"\.\.\.|STAYLINE_[A-Z_]+")
CPP_TOKEN = re.compile(r"""//.*|'(?:[^'\\\n]|\\.)'|((?:"(?:[^"\\\n]|\\.)*"[\s,]*)+)""")
CPP_LITERAL = re.compile(r'"((?:[^"\\]|\\.)*)"')


def quotes_in(markdown):
    cells = [row.split("|")[1] for rows in TABLE.findall(markdown) for row in rows.splitlines()]
    return [quote for cell in cells for quote in re.findall(r"`([^`]+)`", cell)]


def python_strings(source):
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    ]


def cpp_strings(source):
    """Literals that follow each other are joined, as the compiler or StrCat joins them."""
    return ["".join(CPP_LITERAL.findall(run)) for run in CPP_TOKEN.findall(source) if run]


@functools.cache
def strings_of_each_file():
    readers = {".py": python_strings, ".cc": cpp_strings, ".h": cpp_strings}
    return [
        "\n".join(readers[path.suffix](path.read_text()))
        for folder in ("cli", "lighthouse", "python", "src")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in readers
    ]


def is_in_source(quote):
    parts = [part.strip() for part in GAP.split(quote)]
    return any(all(part in strings for part in parts) for strings in strings_of_each_file())


@pytest.mark.parametrize("page", ["troubleshooting.md", "guides/security.md"])
def test_quoted_messages_are_in_the_source(page):
    quotes = quotes_in((ROOT / "docs" / page).read_text())
    assert quotes
    stale = [quote for quote in quotes if not is_in_source(quote)]
    assert not stale, f"docs/{page} quotes messages that have changed or gone"


def test_a_stale_message_is_found():
    table = "| message | cause |\n| --- | --- |\n| `the lighthouse ... is on fire` | `no quote` |\n"
    assert [is_in_source(quote) for quote in quotes_in(table)] == [False]


def test_comments_and_docstrings_are_not_messages():
    assert cpp_strings('// "old"\nError("new " "words", name, "end");') == ["new words", "end"]
    assert python_strings('"""old"""\nraise ValueError(f"new {name}")') == ["new "]
