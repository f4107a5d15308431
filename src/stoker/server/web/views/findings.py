"""A verdict as the pages show it, with links to its evidence."""

from msgspec import Struct

from stoker.server.web.views.links import Link


class Finding(Struct, kw_only=True):
    label: str
    tone: str
    """The CSS class of the label."""
    sentence: str
    command: str = ""
    """The sweep or bisection that would settle it."""
    bisection: int | None = None
    """The bisection that confirmed it."""
    links: list[Link] = []
    parts: list[Link] = []
    """The first of the tests, jobs or benchmarks that it is about."""
    part_count: int = 0
    part_noun: str = "test"
    tests: frozenset[int] = frozenset()
    """The numbers of all its tests."""


MAX_PARTS = 200
