"""Injects faults into a real job, and checks what came of it. See docs/internals/testing.md."""

import argparse
import collections
import random
import re
import signal
import statistics
import subprocess
import time

import checker
import entry
from cluster import BAD_SAMPLES, HEARTBEAT_TIMEOUT, UNHURRIED, WORDS, Cluster, footprint
from faults import ELDER, KINDS, Faults
from network import Network

# How far the last quarter of a process's incarnation may be above the second.
SLACK = {"KiB": 1024, "threads": 1, "descriptors": 1}


def draw(rng, done, total, has_seen_nan):
    """One to three faults that can overlap. The first few go through all kinds."""
    if done < len(KINDS):
        return [list(KINDS)[done]]
    # The first may have gone down with a step that failed anyway, and chance may bring no other.
    if not has_seen_nan:
        return ["non_finite_gradient"]
    # The last lighthouse lives for half of the run, so that a leak can show in it too.
    kinds = [kind for kind in KINDS if kind != "restart_lighthouse" or done < total / 2]
    drawn = rng.choices(kinds, [KINDS[kind][0] for kind in kinds], k=rng.choice([1, 2, 2, 3]))
    if alone := [kind for kind in drawn if KINDS[kind][1] == "all"]:
        return alone[:1]
    return list({KINDS[kind][1]: kind for kind in drawn}.values())


def shards_of(elder):
    return {f"shard {i} of {ELDER}": process for i, process in enumerate(elder)}


def inject(cluster, rng, total):
    """Returns how many of each fault there were, and the footprints of the long-lived processes."""
    faults, tally, footprints = Faults(cluster, rng), collections.Counter(), {}
    elder, stalls = cluster.replicas[ELDER], cluster.stalls(ELDER)
    watched = shards_of(elder)
    while tally.total() < total:
        kinds = draw(rng, tally.total(), total, cluster.has_seen_nan)
        lifts = []
        for kind in kinds:
            lifts.append(getattr(faults, kind)())
            time.sleep(rng.uniform(0, 0.03))
        if any(lifts):
            time.sleep(rng.uniform(0, 1.6 * HEARTBEAT_TIMEOUT))
        for lift in filter(None, lifts):
            lift()
        tally.update(kinds)
        faults.await_drains()
        cluster.await_training(len(cluster.names))
        if cluster.replicas[ELDER] is not elder:
            # A busy machine may freeze one shard. A freeze of all of them has to be excused.
            stalled = cluster.stalls(ELDER) > stalls and "freeze_replica" not in kinds
            assert stalled, f"replica {ELDER} ended, though nothing killed it"
            elder, stalls = cluster.replicas[ELDER], cluster.stalls(ELDER)
            # Leaks are looked for in the longer of its lives.
            watched = shards_of(elder) if tally.total() < total / 2 else {}
            footprints |= {name: [] for name in watched}
        if "restart_lighthouse" in kinds:
            footprints["the lighthouse"] = []
        for name, process in {**watched, "the lighthouse": cluster.lighthouse}.items():
            footprints.setdefault(name, []).append(footprint(process))
    return tally, footprints


def finish(cluster):
    """Drains all onto a full disk, resumes from what they saved elsewhere, and finishes. Returns
    the number of steps."""

    def await_exits(code):
        processes = [process for replica in cluster.replicas.values() for process in replica]
        cluster.wait("all to exit", lambda: all(p.poll() is not None for p in processes))
        assert {process.returncode for process in processes} == {code}, "a wrong exit status"

    make_room = cluster.fill_disk()
    for name in cluster.names:
        cluster.signal(name, signal.SIGTERM)
    await_exits(75)
    make_room()
    events, _ = checker.read(cluster.folder)
    saved = max(event["step"] for event in events if event["event"] == "checkpoint")
    reached = max(event["step"] for event in events if event["event"] == "commit") + 1
    checker.require(saved == reached, f"G9: the drain saved step {saved}, and not {reached}")
    # All have to be there at the end of these few steps, even one that starts late or stalls.
    cluster.stop_lighthouse()
    cluster.start_lighthouse([*UNHURRIED, f"--all_replicas={len(cluster.names)}"])
    for name in cluster.names:
        cluster.start(name, saved + 200)
    await_exits(0)
    last = list(cluster.disk.glob(f"step-{saved + 200:010}-*.ckpt"))
    checker.require(len(last) == cluster.shards, "G9: the last state is not in the job's folder")
    return saved + 200


