"""The decisions in which `stoker run` and `stoker serve` differ. Each gives its engine a `Policy`."""

from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from stoker.config.github import GitHubConfig
from stoker.engine.request import RunRequest
from stoker.protocol.job_api import Credentials, JobToken
from stoker.protocol.spec import JobSpec
from stoker.store.history.records import JobRecord, RunRecord
from stoker.workflow.secret_usage import find_secret_names
from stoker.workflow.triggers import is_from_fork

_TOKEN = "GITHUB_TOKEN"


class JobPolicyInput(Struct, frozen=True):
    """What a policy is told about one job."""

    run: RunRecord
    job: JobRecord
    request: RunRequest
    spec: JobSpec
    permissions: dict[str, str] | None
    """The nearest `permissions:` that is set, in the job, its workflow or their callers."""
    pass_secrets: Callable[[dict[str, str]], list[dict[str, str]]]
    """Takes the run's secrets, and returns those of each workflow from the run's own down to the job's."""


class Policy(Protocol):
    def known_secrets(self, request: RunRequest) -> dict[str, str]:
        """Return the secrets that a run has from its start. They must be the same again after a restart."""

    def admit(self, context: JobPolicyInput) -> JobSpec:
        """Check a job that has not started, and return the spec to run it with.

        Raise StokerError to fail the job, or MachineError if no runner may take it.
        """

    def needs_approval(self, context: JobPolicyInput) -> bool:
        """Return whether a maintainer must approve the job. Raise StokerError if it may not use its environment."""

    def configure(self, spec: JobSpec) -> JobSpec:
        """Add the settings that every job gets. This refuses nothing, since the job may be running already."""

    async def credentials(self, context: JobPolicyInput) -> Credentials:
        """Answer the worker's request for the job's secrets."""

    async def renew_token(self, context: JobPolicyInput) -> JobToken:
        """Return a new GITHUB_TOKEN for a job whose token will expire."""

    def may_have_side_effects(self, context: JobPolicyInput) -> bool:
        """Return whether the job's credentials let it change something outside, so that it must not run twice."""

    def job_ended(self, job: JobRecord) -> None: ...

    def survives(self, bug: BaseException) -> bool:
        """Return True if the engine goes on after an unexpected exception, and fails only the run that raised it."""


def allow_writing(permissions: Mapping[str, str]) -> bool:
    """Return whether a token with these permissions can change anything. Stoker issues no `id-token`."""
    return any(level == "write" for name, level in permissions.items() if name != "id-token")


def token_can_write(permissions: Mapping[str, str] | None, github: GitHubConfig) -> bool:
    """Return whether a served job's token can write. The operator's own token is shared with all of its rights."""
    is_shared = github.share_token and not github.app_id
    return is_shared or allow_writing(github.default_permissions if permissions is None else permissions)


class CommandLinePolicy:
    """The policy of `stoker run`: every job may run, with the secrets that the user gave on the command line."""

    def __init__(self, secrets: dict[str, str]) -> None:
        self._secrets = secrets

    def known_secrets(self, request: RunRequest) -> dict[str, str]:
        if is_from_fork(request.event):
            return {name: value for name, value in self._secrets.items() if name == _TOKEN}
        return self._secrets

    def _secrets_by_workflow(self, context: JobPolicyInput) -> list[dict[str, str]]:
        return context.pass_secrets(self.known_secrets(context.request))

    def admit(self, context: JobPolicyInput) -> JobSpec:
        return context.spec

    def needs_approval(self, context: JobPolicyInput) -> bool:
        return False

    def configure(self, spec: JobSpec) -> JobSpec:
        return spec

    async def credentials(self, context: JobPolicyInput) -> Credentials:
        """Every secret of the run is masked, including those that this job cannot read."""
        by_workflow = self._secrets_by_workflow(context)
        masks = {value for secrets in by_workflow for value in secrets.values()}
        return Credentials(by_workflow[-1], tuple(masks))

    async def renew_token(self, context: JobPolicyInput) -> JobToken:
        """The user's own token cannot be renewed."""
        return JobToken()

    def may_have_side_effects(self, context: JobPolicyInput) -> bool:
        secrets = self._secrets_by_workflow(context)[-1]
        if not secrets:
            return False
        if _TOKEN in secrets and allow_writing(context.permissions or {}):  # actions take the token without naming it
            return True
        named = find_secret_names((context.spec.job, context.spec.workflow_env))
        return any(name in named or "*" in named for name in secrets)

    def job_ended(self, job: JobRecord) -> None:
        pass

    def survives(self, bug: BaseException) -> bool:
        return False
