#!/bin/sh
# Starts a real one-node Slurm, and runs examples/clusters/slurm.sbatch on it with two tasks.
#   tests/launch/clusters/slurm.sh examples/loop_nnx.py
# WHEN_READY is a command, such as scancel, that gets the job's id once both tasks have printed "ready".
# Needs root, and: apt install slurmctld slurmd slurm-client munge iproute2
# The daemons live in namespaces of their own, so they reach no network and end with this script.
set -eu
if [ $$ != 1 ]; then
  exec unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
fi
PATH="$PATH:/usr/sbin:/sbin"
examples="$(dirname "$0")/../../../examples"
state="$(mktemp -d)"
# The daemons write here until this script has ended, so their files go with the mount and not by rm.
mount -t tmpfs tmpfs "$state"
trap 'umount --lazy "$state" && rmdir "$state" || true' EXIT
chmod 755 "$state"

hostname localhost
ip link set lo up
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address add 10.0.0.1/32 dev lo

export SLURM_CONF="$state/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=trial
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
CONF
mungekey --keyfile="$state/munge.key"
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
  --pid-file="$state/munge.pid" --seed-file="$state/munge.seed" --log-file="$state/munge.log"
slurmctld -L "$state/slurmctld.log"
slurmd -L "$state/slurmd.log"

waited=0
until [ "$(sinfo --noheader --format=%t)" = idle ]; do
  if [ $((waited += 1)) -gt 120 ]; then
    cat "$state"/*.log >&2
    exit 1
  fi
  sleep 1
done

touch "$state/job.out"
job=$(sbatch --parsable --nodes=1 --ntasks-per-node=2 --gres=none --output="$state/job.out" \
  "$examples/clusters/slurm.sbatch" "$@")
while [ -n "$(squeue --noheader)" ]; do
  if [ -n "${WHEN_READY:-}" ] && [ "$(grep -c ready "$state/job.out")" = 2 ]; then
    $WHEN_READY "$job"
    WHEN_READY=
  fi
  sleep 0.5
done
cat "$state/job.out"
scontrol show job "$job" | sed -n 's/.* ExitCode=\([0-9]*\):\([0-9]*\).*/\1 \2/p' | {
  read -r status signal
  exit $((signal ? 128 + signal : status))
}
