"""Finds programs that a job calls, and that neither the machine nor an earlier step provides."""

import re
from collections.abc import Iterator

from stoker.checks.obstacles.activities import Activity, Called
from stoker.checks.obstacles.installs import BUILT_INS, Installs
from stoker.checks.obstacles.model import Machine, Obstacle, Placement

_PROGRAM = re.compile(r"[a-zA-Z][\w.+-]*")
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


def check(activities: list[Activity], placement: Placement, machine: Machine) -> Iterator[Obstacle]:
    """A call inside the script's own `if` is passed over, since such a condition often tests for the tool."""
    installs = Installs()
    for activity in activities:
        if isinstance(activity, Called) and activity.call.words:
            call, name = activity.call, activity.call.words[0].text
            is_guarded = activity.circumstances.handled or activity.is_in_branch
            is_program = _PROGRAM.fullmatch(name) and name not in BUILT_INS and name != "sudo" and not call.is_inline
            if is_program and not (is_guarded or machine.has_program(name) or _may_be_installed(name, installs)):
                yield activity.place.obstacle(
                    "tool",
                    activity.certainty(installs.nothing),
                    name,
                    f"'{name}' is not on this machine's PATH, and no earlier step "
                    + ("installs it" if installs.nothing else "seems to install it"),
                    f"install it, or set an 'image' that has it under {placement.table}",
                )
        installs.add(activity)
