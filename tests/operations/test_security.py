import contextlib
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import grpc
import pytest

from harness import PROGRAMS, TOKEN, Session, certificates, eventually
from network import LIGHTHOUSE, Network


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


def with_tls(machine, pki, *flags, **options):
    files = f"--tls_cert={pki}/server.crt", f"--tls_key={pki}/server.key"
    return machine.lighthouse(*files, *flags, bind="localhost:0", timeout_ms=1000, **options)


@pytest.mark.parametrize(
    ("flags", "token", "complaint"),
    [
        ("--bind 0.0.0.0:0", "", "set STAYLINE_TOKEN, or on a network that you trust"),
        ("--bind [::]:0", " \n", "set STAYLINE_TOKEN"),
        ("--http_bind 0.0.0.0:0", "", "could watch all jobs"),
        ("--bind 0.0.0.0:0 --torchft", TOKEN, "send no token"),
        ("", f"{TOKEN}\nmore", "must be one line"),
        ("", TOKEN * 100, "at most 1024"),
        ("", "stayline-read-0123", "holds a read-only key"),
        ("--http_bind localhost:0 --http_host a/b", "", "which is not a name"),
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


@pytest.mark.parametrize("bind", ["0.0.0.0:0", "[::]:0"])
@pytest.mark.parametrize(("flags", "token"), [((), TOKEN), (("--insecure",), "")])
def test_any_address_will_do_with_a_token_or_insecure(machine, flags, token, bind):
    lighthouse = machine.lighthouse(*flags, bind=bind, token=token)
    port = lighthouse.address.rpartition(":")[2]
    for host in "127.0.0.1", "[::1]":
        assert lighthouse.cli("status", STAYLINE_LIGHTHOUSE=f"{host}:{port}")[0] == 0
    again = PROGRAMS / "stayline-lighthouse", *flags, "--bind", lighthouse.address
    assert "in use" in machine.start(*again, STAYLINE_TOKEN=token).result()[1]


def test_a_short_token_gets_a_warning(machine, lighthouse):
    machine.lighthouse(token="secret").process.says("STAYLINE_TOKEN is short")
    lighthouse.process.terminate()
    assert "short" not in lighthouse.process.result()[1]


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
        assert len(output.splitlines()) < 10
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


def test_the_launchers_own_lighthouse_uses_the_token(machine):
    command = PROGRAMS / "stayline", "run", "--replicas=2", "-v", PROGRAMS / "recovery_worker"
    launcher = machine.start(*command, STAYLINE_TOKEN=TOKEN)
    address = launcher.says(r"has reached the lighthouse at (\S+);")[1]
    launcher.says("joined at step")

    def cli(*arguments, token=TOKEN):
        variables = {"STAYLINE_LIGHTHOUSE": address, "STAYLINE_TOKEN": token}
        return machine.start(PROGRAMS / "stayline", *arguments, **variables).result()

    assert "it wants a token" in cli("drain", "--all", token="")[1]
    assert cli("drain", "--all", "--force")[0] == 0
    assert launcher.result()[0] == 75


def test_handles_reach_members_alone(lighthouse):
    member = Session(lighthouse, "default", "a")
    member.send(ready={"sequence": 1, "version": {}, "handles": {"heal": b"the-secret"}})
    eventually(lambda: member.send(heartbeat={"version": {}}) or lighthouse.job().get("quorum"))
    assert member.offer().quorum.members[0].shards[0].heal == b"the-secret"
    shown = [lighthouse.http(route)[1] for route in ("status", "metrics", "timeline")]
    assert not any("the-secret" in text for text in [*shown, lighthouse.process.output()])


def test_a_caller_must_have_the_key_that_the_token_has_signed(lighthouse):
    authority, _, signed = certificates(TOKEN)
    _, key, own = certificates("a guess")
    for shown in (None, None), (key, own), (key, own + signed):
        channel = lighthouse.connect(grpc.ssl_channel_credentials(authority, *shown))
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            Session(lighthouse, "default", "b", channel=channel).offer()
    assert not lighthouse.job()["replicas"]


def test_an_impostor_is_sent_neither_a_certificate_nor_a_call(machine, lighthouse, pki):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pki / "server.crt", pki / "server.key")
    context.load_verify_locations(cadata=certificates(TOKEN)[0].decode())
    context.verify_mode = ssl.CERT_OPTIONAL
    context.set_alpn_protocols(["h2"])
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        impostor.settimeout(30)
        lighthouse.replica("a", STAYLINE_LIGHTHOUSE=f"127.0.0.1:{impostor.getsockname()[1]}")
        for _ in range(3):
            with impostor.accept()[0] as call:
                assert call.recv(1, socket.MSG_PEEK) == b"\x16"  # No attempt is without TLS.
                with pytest.raises((ssl.SSLError, ConnectionError)):
                    context.wrap_socket(call, server_side=True)


def overheard(machine, lighthouse):
    """All that passes between the lighthouse and a replica that trains."""
    heard = []

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                heard.append(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    tap = machine.enter_context(socket.create_server(("127.0.0.1", 0)))
    tap.settimeout(30)
    address = f"127.0.0.1:{tap.getsockname()[1]}"
    replica = lighthouse.replica("telltale", 10, 5, STAYLINE_LIGHTHOUSE=address)
    near = machine.enter_context(tap.accept()[0])
    far = machine.enter_context(socket.create_connection(tuple(lighthouse.address.split(":"))))
    for ends in (near, far), (far, near):
        threading.Thread(target=copy, args=ends, daemon=True).start()
    assert replica.result()[0] == 0
    return b"".join(heard)


def test_a_token_alone_hides_what_is_said_to_the_lighthouse(machine):
    # The tap takes one connection, so the replica must not be evicted.
    plain = machine.lighthouse("--all_replicas=1", token="", timeout_ms=60_000)
    assert b"telltale" in overheard(machine, plain)
    heard = overheard(machine, machine.lighthouse("--all_replicas=1", timeout_ms=60_000))
    assert b"telltale" not in heard
    assert TOKEN.encode() not in heard


def test_a_lighthouse_that_lacks_the_token_is_named(machine, pki, lighthouse):
    output = machine.lighthouse(token="").cli("status", STAYLINE_TOKEN=TOKEN)[1]
    assert "check that it was started with STAYLINE_TOKEN too" in output
    assert len(output.splitlines()) == 1
    assert "if it has no --tls_cert" in lighthouse.cli("status", STAYLINE_TLS_CA=pki / "ca.crt")[1]


def test_the_key_only_reads(lighthouse):
    assert "set STAYLINE_TOKEN" in lighthouse.cli("key", STAYLINE_TOKEN="")[1]
    another = lighthouse.cli("key", STAYLINE_TOKEN="another")[1].strip()
    assert lighthouse.http("status", headers={"Authorization": f"Bearer {another}"})[0] == 401
    headers = {"Authorization": f"Bearer {lighthouse.key}"}
    assert lighthouse.http("status", headers=headers)[0] == 200
    for route in "drain", "kill":
        assert lighthouse.http(route, "POST", headers, replica="a")[0] == 403


def test_another_host_cannot_use_the_token_over_plain_http(machine):
    with Network("a") as network:
        lighthouse = machine.lighthouse(http=f"{LIGHTHOUSE}:0", on=network.on("router"))
        script = (
            "import http.client, sys; address, method, path, secret = sys.argv[1:];"
            "call = http.client.HTTPConnection(address, timeout=30);"
            "call.request(method, path, headers={'Authorization': 'Bearer ' + secret});"
            "reply = call.getresponse(); print(reply.status, reply.read())"
        )

        def ask(*request):
            command = "python", "-c", script, lighthouse.url.split("/")[2], *request
            return machine.start(*network.on("a"), *command).result()[1]

        assert ask("GET", "/metrics", lighthouse.key).startswith("200")
        for request in ("GET", "/metrics"), ("POST", "/kill?replica=a"):
            assert ask(*request, TOKEN).startswith("401 b'send the key that `stayline key` prints")


def test_without_a_token_only_names_that_no_site_can_own_are_served(machine):
    lighthouse = machine.lighthouse("--http_host=Head.example.com", token="")

    def code(host, route="status"):
        return lighthouse.http(route, headers={"Host": host})[0]

    for host in "10.0.0.1:1", "[::1]:1", "[::1]", "localhost", "head:1", "a.b.svc.cluster.local":
        assert code(host) == 200
    assert code("head.example.com.:29511") == 200
    for host in "example.com", "localhost.example.com:1", "127.0.0.1.example.com", "a b":
        assert code(host) == code(host, "metrics") == code(host, "timeline") == 403
        assert code(host, "healthz") == 200


def test_without_a_token_the_dashboard_only_shows(machine):
    lighthouse = machine.lighthouse(token="")
    assert lighthouse.http("status", headers={})[0] == 200
    code, text, _ = lighthouse.http("kill", "POST", replica="a")
    assert code == 403
    assert "start the lighthouse with STAYLINE_TOKEN" in text


def test_a_job_trains_on_past_a_lighthouse_with_another_token(machine, lighthouse):
    replica = lighthouse.replica("a")
    before = lighthouse.await_training(1)
    for token, sign in ("mistyped", "has another token"), (TOKEN, "took over quorum"):
        lighthouse.process.terminate()
        lighthouse.process.result()
        lighthouse = machine.lighthouse(bind=lighthouse.address, token=token)
        lighthouse.process.says(sign)
    assert lighthouse.await_training(1)["quorum"] == before["quorum"]
    assert replica.poll() is None


@pytest.mark.parametrize("token", [TOKEN, ""])
def test_tls(machine, pki, token):
    lighthouse = with_tls(machine, pki, token=token)
    ca = {"STAYLINE_TLS_CA": pki / "ca.crt"}
    assert lighthouse.replica("a", 10, 5, **ca).result()[0] == 0
    context = ssl.create_default_context(cafile=pki / "ca.crt")
    context.check_hostname = False
    assert '"finished"' in lighthouse.http("status", context=context)[1]

    by_number = lighthouse.address.replace("localhost", "127.0.0.1")
    for variables, complaint in [
        ({}, "set STAYLINE_TLS_CA"),
        ({"STAYLINE_TLS_CA": pki / "other.crt"}, "has signed its certificate"),
        ({"STAYLINE_LIGHTHOUSE": f"https://{lighthouse.address}"}, "has signed its certificate"),
        (ca | {"STAYLINE_LIGHTHOUSE": by_number}, "is not in peer certificate"),
        ({"STAYLINE_TLS_CA": (pki / "ca.crt").read_text()}, "must name a file"),
    ]:
        code, output = lighthouse.cli("status", **variables)
        assert code == 1
        assert complaint in output


def test_a_certificate_does_not_replace_the_token(machine, pki):
    ca = {"STAYLINE_TLS_CA": pki / "ca.crt"}
    own = {"STAYLINE_TLS_CERT": pki / "client.crt", "STAYLINE_TLS_KEY": pki / "client.key"}
    plain, mutual = with_tls(machine, pki), with_tls(machine, pki, f"--tls_client_ca={pki}/ca.crt")
    for lighthouse, files in (plain, ca), (plain, ca | own), (mutual, ca | own):
        assert lighthouse.cli("status", **files)[0] == 0
        for token in "", "another":
            code, output = lighthouse.cli("status", STAYLINE_TOKEN=token, **files)
            assert code == 1
            assert "STAYLINE_TOKEN" in output
    anybody = mutual.connect(
        grpc.ssl_channel_credentials((pki / "ca.crt").read_bytes()), "localhost"
    )
    assert anybody.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == b"\x08\x01"


@pytest.mark.parametrize("token", [TOKEN, ""])
def test_mutual_tls_with_files_saved_on_windows(machine, pki, tmp_path, token):
    for path in pki.iterdir():
        (tmp_path / path.name).write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    lighthouse = with_tls(machine, tmp_path, f"--tls_client_ca={tmp_path}/ca.crt", token=token)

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
        assert "it wants STAYLINE_TLS_CERT" in output
