"""Classifies a container engine's errors as the workflow's or the machine's. The engines report them only as text."""

import re

from stoker.errors import MachineError, StokerError

_GPU_HINT = "is the GPU's driver loaded, and the vendor's container toolkit installed? 'stoker doctor' checks the GPUs"
_MACHINE_ERRORS = {
    r"could not select device driver|nvidia-container|unresolvable CDI|unknown (or invalid )?runtime": _GPU_HINT,
    r"gathering device information|not a device node|stat /dev/": "check that this machine has the device",
    r"port is already allocated|address already in use": "free the port, or name only the container's port",
    r"address pool": "remove unused networks, or widen 'default-address-pools' in Docker's daemon.json",
    r"no space left|disk quota": "free some space, such as with 'docker system prune'",
    r"cannot connect to|error during connect|docker daemon (running|socket)": "check that the engine is running",
    r"dial tcp|no such host|timeout|connection (refused|reset)|x509|toomanyrequests|status:? 5\d\d|unexpected EOF": (
        "check that this machine reaches the registry, or name a mirror under [containers.images] in stoker.toml"
    ),
}
_WORKFLOW_ERRORS = {
    r"executable file .*not found|exec: \"|exec format error|no command (specified|or entrypoint)": (
        "check the image, and what it is told to start"
    ),
    r"unable to find (user|group)|no matching entries in": "check --user and --group-add against the image",
    r"network \S+ not found|unable to find network": "check --network",
    r"access denied|access to the resource is denied|denied:|: denied|unauthorized|authentication required": (
        "check the image's name, and give 'credentials' if it is private"
    ),
    r"manifest unknown|name unknown|manifest for \S+ not found|no matching manifest": "check the image's name and tag",
}
_NO_REASON = re.compile(r"failed to start containers:|^(See|Run) '\w+ \w+ --help'|^Usage: ")


def engine_error(failed: str, output: str, otherwise: type[StokerError]) -> StokerError:
    """Return the error for a failed call, from the engine's output.

    `failed` says what could not be done, and `otherwise` is the error's type if the output is not recognised.
    """
    lines = [line.strip() for line in output.splitlines() if line.strip() and not _NO_REASON.search(line)]
    errors = [line for line in lines if re.match(r"(docker: )?error|unknown|invalid", line, re.I)]
    reason = (errors or lines or ["the engine gave no reason"])[-1].removeprefix("Error response from daemon: ")
    message = f"{failed}: {reason.removeprefix('Error: ').rstrip('.')[:1000]}"
    for kind, known in ((MachineError, _MACHINE_ERRORS), (StokerError, _WORKFLOW_ERRORS)):
        for pattern, hint in known.items():
            # The timeout of a health check, say, may be named in a complaint about usage.
            if re.search(pattern, reason, re.I) and not re.search(r"unknown \w* ?flag|invalid argument \"", reason):
                return kind(message, hint)
    return otherwise(message)
