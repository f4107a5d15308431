"""What a fork's job may have, and the error for one that asks for more."""

from stoker.errors import StokerError

# What a package manager needs. None of them reaches beyond the container's own files and processes.
FORK_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")


def fork_error(what: str, hint: str = "") -> StokerError:
    hint = hint or "a maintainer can push the commit to a branch of this repository"
    return StokerError(f"a job of a fork's pull request cannot have {what}", hint)
