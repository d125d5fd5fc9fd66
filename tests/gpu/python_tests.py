"""Runs some files of tests/python on the device of the GPU checks: python_tests.py NAME..."""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    files = [str(Path(__file__).parents[1] / f"python/test_{name}.py") for name in sys.argv[1:]]
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "not lightning", *files]))
