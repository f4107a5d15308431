"""Evaluates a job's `container:` and `services:` in the engine, since they must be known before its pod exists."""

from msgspec import Struct

from stoker.config.pools import KubernetesPoolConfig
from stoker.errors import MachineError, StokerError
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import CaseSensitiveDict, Value
from stoker.protocol.spec import JobSpec, Payload
from stoker.worker.job_containers import definitions
from stoker.worker.job_containers.definitions import ContainerDefinition
from stoker.workflow.evaluation import EvaluationError, evaluate_text_mapping
from stoker.workflow.nodes import fields


class JobContainers(Struct, frozen=True):
    job: ContainerDefinition
    services: dict[str, ContainerDefinition]

    @property
    def all(self) -> list[ContainerDefinition]:
        return [self.job, *self.services.values()]

    @property
    def has_secrets(self) -> bool:
        return any(one.login for one in self.all) or any(one.variables() for one in self.services.values())


def _scope(spec: JobSpec, secrets: dict[str, str]) -> ExpressionScope:
    github = spec.contexts["github"] | {"job": spec.job.id, "token": secrets.get("GITHUB_TOKEN", "")}
    contexts: dict[str, Value] = {"github": github, "secrets": secrets, "job": {}, "runner": {"os": "Linux"}}
    scope, env = ExpressionScope(spec.contexts | contexts), spec.options.env
    if may_need_secrets(spec):
        env = env | evaluate_text_mapping(spec.workflow_env, scope) | evaluate_text_mapping(spec.job.env, scope)
    return scope.with_contexts(env=CaseSensitiveDict(env))


def may_need_secrets(spec: Payload) -> bool:
    """A workflow can use secrets only in a container's `env` and `credentials`."""
    if not isinstance(spec, JobSpec):
        return False
    return bool(spec.job.services or fields(spec.job.container).keys() & {"env", "credentials"})


def evaluate(spec: Payload, entry: KubernetesPoolConfig, secrets: dict[str, str]) -> JobContainers:
    """Raise StokerError if the workflow is at fault, or MachineError if the pool is."""
    own, services = None, {}
    if isinstance(spec, JobSpec):
        try:
            scope = _scope(spec, secrets)
            if spec.untrusted:
                own = definitions.fork_container_definition(spec, scope)
            else:
                own = definitions.job_container_definition(spec.job.container, scope)
                services = definitions.service_definitions(spec.job.services, scope)
        except EvaluationError as error:
            raise StokerError(error.format_with_location(spec.file)) from None
    if not (own := own or definitions.runner_image_definition(spec.runner.entry.image or entry.image)):
        hint = f"set 'image' under [pools.{spec.pool}] in stoker.toml"
        raise MachineError("the job has no 'container', so its pod has no image", hint)
    containers = JobContainers(own, services)
    shown = [(one.image, one.options, one.entrypoint, one.command) for one in containers.all]
    if (token := secrets.get("GITHUB_TOKEN")) and token in repr(shown):
        raise StokerError("the job's token would show in its pod", "pass it in the container's 'env'")
    return containers
