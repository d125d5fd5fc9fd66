"""Callers with no token load a lighthouse on loopback, while a job trains on it."""

import contextlib
import gzip
import os
import resource
import socket
import ssl
import struct
import time
from pathlib import Path

import pytest

from harness import PROGRAMS, eventually

SECONDS = 3  # Three heartbeat timeouts.
STRANGER = "127.0.0.2"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET, SETTINGS = 0, 1, 3, 4


def frame(kind, stream, payload=b"", flags=0):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def call(stream, path="/grpc.health.v1.Health/Check", **more):
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "a"}
    fields |= {"content-type": "application/grpc", "te": "trailers", **more}
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items())
    return frame(HEADERS, stream, block.encode(), flags=4)


def client_hello():
    context = ssl.create_default_context()
    output = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), output, server_hostname="a").do_handshake()
    return output.read()


def compressed_request():
    body = gzip.compress(bytes(15 << 20))
    message = frame(DATA, 1, struct.pack(">BI", 1, len(body)) + body, flags=1)
    return call(1, **{"grpc-encoding": "gzip"}) + message


OPENING = PREFACE + frame(SETTINGS, 0)
STREAMS = range(1, 2001, 2)
LOADS = {
    "idle": ("grpc", b""),
    "handshakes": ("grpc", client_hello()),
    "huge request": (
        "grpc",
        OPENING
        + call(1)
        + frame(DATA, 1, struct.pack(">BI", 0, 1 << 30))
        + frame(DATA, 1, bytes(16_000)) * 8,
    ),
    "compressed request": ("grpc", OPENING + compressed_request()),
    "many streams": ("grpc", OPENING + b"".join(map(call, STREAMS))),
    "held streams": ("grpc", OPENING + b"".join(map(call, STREAMS[:16]))),
    "reset streams": (
        "grpc",
        OPENING + b"".join(call(s) + frame(RESET, s, bytes(4)) for s in STREAMS),
    ),
    "slow http": ("http", b"GET /sta"),
    "http requests": ("http", b"GET /app.js HTTP/1.1\r\nHost: a\r\n\r\n" * 100),
}


class Usage:
    def __init__(self, pid):
        self._folder = Path(f"/proc/{pid}")

    def descriptors(self):
        return len(os.listdir(self._folder / "fd"))

    def peak_mib(self):
        return int((self._folder / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    def seconds(self):
        fields = (self._folder / "stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.fixture(autouse=True)
def many_descriptors():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def dial(port, payload):
    connection = socket.create_connection(("127.0.0.1", port), 30, (STRANGER, 0))
    connection.setblocking(False)
    with contextlib.suppress(OSError):
        connection.send(payload)
    return connection


def port_of(address):
    return int(address.rstrip("/").rpartition(":")[2])


@pytest.mark.parametrize("load", LOADS)
def test_strangers_get_little_and_evict_nobody(machine, load):
    lighthouse = machine.lighthouse(timeout_ms=1000)
    for name in "ab":
        lighthouse.replica(name)
    before = lighthouse.await_training(2)
    usage = Usage(lighthouse.process.pid)
    descriptors, mib, seconds = usage.descriptors(), usage.peak_mib(), usage.seconds()

    kind, payload = LOADS[load]
    port = port_of(lighthouse.address if kind == "grpc" else lighthouse.url)
    held, most, start = [], 0, time.monotonic()
    machine.callback(lambda: [connection.close() for connection in held])
    for count in range(2000):
        held.append(dial(port, payload))
        if count % 100 == 0:
            most = max(most, usage.descriptors())
            time.sleep(SECONDS / 20)
        if count == 1500:
            status = lighthouse.start(PROGRAMS / "stayline", "status")
            assert lighthouse.http("healthz")[0] == 200
    assert status.result()[0] == 0

    share = (usage.seconds() - seconds) / (time.monotonic() - start)
    print(
        f"{load}: {most - descriptors} fds, {usage.peak_mib() - mib:.0f} MiB, {share:.0%} of a core"
    )
    if load == "http requests":
        assert held[0].recv(12) == b"HTTP/1.1 200"
    else:
        assert most - descriptors > 200
    assert most - descriptors < 1024 + 3 * 128 + 200
    assert usage.peak_mib() - mib < 100
    after = lighthouse.job()
    assert (after["failures"], after["quorum"]) == (0, before["quorum"])
    assert after["step"] > before["step"]
    assert len(lighthouse.process.output().splitlines()) < 20


def test_a_connection_that_proves_nothing_is_closed(lighthouse):
    usage = Usage(lighthouse.process.pid)
    descriptors = usage.descriptors()
    port = port_of(lighthouse.address)
    for connection in [dial(port, payload) for payload in (b"", client_hello(), OPENING + call(1))]:
        with connection:
            connection.settimeout(30)
            while connection.recv(1 << 16):
                pass
    eventually(lambda: usage.descriptors() <= descriptors)
