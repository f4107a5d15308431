"""Decides, for each served job, where it may run and which credentials it gets."""

import logging
import posixpath
from typing import Protocol

from msgspec.structs import replace

from stoker.bisection.repeats import why_never_repeated
from stoker.config.settings import Settings
from stoker.engine.policy import JobPolicyInput, token_can_write
from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.protocol.job_api import Credentials, JobToken
from stoker.protocol.spec import JobSpec
from stoker.server.trust import runners
from stoker.server.trust.deployments import Deployments, allows
from stoker.store.history.records import JobRecord
from stoker.store.service.secrets import GITHUB_TOKEN_NAME, SecretRecord, Secrets, SecretScope
from stoker.store.store import Store
from stoker.workflow.secret_usage import find_secret_names

_DEBUG = "ACTIONS_STEP_DEBUG"
_IMPLICIT_SECRETS = frozenset((GITHUB_TOKEN_NAME, _DEBUG))
"""A job gets these secrets without referring to them."""

log = logging.getLogger(__name__)


class JobTokenSource(Protocol):
    """Issues and revokes the GITHUB_TOKEN of jobs."""

    async def job_token(self, repository: str, permissions: dict[str, str] | None, untrusted: bool) -> JobToken: ...

    def revoke(self, token: str) -> None: ...


def _run_workflow_file(spec: JobSpec) -> str:
    github = spec.contexts["github"]
    return str(github["workflow_ref"].removeprefix(f"{github['repository']}/").removesuffix(f"@{github['ref']}"))


def _referenced_secrets(spec: JobSpec) -> set[str]:
    return find_secret_names((spec.job, spec.workflow_env)) | _IMPLICIT_SECRETS


def _is_referenced(name: str, referenced: set[str]) -> bool:
    return name in referenced or "*" in referenced


def _includes_more_than_debug_switch(records: list[SecretRecord]) -> bool:
    """Return whether there is a secret other than the one that only turns on debug logs."""
    return any(record.name != _DEBUG for record in records)


def _as_secret(token: JobToken) -> dict[str, str]:
    return {GITHUB_TOKEN_NAME: token.text} if token.text else {}


