# An image for jobs that were written for GitHub's Ubuntu runners. docs/reference/containers.md says how to use it.
#
#   docker build --tag ubuntu-runner contrib/ubuntu-runner
#   docker build --tag cuda-runner --build-arg BASE=nvidia/cuda:12.6.3-devel-ubuntu24.04 contrib/ubuntu-runner

# Any image with Ubuntu's or Debian's apt.
ARG BASE=ubuntu:24.04
FROM ${BASE}
USER root

# Workflows count on apt asking no questions, and on pip installing beside the system's Python.
ENV DEBIAN_FRONTEND=noninteractive LANG=C.UTF-8 PIP_BREAK_SYSTEM_PACKAGES=1
RUN echo 'APT::Get::Assume-Yes "true";' > /etc/apt/apt.conf.d/90assume-yes

# More packages, separated by spaces.
ARG PACKAGES=""

# The package lists stay in the image, since many workflows install a package without updating them first.
RUN apt-get update \
    && apt-get install --no-install-recommends \
        sudo ca-certificates gnupg lsb-release locales tzdata \
        git git-lfs gh curl wget openssh-client rsync \
        build-essential gfortran clang clang-format clang-tidy lld \
        cmake ninja-build autoconf automake libtool pkg-config bison flex swig ccache patchelf \
        libssl-dev libffi-dev libsqlite3-dev libyaml-dev zlib1g-dev \
        python3 python3-dev python3-pip python3-venv python-is-python3 pipx nodejs npm \
        zip unzip xz-utils bzip2 zstd lz4 pigz p7zip-full \
        jq bc file gawk parallel shellcheck sqlite3 time tree \
        procps psmisc lsof iproute2 iputils-ping net-tools netcat-openbsd pciutils numactl \
        ${PACKAGES} \
    && git lfs install --system \
    && apt-get clean

# As on GitHub, steps run as `runner`, who needs no password for sudo, and no sudo to write to /opt or /usr/local/bin.
# sudo keeps PATH, so that it finds the compilers of a CUDA or ROCm base.
RUN (id runner > /dev/null 2>&1 || useradd --create-home --shell /bin/bash runner) \
    && printf '%s\n' \
        'runner ALL=(ALL:ALL) NOPASSWD: ALL' \
        'Defaults !secure_path, !fqdn' \
        'Defaults env_keep += "DEBIAN_FRONTEND PIP_BREAK_SYSTEM_PACKAGES"' \
        'Defaults env_keep += "http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY"' \
        > /etc/sudoers.d/runner \
    && chmod 0440 /etc/sudoers.d/runner \
    && visudo --check \
    && install --directory --owner runner /opt /usr/local/bin /usr/local/lib/node_modules

# A job's HOME is /github/home, and `pip install` puts an ordinary user's programs under it.
ENV PATH=/github/home/.local/bin:${PATH}

# Use root with a base whose own Python environment belongs to root, if jobs install packages into it.
ARG RUN_AS=runner
USER ${RUN_AS}
