"""PyTorch's own DistributedTest on two ranks, with the stayline backend wherever it asks for Gloo.

A program, as the suite reads its settings on import. It takes unittest's arguments.
"""

import multiprocessing
import os
import tempfile
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="2", TEMP_DIR=tempfile.gettempdir())

import torch
import torch._dynamo
import torch.distributed as dist
from torch.testing._internal.distributed import distributed_test

import stayline  # noqa: F401

init_process_group, new_group = dist.init_process_group, dist.new_group


def init_with_ours(backend=None, **options):
    return init_process_group("stayline", **options)


def new_with_ours(*args, backend=None, **options):
    return new_group(*args[:2], backend="stayline", **options)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    test_get_backend = None  # It asks for Gloo's name.

    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group, dist.new_group = init_with_ours, new_with_ours
    unittest.main(defaultTest="Suite", verbosity=2)
