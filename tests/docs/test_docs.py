"""The code in README.md and the manual works. reader.py says how a page marks its blocks."""

import pytest

from blocks import blocks_of
from reader import Reader
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "page", [*filter(blocks_of, PAGES)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_a_reader_can_follow(page, tmp_path):
    Reader(tmp_path).follow(blocks_of(page))


def fenced(mark, language, text):
    return f"<!-- {mark} -->\n```{language}\n{text}\n```\n"


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```sh\ntrue\n```\n", "needs a mark"),
        (fenced("rnu", "sh", "true"), "no mark"),
        (fenced("run", "sh", "false\ntrue"), "status 1"),
        (fenced("run", "python", "import stayline\nstayline.Manger()"), "Manger"),
        (fenced("run", "sh", "echo step 1") + fenced("output", "text", "epoch 1"), "lacks"),
        (fenced("start", "sh", "echo step 1") + fenced("output", "text", "epoch 1"), "lacks"),
        (fenced("run", "sh", "stayline kill replica-0"), "start a job first"),
        (fenced("edit: train.py", "diff", "-import jax"), "should have this once"),
        (fenced("from: train.py", "python", "import jax"), "lacks"),
        (fenced("in: training.py program", "python", "network.forwards()"), "forwards"),
        (fenced("not run: why", "sh", "stayline run --replica 2 -- train"), "has no replica"),
        (fenced("not run: why", "sh", "stayline rnu"), "no command"),
        (fenced("not run: why", "python", "stayline.Manger()"), "no stayline.Manger"),
    ],
    ids=lambda value: "" if "```" in value else value,
)
def test_a_mistake_in_a_page_is_found(markdown, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(markdown)
    with pytest.raises(AssertionError, match=f"(?s)page.md:.*{complaint}"):
        Reader(tmp_path).follow(blocks_of(page))
