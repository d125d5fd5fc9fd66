"""Ranks in processes, in the default group of the stayline backend."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from support import DEVICE, PATIENCE, preload


class Ranks:
    def __init__(self, size):
        self._size = size
        self._processes = []

    def run(self, function, *arguments):
        """Returns what function(rank, *arguments) gives on each."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results, pending = {}, list(self._pipes)
        try:
            while pending:
                ready = multiprocessing.connection.wait(pending, PATIENCE)
                assert ready, "a rank hangs"
                succeeded, results[ready[0]] = ready[0].recv()
                assert succeeded, results[ready[0]]
                pending.remove(ready[0])
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes = []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        preload()
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._pipes, theirs = zip(*(context.Pipe() for _ in range(self._size)), strict=True)
        shared = self._store.port, self._size, dict(os.environ)
        self._processes = [
            context.Process(target=_serve, args=(pipe, rank, *shared))
            for rank, pipe in enumerate(theirs)
        ]
        for process, pipe in zip(self._processes, theirs, strict=True):
            process.start()
            pipe.close()


def in_a_process(function, *arguments):
    ranks = Ranks(1)
    try:
        return ranks.run(function, *arguments)[0]
    finally:
        ranks.close()


def _serve(pipe, rank, port, size, environment):
    os.environ.clear()  # The fork server has that of whichever test started it.
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.set_default_device(DEVICE if DEVICE.type == "cuda" else None)
    # NCCL lets ranks share a GPU if they seem to be on different machines.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_RAS_ENABLE="0", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    store = dist.TCPStore("127.0.0.1", port)
    timeout = timedelta(seconds=PATIENCE)
    dist.init_process_group("stayline", store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(rank, *arguments)))
        except BaseException:
            pipe.send((False, f"on rank {rank}: {traceback.format_exc()}"))


def on_ranks(function):
    """Makes a test of function(rank), which runs on each of the `ranks`."""

    def test(ranks):
        ranks.run(function)

    # It travels by name, and the test is about to take its place.
    function.__qualname__ = f"{function.__name__}.body"
    test.body = function
    return test
