# An image for `stoker serve` in a cluster, which also suits a pool's `tools_image`. From the project's root:
#
#   cp "$(command -v kubectl)" contrib/kubernetes/    # one for Linux, within a minor version of the cluster
#   docker build -f contrib/kubernetes/Dockerfile -t stoker:local .
ARG BASE=python:3.12-slim
FROM ${BASE}

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git git-lfs openssh-client tini zstd \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home stoker

COPY contrib/kubernetes/kubectl /usr/local/bin/
COPY pyproject.toml README.md LICENSE /opt/source/
COPY src /opt/source/src
# Pods get their copies of Stoker and Python from here, and start sooner with compiled ones.
RUN python3 -m venv /opt/stoker \
    && /opt/stoker/bin/pip install --no-cache-dir /opt/source \
    && rm -rf /opt/source \
    && python3 -m compileall -q -x '/(test|lib2to3)/' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"

ENV PATH=/opt/stoker/bin:$PATH
USER 10001
WORKDIR /home/stoker
EXPOSE 8470
ENTRYPOINT ["tini", "--", "stoker"]
CMD ["serve"]
