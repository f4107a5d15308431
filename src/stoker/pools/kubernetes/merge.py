"""Merges the pool's `pod` table into a pod, much as a strategic merge patch does. No I/O."""

from typing import Any

from stoker.pools.kubernetes.objects import JOB_CONTAINER

_MERGE_KEYS = {"volumeMounts": "mountPath", "hostAliases": "ip", "ports": "containerPort"}
"""The field that identifies an item of a list, where that is not `name`."""
_REPLACED = ("args", "command", "nodeSelectorTerms")


def _merge_lists(base: list[Any], extra: list[Any], field: str) -> list[Any]:
    key, merged = _MERGE_KEYS.get(field, "name"), list(base)
    for item in extra:
        identity = item.get(key, JOB_CONTAINER if field == "containers" else None) if isinstance(item, dict) else None
        same = (place for place, other in enumerate(merged) if isinstance(other, dict) and other.get(key) == identity)
        if identity is None or (place := next(same, None)) is None:
            merged.append(item)
        elif field in ("env", "volumes"):  # each has only one source
            merged[place] = item
        else:
            merged[place] = merge(merged[place], item)
    return merged


def merge(base: Any, extra: Any, field: str = "") -> Any:
    """Merge tables by key, and lists by their items' names. Items without a name are added."""
    if isinstance(base, dict) and isinstance(extra, dict):
        return base | {key: merge(base.get(key), value, key) for key, value in extra.items()}
    if isinstance(base, list) and isinstance(extra, list) and field not in _REPLACED:
        return _merge_lists(base, extra, field)
    return extra
