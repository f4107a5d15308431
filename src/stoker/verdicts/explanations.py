"""Formats commits and lists of names for the sentences of verdicts."""

import re
from collections.abc import Sequence


def short_commit(commit: str) -> str:
    """Abbreviate a commit hash. Any other name is returned whole."""
    return commit[:10] if re.fullmatch(r"[0-9a-f]{20,}", commit) else commit


def join_names(names: Sequence[str], most: int = 3) -> str:
    """Join names as "a, b and c", or as "a, b and 5 more" if there are more than `most`."""
    shown = [*names[: most - 1], f"{len(names) - most + 1} more"] if len(names) > most else names
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if len(shown) > 1 else "".join(shown)
