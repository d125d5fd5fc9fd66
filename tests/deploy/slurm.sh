#!/usr/bin/env bash
# Runs deploy/slurm/train.sbatch on a Slurm of one node, in the folder $1. One training run goes
# through a kill, pre-emptions with and without a grace time, the time limit and scancel. It must
# take each step once, and end with the weights of an undisturbed run. It is for scripts/deploy-check.
# shellcheck source=tests/deploy/slurm_cluster.sh
source tests/deploy/slurm_cluster.sh
start_slurm "$1" node

left_nothing() { ip netns exec node ss -Htlnp | not grep -v slurm && not compgen -G 'checkpoints-*/job-*'; }
# preempt JOB: takes the node from it for an urgent job, gives it back, and sees it resume.
preempt() {
  local urgent
  urgent=$(sbatch --parsable --partition high --ntasks 4 --output /dev/null --wrap 'sleep inf')
  await has "$urgent" JobState=RUNNING
  has "$1" JobState=PENDING
  is_all_saved
  await left_nothing
  scancel "$urgent"
  await_training 2
}

echo "== A replica is killed"
job=$(submit --ntasks 2 --time 60)
await_training 2
handle=$(echo checkpoints-stayline-*/job-"$job")
[[ $(stat -c %a "$handle") == 700 ]]
token=$(grep -oP 'STAYLINE_TOKEN=\K\w{64}' "$handle")
"$handle" kill task-1-0
await exceeds '"heal","replica":"task-1-0","step":[1-9]' 0

echo "== The same command is submitted twice"
twin=$(submit)
ends_with "$twin" FAILED 1
grep "job $job is using" "slurm-$twin.out"

echo "== A pre-emption with no grace time"
preempt "$job"
has "$job" Restarts=1

echo "== A pre-emption with a grace time, which the job does not use up"
scontrol update PartitionName=low GraceTime=3600
preempt "$job"
has "$job" Restarts=2

echo "== The time limit"
scontrol update JobId="$job" EndTime=now+120
ends_with "$job" FAILED 75
is_all_saved
[[ $(grep -c 'checkpoints and events are in' "slurm-$job.out") == 3 ]]

echo "== scancel"
job=$(submit --ntasks 2)
await_training 2
scancel "$job"
ends_with "$job" CANCELLED 75
is_all_saved
[[ $(grep -c 'listening on' "slurm-$job.out") == 1 ]] # The lighthouse has outlasted the signal.

echo "== The end, which one replica is drained before"
job=$(submit --ntasks 3)
await_training 3
"${handle%-*}-$job" drain task-2-0
touch hurry
ends_with "$job" COMPLETED 0
grep 'task 2: Exited with exit code 75' "slurm-$job.out"
await left_nothing
not grep -rlF "$token" ./*.out checkpoints-* home

echo "== Each step was taken once, and the weights are those of an undisturbed run"
has_taken_each_step_once
has_undisturbed_weights weights.pt

echo "== The jobs of an array are kept apart, and a program that fails gives status 1"
job=$(sbatch --parsable --array 0-1 --job-name 'a sweep' train.sbatch false)
ends_with "${job}_0" FAILED 1
ends_with "${job}_1" FAILED 1
ls -d 'checkpoints-a sweep-0' 'checkpoints-a sweep-1'
