"""What `stayline doctor` says of Python and its packages. tests/operations has its other checks."""

import os
import re
import subprocess
import sys

import pytest
import torch

import stayline
from support import PATIENCE, PROGRAMS

THIS_RELEASE = f"__version__ = {stayline.__version__!r}"


@pytest.fixture
def doctor(tmp_path):
    """Runs it with packages that have only the given source, in front of the real ones."""

    def run(*flags, variables=(), **packages):
        for name, source in packages.items():
            (tmp_path / "packages" / name).mkdir(parents=True, exist_ok=True)
            (tmp_path / "packages" / name / "__init__.py").write_text(source)
        path = f"{tmp_path / 'packages'}:{os.environ.get('PYTHONPATH', '')}"
        ours = {"STAYLINE_PYTHON": sys.executable, "PYTHONPATH": path}
        done = subprocess.run(
            [PROGRAMS / "stayline", "doctor", *flags],
            env=os.environ | ours | dict(variables),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE * 3,
        )
        assert done.stderr == ""
        return done.returncode, re.sub(" +", " ", done.stdout)

    return run


def test_it_imports_what_a_replica_would(doctor, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('the current folder is no library')")
    code, output = doctor(lightning="print('noise'); __version__ = '0.1'", transformers="1 / 0")
    assert code == 0, output
    assert f"ok PyTorch {torch.__version__}\n" in output
    assert f"ok package stayline {stayline.__version__}, in " in output
    assert re.search(r"ok accelerate \d", output)
    assert "warning transformers ZeroDivisionError" in output
    assert "pip install --upgrade transformers" in output
    assert "warning lightning ModuleNotFoundError" in output
    assert "noise" not in output


def test_a_trainer_of_another_release_and_an_nccl_that_cannot_load(doctor):
    code, output = doctor(
        variables={"STAYLINE_BACKEND": "nccl", "CUDA_VISIBLE_DEVICES": ""},
        accelerate="__version__ = '0.1'",
        lightning="1 / 0",
        pytorch_lightning="1 / 0",
        transformers="1 / 0",
    )
    assert code == 1
    assert re.search("warning accelerate .*accelerate 0.1: .* Install accelerate==", output)
    assert "PROBLEM NCCL NCCL cannot be used" in output


@pytest.mark.parametrize(
    ("packages", "finding", "fix"),
    [
        (
            {"torch": "__version__ = '2.9.1+cu128'"},
            "PyTorch 2.9.1+cu128, and",
            "--upgrade 'torch>=",
        ),
        ({"numpy": "__version__ = '1.3'"}, "NumPy 1.3, and Stayline needs", "--upgrade 'numpy>="),
        (
            {"torch": "raise OSError('no\\nlibc10.so')"},
            "OSError: no libc10.so",
            "--force-reinstall",
        ),
        (
            {"torch": "import os; os.abort()"},
            "Python the check was killed by SIGABRT",
            "faulthandler",
        ),
        ({"stayline": "import stayline._core"}, "package it cannot be imported", "wheel of this"),
        ({"stayline": "__version__ = '0.0.1'"}, "but this command is of", "wheel of this release"),
    ],
)
def test_a_package_that_is_old_or_broken(doctor, packages, finding, fix):
    sound = dict.fromkeys(("numpy", "torch"), "__version__ = '99.0'") | {"stayline": THIS_RELEASE}
    code, output = doctor(**sound | packages)
    assert code == 1
    assert re.search(f"PROBLEM .*{re.escape(finding)}.*\n.*{fix}", output), output
    assert " GPUs " in output  # The other checks go on.


def test_an_import_that_hangs(doctor):
    code, output = doctor("--timeout", "1s", numpy="import time; time.sleep(1000)")
    assert code == 1
    assert "PROBLEM Python the check did not end within 1s" in output


def test_a_python_with_no_packages_or_none_at_all(doctor, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    bare = {"STAYLINE_PYTHON": str(tmp_path / "bare/bin/python")}
    code, output = doctor(variables=bare | {"PYTHONPATH": ""})
    assert code == 0
    assert re.search("warning Python .*has no package stayline\n.*install its wheel", output)

    code, output = doctor(variables=bare, stayline=THIS_RELEASE)
    assert code == 1
    assert "PROBLEM PyTorch it is not installed" in output

    code, output = doctor(variables={"STAYLINE_PYTHON": "", "PATH": "/nowhere"})
    assert code == 0
    assert "note Python cannot run python3" in output

    code, output = doctor(variables={"STAYLINE_PYTHON": "/nowhere/python"})
    assert code == 1
    assert "PROBLEM Python cannot run /nowhere/python" in output
