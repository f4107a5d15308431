"""Lists the environment variables that workers and steps inherit from the service."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

FOR_STEPS = (
    *"PATH LANG LANGUAGE LC_* TZ USER LOGNAME SHELL TMPDIR XDG_RUNTIME_DIR".split(),
    *"http_proxy https_proxy all_proxy no_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY".split(),
    *"SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS".split(),
    *"LD_LIBRARY_PATH CUDA_HOME CUDA_PATH ROCM_PATH HIP_PATH PYENV_ROOT RUSTUP_HOME".split(),
    *"DOCKER_HOST DOCKER_CONTEXT DOCKER_CERT_PATH DOCKER_TLS DOCKER_TLS_VERIFY".split(),
    *"CONTAINER_HOST CONTAINER_CONNECTION CONTAINERS_*".split(),
    *"SLURM_JOB* SLURM_[!J]*".split(),  # all but SLURM_JWT
)
FOR_WORKERS = (
    *FOR_STEPS,
    *"HOME XDG_*_HOME STOKER_HOME STOKER_SYSROOT PYTHON* DOCKER_CONFIG REGISTRY_AUTH_FILE".split(),
    *"DBUS_SESSION_BUS_ADDRESS *_VISIBLE_DEVICES GIT_CONFIG_NOSYSTEM UV_OFFLINE UV_NATIVE_TLS UV_PYTHON_*".split(),
)


def filter_variables(variables: Mapping[str, str], patterns: Iterable[str]) -> dict[str, str]:
    """Return the variables whose names match one of the glob patterns."""
    globs = list(patterns)
    return {name: value for name, value in variables.items() if any(fnmatchcase(name, glob) for glob in globs)}
