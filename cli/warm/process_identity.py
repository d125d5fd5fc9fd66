"""What the kernel shows of a process: its command line, its environment, its descriptors and its
ties to the launcher. The fork server hides a replica's, and gives them to each of its forks.

For a cold start, cli/child.cc does the same between fork and exec.
"""

import ctypes
import fcntl
import os
import select
import signal
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class Identity:
    """Is made in the server, while that still looks like a replica."""

    def __init__(self) -> None:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        self._arguments = range(int(fields[45]), int(fields[46]))
        self._variables = range(int(fields[47]), int(fields[48]))
        self._command = ctypes.string_at(self._arguments.start, len(self._arguments))
        self._name = Path("/proc/self/comm").read_bytes().removesuffix(b"\n")
        block = ctypes.string_at(self._variables.start, len(self._variables))
        self.environment = parse_variables(block.split(b"\0"))
        # The interpreter may have set some while it started, such as the locale.
        self._since_exec = dict(os.environb.items() - self.environment.items())
        self._launcher = os.getppid()
        owners = {fd: fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ASYNC for fd in descriptors()}
        self._lifeline = max(fd for fd, signals in owners.items() if signals)

    def hide(self, title: bytes) -> None:
        """So that nobody who looks for a replica by its command finds the server."""
        _overwrite(self._arguments, title[: len(self._arguments) - 1])
        Path("/proc/self/comm").write_bytes(title)

    def set_environment(self, variables: dict[bytes, bytes]) -> None:
        """As exec leaves it: in /proc, in the C library and in os.environ."""
        entries = [b"%s=%s\0" % variable for variable in variables.items()]
        os.environb.clear()
        os.environb.update(variables)
        _libc.clearenv()
        _overwrite(self._variables, b"".join(entries))
        address = self._variables.start
        for entry in entries:
            _libc.putenv(ctypes.c_void_p(address))
            address += len(entry)
        os.environb.update(self._since_exec)

    def take_on(self, out: int, err: int, lifeline: int, *, has_input: bool) -> None:
        """For a fork that the launcher has adopted. The three are descriptors of the launcher's."""
        if not has_input:
            with Path(os.devnull).open() as null:
                os.dup2(null.fileno(), 0)
        for theirs, mode, ours in (
            (out, os.O_WRONLY, 1),
            (lifeline, os.O_RDONLY, self._lifeline),
            (err, os.O_WRONLY, 2),
        ):
            opened = self.open_launchers(theirs, mode)
            os.dup2(opened, ours)
            os.close(opened)
        # Up to here the fork is in the server's process group, and is killed with that.
        os.setsid()
        fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(self._lifeline, fcntl.F_SETSIG, signal.SIGTERM)
        fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        closed = select.poll()
        closed.register(self._lifeline)
        if os.getppid() != self._launcher or closed.poll(0):
            os._exit(1)
        _overwrite(self._arguments, self._command)
        Path("/proc/self/comm").write_bytes(self._name)

    def open_launchers(self, fd: int, mode: int) -> int:
        """Opens an end of one of the launcher's pipes or pseudo-terminals."""
        return os.open(f"/proc/{self._launcher}/fd/{fd}", mode | os.O_NOCTTY)


def descriptors() -> set[int]:
    # One of those listed is the listing's own.
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}


def parse_variables(entries: list[bytes]) -> dict[bytes, bytes]:
    parts = (entry.partition(b"=") for entry in entries)
    return {name: value for name, equals, value in parts if equals}


def _overwrite(addresses: range, content: bytes) -> None:
    if len(content) > len(addresses):
        raise MemoryError("the replica's environment does not fit")
    ctypes.memmove(addresses.start, content.ljust(len(addresses), b"\0"), len(addresses))
