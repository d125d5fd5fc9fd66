"""The launcher and its completion scripts on a pseudo-terminal, as an emulator shows that."""

import contextlib
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pyte
import pytest

from harness import PATIENCE, PROGRAMS, eventually

WORKER = PROGRAMS / "recovery_worker"
RUN = "stayline run --heartbeat_timeout_ms 30000"
CTRL_C, CTRL_Z = "\x03", "\x1a"


class Terminal:
    """An interactive shell, with job control."""

    def __init__(self, folder, shell):
        self.screen = pyte.Screen(100, 200)
        self._stream = pyte.ByteStream(self.screen)
        self.received = b""
        self.fd, theirs = pty.openpty()
        self.resize(100)
        variables = {"TERM": "xterm", "PS1": "$ ", "HOME": str(folder), "NO_COLOR": ""}
        variables |= {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "WORKER_STEP": "5ms"}
        variables |= {"XDG_STATE_HOME": str(folder / "state"), "LANG": "C.UTF-8"}
        self.shell = subprocess.Popen(
            ["setsid", "--ctty", *shell],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=folder,
            env=variables,
        )
        os.close(theirs)

    def resize(self, columns):
        self.screen.resize(200, columns)
        termios.tcsetwinsize(self.fd, (200, columns))

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def text(self):
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip()

    def shows(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not (match := re.search(pattern, self.text(), re.MULTILINE)):
            assert select.select([self.fd], [], [], max(deadline - time.monotonic(), 0))[0]
            chunk = os.read(self.fd, 1 << 16)
            self.received += chunk
            self._stream.feed(chunk)
        return match

    def start(self, command):
        self.type(f'{command}; echo "status=$?"\n')

    def status(self):
        return int(self.shows(r"^status=(\d+)")[1])

    def close(self):
        """The hang-up ends the shell, and drains what it has started."""
        print(self.text())
        os.close(self.fd)
        self.shell.wait(PATIENCE)


@pytest.fixture
def open_terminal(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *shell: stack.enter_context(contextlib.closing(Terminal(tmp_path, shell)))


@pytest.fixture
def terminal(open_terminal):
    terminal = open_terminal("bash", "--norc")
    terminal.shows(r"^\$$")
    return terminal


def python(folder, source):
    (folder / "program.py").write_text(source)
    return f"{sys.executable} program.py"


def test_one_live_line_stays_below_the_output_fits_and_leaves_no_trace(terminal):
    script = f"(for i in $(seq 20); do echo line $i; sleep 0.05; done) & exec {WORKER} 10"
    terminal.start(f"{RUN} --replicas 2 --kill_every 0.3 --max_kills 1 sh -c {shlex.quote(script)}")
    terminal.shows(r"^step \d+ \| [\d.]+ steps/s \| 2/2 replicas up \| 1 fault.*\Z")
    assert b"\x1b[1mstep" in terminal.received
    terminal.resize(30)
    terminal.shows(r"^step \d+ \| 2/2 replicas up\Z")
    terminal.resize(100)
    terminal.type(CTRL_C)
    assert terminal.status() == 75
    assert "replicas up" not in terminal.text()
    assert re.search(r"^\[replica-.\] line 1$", terminal.text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("before", "after"), [("TERM=dumb", ""), ("", "| cat"), ("", "2>log"), ("NO_COLOR=1", "")]
)
def test_where_there_is_no_live_line_or_no_colour(terminal, tmp_path, before, after):
    terminal.start(f"{before} {RUN} --replicas 2 {WORKER} 10 100 {after}")
    assert terminal.status() == 0
    assert (b"replicas up" in terminal.received) == (before == "NO_COLOR=1")
    assert b"\x1b[1m" not in terminal.received
    for log in [*tmp_path.glob("log"), *tmp_path.rglob("output.log")]:
        assert not re.search("replicas up|\x1b", log.read_text())


BARS = """
import os, pathlib, time, tqdm
name = os.environ["STAYLINE_REPLICA"]
pathlib.Path(name).write_text(str(os.getpid()))
with tqdm.tqdm(total=2, desc="outer", mininterval=0) as outer:
    with tqdm.tqdm(desc=f"inner of {name}", leave=False, mininterval=0) as inner:
        while not os.path.exists("enough"):
            if os.path.exists(f"hush-{name}"):
                inner.close()
                outer.leave = False
                outer.close()
            inner.update()
            outer.refresh()
            time.sleep(0.02)
    outer.update(2)
"""


def test_the_replicas_show_one_set_of_bars_which_outlives_its_replica(terminal, tmp_path):
    terminal.start(f"{RUN} --replicas 3 {python(tmp_path, BARS)}")
    eventually(lambda: len(list(tmp_path.glob("replica-?"))) == 3)
    terminal.shows(r"^outer: .*\ninner of replica-0: .*\nstarting .*\Z")
    (tmp_path / "hush-replica-0").touch()
    with contextlib.suppress(ProcessLookupError):
        os.kill(int((tmp_path / "replica-0").read_text()), signal.SIGKILL)
    terminal.shows(r"^outer: .*\ninner of replica-[12]: .*\nstarting .*\Z")
    (tmp_path / "enough").touch()
    terminal.status()
    assert re.search(r"^outer: 100%", terminal.text(), re.MULTILINE)
    [log] = tmp_path.rglob("output.log")
    assert "outer: 100%" in log.read_text()
    assert not re.search(b"[\r\x1b]", log.read_bytes())


def test_a_pipe_gets_a_bar_at_its_end_and_not_each_update(machine, tmp_path):
    source = "import tqdm\nfor _ in tqdm.trange(500, mininterval=0, miniters=1): pass"
    command = [PROGRAMS / "stayline", "run", "--replicas=3", sys.executable, "-c", source]
    _, output = machine.start(*command).result()
    # A bar that lasts is also printed every half minute, and so may be on a busy machine.
    assert 1 <= output.count("/500") <= 4
    assert "500/500" in output


PROMPTS = """
import getpass, sys
print("hello", input("name? "), sys.stdout.isatty())
print(len(getpass.getpass("secret? ")), "letters")
answer = 41
breakpoint()
print("not reached")
"""


def test_a_single_replica_has_the_terminal(terminal, tmp_path):
    terminal.start(f"{RUN} {python(tmp_path, PROMPTS)}")
    terminal.shows(r"^name\?\Z")
    terminal.type("Ada\n")
    terminal.shows(r"^name\? Ada\nhello Ada True\nsecret\?\Z")
    terminal.type("xyzzy\n")
    terminal.shows(r"^5 letters\n(.*\n)+\(Pdb\)\Z")
    terminal.type("p answer + 1\n")
    terminal.shows(r"^42\n\(Pdb\)\Z")
    terminal.type("quit\n")
    assert terminal.status() == 1
    assert re.search(r"cause +the debugger was quit", terminal.text())
    assert "xyzzy" not in terminal.text()
    [log] = tmp_path.rglob("output.log")
    assert "hello Ada True" in log.read_text()


def test_a_prompt_gets_through_a_pipe(terminal, tmp_path):
    program = python(tmp_path, r"import sys; sys.stdout.write('hello ' + input('name? ') + '\n')")
    terminal.start(f"{RUN} {program} 2>&1 | cat")
    terminal.shows(r"^\[replica-0\] name\?\Z")
    terminal.type("Ada\n")
    terminal.shows(r"^\[replica-0\] hello Ada$")


def test_a_breakpoint_among_several_replicas_says_how_to_get_to_it(terminal, tmp_path):
    terminal.start(f"{RUN} --replicas 2 {python(tmp_path, 'breakpoint(); pass')}")
    assert terminal.status() == 1
    assert "with --replicas 1" in terminal.text().replace("\n", "")


def test_the_echo_comes_back_after_a_kill_and_ctrl_z_gives_the_shell_its_input(terminal, tmp_path):
    script = (
        'mkdir once 2>/dev/null && stty -echo && kill -9 $$; echo "pid $$"; read x; echo got $x'
    )
    terminal.type(f"{RUN} sh -c {shlex.quote(script)}\n")
    state = Path(f"/proc/{terminal.shows(r'^pid ([0-9]+)')[1]}/status")
    assert termios.tcgetattr(terminal.fd)[3] & termios.ECHO
    terminal.type(CTRL_Z)
    terminal.shows(r"Stopped")
    eventually(lambda: "(stopped)" in state.read_text())
    terminal.type("echo $((6 * 7))\n")
    terminal.shows(r"^42$")
    terminal.type("fg\n")
    eventually(lambda: "(stopped)" not in state.read_text())
    terminal.type("it\n")
    terminal.shows(r"^got it$")


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc", "source <(stayline completion bash)"),
        ("zsh -f", "autoload compinit; compinit -u; source <(stayline completion zsh)"),
        (
            "fish --no-config",
            "stayline completion fish | source; set fish_autosuggestion_enabled 0",
        ),
    ],
)
def test_tab_completes_commands_flags_and_paths(open_terminal, tmp_path, shell, setup):
    (tmp_path / "saved-here").mkdir()
    (tmp_path / "train.py").touch()
    terminal = open_terminal(*shell.split())
    terminal.type(f"{setup}; echo {{one,two}}-up\n")
    terminal.shows("^one-up two-up")
    for typed, completed in (
        ("stayline sca", "stayline scale"),
        ("stayline completion z", "stayline completion zsh"),
        ("stayline run --kill_e", "stayline run --kill_every"),
        ("stayline run --no_auto", "stayline run --no_auto_save"),
        ("stayline run --checkpoint_dir sav", "stayline run --checkpoint_dir saved-here"),
        ("stayline run --replicas 2 -- cat tra", "stayline run --replicas 2 -- cat train.py"),
    ):
        terminal.type(f"\x15{typed}\t")
        terminal.shows(re.escape(completed))


@pytest.mark.parametrize("program", ["stayline", "stayline-lighthouse"])
def test_each_program_gives_its_name_and_version(program):
    output = subprocess.check_output([PROGRAMS / program, "--version"], text=True)
    assert re.fullmatch(rf"{program} \d+\.\d+\.\d+\n", output)
