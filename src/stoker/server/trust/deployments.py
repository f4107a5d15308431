"""Which refs may use a workflow's `environment`, and whether a maintainer must approve each job."""

from stoker.config.server import EnvironmentEntry
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.store.service.secrets import Scope, SecretRecord, Secrets
from stoker.workflow.patterns import PatternError, compile_pattern, selects

_PULL_REFS = "refs/pull/"


def _names_refs(rule: EnvironmentEntry | SecretRecord) -> bool:
    return bool(rule.branches or rule.tags)


def allows(rule: EnvironmentEntry | SecretRecord, ref: str) -> bool:
    """As on GitHub, the branch pattern `refs/pull/*/merge` lets pull requests in. A plain wildcard does not."""
    if not _names_refs(rule):
        return True
    if ref.startswith(_PULL_REFS):
        return selects((one for one in rule.branches if one.removeprefix("!").startswith(_PULL_REFS)), ref)
    kind, _, name = ref.removeprefix("refs/").partition("/")
    return selects({"heads": rule.branches, "tags": rule.tags}.get(kind, ()), name)


def _table(scope: Scope) -> str:
    return f'[repos."{scope.repository}".environments."{scope.environment}"]'


def _configured(settings: Settings) -> dict[Scope, EnvironmentEntry]:
    """Raises StokerError for a table that could not be applied as it is written."""
    entries: dict[Scope, EnvironmentEntry] = {}
    for repository, repo_entry in settings.repos.items():
        for name, entry in repo_entry.environments.items():
            scope = Scope.of_environment(repository, name)
            if scope in entries:
                raise StokerError(f"{_table(scope)} is written twice, under names that differ only in case", "keep one")
            entries[scope] = entry
            for pattern in (*entry.branches, *entry.tags):
                try:
                    compile_pattern(pattern.removeprefix("!"))
                except PatternError as error:
                    message = f"{_table(scope)}: '{pattern}' is not a pattern: {error}"
                    raise StokerError(message, "write it as under 'on.push.branches'") from None
    return entries


class Deployments:
    def __init__(self, settings: Settings, secrets: Secrets) -> None:
        self._entries = _configured(settings)
        self._secrets = secrets

    def check_ref(self, scope: Scope, ref: str) -> None:
        """Raises StokerError unless the environment's table and each of its secrets allow the ref."""
        refusal = f"{ref or 'a run without a ref'} may not use {scope}"
        if not allows(self._entries.get(scope, EnvironmentEntry()), ref):
            raise StokerError(refusal, f"{_table(scope)} names other branches or tags")
        for secret in self._secrets.in_scope(scope).values():
            if not allows(secret, ref):
                hint = f"its secret {secret.name} is kept to other branches or tags; see 'stoker secret list'"
                raise StokerError(refusal, hint)

    def needs_approval(self, scope: Scope, untrusted: bool) -> bool:
        """Unless `approval` is set, a job needs one where nobody has named the refs that may use the environment.

        A fork's job is an exception: a maintainer has approved its commit, and the environment gives it no secret.
        """
        entry = self._entries.get(scope, EnvironmentEntry())
        if entry.approval is not None:
            return entry.approval
        is_named = _names_refs(entry) or any(map(_names_refs, self._secrets.in_scope(scope).values()))
        return not untrusted and not is_named
