"""The figures of `stayline report`, and the logs that it reads."""

import gzip
import os
import re

import pytest

from event_logs import Log, command, figures
from harness import PROGRAMS, ROOT, eventually

OF_THE_LAUNCHER = ("run", "start", "death", "exit", "end")


def one_death():
    log = Log().wait(5).form().train(10).wait(0.5).die("b").wait(1.5).all("abort", "b is lost")
    return log.form().train(10).heal("b", 0.25).train(10).wait(3).end()


def faults(run):
    found = [fault for incident in run["incidents"] for fault in incident["faults"]]
    return [(fault["kind"], fault["replica"], fault["cause"]) for fault in found]


def costs(run):
    names = "pause", "healing", "lost", "retried_steps", "lost_steps"
    return [{name: i[name] for name in names if i[name]} for i in run["incidents"]]


@pytest.fixture
def log_file(tmp_path):
    return tmp_path / "events.jsonl"


def test_a_death_costs_a_pause_and_a_heal(log_file):
    run = figures(one_death().write(log_file))
    assert (run["job"], run["steps"], run["step_time"], run["wall"]) == ("story", 30, 1, 40.25)
    assert run["spent"] == {"starting": 5, "training": 30, "recovering": 2.25, "ending": 3}
    assert faults(run) == [("death", "b", "SIGKILL")]
    assert costs(run) == [{"pause": 2, "healing": 0.25, "retried_steps": 1}]
    assert run["incidents"][0]["faults"][0]["away"] == 12.75
    assert [lane["training"] for lane in run["lanes"]] == [32.25, 20, 32.25]


def test_a_rollback_loses_steps_of_several_quorums(log_file):
    log = Log().form().train(10).die("a").form().train(6).die("b").die("c").wait(4)
    log.members = list("abc")
    log.resume(7).all("rollback", "it goes back").train(13).end()
    run = figures(log.write(log_file))
    assert run["steps"] == 20
    assert run["spent"] == {"training": 20, "lost": 9, "recovering": 4}
    assert [len(incident["faults"]) for incident in run["incidents"]] == [1, 2]
    assert costs(run) == [{}, {"pause": 4, "lost": 9, "lost_steps": 9}]


def test_a_drain_is_no_fault_but_a_freeze_and_a_nan_are(log_file):
    log = Log("abcd").form().train(10).add("exit", "d", "drained").wait(0.5)
    log.members.remove("d")
    log.form().train(10).wait(2).members.remove("c")
    log.all("abort", "c is late").form().train(10).heal("c", 1).train(10).wait(1)
    log.all("non_finite", "NaN in w").all("abort", "NaN").form().train(10).end()
    run = figures(log.write(log_file))
    assert faults(run) == [("dropout", "c", "c is late"), ("non_finite", "", "NaN in w")]
    assert run["spent"] == {"training": 50, "recovering": 4, "resizing": 0.5}


def test_a_replica_that_wakes_up_does_not_get_to_name_the_cause(log_file):
    log = Log().form().train(10).wait(2)
    frozen_in = log.events[-1]["quorum"]
    log.members.remove("c")
    log.form().train(10).add("abort", "c", "a is lost", quorum=frozen_in).heal("c", 1).train(10)
    assert faults(figures(log.write(log_file))) == [
        ("dropout", "c", "the others went on without it")
    ]


@pytest.mark.parametrize("launcher_was_killed", [False, True])
def test_a_job_that_was_resumed(tmp_path, launcher_was_killed):
    log = Log().wait(5).form().train(10)
    if not launcher_was_killed:
        log.wait(2).end("SIGTERM", 143)
    split = len(log.events)
    log.wait(100).run().wait(5).resume(8 if launcher_was_killed else 10).train(10).end()
    run = figures(log.write(tmp_path / "both"))
    spent = {"training": 18, "lost": 2} if launcher_was_killed else {"training": 20, "ending": 2}
    assert run["spent"] == spent | {"starting": 10, "stopped": 100}
    assert [kind for kind, *_ in faults(run)] == ["rollback"] * launcher_was_killed
    assert run["ending"] == {"status": 0, "cause": "finished"}

    lines = log.text().splitlines(keepends=True)
    (tmp_path / "z").write_text("".join(lines[:split]))
    (tmp_path / "a").write_text("".join(lines[split:]))
    assert figures(tmp_path / "a", tmp_path / "z") | {"logs": []} == run | {"logs": []}


def test_several_hosts_make_one_job(tmp_path):
    log = one_death()
    first = log.write(tmp_path / "1", keep=lambda event: event["replica"] in ("", "a"))
    second = log.write(tmp_path / "2", keep=lambda event: event["replica"] != "a")
    (tmp_path / "joined").write_text(second.read_text() + first.read_text())
    whole = figures(log.write(tmp_path / "whole")) | {"logs": []}
    assert figures(second, first, first) | {"logs": []} == whole
    assert figures(tmp_path / "joined") | {"logs": []} == whole


def test_without_a_launcher_a_second_job_and_a_resumption_are_no_faults(log_file):
    log = one_death().wait(50).run()
    log.step = 0
    log.form().train(10).wait(20).resume(10).train(10)
    run = figures(log.write(log_file, keep=lambda event: event["event"] not in OF_THE_LAUNCHER))
    assert faults(run) == [("dropout", "b", "b is lost")]
    assert run["spent"] == {"training": 50, "recovering": 2.25, "stopped": 73}


