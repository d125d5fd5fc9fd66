import ssl
import subprocess
from pathlib import Path

import grpc
import pytest

from harness import PROGRAMS, TOKEN, Session, eventually


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """NAME.crt and NAME.key. The server's and the client's are signed by ca, and other's is not."""
    folder = tmp_path_factory.mktemp("pki")
    for name in "ca", "other", "server", "client":
        command = f"openssl req -x509 -newkey rsa:2048 -noenc -subj /CN={name} -out {name}.crt"
        command += f" -keyout {name}.key -addext subjectAltName=DNS:localhost"
        command += " -CA ca.crt -CAkey ca.key" if name in ("server", "client") else ""
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def with_tls(machine, pki, *flags):
    files = f"--tls_cert={pki}/server.crt", f"--tls_key={pki}/server.key"
    return machine.lighthouse(*files, *flags, bind="localhost:0", timeout_ms=1000)


@pytest.mark.parametrize(
    ("flags", "token", "complaint"),
    [
        ("--bind 0.0.0.0:0", "", "set STAYLINE_TOKEN, or on a network that you trust"),
        ("--bind [::]:0", " \n", "set STAYLINE_TOKEN"),
        ("--http_bind 0.0.0.0:0", "", "could watch all jobs"),
        ("--bind 0.0.0.0:0 --torchft", TOKEN, "send no token"),
        ("", f"{TOKEN}\nmore", "must be one line"),
        ("", TOKEN * 100, "at most 1024"),
        ("--tls_cert server.crt", "", "give both --tls_cert and --tls_key"),
        ("--tls_client_ca ca.crt", "", "needs --tls_cert"),
        ("--tls_cert no.crt --tls_key server.key", "", "'no.crt', which cannot be read"),
        ("--tls_cert server.key --tls_key server.crt", "", "has no certificate in PEM format"),
        ("--tls_cert /dev/zero --tls_key server.key", "", "exceeds the limit"),
        ("--tls_cert server.crt --tls_key client.key", "", "the key is not the certificate's"),
        ("--tls_cert server.crt --tls_key server.key --torchft", "", "cannot use TLS"),
    ],
)
def test_a_wrong_set_up_is_refused(machine, pki, monkeypatch, flags, token, complaint):
    monkeypatch.chdir(pki)
    daemon = machine.start(PROGRAMS / "stayline-lighthouse", *flags.split(), STAYLINE_TOKEN=token)
    code, output = daemon.result()
    assert code == 1
    assert complaint in output
    assert TOKEN not in output


@pytest.mark.parametrize(("flags", "token"), [((), TOKEN), (("--insecure",), "")])
def test_any_address_will_do_with_a_token_or_insecure(machine, flags, token):
    lighthouse = machine.lighthouse(*flags, bind="0.0.0.0:0", token=token)
    address = lighthouse.address.replace("0.0.0.0", "127.0.0.1")
    assert lighthouse.cli("status", STAYLINE_LIGHTHOUSE=address)[0] == 0


def command_lines(pid):
    """Of a process and all its descendants."""
    yield Path(f"/proc/{pid}/cmdline").read_text()
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        yield from command_lines(child)


def test_only_the_token_admits_and_it_is_shown_nowhere(machine, lighthouse):
    strangers = {
        "it wants a token": lighthouse.replica("none", STAYLINE_TOKEN=""),
        "its STAYLINE_TOKEN is another": lighthouse.replica("wrong", STAYLINE_TOKEN=TOKEN[:-1]),
    }
    command = PROGRAMS / "stayline", "run", "--replicas=2", "--", PROGRAMS / "recovery_worker"
    launcher = lighthouse.start(*command, STAYLINE_TOKEN=f" {TOKEN}\r\n")
    names = [replica["name"] for replica in lighthouse.await_training(2)["replicas"]]
    for complaint, stranger in strangers.items():
        code, output = stranger.result()
        assert code == 1
        assert complaint in output
    for arguments in ["status"], ["kill", "--all", "--job=default"]:
        assert "it wants a token" in lighthouse.cli(*arguments, STAYLINE_TOKEN="")[1]
    for headers in {}, {"Authorization": f"Bearer {TOKEN}x"}, {"Cookie": f"token={TOKEN}"}:
        for route in "status", "metrics", "timeline":
            assert lighthouse.http(route, headers=headers, token=TOKEN)[0] == 401
        assert lighthouse.http("kill", "POST", headers, replica=names[0])[0] == 401
    assert lighthouse.job()["failures"] == 0

    shown = list(command_lines(launcher.pid))
    assert sum(line.startswith(str(PROGRAMS / "recovery_worker")) for line in shown) == 2
    shown += [lighthouse.http(route)[1] for route in ("", "status", "metrics", "timeline")]
    launcher.terminate()
    launcher.result()
    for text in *shown, *(process.output() for process in machine.processes):
        assert TOKEN[:-1] not in text


