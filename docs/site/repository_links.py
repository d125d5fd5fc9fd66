"""A MkDocs hook that makes links to the repository's files work on the site too.

Pages link to examples, headers and CHANGELOG.md by relative paths, which is right for a reader of
plain Markdown. Each such file gets a page under source/, and the links are pointed there. A link to
a file that does not exist is left as it is, for MkDocs to report.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
_LINK = re.compile(r"(?<=\]\()([^\s():#]+)(#[^\s()]*)?(?=\))")
_LANGUAGES = {".cc": "cpp", ".h": "cpp", ".py": "python", ".sbatch": "sh", ".service": "ini"}
_origins: dict[str, Path] = {}


def _is_outside(path: Path) -> bool:
    return path.exists() and path.is_relative_to(ROOT) and not path.is_relative_to(DOCS)


def _uri(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    # Servers hide names that begin with a dot.
    name = f"source/{path.relative_to(ROOT)}".replace("/.", "/_")
    return name if path.suffix == ".md" else f"{name}.md"


def _markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    head = f"---\nsearch:\n  exclude: true\nhide: [toc]\n---\n# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        return head + "".join(
            f"- [`{entry.name}`]({path.name}/{entry.name})\n"
            for entry in sorted(path.iterdir())
            if entry.name != "__pycache__"
        )
    language = _LANGUAGES.get(path.suffix, path.suffix[1:] or "sh")
    return f"{head}``````{language}\n{path.read_text()}``````\n"


def _targets(origin: Path, markdown: str) -> Iterator[Path]:
    for link in _LINK.finditer(markdown):
        if _is_outside(target := (origin.parent / link[1]).resolve()):
            yield target


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _origins.clear()
    pending = [(DOCS / page.src_uri, page.content_string) for page in files.documentation_pages()]
    while pending:
        for target in _targets(*pending.pop()):
            if (uri := _uri(target)) not in _origins:
                _origins[uri] = target
                content, level = _markdown(target), InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, uri, content=content, inclusion=level))
                pending.append((target, content))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    origin = _origins.get(uri, DOCS / uri)

    def redirect(link: re.Match[str]) -> str:
        target = (origin.parent / link[1]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            return link[0]
        return os.path.relpath(_uri(target), Path(uri).parent) + (link[2] or "")

    return _LINK.sub(redirect, markdown)
