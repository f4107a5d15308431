"""The error for a fork's job that asks for something that only a trusted job may have."""

from stoker.errors import StokerError


def fork_error(what: str, hint: str = "") -> StokerError:
    hint = hint or "a maintainer can push the commit to a branch of this repository"
    return StokerError(f"a job of a fork's pull request cannot have {what}", hint)
