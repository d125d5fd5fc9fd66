#!/usr/bin/env bash
# Runs a training program on Slurm, as one replica for each task and with a lighthouse of its own:
#
#   sbatch --job-name gpt --ntasks 4 --gpus-per-task 1 train.sbatch python train.py
#
# A job that is pre-empted saves, and resumes when Slurm starts it again. One that is cancelled or
# nears its time limit saves too, and the same command resumes it. See docs/guides/slurm.md.
#SBATCH --job-name=stayline
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -euo pipefail

fail() { echo "train.sbatch: $*" >&2 && exit 1; }
(($#)) || fail "name the program after this file, as in: sbatch train.sbatch python train.py"
stayline=$(command -v stayline) ||
  fail "stayline is not on the PATH; activate the environment that has it, and submit again"

# The plain number of an array's last job would stand for the whole array.
id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# The name decides which checkpoints are resumed. A job with none is named after its command, so
# that it does not resume another experiment.
name=$SLURM_JOB_NAME
[[ $name != stayline ]] || name+=-$(printf '%s\0' "$@" | sha256sum | head -c 8)
export STAYLINE_JOB=${STAYLINE_JOB:-$name}${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}
export STAYLINE_RUN_ID=$SLURM_JOB_ID # A requeued job goes on with the same run.
if [[ -n ${STAYLINE_CHECKPOINT_DIR:-} ]]; then
  folder=$STAYLINE_CHECKPOINT_DIR${SLURM_ARRAY_TASK_ID:+/$SLURM_ARRAY_TASK_ID}
else
  folder=$PWD/checkpoints-$STAYLINE_JOB
fi
export STAYLINE_CHECKPOINT_DIR=$folder
mkdir -p -- "$folder/events"

# While it runs, a job has a file in the folder. Two jobs would remove each other's checkpoints.
handle=$folder/job-$id
finished=$folder/finished-$id
trap 'rm -f -- "$handle" "$finished"' EXIT
install -m 700 /dev/null "$handle"
for file in "$folder"/job-*; do
  other=${file##*/job-}
  [[ $other == "$id" || -z $(squeue --noheader --states R,S --jobs "$other" 2>/dev/null) ]] ||
    fail "job $other is using $folder. Give this one a --job-name of its own," \
      "or --dependency singleton to start it when that one has ended"
done

address_of() { scontrol show node "$1" | grep -oP 'NodeAddr=\K\S+'; }

# Keeps a lighthouse up until this script ends. It has to outlast Slurm's SIGTERM, to choose the
# replica that saves.
serve() {
  trap '' TERM
  while kill -0 $$ 2>/dev/null; do
    stayline-lighthouse --bind "0.0.0.0:$1" --until_stdin_closes || sleep 1
  done
}

lighthouse=${STAYLINE_LIGHTHOUSE:-}
if [[ -z $lighthouse ]]; then
  port=$((20000 + SLURM_JOB_ID % 9000))
  while [[ -n $(ss -Htln "sport = $port") ]]; do ((++port)); done
  lighthouse=$(address_of "$SLURMD_NODENAME"):$port
  # Here that name may stand for loopback, which this node's replicas would then give their peers.
  peer=$(address_of "$(scontrol show hostnames | tail -n 1)")
  peer=$(getent ahostsv4 "$peer" | awk 'NR == 1 { print $1 }')
  STAYLINE_LIGHTHOUSE=$(ip route get "$peer" | grep -oP 'src \K\S+'):$port
  export STAYLINE_LIGHTHOUSE
  export STAYLINE_TOKEN=${STAYLINE_TOKEN:-$(od -An -tx1 -N32 /dev/urandom | tr -d ' \n')}
  exec 9> >(serve $port)
  until answer=$(stayline status 2>&1); do
    ((SECONDS < 120)) || fail "the job's lighthouse has not come up: $answer"
    sleep 0.2
  done
fi

# The job's file is also the stayline command for this job. Only its owner can read the token in it.
{
  echo '#!/usr/bin/env bash'
  printf 'export %s=%q\n' STAYLINE_JOB "$STAYLINE_JOB" STAYLINE_TOKEN "${STAYLINE_TOKEN:-}" \
    STAYLINE_LIGHTHOUSE "$lighthouse"
  printf 'exec %q "$@"\n' "$stayline"
} >"$handle"
echo "train.sbatch: checkpoints and events are in $folder; watch the job with: ${handle@Q} status"

# If the node of this script fails, Slurm lets the job hold its other nodes until the time limit. So
# each task looks out for that until its input closes: all together, about every ten seconds.
# shellcheck disable=SC2317 # The tasks call it.
requeue_if_orphaned() {
  until read -rt $((1 + RANDOM % (20 * SLURM_NTASKS))) || (($? <= 128)); do
    nodes=$(squeue --noheader --states R --jobs "$id" --format %N)
    [[ -n $nodes ]] || continue
    scontrol show hostnames "$nodes" | grep -qxF "$first_node" || scontrol requeue "$id"
  done
}

# Runs one replica, and makes the file $finished if that sees the end of the training.
# shellcheck disable=SC2317
task() {
  export REPLICA_GROUP_ID=$SLURM_PROCID NUM_REPLICA_GROUPS=$SLURM_NTASKS
  # A file for each, since a network file system can lose appends from several nodes.
  export STAYLINE_EVENTS=${STAYLINE_EVENTS:-$STAYLINE_CHECKPOINT_DIR/events/task-$SLURM_PROCID.jsonl}
  exec 9> >(requeue_if_orphaned)
  trap : TERM
  stayline run --replicas 1 --shards "${SHARDS:-1}" --name "task-$SLURM_PROCID" \
    --drain_on_sigterm -- "$@" && touch -- "$finished"
}

# Slurm sends SIGTERM to the replicas itself. The shells have to last until those have saved.
trap : TERM
first_node=$SLURMD_NODENAME
definitions=$(declare -p id finished first_node && declare -f requeue_if_orphaned task)
status=0
srun --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
  ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c "$definitions"'; task "$@"' task "$@" || status=$?

# srun gives the highest status of all tasks, also of one that was drained or lost along the way.
if ((status > 1)) && [[ -e $finished ]]; then status=0; fi

# Slurm does not requeue a job that ends by itself in the grace time of a pre-emption.
job=$(scontrol show job "$id")
if ((status != 0)) && [[ $job =~ JobState=RUNNING && $job =~ PreemptTime=[0-9] ]]; then
  scontrol requeue "$id" || true
fi
((status != 75)) || echo "train.sbatch: saved. Unless Slurm requeues the job, submit it again to resume"
exit $status
