"""The rest of torchft's public names, and programs that import it under --as_torchft."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.futures import Future

import stayline
from ranks import on_ranks
from stayline import collectives, coordination, futures, process_group
from stayline.parameter_server import ParameterServer
from support import PATIENCE, PROGRAMS, UNHURRIED, assert_near

LONG, BRIEF = timedelta(seconds=PATIENCE), timedelta(milliseconds=10)


@pytest.mark.parametrize(("bind", "token"), [("[::]:0", ""), ("0.0.0.0:0", "a token" * 4)])
def test_a_lighthouse_in_the_program_forms_quorums(monkeypatch, bind, token):
    monkeypatch.setenv("STAYLINE_TOKEN", token)
    server = coordination.LighthouseServer(bind, min_replicas=2, join_timeout_ms=100)
    client = coordination.LighthouseClient(server.address(), LONG)

    def join(name):
        return client.quorum(name, LONG, step=7, data={"from": name})

    with ThreadPoolExecutor(2) as threads:
        quorums = list(threads.map(join, "ab"))
    client.heartbeat("a")
    server.shutdown()
    assert quorums[0] == quorums[1]
    members = [(each.replica_id, each.step, each.data) for each in quorums[0].participants]
    assert members == [(name, 7, {"from": name}) for name in "ab"]
    with pytest.raises(stayline.StaylineError):
        client.heartbeat("a", BRIEF)


def test_a_client_with_a_list_passes_over_a_lighthouse_that_is_down():
    down, up = (coordination.LighthouseServer("127.0.0.1:0", min_replicas=1) for _ in range(2))
    client = coordination.LighthouseClient(f"{down.address()}, {up.address()}", LONG)
    down.shutdown()
    assert [each.replica_id for each in client.quorum("a", LONG).participants] == ["a"]
    up.shutdown()
    with pytest.raises(stayline.StaylineError, match="has not answered"):
        client.heartbeat("a", BRIEF)


def test_the_lighthouse_ends_with_its_owner():
    command = [PROGRAMS / "stayline-lighthouse", "--bind=127.0.0.1:0", "--until_stdin_closes"]
    ended = subprocess.run(command, input=b"", capture_output=True, timeout=PATIENCE)
    assert (ended.returncode, b"stopping" in ended.stderr) == (0, True)


def test_a_program_that_ignores_sigterm_can_stop_its_lighthouse():
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        server = coordination.LighthouseServer("127.0.0.1:0", min_replicas=1)
    finally:
        signal.signal(signal.SIGTERM, before)
    client = coordination.LighthouseClient(server.address(), LONG)
    client.heartbeat("a")
    server.shutdown()
    with pytest.raises(stayline.StaylineError):
        client.heartbeat("a", BRIEF)


def test_time_limits():
    with pytest.raises(TimeoutError):
        futures.future_wait(Future(), BRIEF)
    limited = futures.future_timeout(pending := Future(), LONG)
    pending.set_result(3)
    assert limited.wait() == 3
    pending = Future()
    with futures.context_timeout(lambda: pending.set_result("late"), BRIEF):
        assert futures.future_wait(pending, LONG) == "late"


def test_a_parameter_server_serves_each_client_apart():
    class Doubler(ParameterServer):
        @classmethod
        def new_process_group(cls):
            return stayline.ProcessGroupGloo(LONG)

        def forward(self, session_id, pg):
            pg.recv([tensor := torch.empty(1)], 1).wait()
            pg.send([tensor * 2], 1).wait()

    server = Doubler(port=0)
    Doubler.new_session(server.address()).abort()
    group = Doubler.new_session(server.address())
    group.send([tensor := torch.tensor([4.0])], 0).wait()
    group.recv([tensor], 0).wait()
    server.shutdown()
    assert tensor.item() == 8


def test_a_parameter_server_is_not_sent_the_token_and_refuses_another(monkeypatch):
    class Idle(ParameterServer):
        @classmethod
        def new_process_group(cls):
            return stayline.ProcessGroupGloo(LONG)

        def forward(self, session_id, pg):
            pass

    server = Idle(port=0)  # With no token, and so on loopback.
    requests = []

    def send_with_the_token_gone(opener, request, **options):
        requests.append(request)
        monkeypatch.delenv("STAYLINE_TOKEN")
        return send(opener, request, **options)

    send = urllib.request.OpenerDirector.open
    monkeypatch.setattr(urllib.request.OpenerDirector, "open", send_with_the_token_gone)
    monkeypatch.setenv("STAYLINE_TOKEN", "the-client's-own")
    with pytest.raises(urllib.error.HTTPError, match="is not the server's") as refusal:
        Idle.new_session(server.address())
    refusal.value.close()
    server.shutdown()
    assert "the-client's-own" not in str([requests[0].header_items(), requests[0].data])


def test_wrappers_and_stubs():
    inner = stayline.ProcessGroupGloo()
    assert process_group.ProcessGroupWrapper(pg=inner).parent is inner
    fake = process_group.FakeProcessGroupWrapper(inner)
    fake.report_future_error(RuntimeError("as planned"))
    with pytest.raises(stayline.StaylineError, match="as planned"):
        fake.allreduce([torch.ones(1)], dist.ReduceOp.SUM).wait()
    for kind in (stayline.ProcessGroupXCCL, stayline.ProcessGroupBabyXCCL):
        with pytest.raises(stayline.UnsupportedError, match="Intel"):
            kind(timeout=LONG)


def test_torchft_s_timeouts(job, monkeypatch):
    monkeypatch.setenv("TORCHFT_TIMEOUT_SEC", " 700 ")
    assert job.manager()._timeout == timedelta(seconds=700)
    monkeypatch.setenv("TORCHFT_CONNECT_TIMEOUT_SEC", "soon")
    with pytest.raises(stayline.BadArgumentError, match="TORCHFT_CONNECT_TIMEOUT_SEC is 'soon'"):
        job.manager()


@on_ranks
def test_a_quantised_reduce_scatter(rank):
    inputs = [torch.linspace(0, 1, 20).view(5, 4) * (rank + 1), torch.ones(3)]
    output, _ = collectives.allocate_reduce_scatter_output(inputs, 3)
    collectives.reduce_scatter_quantized(output, inputs, dist.ReduceOp.SUM).wait()
    rows = torch.cat([torch.linspace(0, 6, 20), torch.zeros(4)]).view(3, 8)[rank]
    assert_near(output, torch.cat([rows, torch.tensor([3.0])]), within=0.1)


PROGRAM = """
    import hashlib, os, sys
    import torch
    import torchft.checkpointing.pg_transport
    from torchft import DistributedDataParallel, Manager, Optimizer, ProcessGroupGloo
    from torchft.data import DistributedSampler

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    me = int(os.environ["REPLICA_GROUP_ID"])
    torch.distributed.init_process_group("stayline")
    samples = torch.arange(40.0).view(-1, 1) / 40
    sampler = DistributedSampler(samples, me, int(os.environ["NUM_REPLICA_GROUPS"]))
    manager = Manager(
        ProcessGroupGloo(),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
    )
    model = DistributedDataParallel(manager, torch.nn.Linear(1, 1))
    optimizer = Optimizer(manager, torch.optim.Adam(model.parameters()))
    while True:
        for batch in torch.utils.data.DataLoader(samples, 4, sampler=sampler):
            optimizer.zero_grad()
            if (me, manager.current_step()) == (1, 3) and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
            model(batch).square().mean().backward()
            optimizer.step()
            if manager.current_step() >= 12:
                print("weights", hashlib.sha1(model.module.weight.data.numpy()).hexdigest())
                manager.shutdown()
                sys.exit(int(sys.argv[1]))
