import json
import re
import signal
import socket
import subprocess
import urllib.parse
import urllib.request

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from harness import PROGRAMS, ROOT, Session, eventually

ODD = 'a "job" \\ <b>é</b> {x="1"} & 100%'


def samples(lighthouse):
    text = lighthouse.http("metrics", headers={"Authorization": f"Bearer {lighthouse.key}"})[1]
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    lines = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    return {name: float(value) for name, value in lines}


def test_status_timeline_and_metrics_follow_a_failure_and_a_drain(lighthouse):
    replicas = [lighthouse.replica(name) for name in "abc"]
    lighthouse.await_training(3)
    replicas[2].send_signal(signal.SIGSTOP)
    eventually(lambda: "c has fallen silent" in (lighthouse.job()["waiting"] or ""))
    lighthouse.await_training(2)
    replicas[2].kill()
    lighthouse.replica("c")
    lighthouse.await_training(3)
    assert lighthouse.http("drain", "POST", replica="b")[:2] == (200, "ok\n")
    assert replicas[1].result()[0] == 75
    job = lighthouse.await_training(2)

    phases = [phase for phase in lighthouse.phases("c") if phase != "waiting"]
    assert phases[phases.index("failed") - 1 :][:3] == ["training", "failed", "healing"]
    assert lighthouse.phases("b")[-1] == "left"
    assert job["failures"] == 1
    assert job["steps_per_second"] > 0
    assert 0 < job["goodput"] < 1
    [printed] = json.loads(lighthouse.cli("status", "--json")[1])["jobs"]
    assert printed.keys() == job.keys()
    assert printed["failures"] == 1

    found = samples(lighthouse)
    assert found['stayline_job_replicas{training_job="default",state="training"}'] == 2
    assert found['stayline_job_failures_total{training_job="default"}'] == 1
    assert found['stayline_job_step{training_job="default"}'] >= job["step"]
    # Three replicas stood still for the heartbeat timeout.
    assert found['stayline_job_lost_seconds_total{training_job="default"}'] > 3 * 2


def test_names_stay_text(machine):
    lighthouse = machine.lighthouse(timeout_ms=600_000)  # These sessions send no heartbeats.
    sessions = [Session(lighthouse, ODD, ODD) for _ in range(2)]
    eventually(lambda: len(lighthouse.job(ODD)["replicas"]) == 2)
    label = ODD.replace("\\", "\\\\").replace('"', '\\"')
    assert samples(lighthouse)[f'stayline_job_step{{training_job="{label}"}}'] == 0
    for session in sessions:
        session.send(leave={"reason": "bye\n12:00:00.000 stayline info: forged\x1b[2J"})
    lighthouse.process.says(r"bye\\n12:00:00.000 stayline info: forged\\x1b")
    assert "\x1b" not in lighthouse.process.output()


@pytest.mark.parametrize(
    ("method", "route", "query", "code", "complaint"),
    [
        ("GET", "nothing", {}, 404, "no such page"),
        ("GET", "kill", {"replica": "a"}, 405, "takes POST"),
        ("POST", "kill", {}, 400, "name a replica"),
        ("POST", "kill", {"replica": "z"}, 409, "has no replica 'z'; it has a"),
        ("POST", "drain", {"replica": "a", "force": "maybe"}, 400, "force must be"),
        ("GET", "timeline", {"job": "other"}, 404, "no job 'other'"),
        ("GET", "timeline", {"span": "soon"}, 400, "span"),
    ],
)
def test_bad_requests_are_explained(machine, method, route, query, code, complaint):
    lighthouse = machine.lighthouse(timeout_ms=600_000)
    _session = Session(lighthouse, "default", "a")
    eventually(lambda: lighthouse.job()["replicas"])
    found, text, _ = lighthouse.http(route, method, **query)
    assert found == code
    assert complaint in text


def test_health_needs_no_token_and_waits_for_no_slow_client(machine, lighthouse):
    for _ in range(50):
        port = urllib.parse.urlsplit(lighthouse.url).port
        machine.enter_context(socket.create_connection(("127.0.0.1", port))).send(b"GET /sta")
    for route in "healthz", "readyz":
        assert lighthouse.http(route, headers={})[:2] == (200, "ok\n")
    plain = lighthouse.connect()
    check, request = lighthouse.method("grpc.health.v1.Health", "Check", channel=plain)
    assert ProtoReflectionDescriptorDatabase(plain).FindFileContainingSymbol(
        "stayline.wire.Lighthouse"
    )
    for service in "", "stayline.wire.Lighthouse":
        assert check(request(service=service)).status == 1
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        check(request(service="torchft.LighthouseService"))
    lighthouse.process.terminate()
    assert lighthouse.process.result()[0] == 0


def test_a_flood_is_cut_off_while_a_job_trains_on(lighthouse):
    for name in "ab":
        lighthouse.replica(name)
    before = lighthouse.await_training(2)
    flood = Session(lighthouse, "flood", "a")
    for _ in range(20_000):
        flood.send(heartbeat={})
    with pytest.raises(grpc.RpcError, match="sends too much"):
        list(flood.stream)
    after = lighthouse.job()
    assert after["failures"] == 0
    assert after["step"] > before["step"]


def test_the_launcher_serves_a_dashboard(machine):
    flags = "--replicas=1", "--http_bind=localhost:0"
    run = machine.start(PROGRAMS / "stayline", "run", *flags, "--", PROGRAMS / "recovery_worker")
    url = run.says(r"dashboard is at (\S+)\n")[1]

    def jobs_that_have_trained():
        jobs = json.load(urllib.request.urlopen(url + "status"))["jobs"]
        return [job for job in jobs if job["step"] > 0]

    eventually(jobs_that_have_trained)
    [job] = jobs_that_have_trained()
    assert [replica["state"] for replica in job["replicas"]] == ["training"]
    run.terminate()
    assert "stopping the replicas, for SIGTERM" in run.result()[1]


def test_the_alerts_fire_when_they_should(lighthouse):
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/operations/alerts.yaml"], check=True)
    rules = (ROOT / "deploy/prometheus/alerts.yaml").read_text()
    for metric in re.findall(r"stayline_\w+", rules):
        assert f"# TYPE {metric} " in lighthouse.http("metrics")[1]
