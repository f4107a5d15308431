"""Which refs may use a workflow's `environment`, and whether a maintainer must approve each job."""

from stoker.config.server import EnvironmentConfig
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.store.service.secrets import SecretRecord, Secrets, SecretScope
from stoker.workflow.patterns import PatternError, compile_pattern, selects

_PULL_REFS = "refs/pull/"


def _restricts_refs(rule: EnvironmentConfig | SecretRecord) -> bool:
    return bool(rule.branches or rule.tags)


def allows(rule: EnvironmentConfig | SecretRecord, ref: str) -> bool:
    """Return whether an environment or a secret may be used on `ref`.

    As on GitHub, the branch pattern `refs/pull/*/merge` admits pull requests, and a plain wildcard does not.
    """
    if not _restricts_refs(rule):
        return True
    if ref.startswith(_PULL_REFS):
        return selects((pattern for pattern in rule.branches if pattern.removeprefix("!").startswith(_PULL_REFS)), ref)
    kind, _, name = ref.removeprefix("refs/").partition("/")
    return selects({"heads": rule.branches, "tags": rule.tags}.get(kind, ()), name)


def _table_name(scope: SecretScope) -> str:
    return f'[repos."{scope.repository}".environments."{scope.environment}"]'


def _configured_environments(settings: Settings) -> dict[SecretScope, EnvironmentConfig]:
    """Return the environments' tables by scope. Raises StokerError for one that could not be applied as written."""
    entries: dict[SecretScope, EnvironmentConfig] = {}
    for repository, repo_entry in settings.repos.items():
        for name, entry in repo_entry.environments.items():
            scope = SecretScope.of_environment(repository, name)
            if scope in entries:
                raise StokerError(
                    f"{_table_name(scope)} is written twice, under names that differ only in case", "keep one"
                )
            entries[scope] = entry
            for pattern in (*entry.branches, *entry.tags):
                try:
                    compile_pattern(pattern.removeprefix("!"))
                except PatternError as error:
                    message = f"{_table_name(scope)}: '{pattern}' is not a pattern: {error}"
                    raise StokerError(message, "write it as under 'on.push.branches'") from None
    return entries


class Deployments:
    """The protection rules of environments, from the configuration and from their secrets."""

    def __init__(self, settings: Settings, secrets: Secrets) -> None:
        self._entries = _configured_environments(settings)
        self._secrets = secrets

    def check_ref(self, scope: SecretScope, ref: str) -> None:
        """Raises StokerError unless the environment's table and each of its secrets allow the ref."""
        refusal = f"{ref or 'a run without a ref'} may not use {scope}"
        if not allows(self._entries.get(scope, EnvironmentConfig()), ref):
            raise StokerError(refusal, f"{_table_name(scope)} names other branches or tags")
        for secret in self._secrets.in_scope(scope).values():
            if not allows(secret, ref):
                hint = f"its secret {secret.name} is restricted to other branches or tags; see 'stoker secret list'"
                raise StokerError(refusal, hint)

    def needs_approval(self, scope: SecretScope, untrusted: bool) -> bool:
        """Return whether a job needs approval to use an environment.

        Unless `approval` is set, it does if nothing restricts the environment to certain refs. A fork's job is an
        exception: a maintainer has approved its commit, and the environment gives it no secret.
        """
        entry = self._entries.get(scope, EnvironmentConfig())
        if entry.approval is not None:
            return entry.approval
        is_restricted = _restricts_refs(entry) or any(map(_restricts_refs, self._secrets.in_scope(scope).values()))
        return not untrusted and not is_restricted
