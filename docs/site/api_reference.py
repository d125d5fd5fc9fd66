"""A MkDocs hook that generates the API reference from the source.

The two reference pages ask for it in HTML comments, which a reader of plain Markdown does not see:
`<!-- api: NAME... -->` becomes mkdocstrings' entries for those names of the Python package, and
`<!-- doxygen -->` a link to what Doxygen makes of the C++ headers. `NAME:MEMBER,MEMBER` shows only
those members of a class, where the rest are for the package itself.
"""

import logging
import re
import subprocess
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig

ROOT = Path(__file__).resolve().parents[2]
_API = re.compile(r"^<!-- api: (.*?) -->$", re.MULTILINE | re.DOTALL)
_DOXYGEN = '<a class="md-button" href="../cpp/annotated.html">Open the generated reference</a>'
_log = logging.getLogger("mkdocs.hooks")


def _entry(text: str) -> str:
    name, chooses, members = text.partition(":")
    options = f"    options: {{members: [{members}], inherited_members: true}}\n"
    return f"\n::: stayline.{name}\n{options if chooses else ''}"


def on_page_markdown(markdown: str, **_: object) -> str:
    if listed := " ".join(_API.findall(markdown)):
        package = griffe.load("stayline", search_paths=[ROOT / "python"], allow_inspection=False)
        if missing := set(package.exports) - set(re.findall(r"\w+", listed)):
            _log.warning("add %s to reference/python-api.md", ", ".join(sorted(missing)))
    markdown = _API.sub(lambda names: "".join(map(_entry, names[1].split())), markdown)
    return re.sub(r"(?m)^<!-- doxygen -->$", _DOXYGEN, markdown)


def on_post_build(config: MkDocsConfig) -> None:
    settings = f'@INCLUDE = docs/site/Doxyfile\nHTML_OUTPUT = "{config.site_dir}/cpp"\n'
    subprocess.run(["doxygen", "-"], input=settings, text=True, cwd=ROOT, check=True)
