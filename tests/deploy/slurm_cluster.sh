# shellcheck shell=bash
# A real Slurm for the checks of deploy/slurm/train.sbatch. The check is its controller and its login
# node, and each compute node is a host of network.sh.
# shellcheck source=tests/deploy/common.sh
source tests/deploy/common.sh
# shellcheck source=tests/deploy/network.sh
source tests/deploy/network.sh

# start_slurm FOLDER NODE...: goes to that folder. Partition `high` pre-empts `low`, the default.
start_slurm() {
  cp deploy/slurm/train.sbatch "$program" "$1"
  cd "$1" || return
  shift
  add_hosts "$@"
  export SLURM_CONF=$PWD/slurm.conf XDG_STATE_HOME=$PWD/home
  mkdir state
  # A requeued job waits for its credential to expire, by default for two minutes.
  cat >slurm.conf <<END
ClusterName=check
SlurmctldHost=localhost(10.0.0.100)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd-%n.pid
NodeName=$(IFS=, && echo "$*") CPUs=4
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=high Nodes=ALL PriorityTier=2
END
  slurmctld -D &>slurmctld.log &
  controller=$!
  trap 'empty_hosts; kill $controller' EXIT
  local node
  for node; do
    mkdir "spool-$node"
    on "$node" slurmd -D &>"slurmd-$node.log" &
    disown
  done
  await has_idle_nodes $#
}

has_idle_nodes() { [[ $(sinfo --noheader --partition low --states idle --format %D) == "$1" ]]; }

# submit [SBATCH_FLAG...]: always the same command, and no setting.
submit() { sbatch --parsable "$@" train.sbatch python train.py; }
events() { cat checkpoints-stayline-*/events/*.jsonl; }

# has JOB PATTERN
has() { [[ $(scontrol show job "$1") =~ $2 ]]; }

# ends_with JOB STATE STATUS
ends_with() {
  await has "$1" 'JobState=(COMPLETED|FAILED|CANCELLED|TIMEOUT|PREEMPTED|NODE_FAIL)'
  has "$1" "JobState=$2.* ExitCode=$3:0"
}
