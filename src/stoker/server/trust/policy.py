"""Decides, for each served job, where it may run and which credentials it gets."""

import posixpath
from typing import Protocol

from msgspec.structs import replace

from stoker.config.settings import Settings
from stoker.engine.policy import JobContext, allow_writing
from stoker.errors import StokerError
from stoker.protocol.job_api import Credentials
from stoker.protocol.spec import JobSpec
from stoker.server.trust import runners
from stoker.server.trust.deployments import Deployments, allows
from stoker.store.history.records import JobRecord
from stoker.store.service.secrets import TOKEN, Scope, SecretRecord, Secrets
from stoker.store.store import Store
from stoker.workflow.usage import secrets_in

_DEBUG = "ACTIONS_STEP_DEBUG"
_UNNAMED = frozenset((TOKEN, _DEBUG))
"""A job gets these without naming them."""


class Tokens(Protocol):
    async def job_token(self, repository: str, permissions: dict[str, str] | None, untrusted: bool = False) -> str: ...

    def revoke(self, token: str) -> None: ...


def _run_file(spec: JobSpec) -> str:
    github = spec.contexts["github"]
    return str(github["workflow_ref"].removeprefix(f"{github['repository']}/").removesuffix(f"@{github['ref']}"))


def _named(spec: JobSpec) -> set[str]:
    return secrets_in((spec.job, spec.workflow_env)) | _UNNAMED


def _is_among(name: str, named: set[str]) -> bool:
    return name in named or "*" in named


class ServedPolicy:
    def __init__(self, store: Store, settings: Settings, github: Tokens | None) -> None:
        self._secrets = Secrets(store.database, store.home)
        self._deployments = Deployments(settings, self._secrets)
        self._settings = settings
        self._github = github
        self._tokens: dict[int, list[str]] = {}

    def _stored_for(self, spec: JobSpec) -> list[SecretRecord]:
        """Those of the repository and the run's workflow that the job may use. A caller can pass one by any name."""
        repository, file = spec.contexts["github"]["repository"].lower(), _run_file(spec)
        found = self._secrets.in_scope(Scope(repository))
        found |= self._secrets.in_scope(Scope(repository, workflow=posixpath.basename(file)))
        named = _named(spec)
        may_be_renamed = spec.file != file and named > _UNNAMED
        return [one for name, one in found.items() if may_be_renamed or _is_among(name, named)]

    def _stored_names(self, spec: JobSpec) -> tuple[str, ...]:
        return () if spec.untrusted else tuple(one.name for one in self._stored_for(spec) if one.name != _DEBUG)

    def admit(self, context: JobContext) -> JobSpec:
        spec = context.spec
        runner = (runners.for_fork if spec.untrusted else runners.for_trusted)(spec.runner, self._settings)
        if self._stored_names(spec) or (spec.job.environment and not spec.untrusted):
            self._secrets.check_key()  # a missing key is the machine's fault, which the job API has no way to say
        return replace(spec, runner=runner)

    def _token_can_write(self, permissions: dict[str, str] | None) -> bool:
        """The operator's own token is shared with all of its rights."""
        github = self._settings.github
        granted = github.default_permissions if permissions is None else permissions
        is_shared = github.share_token and not github.app_id
        return is_shared or allow_writing(granted)

    def configure(self, spec: JobSpec) -> JobSpec:
        return replace(spec, inherited_variables=self._settings.server.inherit, has_environment_secrets=True)

    def may_have_side_effects(self, context: JobContext) -> bool:
        """A job whose token can write may have pushed or published something."""
        if context.spec.untrusted:
            return False
        return self._token_can_write(context.permissions) or bool(self._stored_names(context.spec))

    def needs_approval(self, context: JobContext) -> bool:
        request = context.request
        scope = Scope.of_environment(request.project, context.job.environment)
        self._deployments.check_ref(scope, request.event.ref)
        return self._deployments.needs_approval(scope, request.untrusted)

    def survives(self, bug: BaseException) -> bool:
        return True

    async def _token(self, context: JobContext, warnings: list[str]) -> dict[str, str]:
        """Most jobs never use it, so GitHub's outage must not fail them."""
        if not self._github:
            return {}
        try:
            token = await self._github.job_token(context.run.project, context.permissions, context.request.untrusted)
        except StokerError as error:
            warnings.append(f"The job has no {TOKEN}: {error}")
            return {}
        self._tokens.setdefault(context.job.id, []).append(token)
        return {TOKEN: token} if token else {}

    def _of_environment(self, context: JobContext, named: set[str]) -> list[SecretRecord]:
        """The ref is checked again, since a secret may have been kept to other refs while the job was queued."""
        if not context.job.environment:
            return []
        scope = Scope.of_environment(context.run.project, context.job.environment)
        self._deployments.check_ref(scope, context.run.ref)
        return [one for one in self._secrets.in_scope(scope).values() if _is_among(one.name, named)]

    async def credentials(self, context: JobContext) -> Credentials:
        warnings: list[str] = []
        ref, named = context.run.ref, _named(context.spec)
        if context.request.untrusted:
            if wanted := sorted(named - _UNNAMED - {"*"}):
                warnings.append(f"A fork's job gets no secrets, so these are empty: {', '.join(wanted)}")
            token = await self._token(context, warnings)
            return Credentials(token, tuple(token.values()), tuple(warnings))
        own, records = self._secrets.values(self._of_environment(context, named)), self._stored_for(context.spec)
        barred = (one.name for one in records if not allows(one, ref) and _is_among(one.name, named))
        warnings += (f"The stored secret {name} is withheld, since {ref} may not use it" for name in barred)
        values = self._secrets.values(one for one in records if allows(one, ref))
        if TOKEN not in values:
            values |= await self._token(context, warnings)
        given = {
            name: value for name, value in context.pass_secrets(values)[-1].items() if _is_among(name, named)
        } | own
        parts = (value for value in values.values() if any(value in whole for whole in given.values()))
        return Credentials(given, tuple({*given.values(), *parts}), tuple(warnings))

    def job_ended(self, job: JobRecord) -> None:
        for token in self._tokens.pop(job.id, ()):
            assert self._github
            self._github.revoke(token)
