"""The names in the path of a warm cache, by which any process of a job can tell one from a cache of the user's."""

import re

TOP = "warm-caches"
"""The folder in the store that holds the scopes."""
OWN = "own"
"""The folder in a scope that Stoker's user writes."""
IN_CONTAINER = "/__c"
"""Where a container also sees the scope's folder, since its user may be unable to reach the store's own path."""

_WARM_PATH = re.compile(rf"(?:{IN_CONTAINER}|/.*/{TOP}/[^/]+)/(?:{OWN}|user-\d+)/\w+")


def is_warm(path: str) -> bool:
    """Return whether a variable's value, or a link's target, is a tool's warm cache."""
    return bool(_WARM_PATH.fullmatch(path))
