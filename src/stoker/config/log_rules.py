"""The `[log_rules.NAME]` tables of `stoker.toml`."""

from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from stoker.config.table import ConfigTable


class LogRuleConfig(ConfigTable, frozen=True):
    """A `[log_rules.NAME]` table: what a line of a failed step's log means."""

    pattern: str
    kind: Annotated[str, Meta(pattern=r"^[\w-]*\Z", max_length=60)] = ""
    """A built-in kind, or a new one. The default is the rule's name."""
    title: Annotated[str, Meta(max_length=200)] = ""
    advice: Annotated[str, Meta(max_length=500)] = ""
    infrastructure: bool | None = None
    """Whether another try could avoid the failure. The default is the kind's, and false for a new kind."""
    ignore: bool = False
    projects: tuple[str, ...] = ("*",)
    """Globs for the projects to which the rule applies, for a file that several of them share."""

    def applies_to(self, project: str) -> bool:
        return any(fnmatchcase(project.lower(), glob.lower()) for glob in self.projects)


def find_pattern_error(pattern: str) -> str:
    """Return what is wrong with a rule's pattern, or an empty string."""
    import regex

    try:
        matches_anything = regex.search(pattern, "", timeout=1)
    except (regex.error, ValueError, KeyError, RecursionError, TimeoutError) as error:
        return f"is not a regular expression: {error}; put a backslash before a bracket that stands for itself"
    return "matches even an empty line; give it some text to look for" if matches_anything else ""
