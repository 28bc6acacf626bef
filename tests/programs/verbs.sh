#!/bin/bash
# Runs the named cases in the guest, from a directory that holds their programs.
set -eu
# Soft-RoCE needs the first two.
export UCX_UD_VERBS_ETH_DGID_CHECK=n FI_UNIVERSE_SIZE=16 UCX_NET_DEVICES=rxe0:1 FI_PROVIDER=verbs

# expect STATUS PATTERN COMMAND...: the command must end with that status, and all its output must match the pattern.
expect() {
    local status=0 output
    output=$(timeout 120 "${@:3}" 2>&1) || status=$?
    [[ $status == "$1" && $output == $2 ]] || { echo "${*:3} gave $status, and:"$'\n'"$output"; exit 1; }
}

# A launcher notes a stopped PE.
rdma() { expect 0 '*passed' oshrun -n 2 --virtual-nodes 2 ./rdma; }

windows() { expect 0 passed env FARSIDE_VIRTUAL_NODES=2 mpiexec.hydra -n 2 ./requests rdma; }

conformance() {
    expect 0 passed oshrun -n 3 --virtual-nodes 3 ./soak 1 4
}

endings() {
    expect 0 passed oshrun -n 4 --virtual-nodes 3 ./exits token_ring
    expect 7 '*' oshrun -n 2 --virtual-nodes 2 --wdir "$TMPDIR" "$PWD/endings" global_exit_7 compute
    expect 1 '*: network: *PE 1*' oshrun -n 2 --virtual-nodes 2 --network-timeout 5 --wdir "$TMPDIR" "$PWD/endings" vanish barrier
}

# With two cards, a get confirms each flush.
two_nics() {
    ip link add roce1 type dummy && ip link set roce1 mtu 4200 up && ip address add 127.2.0.1/24 dev roce1
    rdma link add rxe1 type rxe netdev roce1
    expect 0 passed oshrun -n 2 --virtual-nodes 2 ./soak 2 4
}

# Root may pin any amount unless it gives that right up.
low_limit() {
    local limited=(setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock bash -c 'ulimit -l "$0" && exec oshrun -n 2 --virtual-nodes 2 "$@"')
    expect 1 '*`ulimit -l` allows only 64 KiB*' "${limited[@]}" 64 ./two_nodes
    expect 0 '*warning: *`ulimit -l` allows only 250000 KiB*passed*' "${limited[@]}" 250000 ./rdma 1000
}

choice() (
    unset FARSIDE_TRANSPORT UCX_NET_DEVICES FI_PROVIDER
    expect 0 '*Between nodes: *UCX*rc_verbs on rxe0*because it drives rxe0*RDMA: the NIC*' farside info
    two_hosts=(mpiexec.hydra -launcher fork -hosts 127.0.0.1:1,127.0.0.2:1 -n 2 ./two_nodes)
    expect 0 passed "${two_hosts[@]}"
    expect 0 'farside: warning: this job falls back to TCP*rxe0*UCX_NET_DEVICES picks its devices?passed' \
        env -u UCX_UD_VERBS_ETH_DGID_CHECK UCX_TLS=tcp UCX_NET_DEVICES=lo "${two_hosts[@]}"
)

for name; do
    SECONDS=0
    "$name"
    echo "$name: $SECONDS s"
done