class ServedPolicy:
    """The engine's policy under `stoker serve`: runner checks, environment rules, stored secrets and job tokens."""

    def __init__(self, store: Store, settings: Settings, github: JobTokenSource | None) -> None:
        self._secrets = Secrets(store.database, store.home)
        self._deployments = Deployments(settings, self._secrets)
        self._settings = settings
        self._github = github
        self._jobs_with_stored_secrets: set[int] = set()
        """Jobs that were given one. The secret may have been deleted by the time the job is lost."""
        self._tokens: dict[int, list[str]] = {}

    def _stored_secrets(self, spec: JobSpec) -> list[SecretRecord]:
        """Return the secrets of the repository and of the run's workflow that the job may use.

        For a called workflow that is all of them, since a caller can pass a secret under any name.
        """
        repository, file = spec.contexts["github"]["repository"].lower(), _run_workflow_file(spec)
        found = self._secrets.in_scope(SecretScope(repository))
        found |= self._secrets.in_scope(SecretScope(repository, workflow=posixpath.basename(file)))
        referenced = _referenced_secrets(spec)
        may_be_renamed = spec.file != file and referenced > _IMPLICIT_SECRETS
        return [record for name, record in found.items() if may_be_renamed or _is_referenced(name, referenced)]

    def _has_stored_secrets(self, spec: JobSpec) -> bool:
        return not spec.untrusted and _includes_more_than_debug_switch(self._stored_secrets(spec))

    def known_secrets(self, request: RunRequest) -> dict[str, str]:
        """Stored secrets are decrypted only when a job's worker asks for them."""
        return {}

    def admit(self, context: JobPolicyInput) -> JobSpec:
        spec = context.spec
        if context.run.bisection:
            self._check_try(context)
        runner = (runners.for_fork if spec.untrusted else runners.for_trusted)(spec.runner, self._settings)
        if self._has_stored_secrets(spec) or (spec.job.environment and not spec.untrusted):
            self._secrets.check_key()  # a missing key is the machine's fault, which the job API has no way to say
        return replace(spec, runner=runner)

    def _check_try(self, context: JobPolicyInput) -> None:
        """Refuse a job that could publish old code. An older commit's workflow may have one where today's has none."""
        spec = context.spec
        reason = why_never_repeated(spec.job, context.permissions, self._settings)
        if not reason and self._has_stored_secrets(spec) and not spec.runner.entry.retry_lost:
            reason = f"'{spec.job.id}' has stored secrets, and its runner lacks 'retry_lost = true'"
        if reason:
            raise StokerError(f"the service does not repeat it, since {reason}")

    def configure(self, spec: JobSpec) -> JobSpec:
        return replace(spec, inherited_variables=self._settings.server.inherit, has_environment_secrets=True)

    def may_have_side_effects(self, context: JobPolicyInput) -> bool:
        """Return whether the job has a token that can write, or stored secrets, so it may have pushed or published."""
        if context.spec.untrusted:
            return False
        if context.job.id in self._jobs_with_stored_secrets:
            return True
        return token_can_write(context.permissions, self._settings.github) or self._has_stored_secrets(context.spec)

    def needs_approval(self, context: JobPolicyInput) -> bool:
        request = context.request
        scope = SecretScope.of_environment(request.project, context.job.environment)
        self._deployments.check_ref(scope, request.event.ref)
        return self._deployments.needs_approval(scope, request.untrusted)

    def survives(self, bug: BaseException) -> bool:
        return True

    async def _create_token(self, context: JobPolicyInput) -> JobToken:
        if not self._github:
            return JobToken()
        token = await self._github.job_token(context.run.project, context.permissions, context.request.untrusted)
        self._tokens.setdefault(context.job.id, []).append(token.text)
        return token

    async def _first_token(self, context: JobPolicyInput, warnings: list[str]) -> JobToken:
        """Return the job's token, or add a warning. Most jobs never use it, so an outage must not fail them."""
        try:
            return await self._create_token(context)
        except StokerError as error:
            warnings.append(f"The job has no {GITHUB_TOKEN_NAME}: {error}")
            return JobToken()

    async def renew_token(self, context: JobPolicyInput) -> JobToken:
        """The earlier tokens stay valid until they expire or the job ends, since a running step may hold one."""
        try:
            return await self._create_token(context)
        except StokerError as error:
            log.warning("%s: cannot renew the token of job %d: %s", context.run.project, context.job.id, error)
            raise

    def _environment_secrets(self, context: JobPolicyInput, referenced: set[str]) -> list[SecretRecord]:
        """Return the secrets of the job's environment that it refers to.

        The ref is checked again, since a secret may have been restricted to other refs while the job was queued.
        """
        if not context.job.environment:
            return []
        scope = SecretScope.of_environment(context.run.project, context.job.environment)
        self._deployments.check_ref(scope, context.run.ref)
        return [record for record in self._secrets.in_scope(scope).values() if _is_referenced(record.name, referenced)]

    async def credentials(self, context: JobPolicyInput) -> Credentials:
        warnings: list[str] = []
        ref, referenced = context.run.ref, _referenced_secrets(context.spec)
        if context.request.untrusted:
            if wanted := sorted(referenced - _IMPLICIT_SECRETS - {"*"}):
                warnings.append(f"A fork's job gets no secrets, so these are empty: {', '.join(wanted)}")
            token = await self._first_token(context, warnings)
            return Credentials(_as_secret(token), (token.text,), tuple(warnings), token.lifetime)
        environment_values = self._secrets.values(self._environment_secrets(context, referenced))
        records = self._stored_secrets(context.spec)
        if _includes_more_than_debug_switch(records):
            self._jobs_with_stored_secrets.add(context.job.id)
        withheld = (
            record.name for record in records if not allows(record, ref) and _is_referenced(record.name, referenced)
        )
        warnings += (f"The stored secret {name} is withheld, since {ref} may not use it" for name in withheld)
        values = self._secrets.values(record for record in records if allows(record, ref))
        token = JobToken() if GITHUB_TOKEN_NAME in values else await self._first_token(context, warnings)
        values |= _as_secret(token)
        passed = context.pass_secrets(values)[-1]
        given = {name: value for name, value in passed.items() if _is_referenced(name, referenced)}
        given |= environment_values
        parts = (value for value in values.values() if any(value in whole for whole in given.values()))
        lifetime = token.lifetime if given.get(GITHUB_TOKEN_NAME) == token.text else 0
        return Credentials(given, tuple({*given.values(), *parts}), tuple(warnings), lifetime)

    def job_ended(self, job: JobRecord) -> None:
        self._jobs_with_stored_secrets.discard(job.id)
        for token in self._tokens.pop(job.id, ()):
            assert self._github
            self._github.revoke(token)
