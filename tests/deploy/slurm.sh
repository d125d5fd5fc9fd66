#!/usr/bin/env bash
# Runs deploy/slurm/train.sbatch on a Slurm of one node, in the folder $1: a replica is killed, the job
# is drained as at its time limit, and a second job resumes. It is for scripts/deploy-check.
set -euo pipefail
script=$PWD/deploy/slurm/train.sbatch
cd "$1"
export SLURM_CONF=$PWD/slurm.conf STAYLINE_EVENTS=$PWD/events.jsonl
mkdir spool state
cat >slurm.conf <<END
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MailProg=/bin/true
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=3
PartitionName=all Nodes=ALL Default=YES
END
# getaddrinfo gives Slurm no IPv4 address unless some interface has one beside 127.0.0.1.
ip address add 10.77.0.1/32 dev lo
slurmctld -D &>slurmctld.log &
slurmd -D &>slurmd.log &
# shellcheck disable=SC2046
trap 'scancel --quiet --name stayline; tail -n 20 ./*.out; kill $(jobs -p)' EXIT
trap 'tail -n 20 ./*.log; exit 1' TERM

await() { until "$@" &>/dev/null; do sleep 0.2; done; }
has_ended() { scontrol show job "$1" | grep -E "JobState=(COMPLETED|FAILED|CANCELLED)"; }
await scontrol ping

export STAYLINE_TOKEN=check
first=$(sbatch --parsable --ntasks 3 "$script" recovery_worker)
await grep '"commit".*"participants":3' events.jsonl
stayline kill task-1-0 --lighthouse "127.0.0.1:$((20000 + first))"
await grep -E '"heal","replica":"task-1-0","step":[1-9]' events.jsonl
scancel --batch --signal TERM "$first"
await has_ended "$first"
scontrol show job "$first" | grep ExitCode=75:0
steps=$(grep -oP '"commit".*"step":\K\d+' events.jsonl | sort -n | tail -n 1)

unset STAYLINE_TOKEN
: >events.jsonl
second=$(sbatch --parsable --ntasks 3 "$script" recovery_worker 1000 $((steps + 100)))
await has_ended "$second"
scontrol show job "$second" | grep ExitCode=0:0
grep -m 1 '"commit"' events.jsonl | grep "\"step\":$((steps + 1)),"