def undisturbed_result(cluster, steps):
    command = [cluster.programs / "stayline", "run", "--replicas", "1", "--"]
    command += [cluster.programs / "recovery_worker", str(WORDS), str(steps)]
    variables = {"WORKER_STEP": "1ns", "STAYLINE_INTERFACE": "lo", **BAD_SAMPLES}
    variables["XDG_STATE_HOME"] = str(cluster.folder / "state")
    undisturbed = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=600
    )
    return undisturbed.stdout


def check_weights(cluster, steps):
    # A kept step has fewer samples, so the replicas can only be held against each other.
    one = (cluster.folder / f"{ELDER}.0.log").read_text()
    expected = re.findall(
        r"result .*", one if cluster.keep_steps else undisturbed_result(cluster, steps)
    )
    for log in cluster.folder.glob("?.*.log"):
        found = re.findall(r"result .*", log.read_text())
        checker.require(found == expected != [], f"G1: {log.stem} ends at {found}, not {expected}")


def check_findings(events, tally, overwritten):
    """A NaN may go down with a step that fails anyway. Each flipped bit is found, and no other."""

    def count(kind):
        return len({event["quorum"] for event in events if event["event"] == kind})

    checker.require(count("stop") == 0, "G10: the job stopped")
    checker.require(0 < count("non_finite") <= tally["non_finite_gradient"], "G10: no NaN is seen")
    skipped = checker.skipped(events)
    checker.require(skipped and all(i % 5 == 0 for i in skipped), f"samples {skipped} were skipped")
    print(f"{len(skipped)} bad samples were found and skipped.")
    missed = tally["flip_bit"] - count("damage")
    checker.require(0 <= missed <= overwritten, f"G10: {count('damage')} audits failed")


def check_flat(footprints):
    for name, samples in footprints.items():
        quarter = max(len(samples) // 4, 1)
        for what, slack in SLACK.items():
            early, late = (
                statistics.median(sample[what] for sample in part)
                for part in (samples[quarter : 2 * quarter], samples[-quarter:])
            )
            print(f"{name}: {early:.0f} {what} in the second quarter, {late:.0f} in the last")
            checker.require(late <= early + slack, f"{name} leaks {what}")


def run(options, folder):
    begun = time.monotonic()
    with (
        Network("abcd") as network,
        Cluster(
            options.programs.resolve(), folder, network, options.shards, options.keep_steps
        ) as cluster,
    ):
        cluster.start_lighthouse()
        for name in cluster.names:
            cluster.start(name)
        cluster.await_training(len(cluster.names))
        tally, footprints = inject(cluster, random.Random(options.seed), options.faults)
        steps = finish(cluster)
    events, trace = checker.read(folder)
    epochs = checker.check(events, trace, cluster.births, steps, options.keep_steps)
    checker.check_the_checker(events, trace, cluster.births, steps, options.keep_steps)
    check_weights(cluster, steps)
    check_findings(events, tally, cluster.flips_overwritten)
    for kind, count in sorted(tally.items()):
        print(f"{count:6}  {kind}")
    keepers = {e["quorum"] for e in events if e.get("reason", "").startswith("keeps the step")}
    kept = keepers & {e["quorum"] for e in events if e["event"] == "commit"}
    checker.require(kept, "no step was kept")
    print(f"{len(kept)} steps were {'kept' if options.keep_steps else 'made up'}.")
    check_flat(footprints)
    quorums = len({event["quorum"] for event in events if event["event"] == "quorum"})
    print(
        f"{tally.total()} faults, {quorums} quorums, {steps} steps and {epochs} epochs in "
        f"{time.monotonic() - begun:.0f} s: no divergence, no hang, no sample lost or repeated."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=80)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--keep_steps", action="store_true")
    options = entry.parse(parser)
    if options.faults < 50:
        parser.error("--faults must be at least 50")
    entry.run_in_a_folder(run, options)


if __name__ == "__main__":
    main()
