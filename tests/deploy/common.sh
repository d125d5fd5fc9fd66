# shellcheck shell=bash
# Sourced by the checks that deploy train.py, to follow its progress and judge its result. A check
# defines `events`, which prints the event logs of all replicas, and has their output in *.out.
set -Eeuo pipefail
program=$PWD/tests/deploy/train.py

# The check's time limit comes as SIGTERM.
trap 'echo "Failed in line $LINENO: $BASH_COMMAND" >&2; tail -n 40 ./*.out >&2; exit 1' ERR TERM

await() { until "$@" &>/dev/null; do sleep 0.2; done; }
not() { ! "$@"; }

# count PATTERN: the number of events that match.
count() { events 2>/dev/null | grep -c "$1" || true; }
exceeds() { (($(count "$1") > $2)); }

# await_training N: until N replicas commit another step together.
await_training() {
  local commit="\"commit\".*\"participants\":$1}"
  await exceeds "$commit" $(($(count "$commit") + $1))
}

committed() { events | grep -oP '"commit".*"step":\K\d+' | sort -nu; }
steps() { echo $(($(committed | tail -n 1) + 1)); }

is_all_saved() { exceeds "\"checkpoint\".*\"step\":$(steps)," 0; }

has_taken_each_step_once() {
  diff <(committed) <(seq 0 $(($(steps) - 1)))
  # A step that was lost and taken again has been committed in two quorums.
  [[ -z $(events | grep -oP '"commit".*\K"step":\d+,"quorum":"[^"]*"' | sort -u | cut -d , -f 1 | uniq -d) ]]
}

# has_undisturbed_weights FILE
has_undisturbed_weights() {
  mkdir undisturbed
  touch undisturbed/hurry
  env -C undisturbed stayline run --replicas 1 -- python "$program" &>undisturbed.out
  python -c 'import sys, torch
torch.testing.assert_close(*map(torch.load, sys.argv[1:]), rtol=0, atol=1e-9)' "$1" undisturbed/weights.pt
}