def test_a_log_of_the_last_release():
    """Three replicas made 60 steps, and `--kill_every` killed one of them."""
    run = figures(ROOT / "tests/data/event-log-format-1.jsonl")
    assert (run["steps"], run["replicas"], run["notes"]) == (60, 3, [])
    assert [kind for kind, *_ in faults(run)] == ["dropout"]


def test_a_run_that_is_still_being_written(log_file):
    text = Log().form().train(10).text()
    log_file.write_text(text + text.splitlines()[-1][:40])
    run = figures(log_file)
    assert (run["steps"], run["ending"], run["notes"], faults(run)) == (10, None, [], [])


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \n\n").rstrip(),
        lambda text: text.replace('"event"', '"host": "new", "event"'),
    ],
)
def test_a_log_that_another_program_has_saved(log_file, change):
    clean = figures(one_death().write(log_file))
    log_file.write_bytes(change(log_file.read_text()).encode())
    assert figures(log_file) == clean


def test_a_rotated_log_is_read_from_its_older_part(log_file):
    clean = figures(one_death().write(log_file))
    lines, older = log_file.read_text().splitlines(keepends=True), log_file.with_suffix(".jsonl.1")
    older.write_text("".join(lines[:45]))
    log_file.write_text("".join(lines[45:]))
    assert figures(log_file.parent) == figures(older, log_file) == clean


def test_lines_that_are_no_events_are_skipped_and_named(log_file):
    log = one_death()
    clean = figures(log.write(log_file))
    log.add("of_a_later_release").add("commit", "a", time=1e300).add("commit", "a", step=2**63 - 1)
    log_file.write_text("[1]\n" + log.text())
    run = figures(log_file)
    assert run["notes"] == [
        f"skipped 4 lines that are no events; the first is line 1 of {log_file}"
    ]
    assert run | {"notes": []} == clean


def test_different_jobs_are_not_mixed_silently(tmp_path):
    first, other = one_death().write(tmp_path / "1"), Log("xy").wait(7)
    other.quorum = 100
    other.form().train(20).write(tmp_path / "2")
    assert "overlap in time" in figures(first, tmp_path / "2")["notes"][0]
    done = command(first, Log(job="other").write(tmp_path / "3"), "-o", "-")
    assert done.returncode == 1
    assert "several jobs (other and story)" in done.stderr


def test_each_error_says_what_to_do(machine, log_file):
    text = one_death().write(log_file).read_text()
    for name, content in ("empty", b""), ("gz", gzip.compress(text.encode())), ("txt", b"hi\n"):
        (machine.folder / name).write_bytes(content)
    (machine.folder / "folder").mkdir()
    for arguments, message in [
        ([], "no run has left its events in .*; start one"),
        (["missing"], "cannot read missing: No such file.*; name a run's folder"),
        (["folder"], "folder has no events.jsonl; name"),
        (["empty"], "no event in empty yet"),
        (["gz"], "gz is not an event log.*uncompressed"),
        (["txt"], "txt is not an event log"),
        ([log_file, "-o", "missing/page.html"], "cannot write missing/page.html: .*-o"),
        ([log_file, "-o", "/dev/full"], "cannot write /dev/full: No space"),
        (["-o", log_file, log_file], "is not overwritten"),
    ]:
        done = command(*arguments, cwd=machine.folder)
        assert done.returncode == 1
        assert re.search(message, done.stderr), done.stderr
    assert log_file.read_text() == text
    assert not list(machine.folder.glob("*.html"))


def test_with_no_argument_it_takes_the_latest_run(machine):
    for age, name in enumerate(["ended/new", "runs/old", "ended/older"]):
        (folder := machine.folder / "state/stayline" / name).mkdir(parents=True)
        os.utime(Log(job=name).write(folder / "events.jsonl"), (1000 - age, 1000 - age))
    done = command(cwd=machine.folder)
    assert re.fullmatch("wrote stayline-report.html from .*/new/events.jsonl\n", done.stdout)
    assert '"job":"ended/new"' in (machine.folder / "stayline-report.html").read_text()


def test_a_real_run_with_known_kills(machine):
    """It trains until both victims are back, and is then drained."""
    events = machine.folder / "all.jsonl"
    launcher = machine.start(
        *(PROGRAMS / "stayline", "run", "--replicas=3", "--kill_every=300ms", "--max_kills=2"),
        *("--heartbeat_timeout_ms=60000", "--least_patience_ms=60000"),
        *("--", PROGRAMS / "recovery_worker"),
        STAYLINE_EVENTS=events,
        WORKER_STEP="5ms",
    )

    def both_are_back():
        done = command("-o", "-")
        return done.stdout.count('"kind":"death"') == 2 and '"away":null' not in done.stdout

    eventually(both_are_back)
    launcher.terminate()
    status, output = launcher.result()
    run = figures()
    deaths = [(replica, cause) for kind, replica, cause in faults(run) if kind == "death"]
    assert [cause for _, cause in deaths] == ["SIGKILL from --kill_every"] * 2
    assert run["ending"]["status"] == status
    assert run["steps"] == int(re.search(r"\n  steps +([\d,]+)", output)[1].replace(",", ""))
    assert 0 < run["spent"]["training"] < run["wall"]
    # The replicas' own log has every commit, where the launcher's has only some.
    assert figures(events)["steps"] == run["steps"]
