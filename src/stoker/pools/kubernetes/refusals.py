"""Tells a full quota from the API server's other reasons to refuse a pod. No I/O."""

import re
from http import HTTPStatus

from stoker.errors import MachineError
from stoker.pools.kubernetes.api import ApiError
from stoker.pools.kubernetes.objects import JOB_CONTAINER, parse_quantity

_QUOTA = re.compile(r"(?:exceeded quota|status unknown for quota): .*")
"""The API gives this refusal no code or fields of its own."""
_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)


def _amounts(message: str, heading: str) -> dict[str, float]:
    """Read a part of the message such as `limited: limits.cpu=4,pods=10`."""
    listed = "".join(re.findall(rf"{heading}: (\S+)", message))
    return {name: parse_quantity(amount) for name, amount in re.findall(r"([^,=]+)=([^,]+)", listed)}


def full_quota(error: ApiError) -> str:
    """Return what a refusal says about the quota that a pod must wait for. Raise MachineError if waiting is no use."""
    if error.code != HTTPStatus.FORBIDDEN or not (quota := _QUOTA.search(error.message)):
        hint = f"check the pool's 'pod', where the job's container is called '{JOB_CONTAINER}'"
        raise MachineError(
            f"the cluster refuses its pod: {error.message}", hint if error.code in _INVALID else error.hint
        )
    requested = _amounts(quota[0], "requested")
    # A limit of 0 is how an operator holds a namespace's jobs back for a while.
    if any(0 < limit < requested.get(name, 0) for name, limit in _amounts(quota[0], "limited").items()):
        hint = "raise the quota, or have the job's runner ask for less"
        raise MachineError(f"its pod asks for more than the namespace's whole quota: {quota[0]}", hint)
    return quota[0]
