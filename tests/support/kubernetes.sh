# Runs a Kubernetes cluster for kubernetes.py, which starts this in new namespaces and in the cluster's folder.
# Each line of input is one of the functions below, with its arguments. The cluster ends with the input.
set -eu
here=$PWD

# The kubelet must find these values, or it would set them for the whole machine. It is shown plain files.
protect_sysctls() {
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net # these belong to the network namespace
    mount -o remount,bind,ro /proc/sys
    while read -r name value; do
        echo "$value" > "sysctl-${name##*/}"
        mount --bind "sysctl-${name##*/}" "/proc/sys/$name"
    done <<END
vm/overcommit_memory 1
vm/panic_on_oom 0
kernel/panic 10
kernel/panic_on_oops 1
kernel/keys/root_maxkeys 1000000
kernel/keys/root_maxbytes 25000000
END
}

# In the new cgroup namespace, each hierarchy begins at the cluster's own cgroup.
mount_cgroups() {
    mount -t sysfs sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controllers; do
        mkdir "/sys/fs/cgroup/${controllers#name=}"
        case $controllers in name=*) options=none,$controllers ;; *) options=$controllers ;; esac
        mount -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${controllers#name=}"
    done
}

start() {
    name=$1
    shift
    "$@" </dev/null >>"$here/$name.log" 2>&1 &
    echo $! > "$here/$name.pid"
}

stop() {
    kill -KILL "$(cat "$1.pid")"
    wait "$(cat "$1.pid")" || true
}

storage() {
    mkdir etcd
    mount -t tmpfs tmpfs etcd
    start etcd etcd --data-dir etcd/data --heartbeat-interval 500 --election-timeout 2500
}

api() {
    start api kube-apiserver --etcd-servers http://localhost:2379 --advertise-address 10.77.0.1 \
        --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv --authorization-mode RBAC \
        --service-account-issuer https://tests --service-account-key-file tls.key \
        --service-account-signing-key-file tls.key --service-cluster-ip-range 10.78.0.0/24 \
        --kubelet-preferred-address-types InternalIP --endpoint-reconciler-type none --enable-priority-and-fairness=false \
        --audit-policy-file audit.yaml --audit-log-path audit.log
}

controllers() {
    set -- --kubeconfig admin.conf --leader-elect=false --secure-port 0
    start scheduler kube-scheduler "$@"
    start controllers kube-controller-manager "$@" --root-ca-file tls.crt --flex-volume-plugin-dir "$here/flex" \
        --controllers garbagecollector,job,nodelifecycle,resourcequota,root-ca-cert-publisher,serviceaccount,ttl-after-finished
}

# Each node has its own /run and /var/lib, in the mount namespace of its containerd.
node() {
    ip link add "$1" type bridge
    ip address add "$2/24" dev "$1"
    ip link set "$1" up
    start "$1/containerd" unshare --mount --propagation private sh -ec '
        for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs $folder; done
        mount --make-rshared /
        exec containerd --config "$0/containerd.toml"' "$1"
}

on_node() {
    pid=$(cat "$here/$1/containerd.pid")
    shift
    exec nsenter --target "$pid" --mount --wd="$here" "$@"
}

load_image() {
    until [ -S "/proc/$(cat "$1/containerd.pid")/root/run/containerd/containerd.sock" ]; do sleep 0.05; done
    (on_node "$1" ctr --namespace k8s.io images import "$2")
}

agents() {
    start "$1/kubelet" on_node "$1" kubelet --config "$1/kubelet.json" --kubeconfig admin.conf \
        --hostname-override "$1" --node-ip "$2" --housekeeping-interval 60s
    [ -e "$1/plugins.pid" ] || start "$1/plugins" on_node "$1" "$PYTHON" -I "$DEVICE_PLUGINS" "$here/$1"
}

protect_sysctls
mount_cgroups "$@"
ip link set lo up
while read -r line; do
    eval "$line" </dev/null >&2
    echo done
done
