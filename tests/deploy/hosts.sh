#!/usr/bin/env bash
# Follows docs/guides/several-hosts.md and spot-machines.md, with the commands that stand in them and
# a network namespace for each host. Its files are in the folder $1. It is for scripts/deploy-check,
# which gives it a network and mounts of its own.
guides=$PWD/docs/guides
# shellcheck source=tests/deploy/common.sh
source tests/deploy/common.sh
# shellcheck source=tests/deploy/network.sh
source tests/deploy/network.sh
cd "$1"
mkdir shared
cp "$program" shared

# block GUIDE TEXT: the first block of code that has the text.
block() {
  awk -v text="$2" '/^```/ { if (inside && index(code, text)) { printf "%s", code; found = 1; exit }
    inside = !inside; code = ""; next } { code = code $0 "\n" } END { exit !found }' "$guides/$1.md" |
    sed "s|/mnt/shared|$PWD/shared|g"
}

add_hosts head1 head2 gpu{1..5}
trap empty_hosts EXIT

# start HOST CODE: runs it there in the background, with the last command in the shell's place.
declare -A pids
start() {
  XDG_STATE_HOME=$PWD/$1 STAYLINE_EVENTS=$PWD/$1.jsonl on "$1" bash -ec "$2" &>>"$1.out" &
  pids[$1]=$!
}
# ends_with HOST STATUS
ends_with() {
  local status=0
  wait "${pids[$1]}" || status=$?
  ((status == $2))
}
has_lighthouse() { ip netns exec "$1" ss -Htln | grep :29510; }
events() { cat ./*.jsonl; }

echo "== Two hosts train"
bash -ec "$(block several-hosts 'openssl rand')"
lighthouse=$(block several-hosts 'stayline-lighthouse --bind')
start head1 "$lighthouse"
await has_lighthouse head1
replicas=$(block several-hosts 'stayline run')
start gpu1 "$replicas"
start head1 "$replicas"
await_training 4

echo "== They are drained"
start gpu3 "$(block several-hosts 'stayline drain')"
ends_with gpu3 0
grep gpu1-1 gpu3.out
ends_with gpu1 75
ends_with head1 75
is_all_saved

echo "== They resume with a standby, and lose the first lighthouse and its replicas"
start head2 "$lighthouse"
await has_lighthouse head2
replicas=${replicas/cd /$(block several-hosts 10.0.0.2); cd }
start gpu1 "$replicas"
start head1 "$replicas"
await_training 4
cut_off head1
await_training 2

echo "== A spot machine joins, and another is drained"
unit=$(block spot-machines '[Service]')
echo "$unit" >training.service
systemd-analyze verify training.service 2>&1 | not grep .
service="set -a; $(block spot-machines the-token | sed "s/the-token/$(cat shared/token)/; s/0.1:/0.2:/")
  cd $(grep -oP 'WorkingDirectory=\K.*' <<<"$unit"); $(grep -oP 'ExecStart=\K.*' <<<"$unit")"
start gpu2 "$service"
await_training 4
kill -TERM "${pids[gpu1]}"
ends_with gpu1 75
await_training 2

echo "== The last one is drained, and the next resumes"
kill -TERM "${pids[gpu2]}"
ends_with gpu2 75
is_all_saved
saved=$(steps)
start gpu3 "$service"
await_training 2
has_taken_each_step_once

echo "== That one goes with no warning, and the next finishes from the checkpoint"
cut_off gpu3
touch shared/hurry
start gpu4 "$service"
ends_with gpu4 0
grep -m 1 '"commit"' gpu4.jsonl | grep "\"step\":$saved,"
has_undisturbed_weights shared/weights.pt

echo "== A machine that comes after the end does not train"
start gpu5 "$service"
ends_with gpu5 0
not grep '"commit"' gpu5.jsonl
