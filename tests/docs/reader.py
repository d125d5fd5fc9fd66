"""Follows a page as its reader would: saves its files, runs its commands, and compares the output.

Each block that is not `text` says what to do with it in a mark, an HTML comment on the line
above:

    run[: STATUS]     run a sh block or a Python program, which must exit with that status, or 0
    start             the same in the background, as in a terminal of its own
    output[: REGEX]   each line of this text is in the output; a number or a hash stands for any
                      other, and ... for anything. REGEX picks the parts that never vary
    interrupt[: REGEX]  press Ctrl-C on what was started, and then as output
    file: NAME        save the block
    edit: NAME        apply this diff, whose hunks are parted by @@ and have no line numbers
    in: CONTEXT SLOT  a fragment, for the line `# <SLOT>` or `// <SLOT>` of that file in contexts/,
                      which is run (Python) or compiled (C++) after the page's last fragment for it
    from: PATH        an excerpt of that file, in the page's folder or else the repository
    not run: REASON   check only its syntax, its names and its flags

The folder starts with the files in given/, and a link to the examples.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import static_checks
from blocks import Block
from processes import Process
from support import PATIENCE, PROGRAMS, ROOT

HERE = Path(__file__).parent
_VARYING = re.compile(r"(\.\.\.|\s+|\b[0-9a-f]{8,}\b|\d+(?:[.,]\d+)*)")
_TALKS_TO_A_JOB = re.compile(r"stayline (drain|kill|scale|status)")


class Reader:
    def __init__(self, home: Path) -> None:
        self._folder = home / "page"
        shutil.copytree(HERE / "given", self._folder)
        (self._folder / "examples").symlink_to(ROOT / "examples")
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("STAYLINE_", "TORCHFT_", "PYTEST_"))
        } | {
            "PATH": f"{PROGRAMS}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(home / "state"),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
        }
        self._last: Process | None = None
        self._started: Process | None = None
        self._contexts: dict[str, str] = {}
        self._fragments_left: Counter[str] = Counter()

    def follow(self, blocks: list[Block]) -> None:
        self._fragments_left.update(b.argument.split()[0] for b in blocks if b.mark == "in")
        actions = {
            "": self._unmarked,
            "run": self._run,
            "start": self._start,
            "output": self._output,
            "interrupt": self._interrupt,
            "file": self._file,
            "edit": self._edit,
            "in": self._fragment,
            "from": self._excerpt,
            "not run": self._not_run,
        }
        try:
            for block in blocks:
                try:
                    assert block.mark in actions, f"there is no mark {block.mark!r}"
                    actions[block.mark](block)
                except Exception as error:
                    raise AssertionError(
                        f"{block.place}: {type(error).__name__}: {error}"
                    ) from None
        finally:
            if self._started:
                self._started.kill()

    def _unmarked(self, block: Block) -> None:
        assert block.language == "text", "code needs a mark; tests/docs/reader.py lists them"

    def _not_run(self, block: Block) -> None:
        assert block.argument, "say why it is not run"
        static_checks.check(block)

    def _file(self, block: Block) -> None:
        (self._folder / block.argument).write_text(block.text)

    def _edit(self, block: Block) -> None:
        path = self._folder / block.argument
        for hunk in re.split(r"(?m)^@@.*\n", block.text):
            lines = [line or " " for line in hunk.splitlines()]
            old, new = ("".join(f"{s[1:]}\n" for s in lines if s[0] != drop) for drop in "+-")
            text = "\n" + path.read_text()
            assert text.count("\n" + old) == 1, f"{path.name} should have this once:\n{old}"
            path.write_text(text.replace("\n" + old, "\n" + new)[1:])

    def _excerpt(self, block: Block) -> None:
        own = self._folder / block.argument
        source = (own if own.exists() else ROOT / block.argument).read_text()
        rest = map(str.strip, source.splitlines())
        for line in map(str.strip, block.text.splitlines()):
            assert line in ("", "...") or line in rest, f"{block.argument} lacks: {line}"

    def _fragment(self, block: Block) -> None:
        name, slot = block.argument.split()
        text = self._contexts.get(name) or (HERE / "contexts" / name).read_text()
        self._contexts[name], count = re.subn(
            rf"(?m)^( *)(?:#|//) <{slot}>\n", lambda at: textwrap.indent(block.text, at[1]), text
        )
        assert count == 1, f"{name} has no free slot {slot}"
        self._fragments_left[name] -= 1
        if not self._fragments_left[name]:
            # Under its own name it might hide a package, such as lightning.
            path = self._folder / f"context_{name}"
            path.write_text(self._contexts[name])
            compiling = f"g++ -std=c++20 -fsyntax-only -I '{ROOT}/src/include' {path.name}"
            self._require(path if path.suffix == ".py" else compiling)

    def _run(self, block: Block) -> None:
        if block.language == "python":
            (program := self._folder / "block.py").write_text(block.text)
            self._require(program, int(block.argument or 0))
        elif _TALKS_TO_A_JOB.search(block.text):
            self._until(lambda: self._tell_job(block.text))
        else:
            self._require(block.text, int(block.argument or 0))

    def _require(self, what: str | Path, status: int = 0) -> None:
        self._last = Process(what, self._folder, self._environment)
        assert (got := self._last.wait()) == status, f"status {got}:\n{self._last.output}"

    def _tell_job(self, command: str) -> str:
        """The default port may be another test's. A reader sees that all replicas are up first."""
        assert self._started, "start a job first"
        if not (address := self._started.lighthouse()):
            return "no replica has started"
        environment = self._environment | {"STAYLINE_LIGHTHOUSE": address}
        count = re.search(r"starting (\d+) replica", self._started.output)
        if not count or _replicas_up(environment) < int(count[1]):
            return f"not all replicas train:\n{self._started.output[-20000:]}"
        self._last = Process(command, self._folder, environment)
        return f"it failed: {self._last.output}" if self._last.wait() else ""

    def _start(self, block: Block) -> None:
        assert not self._started, "interrupt the last one first"
        self._last = self._started = Process(block.text, self._folder, self._environment)

    def _interrupt(self, block: Block) -> None:
        self._started.interrupt()
        self._started.wait()
        self._last, self._started = self._started, None
        self._output(block)

    def _output(self, block: Block) -> None:
        lines = [part[0] for part in re.finditer(block.argument or r"\S.*", block.text)]
        assert lines, "there is no line to look for"

        def missing() -> str:
            output = "".join(process.output for process in {self._last, self._started} if process)
            absent = [line for line in lines if not re.search(_pattern(line), output)]
            return f"the output lacks {absent}:\n{output[-20000:]}" if absent else ""

        self._until(missing)

    def _until(self, complaint: Callable[[], str]) -> None:
        """Tries again for as long as what was started still runs."""
        deadline = time.monotonic() + 2 * PATIENCE
        while True:
            may_change = self._started and self._started.is_running and time.monotonic() < deadline
            if not (text := complaint()):
                return
            assert may_change, text
            time.sleep(0.1)


def _replicas_up(environment: dict[str, str]) -> int:
    command = [PROGRAMS / "stayline", "status", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, timeout=PATIENCE)
    jobs = json.loads(done.stdout)["jobs"] if done.returncode == 0 else []
    replicas = [replica for job in jobs for replica in job["replicas"]]
    return sum(r["state"] == "training" and bool(r["step"]) and not r["healing"] for r in replicas)


def _pattern(line: str) -> str:
    def loosely(part: str) -> str:
        return ".*" if part == "..." else r"\s+" if part.isspace() else r"[0-9a-f.,]+"

    parts = _VARYING.split(line.strip())
    return "".join(loosely(p) if index % 2 else re.escape(p) for index, p in enumerate(parts))
