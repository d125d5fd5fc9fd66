"""A lighthouse, real replicas, and sessions that only talk."""

import contextlib
import hashlib
import hmac
import json
import os
import queue
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from functools import cache, cached_property
from pathlib import Path

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "build/bin"
PATIENCE = 90
PROTOCOL_VERSION = 3
TOKEN = "open-sesame-4711-0815-42"
CERTIFICATE_NAME = "lighthouse.stayline.invalid"


def eventually(condition):
    """Returns its first result that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@cache
def certificates(token):
    """The authority's certificate, and a caller's key and certificate, as PEM. They are made here
    a second time, with the openssl command."""
    root = hashlib.scrypt(token.encode(), salt=b"stayline token", n=4096, r=8, p=1, dklen=32)
    with tempfile.TemporaryDirectory() as folder:

        def openssl(command, given=None):
            return subprocess.check_output(["openssl", *command.split()], input=given, cwd=folder)

        for role, issuer in ("authority", ""), ("caller", "-CA authority -CAkey authority.key"):
            name = f"{role}.stayline.invalid"
            secret = bytearray(hmac.digest(root, name.encode(), "sha256"))
            secret[0] &= 0x7F
            der = bytes.fromhex(f"30310201010420{secret.hex()}a00a06082a8648ce3d030107")
            openssl(f"pkey -inform DER -out {role}.key", der)
            openssl(f"req -x509 -key {role}.key -subj /CN={name} -out {role} {issuer}")
        return [Path(folder, name).read_bytes() for name in ("authority", "caller.key", "caller")]


class Process(subprocess.Popen):
    def __init__(self, command, log, **variables):
        self._log = log
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with log.open("w") as sink:
            super().__init__(command, stdout=sink, stderr=sink, env=environment)

    def output(self):
        return self._log.read_text()

    def says(self, pattern):
        def found():
            ended = self.poll() is not None
            match = re.search(pattern, self.output())
            assert match or not ended, self.output()
            return match

        return eventually(found)

    def result(self):
        return self.wait(PATIENCE), self.output()


class Machine(contextlib.ExitStack):
    """Starts processes, and kills them at the end."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.processes = []

    def start(self, *command, **variables):
        log = self.folder / f"{len(self.processes)}.log"
        self.processes.append(self.enter_context(Process(command, log, **variables)))
        self.callback(self.processes[-1].kill)
        return self.processes[-1]

    def lighthouse(self, *flags, **options):
        return Lighthouse(self, *flags, **options)


class Lighthouse:
    def __init__(
        self,
        machine,
        *flags,
        token=TOKEN,
        bind="127.0.0.1:0",
        http="127.0.0.1:0",
        timeout_ms=3000,
        on=(),
    ):
        self._machine, self.token = machine, token
        self.process = machine.start(
            *(*on, PROGRAMS / "stayline-lighthouse", "--bind", bind, "--http_bind", http),
            *(f"--heartbeat_timeout_ms={timeout_ms}", "--least_patience_ms=3600000", *flags),
            STAYLINE_TOKEN=token,
        )
        self.url = self.process.says(r"dashboard is at (\S+)\n")[1]
        self.address = self.process.says(r"listening on (\S+)")[1]

    def start(self, *command, **variables):
        ours = {"STAYLINE_LIGHTHOUSE": self.address, "STAYLINE_TOKEN": self.token}
        return self._machine.start(*command, **ours | variables)

    def replica(self, name, *arguments, on=(), **variables):
        program = PROGRAMS / "recovery_worker"
        return self.start(*on, program, *map(str, arguments), STAYLINE_REPLICA=name, **variables)

    def cli(self, *arguments, **variables):
        return self.start(PROGRAMS / "stayline", *arguments, **variables).result()

    def http(self, route, method="GET", headers=None, context=None, **query):
        """Returns the status, the text and the headers."""
        headers = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
        url = f"{self.url}{route}?{urllib.parse.urlencode(query)}"
        request = urllib.request.Request(url, method=method, headers=headers)
        direct = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        try:
            reply = urllib.request.build_opener(*direct).open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, reply.read().decode(), reply.headers

    def job(self, name="default"):
        jobs = json.loads(self.http("status")[1])["jobs"]
        return next((job for job in jobs if job["name"] == name), {"replicas": []})

    def await_training(self, count, job="default"):
        def trains():
            found = self.job(job)
            training = [r for r in found["replicas"] if r["state"] == "training" and r["step"]]
            return sum(not r["healing"] for r in training) == count and found

        return eventually(trains)

    def phases(self, replica, job="default"):
        replicas = json.loads(self.http("timeline", job=job)[1])["replicas"]
        return [c["phase"] for r in replicas if r["name"] == replica for c in r["changes"]]

    @cached_property
    def key(self):
        return self.cli("key")[1].strip()

    def connect(self, credentials=None, name=CERTIFICATE_NAME):
        """A connection of its own, which is plain unless it is given credentials."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if credentials is None:
            return self._machine.enter_context(grpc.insecure_channel(self.address, options))
        options.append(("grpc.ssl_target_name_override", name))
        return self._machine.enter_context(grpc.secure_channel(self.address, credentials, options))

    @cached_property
    def channel(self):
        """That of a caller with the token."""
        if not self.token:
            return self.connect()
        return self.connect(grpc.ssl_channel_credentials(*certificates(self.token)))

    @cached_property
    def _pool(self):
        return descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(self.channel))

    def method(self, service, name, kind="unary_unary", channel=None):
        """Returns the method and its request's class, as the lighthouse's reflection has them."""
        method = self._pool.FindServiceByName(service).methods_by_name[name]
        request, reply = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        path = f"/{service}/{name}"
        return getattr(channel or self.channel, kind)(
            path, request.SerializeToString, reply.FromString
        ), request


class Session:
    """A replica with no state and no heartbeats, which lasts for the heartbeat timeout."""

    def __init__(self, lighthouse, job, name, least=1, channel=None):
        call, self.upward = lighthouse.method(
            "stayline.wire.Lighthouse", "Session", "stream_stream", channel
        )
        self._outbox = queue.SimpleQueue()
        self.stream = call(iter(self._outbox.get, None), timeout=PATIENCE)
        lighthouse._machine.callback(self._outbox.put, None)
        self.send(
            hello={
                "protocol_version": PROTOCOL_VERSION,
                "job": job,
                "replica": name,
                "shard_count": 1,
                "min_replicas": least,
                "incarnation": id(self),
            }
        )
        self.send(layout={})

    def send(self, **message):
        self._outbox.put(self.upward(**message))

    def ask(self, sequence=1, step=0):
        self.send(ready={"sequence": sequence, "version": {"step": step}})

    def offer(self):
        return next(message.offer for message in self.stream if message.HasField("offer"))
