# For the tests of containers, which start the engines themselves (tests/support/engines.py).
apt-get install -y -qq --no-install-recommends \
    docker.io containerd runc iptables iproute2 \
    podman netavark aardvark-dns catatonit passt slirp4netns \
    busybox-static python3 procps zstd
