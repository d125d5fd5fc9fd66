"""Judges a run from its logs alone. It shares no code with the library."""

import collections
import json
import re

SAMPLES = 103


class Violation(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


def read(folder):
    """Returns the events, and the trace's lines as lists of words."""
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    return events, [line.split() for line in (folder / "trace").read_text().splitlines()]


def states_of(trace, one_history):
    """Returns (word, parent, cubes) by (quorum, step). Unless steps are kept, every history has the
    same batches, and so the same states."""
    states, by_step = {}, {}
    for kind, quorum, step, *rest in trace:
        if kind == "state":
            require(
                states.setdefault((quorum, int(step)), rest) == rest
                and (by_step.setdefault(step, rest) == rest or not one_history),
                f"G1: two states after step {step}, one of them in quorum {quorum}",
            )
    return states


def committed_batches(events, trace):
    """Returns (epoch, samples) by (quorum, step)."""
    shares = collections.defaultdict(list)
    for kind, quorum, step, *rest in trace:
        if kind == "share" and len(rest) > 1:
            shares[quorum, int(step)].append((int(rest[0]), [int(word) for word in rest[1:]]))
    batches = {}
    for event in events:
        if event["event"] != "commit":
            continue
        step, parts = event["step"], shares[event["quorum"], event["step"]]
        require(
            len(parts) == event["participants"],
            f"G2: step {step} committed with {event['participants']} of {len(parts)} shares",
        )
        epochs = {epoch for epoch, _ in parts}
        require(len(epochs) <= 1, f"G3: members assigned step {step} from different epochs")
        samples = [sample for _, share in parts for sample in share]
        batches[event["quorum"], step] = (min(epochs, default=None), samples)
    return batches


def surviving_history(states, steps):
    """Follows the last state back to the first, and returns the (quorum, step) of each."""
    origins = {(step, word): (quorum, step) for (quorum, step), (word, *_) in states.items()}
    word = next(word for step, word in reversed(origins) if step == steps - 1)
    history = []
    for step in reversed(range(steps)):
        require((step, word) in origins, f"G1: no replica committed what step {step + 1} began at")
        history.append(origins[step, word])
        word = states[history[-1]][1]
    return history


def skipped(events):
    reasons = (event["reason"] for event in events if event["event"] == "skip")
    return {int(re.match(r"skipped sample (\d+)", reason)[1]) for reason in reasons}


def check_samples(batches, states, history, bad):
    epochs = collections.defaultdict(list)
    for epoch, samples in map(batches.get, history):
        epochs[epoch] += samples
    epochs.pop(None, None)  # All that were left of a step had no share in it.
    for epoch, samples in epochs.items():
        require(len(samples) == len(set(samples)), f"G7: epoch {epoch} repeats a sample")
        require(
            len({*samples, *bad}) == SAMPLES or epoch == max(epochs),
            f"G7: epoch {epoch} misses one",
        )
    for key, (_, _, cubes) in states.items():
        require(
            int(cubes) == sum((sample + 1) ** 3 for sample in batches[key][1]),
            f"G3: what step {key[1]} reduced is not the sum over its members' shares",
        )
    return len(epochs)


def check_no_going_back(events, births):
    """`births` has the times at which each replica was started."""
    reached = {}
    for event in events:
        process = (event["replica"], sum(t <= event["time"] for t in births[event["replica"]]))
        if event["event"] in ("commit", "heal"):
            require(
                event["step"] >= reached.get(process, 0),
                f"G4: {process[0]} went back from step {reached.get(process)} to {event['step']}",
            )
            reached[process] = event["step"] + (event["event"] == "commit")


def check(events, trace, births, steps, keep_steps):
    """Returns the number of epochs."""
    states = states_of(trace, one_history=not keep_steps)
    check_no_going_back(events, births)
    batches = committed_batches(events, trace)
    # A shard may have noted a commit of which its replica did not live to tell.
    states = {key: state for key, state in states.items() if key in batches}
    return check_samples(batches, states, surviving_history(states, steps), skipped(events))


def check_the_checker(events, trace, births, steps, keep_steps):
    """Spoils the logs of a good run in one way after another. Each must be caught."""
    last = next(e for e in reversed(events) if e["event"] == "commit" and e["step"] < steps)
    here = [last["quorum"], str(last["step"])]

    def changed(kind, change):
        return [change(row) if row[:3] == [kind, *here] else row for row in trace]

    spoilt = {
        "G1": (events, [*trace, ["state", *here, "0", "0", "0"]]),
        "G2": (events, [*trace, ["share", *here, "0", "1"]]),
        "G3": (events, changed("state", lambda row: [*row[:-1], "0"])),
        "G4": ([*events, {**last, "event": "heal", "step": 0}], trace),
        "G7": (events, changed("share", lambda row: row + row[4:])),
    }
    for guarantee, logs in spoilt.items():
        try:
            check(*logs, births, steps, keep_steps)
        except Violation as violation:
            require(str(violation).startswith(guarantee), f"{violation}, in place of {guarantee}")
        else:
            raise Violation(f"the checker misses a breach of {guarantee}")
