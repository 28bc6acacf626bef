#!/bin/sh
# Runs a command beside three hosts, a, b and c, which are network namespaces on a bridge. Start it with
# `unshare -rnmpf --mount-proc`, so that they are private and nothing outlives it.
#
# Each host has the link `admin`, for the launcher, and `data`, for the job. `ip link set a-data down` cuts one.
# Called as Hydra calls ssh, it runs a command on a host.
set -eu
if [ "$1" = -x ]; then
    host=$2
    shift 2
    exec ip netns exec "$host" sh -c "$*"
fi
mount -t tmpfs none /run
# Open MPI names its files after process ids, which another such cluster has too.
mount -t tmpfs none /dev/shm
export OMPI_MCA_orte_tmpdir_base=/run PRTE_MCA_prte_tmpdir_base=/run
mount -t sysfs none /sys
ip link set lo up
net=0
for link in admin data; do
    net=$((net + 1))
    ip link add $link type bridge
    ip address add 10.0.$net.1/24 dev $link
    ip link set $link up
    number=1
    for host in a b c; do
        number=$((number + 1))
        [ $link = data ] || { ip netns add $host && ip -n $host link set lo up; }
        ip link add $host-$link type veth peer name $link netns $host
        ip link set $host-$link master $link up
        ip -n $host address add 10.0.$net.$number/24 dev $link
        ip -n $host link set $link up
    done
done
export HYDRA_LAUNCHER=ssh HYDRA_LAUNCHER_EXEC="$0" HYDRA_IFACE=admin UCX_TLS=tcp UCX_NET_DEVICES=data FI_TCP_IFACE=data
"$@"
