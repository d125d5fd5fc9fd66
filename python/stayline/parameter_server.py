"""torchft's parameter server: each client has a group of two with it, so its death harms no other.

A client posts its group's handle over HTTP, and gets the server's in return. The token signs the
request and is not sent. The group's connections need it too, so the handles alone admit nobody.
"""

import functools
import hashlib
import hmac
import json
import logging
import socket
import threading
import urllib.parse
import urllib.request
import uuid
from abc import ABC, abstractmethod
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stayline._runtime import setting
from stayline.errors import StaylineError
from stayline.process_group import ProcessGroupWrapper

__all__ = ["ParameterServer"]

_log = logging.getLogger("stayline")
_PATH = "/new_session"
_SIGNATURE = "Stayline-Signature"
_MOST_BYTES = 1 << 16
_PATIENCE = 60


def _token() -> str:
    return setting("STAYLINE_TOKEN")


def _signature(handle: bytes) -> str:
    return hmac.new(_key(_token()), handle, "sha256").hexdigest()


@functools.cache
def _key(token: str) -> bytes:
    """Whoever sees a signature can test guesses at the token, so each is made costly."""
    return hashlib.scrypt(token.encode(), salt=b"stayline parameter server", n=4096, r=8, p=1)


class ParameterServer(ABC):
    """It listens on loopback, or on all interfaces if $STAYLINE_TOKEN is set, which clients then
    need too. `store_port` has no effect."""

    def __init__(self, port: int, store_port: int = 0) -> None:
        self._host = socket.gethostname() if _token() else "127.0.0.1"
        self._server = _Server(("" if _token() else self._host, port), _Handler)
        self._server.owner = self
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def address(self) -> str:
        return f"http://{self._host}:{self._server.server_port}{_PATH}"

    def shutdown(self) -> None:
        """Takes no more sessions."""
        self._server.shutdown()
        self._server.server_close()

    @classmethod
    @abstractmethod
    def new_process_group(cls) -> ProcessGroupWrapper:
        """One that has not been configured."""

    @abstractmethod
    def forward(self, session_id: str, pg: ProcessGroupWrapper) -> None:
        """Serves one client, on a thread of its own. The server is rank 0, the client rank 1."""

    @classmethod
    def new_session(cls, address: str) -> ProcessGroupWrapper:
        """For a client."""
        pg = cls.new_process_group()
        group = pg._group(urllib.parse.urlsplit(address).netloc)
        handle = group.handle().encode()
        request = urllib.request.Request(address, handle, {_SIGNATURE: _signature(handle)})
        directly = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with directly.open(request, timeout=_PATIENCE) as reply:
            session, theirs = json.load(reply)
        group.configure(f"session {session}", [theirs, group.handle()], pg._timeout)
        return pg


class _Server(ThreadingHTTPServer):
    owner: ParameterServer


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _PATIENCE

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path != _PATH or not length.isdecimal() or int(length) > _MOST_BYTES:
            return self.send_error(HTTPStatus.BAD_REQUEST, "use ParameterServer.new_session")
        handle, given = self.rfile.read(int(length)), self.headers.get(_SIGNATURE, "")
        if not hmac.compare_digest(given.encode(), _signature(handle).encode()):
            return self.send_error(HTTPStatus.FORBIDDEN, "STAYLINE_TOKEN is not the server's")
        theirs, session = handle.decode(errors="replace"), str(uuid.uuid4())
        pg = self.server.owner.new_process_group()
        group = pg._group(f"{self.client_address[0]}:1")
        reply = json.dumps([session, group.handle()]).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)
        try:
            group.configure(f"session {session}", [group.handle(), theirs], pg._timeout)
            self.server.owner.forward(session, pg)
        except StaylineError as error:
            _log.warning("session %s has ended: %s", session, error)

    def log_message(self, format: str, *args: object) -> None:
        _log.debug(format, *args)
