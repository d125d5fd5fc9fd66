"""`stayline doctor`, with each check failing for real. tests/python and tests/nccl have more."""

import ctypes
import errno
import os
import re
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import PATIENCE, PROGRAMS, ROOT, TOKEN


@pytest.fixture
def doctor(machine):
    """Returns the exit status and the output. `after` is a shell command that changes its limits
    or its mounts. It finds no Python, and so is quick."""

    def run(*flags, after="true", preexec_fn=None, **variables):
        shell = ["unshare", "--mount", "sh", "-c", f'{after} && PATH=/nowhere exec "$@"', "sh"]
        done = subprocess.run(
            [*shell, PROGRAMS / "stayline", "doctor", *flags],
            env=os.environ | variables,
            cwd=machine.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            preexec_fn=preexec_fn,
        )
        assert TOKEN not in done.stdout + done.stderr
        assert done.returncode == ("PROBLEM" in done.stdout), done.stdout + done.stderr
        return re.sub(" +", " ", done.stdout)

    return run


def assert_finds(output, finding, fix=""):
    assert re.search(f"^{finding}.*\n.*{fix}", output, re.MULTILINE), output


def test_a_sound_machine_passes_and_nothing_is_left_or_contacted(doctor, machine):
    with socket.create_server(("127.0.0.1", 29510)) as usual:
        output = doctor("--checkpoint_dir", "new/deep folder")
        usual.setblocking(False)
        with pytest.raises(BlockingIOError):
            usual.accept()
    assert "Found no problems" in output
    assert f"checkpoints {machine.folder}/new/deep folder" in output
    assert "note lighthouse none is named" in output
    assert list(machine.folder.iterdir()) == []


