"""Replicas on threads, and a small problem to train on."""

import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import stayline

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(stayline._core.__file__).with_name("_bin")
DEVICE = torch.device(os.environ.get("STAYLINE_TEST_DEVICE", "cpu"))
PATIENCE = 120
# For a lighthouse: on a busy machine a healthy replica may pass for a frozen or a late one, and the
# others would then finish a short job without it. The first quorum waits a heartbeat timeout too.
UNHURRIED = ["--heartbeat_timeout_ms=8000", "--least_patience_ms=3600000"]


class Died(BaseException):
    pass


class Job:
    def __init__(self, lighthouse):
        self.options = {"lighthouse_addr": lighthouse, "job": uuid.uuid4().hex, "timeout": PATIENCE}
        self.environment = os.environ | {
            "STAYLINE_LIGHTHOUSE": lighthouse,
            "STAYLINE_JOB": self.options["job"],
        }
        self._managers = []
        self._closed = False

    def manager(self, pg=None, **options):
        # NCCL wants a process for each rank.
        pg = stayline.ProcessGroupGloo() if pg is None else pg
        self._managers.append(stayline.Manager(pg, **self.options | options))
        return self._managers[-1]

    def run(self, script, count=3, die_at=None, rejoin_at=None, group=lambda: None, **options):
        """Runs script(replica) on each, and returns the results of those that end. The last replica
        dies inside step `die_at`, and has a second life once the others reach `rejoin_at`."""
        plan = Plan(die_at, rejoin_at, count - 1)
        self._closed = False
        together = threading.Barrier(count, timeout=PATIENCE)

        def live(index, life):
            # Autograd has one thread for each GPU, on which the replicas would wait for each other.
            torch.autograd.set_multithreading_enabled(False)
            manager = self.manager(group(), replica_id=f"replica-{index}", **options)
            try:
                if life == 0:
                    together.wait()
                with manager:
                    return [script(Replica(manager, index, life, plan))]
            except Died:
                if rejoin_at is None:
                    return []
                plan.restart.wait()
                return [] if self._closed else live(index, life + 1)

        with ThreadPoolExecutor(count) as threads:
            futures = [threads.submit(live, index, 0) for index in range(count)]
            try:
                done, pending = wait(futures, PATIENCE, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                assert not pending, "a replica hangs"
            finally:
                self.close()
                plan.restart.set()
        results = [result for future in futures for result in future.result()]
        assert plan.died == (die_at is not None)
        return results

    def close(self):
        self._closed = True
        for manager in self._managers:
            manager.shutdown(wait=False)


class Plan:
    def __init__(self, die_at, rejoin_at, victim):
        self.die_at, self.rejoin_at, self.victim = die_at, rejoin_at, victim
        self.died = False
        self.restart = threading.Event()


class Replica:
    def __init__(self, manager, index, life, plan):
        self.manager, self.index, self.life, self._plan = manager, index, life, plan

    def model(self, *layers, **options):
        """In a second life it starts with other weights, which only healing can put right."""
        model = make_model(*layers, seed=self.life)
        return stayline.DistributedDataParallel(self.manager, model, **options)

    def may_die(self, number):
        if (self.index, self.life, number) == (self._plan.victim, 0, self._plan.die_at):
            self._plan.died = True
            raise Died

    def may_admit(self):
        """For between steps. Makes sure that the second life joins early enough to train."""
        if self.life == 0 and self.manager.state_dict()["step"] == self._plan.rejoin_at:
            self.restart_victim()
            self.manager.await_change(PATIENCE)

    def restart_victim(self):
        self._plan.restart.set()

    def steps(self, *args, **kwargs):
        for step in self.manager.steps(*args, **kwargs):
            yield step
            if step.committed:
                self.may_admit()


def make_model(*layers, seed=0):
    model = nn.Sequential(*layers or (nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))).double()
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5, generator=generator)
    return model.to(DEVICE)


def make_data(size):
    """Each sample is its index, five inputs and a target."""
    values = torch.randn(size, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return TensorDataset(torch.arange(size), values[:, :5], values[:, 5:])


def loss_of(model, batch):
    _, inputs, targets = batch
    like = next(model.parameters())
    return nn.functional.mse_loss(model(inputs.to(like)), targets.to(like))


def weights(model):
    whole = (
        t.full_tensor() if hasattr(t, "full_tensor") else t for t in model.state_dict().values()
    )
    return torch.cat([t.detach().flatten().double().cpu() for t in whole])


def flip_a_bit(tensor):
    """The highest of the last element's fraction, behind autograd's back."""
    tensor.data.view(-1).view(torch.int64)[-1] ^= 1 << 51


def assert_identical(tensors):
    assert len(tensors) > 1
    for tensor in tensors[1:]:
        assert torch.equal(tensor, tensors[0])


def assert_near(found, expected, within=1e-12):
    torch.testing.assert_close(found, expected, rtol=0, atol=within)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def after_each_sync(manager, action):
    """Under LocalSGD and DiLoCo the next step starts right after a vote, so the program's own code
    never runs between two steps. `action` does."""
    vote = manager._loop.vote

    def vote_and_act():
        if committed := vote():
            action()
        return committed

    manager._loop.vote = vote_and_act


def preload(*modules):
    """Processes of the context "forkserver" have imported these too from now on."""
    wanted = ["pytest", "stayline", "torch._dynamo", *modules]
    server = multiprocessing.forkserver._forkserver
    if not set(wanted) <= set(server._preload_modules):
        # It would wait for any orphan of an earlier test.
        if server._forkserver_pid is not None:
            os.kill(server._forkserver_pid, signal.SIGKILL)
        server._stop()
        server.set_forkserver_preload(wanted)
        # The server ignores this process's path.
        paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(Path(__file__).parent)]
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))


def python(source, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source), *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )
