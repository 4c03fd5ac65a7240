#!/bin/bash
# A Kubernetes node, as the first process of its own namespaces. It ends when its input does, and
# every process and mount ends with it. cluster.py has written what it needs into its directory.
set -euo pipefail
state=$PWD

mount --make-rshared /
hostname "$NODE"
for path in /var/lib /var/log; do
    mkdir -p "$state$path"
    mount --bind "$state$path" "$path"
done
mount -t tmpfs run /run

# Each hierarchy is mounted again, so that its root is our own group.
hierarchies=$(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
umount --lazy /sys
mount -t sysfs -o ro sysfs /sys
[[ $hierarchies == "/sys/fs/cgroup "* ]] || mount -t tmpfs cgroup /sys/fs/cgroup
while read -r target type options; do
    mkdir -p "$target"
    mount -t "$type" -o "$(sed 's/,release_agent=[^,]*//' <<< "$options")" cgroup "$target"
done <<< "$hierarchies"
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    mkdir /sys/fs/cgroup/init
    echo 1 > /sys/fs/cgroup/init/cgroup.procs
fi

# The kubelet insists on these, which belong to the whole machine. It gets files instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    stand_in=$(mktemp --tmpdir=/run)
    echo "${setting#*=}" > "$stand_in"
    mount --bind "$stand_in" "/proc/sys/${setting%=*}"
done

start() { "$@" &> "$state/$1.log" < /dev/null & }

start containerd --config containerd.toml
start etcd --data-dir /run/etcd
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates \
    --advertise-address "$ADDRESS" --service-cluster-ip-range "$SERVICES" \
    --token-auth-file tokens.csv --authorization-mode RBAC --allow-privileged \
    --service-account-issuer kubernetes --kubelet-preferred-address-types InternalIP \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
until kubectl get --raw /readyz &> /dev/null; do
    read -r -t 0.2 || (($? > 128)) || exit
done
start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --flex-volume-plugin-dir /run/volumes
start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
start kubelet --kubeconfig "$KUBECONFIG" --config kubelet.json --node-ip "$ADDRESS"
start kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr "$PODS" \
    --conntrack-max-per-core 0 --oom-score-adj "$(< /proc/self/oom_score_adj)"
start coredns -conf Corefile
read -r || true