def test_a_kernel_without_process_descriptors(doctor):
    def lack_pidfd_open():
        load_number, jump_if, answer = 0x20, 0x15, 0x06
        refuse, allow, pidfd_open = 0x50000 | errno.ENOSYS, 0x7FFF0000, 434
        steps = [(load_number, 0, 0, 0), (jump_if, 0, 1, pidfd_open)]
        steps += [(answer, 0, 0, refuse), (answer, 0, 0, allow)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        set_seccomp, by_filter = 22, 2
        assert ctypes.CDLL(None).prctl(set_seccomp, by_filter, program, 0, 0) == 0

    assert_finds(doctor(preexec_fn=lack_pidfd_open), "PROBLEM Linux .*cannot watch", "Linux 5.4")


def test_too_few_descriptors_for_the_job(doctor):
    assert "ok open files up to 300" in doctor("--replicas=8", after="ulimit -n 300")
    assert_finds(doctor("--replicas=99", after="ulimit -n 300"), "PROBLEM open files .*ulimit -n")


def test_folders_that_are_small_full_or_read_only(doctor, machine):
    disk = machine.folder / "disk"
    disk.mkdir()
    flags, home = ("--checkpoint_dir", "disk/new"), {"XDG_STATE_HOME": str(disk)}
    small = "mount -t tmpfs -o size=1m none disk"

    output = doctor(*flags, after=f"{small} && mount -t tmpfs -o size=64m none /dev/shm", **home)
    assert_finds(output, "warning /dev/shm only 6. MiB free", "--shm-size")
    assert_finds(output, "warning run folder .* has only", "XDG_STATE_HOME")
    assert_finds(output, "warning checkpoints .* has only", "larger disk")

    output = doctor(*flags, after=f"{small} && fallocate -l 1m disk/all")
    assert_finds(output, "PROBLEM checkpoints .*No space left", "--checkpoint_dir")

    output = doctor(after="mount -t tmpfs -o ro none disk", STAYLINE_CHECKPOINT_DIR="disk", **home)
    assert_finds(output, "warning run folder cannot create .*Read-only", "XDG_STATE_HOME")
    assert_finds(output, "PROBLEM checkpoints .*Read-only")

    (disk / "file").touch()
    assert_finds(doctor("--checkpoint_dir=disk/file/x"), "PROBLEM checkpoints .*Not a directory")


def test_every_bad_value_is_reported_once(doctor):
    values = {
        "AUDIT_STEPS": "-1",
        "BACKEND": "gloo",
        "CHECKPOINT_EVERY": "often",
        "ENCRYPT": "1",
        "EVENTS": "missing/events.jsonl",
        "INTERFACE": "eth99",
        "KEEP_STEPS": "maybe",
        "LOG": "debug",
        "MIN_REPLICAS": "two",
        "TOKEN": "two\nlines",
        "TRANSPORT": "udp",
    }
    output = doctor(STAYLINE_JOB="fine", **{f"STAYLINE_{k}": v for k, v in values.items()})
    assert sorted(re.findall(r"Correct or unset STAYLINE_(\w+)", output)) == list(values)
    assert f"Found {len(values)} problems" in output


def test_misspelt_variables(doctor):
    meant = {
        "STAYLINE_TOKNE": "STAYLINE_TOKEN",
        "STAYLNE_LIGHTHOUSE": "STAYLINE_LIGHTHOUSE",
        "STAYLINE_CHECKPOINT_DIRECTORY": "STAYLINE_CHECKPOINT_DIR",
        "stayline_job": "STAYLINE_JOB",
    }
    of_kubernetes = {"STAYLINE_LIGHTHOUSE_PORT": "x", "STAYLINE_LIGHTHOUSE_SERVICE_HOST": "x"}
    output = doctor(**dict.fromkeys(meant, TOKEN), **of_kubernetes, STAYLINE_MY_DATA="x")
    for typed, name in meant.items():
        assert_finds(output, f"PROBLEM variables {typed} has no effect", f"Rename it to {name}")
    assert re.findall(r"warning variables (\w+)", output) == ["STAYLINE_MY_DATA"]
    assert f"Found {len(meant)} problems" in output


def test_it_knows_every_variable_that_stayline_reads(doctor):
    sources = [
        ROOT / "src/base/environment.h",
        *ROOT.glob("cli/**/*.*"),
        *ROOT.glob("python/**/*.py"),
    ]
    text = "".join(path.read_text() for path in sources if path.suffix in (".cc", ".h", ".py"))
    names = set(re.findall(r'"(STAYLINE_[A-Z_]+)"', text))
    assert len(names) > 30
    assert "no effect" not in doctor(**dict.fromkeys(names, ""))


def test_a_lighthouse_and_its_token(doctor, machine, lighthouse):
    named = ("--lighthouse", lighthouse.address)
    assert_finds(doctor(*named, STAYLINE_TOKEN=TOKEN), "ok lighthouse .* has the same token")
    assert lighthouse.cli("status", "--json")[1].count('"name"') == 0  # It has joined nothing.
    assert_finds(doctor(*named), "PROBLEM lighthouse .*STAYLINE_TOKEN", "same STAYLINE_TOKEN")

    output = doctor(STAYLINE_LIGHTHOUSE=lighthouse.address, STAYLINE_TOKEN="guess")
    assert_finds(output, "PROBLEM lighthouse .*STAYLINE_TOKEN is another")
    assert_finds(output, "warning token it is so short", "openssl rand")

    plain = ("--lighthouse", machine.lighthouse(token="").address)
    assert_finds(doctor(*plain), "ok lighthouse .* has no token")
    assert_finds(doctor(*plain, STAYLINE_TOKEN=TOKEN), "PROBLEM lighthouse .*STAYLINE_TOKEN")


def test_lighthouses_that_cannot_be_reached(doctor, lighthouse):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = "{}:{}".format(*closed.getsockname())
        assert_finds(doctor("--lighthouse", nobody), f"PROBLEM lighthouse .*{nobody}", "firewall")
        output = doctor("--lighthouse", f"{nobody},{lighthouse.address}", STAYLINE_TOKEN=TOKEN)
    assert_finds(output, f"warning lighthouse .*{nobody}")
    assert_finds(output, f"ok lighthouse {lighthouse.address}")
    # The two values have been mixed up.
    output = doctor(STAYLINE_LIGHTHOUSE=TOKEN, STAYLINE_TOKEN=TOKEN)
    assert_finds(output, r"PROBLEM lighthouse .*\(the token\)", "host:port")


def test_a_lighthouse_of_another_release(doctor, machine):
    """A real one, behind a proxy that makes its callers seem newer."""
    real, service = machine.lighthouse(token=""), "stayline.wire.Lighthouse"
    session, upward = real.method(service, "Session", "stream_stream")

    def relay(messages, _context):
        first = next(messages)
        first.hello.protocol_version += 1
        yield next(session(iter([first]), timeout=PATIENCE)).SerializeToString()

    methods = {
        "GetStatus": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "Session": grpc.stream_stream_rpc_method_handler(relay, upward.FromString),
    }
    proxy = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(service, methods)]
    )
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    machine.callback(proxy.stop, None)
    output = doctor("--lighthouse", f"127.0.0.1:{port}")
    assert_finds(output, "PROBLEM lighthouse .* another release.* version", "same release")