"""


def run_as_torchft(tmp_path, status):
    (tmp_path / "train.py").write_text(textwrap.dedent(PROGRAM))
    (tmp_path / "torchft.py").write_text("raise ImportError('this is the real one')")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("print('customized')")
    path = os.pathsep.join([str(tmp_path / "own"), os.environ.get("PYTHONPATH", "")])
    flags = [
        "--replicas=2",
        "--as_torchft",
        *UNHURRIED,
        "--checkpoint_dir=saved",
    ]
    return subprocess.run(
        [PROGRAMS / "stayline", "run", *flags, "--", sys.executable, "-B", "train.py", str(status)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=PATIENCE * 2,
    )


def test_a_program_that_imports_torchft_runs_unchanged(tmp_path):
    run = run_as_torchft(tmp_path, 0)
    assert run.returncode == 0, run.stdout + run.stderr
    assert list(tmp_path.glob("saved/step-0000000012-*"))
    assert re.search(r"faults +1", run.stdout)
    assert "customized" in run.stdout
    first, second = re.findall(r"weights (\w+)", run.stdout)
    assert first == second


def test_one_that_shuts_down_and_fails_has_not_finished(tmp_path):
    (tmp_path / "died").touch()
    run = run_as_torchft(tmp_path, 3)
    assert run.returncode == 1
    assert "stopped before its end" in run.stdout
    assert "finished" not in run.stdout + run.stderr
