#!/usr/bin/env bash
# One replica for each task, and a lighthouse of the job's own:
#   sbatch --nodes 4 --gpus-per-task 8 --export ALL,SHARDS=8 deploy/slurm/train.sbatch python train.py
# Two minutes before the time limit the replicas are drained, and the same command resumes.
#SBATCH --job-name=stayline
#SBATCH --no-kill
#SBATCH --signal=B:TERM@120
set -euo pipefail

STAYLINE_TOKEN=${STAYLINE_TOKEN:-$(od -An -tx1 -N32 /dev/urandom | tr -d ' \n')}
export STAYLINE_TOKEN
export STAYLINE_JOB=$SLURM_JOB_NAME STAYLINE_RUN_ID=$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
export STAYLINE_CHECKPOINT_DIR=${STAYLINE_CHECKPOINT_DIR:-$PWD/checkpoints-$SLURM_JOB_NAME}

# To lose this node is to lose the job. A lighthouse that runs elsewhere avoids that.
if [[ -z ${STAYLINE_LIGHTHOUSE:-} ]]; then
  port=$((20000 + SLURM_JOB_ID % 9000))
  stayline-lighthouse --bind "0.0.0.0:$port" &
  lighthouse=$!
  trap 'kill $lighthouse' EXIT
  address=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
  export STAYLINE_LIGHTHOUSE=$address:$port
  until stayline status &>/dev/null; do
    kill -0 $lighthouse
    sleep 0.2
  done
fi

# shellcheck disable=SC2016 # Each task expands its own number.
srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c '
  exec stayline run --replicas 1 --shards "${SHARDS:-1}" --name "task-$SLURM_PROCID" \
    --drain_on_sigterm -- "$@"' replica "$@" &
replicas=$!
trap 'stayline drain --all || true' TERM

# The signal cuts a wait short.
while kill -0 $replicas 2>/dev/null; do wait $replicas || true; done
wait $replicas