def test_handles_reach_members_alone(lighthouse):
    member = Session(lighthouse, "default", "a")
    member.send(ready={"sequence": 1, "version": {}, "handles": {"heal": b"the-secret"}})
    eventually(lambda: member.send(heartbeat={"version": {}}) or lighthouse.job().get("quorum"))
    assert member.offer().quorum.members[0].shards[0].heal == b"the-secret"
    shown = [lighthouse.http(route)[1] for route in ("status", "metrics", "timeline")]
    assert not any("the-secret" in text for text in [*shown, lighthouse.process.output()])
    lighthouse.token = "a guess"
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        Session(lighthouse, "default", "b").offer()


def test_without_a_token_the_dashboard_only_shows(machine):
    lighthouse = machine.lighthouse(token="")
    assert lighthouse.http("status", headers={})[0] == 200
    code, text, _ = lighthouse.http("kill", "POST", replica="a")
    assert code == 403
    assert "start the lighthouse with STAYLINE_TOKEN" in text


def test_a_job_trains_on_past_a_lighthouse_with_another_token(machine, lighthouse):
    replica = lighthouse.replica("a")
    before = lighthouse.await_training(1)
    for token in "mistyped", TOKEN:
        lighthouse.process.terminate()
        lighthouse.process.result()
        lighthouse = machine.lighthouse(bind=lighthouse.address, token=token)
        lighthouse.process.says("took over quorum" if token == TOKEN else "lacks the token")
    assert lighthouse.await_training(1)["quorum"] == before["quorum"]
    assert replica.poll() is None


def test_tls(machine, pki):
    lighthouse = with_tls(machine, pki)
    ca = {"STAYLINE_TLS_CA": pki / "ca.crt"}
    assert lighthouse.replica("a", 10, 5, **ca).result()[0] == 0
    context = ssl.create_default_context(cafile=pki / "ca.crt")
    context.check_hostname = False
    assert '"finished"' in lighthouse.http("status", context=context)[1]

    by_number = lighthouse.address.replace("localhost", "127.0.0.1")
    for variables, complaint in [
        ({}, "if it uses TLS, set STAYLINE_TLS_CA"),
        ({"STAYLINE_TLS_CA": pki / "other.crt"}, "has signed its certificate"),
        ({"STAYLINE_LIGHTHOUSE": f"https://{lighthouse.address}"}, "has signed its certificate"),
        (ca | {"STAYLINE_LIGHTHOUSE": by_number}, "is not in peer certificate"),
        ({"STAYLINE_TLS_CA": (pki / "ca.crt").read_text()}, "must name a file"),
    ]:
        code, output = lighthouse.cli("status", **variables)
        assert code == 1
        assert complaint in output


def test_mutual_tls_with_files_saved_on_windows(machine, pki, tmp_path):
    for path in pki.iterdir():
        (tmp_path / path.name).write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    lighthouse = with_tls(machine, tmp_path, f"--tls_client_ca={tmp_path}/ca.crt")

    def files(name):
        own = {
            f"STAYLINE_TLS_{v}": tmp_path / f"{name}.{e}"
            for v, e in [("CERT", "crt"), ("KEY", "key")]
        }
        return {"STAYLINE_TLS_CA": tmp_path / "ca.crt"} | (own if name else {})

    assert lighthouse.replica("a", 10, 5, **files("client")).result()[0] == 0
    for name in None, "other":
        code, output = lighthouse.cli("status", **files(name))
        assert code == 1
        assert "whether it wants STAYLINE_TLS_CERT" in output
