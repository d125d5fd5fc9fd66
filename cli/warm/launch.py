"""Turns into the fork server, if the replicas' command is one that can be started warm.

cli/fork_server.cc runs this in an isolated interpreter, with the server's settings, its modules and
the command as arguments. The server is that very command with one more entry in PYTHONPATH, whose
`sitecustomize` takes over before the interpreter looks at the script. So it is Python itself that
sets up and runs each replica's program, as in a cold start.

Like the server, this gives up by exiting with the reason as its last words.
"""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

MODULES = ("sitecustomize", "fork_server", "import_record", "import_replay", "process_identity")
# Not -E, -I and -S, under which there is no sitecustomize of ours, nor -i.
OPTION = re.compile(r"-(?P<flags>[bBdOPqRsuvx]*)(?:(?P<letter>[cmWX])(?P<value>.*))?", re.DOTALL)
# For the variables that a replica has and the server has not.
ROOM = 16 << 10


def without_env(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """Splits `env NAME=VALUE... COMMAND`."""
    assigned = {}
    if Path(command[0]).name == "env":
        command = command[1:]
        while len(command) > 1 and (match := re.fullmatch(r"(\w+)=(.*)", command[0], re.DOTALL)):
            assigned[match[1]], command = match[2], command[1:]
    return assigned, command


def first_line(program: str, path: str | None) -> bytes:
    with open(shutil.which(program, path=path) or os.devnull, "rb") as file:
        return file.readline(256)


def interpreter_of(command: list[str], path: str | None) -> list[str]:
    """Python and its options. Whatever else a command does first would not be done for a fork."""
    if (line := first_line(command[0], path)).startswith(b"#!"):
        command = os.fsdecode(line[2:]).split()
        if Path(command[0]).name == "env":
            command = command[2:] if command[1] == "-S" else command[1:]
    is_binary = first_line(command[0], path).startswith(b"\x7fELF")
    if not is_binary or not re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        sys.exit(f"{command[0]} is not the Python interpreter itself")
    interpreter, words = command[:1], iter(command[1:])
    for word in words:
        if word == "--" or not word.startswith("-"):
            break
        if (option := OPTION.fullmatch(word)) is None:
            sys.exit(f"Python has the option {word}")
        interpreter += [f"-{flag}" for flag in option["flags"]]
        if option["letter"] in ("c", "m"):
            break
        if option["letter"]:
            interpreter += [f"-{option['letter']}", option["value"] or next(words)]
    return interpreter


def main() -> None:
    settings, sources = json.loads(sys.argv[1]), sys.argv[2 : 2 + len(MODULES)]
    assigned, command = without_env(sys.argv[2 + len(MODULES) :])
    # Unlike os.environ, this has no locale of Python's choosing.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    environment = dict(entry.split("=", 1) for entry in entries if "=" in entry) | assigned
    interpreter = interpreter_of(command, environment.get("PATH"))

    # Conda's Python has no os.memfd_create.
    archive = ctypes.CDLL(None).memfd_create(b"fork server", 0)
    with open(archive, "wb", closefd=False) as file, zipfile.ZipFile(file, "w") as modules:
        for name, source in zip(MODULES, sources, strict=True):
            modules.writestr(f"{name}.py", source)
    path = environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = f"/proc/self/fd/{archive}" + (f":{path}" if path else "")
    # Were it not to take over, the server would run the user's program.
    probe = subprocess.run(
        [*interpreter, "-c", ""], env=environment, pass_fds=[archive], stdout=subprocess.PIPE
    )
    if not probe.stdout.endswith(b"fork server"):
        sys.exit("this Python does not run a sitecustomize from PYTHONPATH")

    settings |= {"archive": archive, "path": path, "assigned": assigned}
    environment["STAYLINE_FORK_SERVER"] = json.dumps(settings) + " " * ROOM
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    main()
