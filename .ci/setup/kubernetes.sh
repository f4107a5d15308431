# For the tests of the Kubernetes pool, which start a cluster themselves (tests/support/kubernetes.py).
[ -x .tools/kubernetes/bin/kubelet ] ||
    micromamba create -q -y -r "$PWD/.tools/mamba" -p "$PWD/.tools/kubernetes" -c conda-forge \
        kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 cni-plugins=1.3.0
