import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_pytorch_s_distributed_tests_pass(tmp_path):
    suite = Path(__file__).with_name("distributed_suite.py")
    run = subprocess.run(
        [sys.executable, "-B", suite], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    ran, skipped = map(int, re.search(r"Ran (\d+) tests.*skipped=(\d+)", run.stderr, re.S).groups())
    assert ran - skipped >= 85
