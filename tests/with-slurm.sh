#!/usr/bin/env bash
# Run a command against a one-node SLURM, which lives in namespaces of its own and ends with the command.
# Needs root, and Debian's slurm-wlm, munge and iproute2. Nothing of the machine's own SLURM is touched.
set -euo pipefail
if [ -z "${INSIDE_SLURM_TEST:-}" ]; then
  for program in slurmctld munged ip; do
    command -v $program >/dev/null || { echo "$program is missing: apt-get install slurm-wlm munge iproute2" >&2; exit 1; }
  done
  INSIDE_SLURM_TEST=1 exec unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"
fi

ip link set lo up
ip address add 127.0.0.2/8 dev lo # without a second address, name look-ups fail
# Snakemake's plugin drops SLURM_CONF, so the configuration has to be in the default folder.
mount -t tmpfs none /etc/slurm
mount -t tmpfs none /run
mkdir -p /run/munge /run/slurm/{state,spool}
node=$(hostname -s)
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile=/run/slurm/slurmctld.log
SlurmdLogFile=/run/slurm/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
AccountingStorageType=accounting_storage/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=$node NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=gpu Nodes=ALL State=UP
PartitionName=cpu Nodes=ALL State=UP
CONF
# Two character devices stand in for GPUs.
printf 'Name=gpu File=/dev/%s\n' zero full >/etc/slurm/gres.conf
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed 2>/dev/null
slurmctld
slurmd
for _ in $(seq 60); do
  sinfo --noheader --format %t | grep -qx idle && break
  sleep 1
done
"$@"
