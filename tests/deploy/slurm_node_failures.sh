#!/usr/bin/env bash
# Runs deploy/slurm/train.sbatch on a Slurm of several nodes, in the folder $1, and has two fail:
# first the script's own node, and then another. It is for scripts/deploy-check.
# shellcheck source=tests/deploy/slurm_cluster.sh
source tests/deploy/slurm_cluster.sh
start_slurm "$1" node{1..3}

# By itself, Slurm takes five minutes to notice.
lose() {
  cut_off "$1"
  scontrol update NodeName="$1" State=DOWN Reason=check
}

echo "== The first node fails, and the job is requeued"
job=$(submit --nodes 2)
await_training 2
has "$job" BatchHost=node1
lose node1
await has "$job" Restarts=1
await_training 2

echo "== Another node fails, and the job finishes without it"
has "$job" BatchHost=node2
lose node3
await_training 1
touch hurry
ends_with "$job" COMPLETED 0
has "$job" Restarts=1
has_taken_each_step_once
has_undisturbed_weights weights.pt
