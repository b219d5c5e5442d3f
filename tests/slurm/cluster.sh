#!/usr/bin/env bash
# Runs Slurm with two nodes, whose files go in the working folder. Start it in new namespaces:
#   unshare --net --uts --mount --pid --kill-child --mount-proc cluster.sh
# Each node then has a name and an address of its own, and reaches nothing but the other.
set -euo pipefail
mount -t tmpfs tmpfs /run
printf '127.0.0.1 localhost\n10.9.0.1 node1\n10.9.0.2 node2\n' >hosts
mount --bind hosts /etc/hosts
hostname node1
ip netns add node2
ip link add eth0 type veth peer name eth0 netns node2
printf 'address add 10.9.0.1/24 dev eth0\nlink set eth0 up\nlink set lo up\n' | ip -batch -
printf 'address add 10.9.0.2/24 dev eth0\nlink set eth0 up\nlink set lo up\n' | ip -n node2 -batch -

mkdir /run/munge state
mungekey --create --keyfile munge.key
munged --force --key-file "$PWD/munge.key" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
export SLURM_CONF=$PWD/slurm.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldPidFile=/run/slurmctld.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
AuthInfo=cred_expire=10
KillWait=20
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-2] CPUs=4 RealMemory=1000
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
END
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D -N node1 >node1.log 2>&1 &
nsenter --net=/run/netns/node2 unshare --uts sh -c 'hostname node2; exec slurmd -D -N node2' \
  >node2.log 2>&1 &
until [[ $(sinfo -h -p main -o '%D %t') == '2 idle' ]]; do sleep 0.5; done
echo ready
wait
