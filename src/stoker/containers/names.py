"""Resolves the names by which a job refers to containers, networks, pods and volumes."""

from functools import cache

from stoker.containers import engine_records
from stoker.containers.engine import ContainerEngine
from stoker.containers.job_scope import ContainerScope

BUILT_IN_NETWORKS = frozenset("bridge default host none pasta podman private slirp4netns".split())

_LISTINGS = {
    "container": ("ps", "--all", "--no-trunc", "--format", "{{.ID}},{{.Names}}"),
    "network": ("network", "ls", "--no-trunc", "--format", "{{.ID}},{{.Name}}"),
    "pod": ("pod", "ps", "--no-trunc", "--format", "{{.ID}},{{.Name}}"),
    "volume": ("volume", "ls", "--format", "{{.Name}},{{.Name}}"),
}


class NameResolver:
    """A job may use the user's objects, but can change only its own, and does not see those of other jobs.

    A reference to something that it may not touch is replaced by a name that does not exist, so that the engine gives
    its usual error.
    """

    def __init__(self, scope: ContainerScope, engine: ContainerEngine) -> None:
        self.scope = scope
        self.engine = engine
        self.warnings: list[str] = []
        self._listing = cache(self._list)

    def _list(self, kind: str, label: str) -> list[list[str]]:
        filters = ("--filter", f"label={label}") if label else ()
        return [row.split(",") for row in self.engine.list_words(*_LISTINGS[kind], *filters)]

    def find(self, kind: str, reference: str) -> str | None:
        """Return an object's id. As in the engines, a name takes precedence over the start of an id."""
        rows, name = self._listing(kind, ""), reference.removeprefix("/")
        found = [row[0] for row in rows if name in row[1:]] or [row[0] for row in rows if row[0].startswith(name)]
        return found[0] if name and found else None

    def _has_label(self, kind: str, found: str, label: str) -> bool:
        return any(row[0] == found for row in self._listing(kind, label))

    def is_own(self, kind: str, found: str) -> bool:
        return self._has_label(kind, found, self.scope.label)

    def has_others(self, kind: str) -> bool:
        return len(self._listing(kind, "")) > len(self._listing(kind, self.scope.label))

    def resolve(self, kind: str, reference: str, to_change: bool = False) -> str:
        """Return what to pass to the engine for a reference. `to_change` says that the command modifies the object."""
        own = self.scope.name(reference)
        if self.scope.has(kind, reference):
            return own
        if not reference or (kind == "network" and reference in BUILT_IN_NETWORKS):
            return reference
        if (found := self.find(kind, reference)) is None:
            given = (name for row in self._listing(kind, "") for name in row[1:] if self.scope.suffix in name)
            by_compose = next((name for name in given if name.replace(self.scope.suffix, "") == reference), None)
            return by_compose or reference
        if self.is_own(kind, found) or not (to_change or self._has_label(kind, found, engine_records.LABEL)):
            return reference
        self.warnings.append(f"The {kind} {reference} is not this job's, so it is left alone.")
        return own
