import signal
import sys

import grpc
import pytest

from harness import PATIENCE, ROOT, Session, eventually

SERVICE = "torchft.LighthouseService"


def test_an_unmodified_job_survives_a_kill_and_a_rejoin(machine):
    lighthouse = machine.lighthouse("--torchft", "--min_replicas=1", "--quorum_tick_ms=100")
    end = machine.folder / "end"
    end.write_text("1000000000")

    def start(name):
        command = sys.executable, ROOT / "tests/operations/torchft_job.py", end, name
        address = f"http://{lighthouse.address}"
        return machine.start(*command, TORCHFT_LIGHTHOUSE=address, GLOO_SOCKET_IFNAME="lo")

    survivor, victim = start("a"), start("b")
    _, doomed = (replica["name"] for replica in lighthouse.await_training(2, "torchft")["replicas"])
    assert "not drained" in lighthouse.http("drain", "POST", job="torchft", replica=doomed)[1]
    victim.send_signal(signal.SIGUSR1)
    victim.says("parked")
    assert lighthouse.http("kill", "POST", job="torchft", replica=doomed)[0] == 200
    assert victim.result()[0] != 0
    eventually(lambda: lighthouse.job("torchft")["failures"])
    alone = lighthouse.await_training(1, "torchft")
    joiner = start("b")
    job = lighthouse.await_training(2, "torchft")
    assert job["step"] > alone["step"]
    assert job["failures"] == 1
    assert 0 < job["goodput"] < 1
    assert lighthouse.phases(job["replicas"][1]["name"], "torchft")[-2:] == ["healing", "training"]

    survivor.send_signal(signal.SIGSTOP)
    (machine.folder / "next").write_text(str(lighthouse.job("torchft")["step"] + 20))
    (machine.folder / "next").replace(end)
    survivor.send_signal(signal.SIGCONT)
    assert survivor.says("result .*\n")[0] == joiner.says("result .*\n")[0]


class Clients:
    def __init__(self, machine, *flags, **options):
        self.lighthouse = machine.lighthouse("--torchft", *flags, timeout_ms=60_000, **options)
        self.plain = self.lighthouse.connect()
        self._call, self._request = self.lighthouse.method(SERVICE, "Quorum", channel=self.plain)

    def ask(self, name, **member):
        request = self._request(requester={"replica_id": name, **member})
        return self._call.future(request, timeout=PATIENCE)

    def beat(self, name):
        call, request = self.lighthouse.method(SERVICE, "Heartbeat", channel=self.plain)
        call(request(replica_id=name))

    def meet(self, names, **member):
        """Returns the quorum's id and members."""
        calls = [self.ask(name, **member) for name in names]
        quorum, *others = (call.result().quorum for call in calls)
        assert all(other == quorum for other in others)
        return quorum.id, "".join(member.replica_id for member in quorum.members)

    def await_waiting(self, name):
        def waits():
            replicas = self.lighthouse.job("torchft")["replicas"]
            return (name, "waiting") in [(r["name"], r["state"]) for r in replicas]

        eventually(waits)


def test_ids_change_with_members_and_failures_and_are_never_used_again(machine):
    clients = Clients(machine, "--min_replicas=2")
    first, members = clients.meet("ba")
    assert members == "ab"
    assert clients.meet("ab", step=1) == (first, "ab")
    assert clients.meet("ab", commit_failures=1) == (first + 1, "ab")

    joiner = clients.ask("c", data="its own", store_address="there")
    clients.await_waiting("c")
    assert clients.meet("ab", shrink_only=True) == (first + 1, "ab")
    assert clients.meet("ab") == (first + 2, "abc")
    assert joiner.result().quorum.members[2].data == "its own"

    held = clients.ask("d")
    clients.await_waiting("d")
    clients.lighthouse.process.terminate()
    assert held.code() == grpc.StatusCode.UNAVAILABLE
    assert clients.lighthouse.process.result()[0] == 0
    assert Clients(machine).meet("a")[0] > first + 2


def test_a_quorum_needs_most_of_those_that_live(machine):
    clients = Clients(machine, "--join_timeout_ms=0")
    for name in "abc":
        clients.beat(name)
    minority = clients.ask("a")
    eventually(lambda: "for b and c" in (clients.lighthouse.job("torchft")["waiting"] or ""))
    assert not minority.done()
    assert clients.meet("b")[1] == "ab"


def test_bad_callers_are_refused(machine):
    clients = Clients(machine)
    for name, member in [("", {}), ("a\nb", {}), ("a" * 2000, {}), ("a", {"data": "x" * 70_000})]:
        assert clients.ask(name, **member).code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "is reserved" in next(Session(clients.lighthouse, "torchft", "a").stream).refused.reason
    with pytest.raises(grpc.RpcError, match="it wants a token"):
        Session(clients.lighthouse, "default", "a", channel=clients.plain).offer()
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        machine.lighthouse().channel.unary_unary(f"/{SERVICE}/Heartbeat")(b"")
