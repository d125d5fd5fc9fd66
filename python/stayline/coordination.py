"""A lighthouse inside a program, and quorums without a Manager, under torchft's names."""

import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from stayline import _core, _runtime
from stayline._runtime import Duration
from stayline.errors import BadArgumentError, UnsupportedError

__all__ = [
    "LighthouseClient",
    "LighthouseServer",
    "ManagerClient",
    "ManagerServer",
    "Quorum",
    "QuorumMember",
]

_log = logging.getLogger("stayline")


class LighthouseServer:
    """Runs `stayline-lighthouse --torchft` until `shutdown`, or until this process ends. torchft's
    protocol has no token, so a `bind` for all interfaces means loopback unless `insecure`."""

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: int | None = None,
        quorum_tick_ms: int | None = None,
        heartbeat_timeout_ms: int | None = None,
        *,
        insecure: bool = False,
    ) -> None:
        host, _, port = bind.strip().rpartition(":")
        self._host = host
        if host in ("", "0.0.0.0", "[::]"):
            if insecure:
                self._host = socket.gethostname()
            else:
                _log.info(
                    "the lighthouse listens on loopback only, for insecure=True was not given"
                )
                self._host = host = "127.0.0.1"
        flags = {
            "bind": f"{host}:{port}",
            "min_replicas": min_replicas,
            "join_timeout_ms": join_timeout_ms,
            "heartbeat_timeout_ms": heartbeat_timeout_ms,
        }
        program = Path(_core.__file__).with_name("_bin") / "stayline-lighthouse"
        given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        given += ["--insecure"] if insecure else []
        process = subprocess.Popen(
            [program, "--torchft", "--until_stdin_closes", *given],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert process.stderr is not None
        self._stop = weakref.finalize(self, _stop, process, os.getpid())
        first = process.stderr.readline()
        if (listening := re.search(r"listening on \S*:(\d+)", first)) is None:
            self._stop()
            raise BadArgumentError(first.strip())
        self._port = listening[1]
        threading.Thread(target=_show, args=[process.stderr], daemon=True).start()

    def address(self) -> str:
        return f"http://{self._host}:{self._port}"

    def shutdown(self) -> None:
        self._stop()


def _stop(process: "subprocess.Popen[str]", owner: int) -> None:
    if os.getpid() == owner:
        process.kill()  # It stores nothing, and ignores SIGTERM if this process does.
        process.wait()


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        sys.stderr.write(line)


@dataclass
class QuorumMember:
    replica_id: str
    address: str
    store_address: str
    step: int
    world_size: int
    shrink_only: bool
    data: dict[Hashable, object] | None = None


@dataclass
class Timestamp:
    seconds: int
    nanos: int


@dataclass
class Quorum:
    quorum_id: int
    participants: list[QuorumMember]
    created: Timestamp


@dataclass
class LighthouseClient:
    """For a lighthouse that serves torchft. A call waits for it to come up, within its timeout.
    If `addr` is a list with commas, a call goes to the first that it can reach.
    """

    addr: str
    connect_timeout: Duration

    def quorum(
        self,
        replica_id: str,
        timeout: Duration,
        address: str = "",
        store_address: str = "",
        step: int = 0,
        world_size: int = 0,
        shrink_only: bool = False,
        data: dict[Hashable, object] | None = None,
    ) -> Quorum:
        """Waits for the next quorum that has this replica in it. `data` travels as JSON."""
        member = QuorumMember(replica_id, address, store_address, step, world_size, shrink_only)
        requester = vars(member) | {"data": "" if data is None else json.dumps(data)}
        request = json.dumps({"requester": requester})
        reply = _core.torchft_quorum(self.addr, request, _runtime.seconds(timeout))
        quorum = json.loads(reply)["quorum"]
        created = divmod(int(np.datetime64(quorum["created"].rstrip("Z"), "ns").astype(int)), 10**9)
        return Quorum(int(quorum["id"]), list(map(_member, quorum["members"])), Timestamp(*created))

    def heartbeat(self, replica_id: str, timeout: Duration = timedelta(seconds=5)) -> None:
        request = json.dumps({"replica_id": replica_id})
        _core.torchft_heartbeat(self.addr, request, _runtime.seconds(timeout))


def _member(fields: dict[str, Any]) -> QuorumMember:
    """Protobuf's JSON leaves out empty fields, and has large integers as text."""
    return QuorumMember(
        fields["replicaId"],
        fields.get("address", ""),
        fields.get("storeAddress", ""),
        int(fields.get("step", 0)),
        int(fields.get("worldSize", 0)),
        fields.get("shrinkOnly", False),
        json.loads(fields.get("data", "null")),
    )


class ManagerServer:
    """Can be imported, and not made."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError("a replica's shards agree without a server here; use a Manager")


class ManagerClient(ManagerServer):
    pass
