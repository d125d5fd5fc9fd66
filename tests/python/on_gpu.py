"""The part `python` of the GPU checks: runs the tests on CUDA tensors, or says why it cannot."""

import os
import sys
from pathlib import Path


def obstacle():
    try:
        import torch

        import stayline  # noqa: F401
    except ImportError as error:
        return f"Python {sys.version.split()[0]} cannot load PyTorch and this build: {error}"
    return None if torch.cuda.is_available() else "PyTorch finds no GPU"


if __name__ == "__main__":
    if reason := obstacle():
        print(f"Skipped\n{reason}")
        sys.exit()
    import pytest

    os.environ["STAYLINE_TEST_DEVICE"] = "cuda"
    names = "backend", "frameworks", "keeping", "training", "state"
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in names]
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "not lightning", *files]))
