"""A verdict as the pages show it, with links to its evidence."""

from msgspec import Struct

from stoker.server.web.views.links import Link

MAX_PARTS = 200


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

    def mentions(self, text: str) -> bool:
        """Return whether its sentence or one of its parts holds this lower-case text."""
        return text in self.sentence.lower() or any(text in f"{part.text} {part.note}".lower() for part in self.parts)
