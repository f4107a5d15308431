"""Decides which jobs share warm caches."""

import hashlib
import re

from stoker.config.warm_caches import WarmCachesConfig, WarmCacheScope
from stoker.engine.request import RunRequest
from stoker.workflow.triggers import is_from_fork


def warm_cache_scope(request: RunRequest, cache_mode: str, limits: WarmCachesConfig) -> WarmCacheScope | None:
    """Return the scope of a job's warm caches, or None if it gets none.

    A run that a fork caused gets none, since it may check out the fork's code, and could poison the next such run.
    Whoever can use a warm cache can read and write it, so a job whose `cache-mode` forbids either gets none. Nor
    does a try that the service made, which nobody asked for and which would evict what real runs need.
    """
    if request.untrusted or request.caused_by_fork or is_from_fork(request.event):
        return None
    if request.bisection and request.options.served:
        return None
    if not limits.size_gb or cache_mode not in ("", "write"):
        return None
    readable = re.sub(r"[^\w.-]+", "-", request.project.rpartition("/")[2], flags=re.ASCII)[:40]
    digest = hashlib.sha256(request.project.encode(errors="replace")).hexdigest()[:16]
    return WarmCacheScope(f"{request.origin}-{readable}-{digest}", limits)
