"""The version is written once, in CMakeLists.txt. All else has to agree with it."""

import re
import subprocess
from pathlib import Path

import pytest

import stayline
from support import PROGRAMS

ROOT = Path(__file__).parents[2]


def test_the_package_has_the_project_s_version():
    assert (
        f"project(stayline VERSION {stayline.__version__} " in (ROOT / "CMakeLists.txt").read_text()
    )


@pytest.mark.parametrize("program", ["stayline", "stayline-lighthouse"])
def test_the_programs_have_it(program):
    output = subprocess.check_output([PROGRAMS / program, "--version"], text=True, timeout=60)
    assert stayline.__version__ in output.split()


def test_the_changelog_begins_with_it():
    headings = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == stayline.__version__
