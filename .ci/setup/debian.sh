# Debian's packages. They are installed by one call, since each call reads all the lists and runs all the triggers.
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
sed 's/#.*//' <<'END' | xargs apt-get install -y -qq --no-install-recommends
# Actions: caches, extensions for a job's Python, and actions/checkout.
zstd gcc libc6-dev pkg-config git-lfs

# GitHub's command, which workflows call.
gh

# The tests start the engines, the clusters and sshd themselves, in namespaces (see tests/support).
iproute2 util-linux
docker.io containerd runc iptables
podman netavark aardvark-dns catatonit passt slirp4netns
slurmctld slurmd slurm-client munge
openssh-client openssh-server openssl

# What the tests' images are made of.
busybox-static python3 procps

# The canary's kernels on the CPU, and reports made by the real CTest, GoogleTest and Google Benchmark.
g++ cmake make libgtest-dev libbenchmark-dev

# The browser in which the pages are tested.
chromium-headless-shell fonts-inter
END
