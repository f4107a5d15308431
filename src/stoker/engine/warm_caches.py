"""Decides which jobs share warm caches."""

from stoker.config.warm_caches import WarmCachesConfig, WarmCacheScope
from stoker.engine.request import RunRequest
from stoker.workflow.triggers import is_from_fork


def warm_cache_scope(request: RunRequest, cache_mode: str, limits: WarmCachesConfig) -> WarmCacheScope | None:
    """Return the scope of a job's warm caches, or None if it gets none.

    A run that a fork caused gets none, since it may check out the fork's code, and could poison the next such run.
    Nor does a try that the service made, which nobody asked for and which would evict what real runs need.
    """
    if request.untrusted or request.caused_by_fork or is_from_fork(request.event):
        return None
    if request.bisection and request.options.served:
        return None
    return limits.scope_for(request.project, request.origin, cache_mode)
