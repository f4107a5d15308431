"""Finds programs that a job calls, and that neither the machine nor an earlier step provides."""

import re
from collections.abc import Iterator

from stoker.checks.obstacles.activities import Activity, Called
from stoker.checks.obstacles.installs import BUILT_INS, Installs, unguarded_calls
from stoker.checks.obstacles.model import Machine, Obstacle, Placement

_PROGRAM = re.compile(r"[a-zA-Z][\w.+-]*")
_GIVEN_TO_JOBS = ("stoker", "sudo")
_NEED_A_DAEMON = frozenset(("build", "buildx", "compose", "create", "pull", "run"))
_PART_OF_THE_MACHINE = frozenset(("docker", "nvidia-smi"))
"""No job installs these for itself."""
_PACKAGES_OF_THEIR_OWN = _PART_OF_THE_MACHINE | frozenset(
    "az bazel conda gcloud gh gsutil jq podman pwsh rustup".split()
)
"""No other system package brings these along."""
_NOT_FROM_A_LANGUAGE = _PACKAGES_OF_THEIR_OWN | frozenset(
    """amd-smi apt apt-get bc brew cargo clang clang++ curl dnf g++ gcc git-lfs go hipcc java lsb_release make mvn node
    npm nvcc rocm-smi rocminfo rsync unzip wget yum zip""".split()
)
"""The package managers of Python and other languages do not install these."""


def _may_be_installed(name: str, installs: Installs) -> bool:
    if installs.may_provide(name):
        return True
    if installs.anything:
        return name not in _PART_OF_THE_MACHINE
    if installs.system_packages:
        return name not in _PACKAGES_OF_THEIR_OWN
    return installs.language_packages and name not in _NOT_FROM_A_LANGUAGE


def _check_call(called: Called, installs: Installs, placement: Placement, machine: Machine) -> Iterator[Obstacle]:
    name, *arguments = (word.text for word in called.call.words)
    if not _PROGRAM.fullmatch(name) or name in BUILT_INS or name in _GIVEN_TO_JOBS or called.call.is_inline:
        return
    if not (machine.has_program(name) or _may_be_installed(name, installs)):
        verb = "installs" if installs.nothing else "seems to install"
        message = f"'{name}' is not on this machine's PATH, and no earlier step {verb} it"
        hint = f"install it, or set an 'image' that has it under {placement.table}"
        yield called.place.obstacle("tool", called.certainty(installs.nothing), name, message, hint)
    elif name == "docker" and not _NEED_A_DAEMON.isdisjoint(arguments[:1]) and (error := machine.engine_error()):
        yield called.place.obstacle("tool", "likely", name, error.message, error.hint)  # it may have its own daemon


def check(activities: list[Activity], placement: Placement, machine: Machine) -> Iterator[Obstacle]:
    """A call inside the script's own `if` is passed over, since such a condition often tests for the tool."""
    for called, installs in unguarded_calls(activities):
        if called.call.words:
            yield from _check_call(called, installs, placement, machine)
