"""Builds a job's pod, and the Secret that holds whatever the pod must not show. No I/O."""

import base64
import math
import re
from typing import Any

import msgspec

from stoker.config.containers import DOCKER_HUB, qualify_image_name
from stoker.config.pools import KubernetesPoolConfig
from stoker.gpu.model import NODE_NAME
from stoker.gpu.visibility import NVIDIA
from stoker.pools.kubernetes import docker_options, objects
from stoker.pools.kubernetes.job_containers import JobContainers
from stoker.pools.kubernetes.merge import merge
from stoker.pools.kubernetes.node_gpus import RESOURCES
from stoker.pools.kubernetes.objects import JOB_CONTAINER, Affinity, NodeAffinity, NodeSelector
from stoker.pools.kubernetes.owners import Owner
from stoker.pools.kubernetes.placement import Placement, operator_rules
from stoker.pools.kubernetes.shell import FOLDER, copy_tools_script
from stoker.protocol.spec import GitHubRunnerSpec, JobSpec, Payload
from stoker.wording import one_line
from stoker.worker.job_containers.definitions import ContainerDefinition
from stoker.worker.untrusted_jobs import FORK_CAPABILITIES

Json = dict[str, Any]
SERVICE_ANNOTATION = "stoker/"
"""With a container's name after it, this key has the workflow's name for that service."""
IGNORED_ANNOTATION = "stoker/ignored-options"
_TOOLS_CONTAINER = "stoker-tools"
# The container only waits. Its input stays open and empty, and the engine starts the agent beside it.
_WAIT = "trap exit TERM; read -r _"
# No owner ends the pod of GitHub's runner soon after its engine has gone. Each agent has a folder while it lives.
_WAIT_WHILE_USED = """trap exit TERM; unused=0
while [ $unused -lt {seconds} ]; do
    sleep 2 & wait $!
    set -- {folder}/home/agents/*
    if [ -e "$1" ]; then unused=0; else unused=$((unused + 2)); fi
done"""
_AGENT_START_SECONDS = 60
_GRACE_SECONDS = 2
_OVERHEAD_MIB = 256
"""Memory for the agent and the supervisor, so that a job meets its own limit before the pod's."""
_PULL_POLICIES = {"missing": "IfNotPresent", "never": "Never"}
_NO_GPUS = {"name": NVIDIA, "value": "void"}
"""CUDA's images ask for all GPUs, and NVIDIA's runtime would give them to a container that Kubernetes gave none."""


def _service_container(number: int, service: str) -> str:
    """Return the name of the container of a job's service, which is numbered from 1."""
    return "-".join(["service", str(number), *re.findall(r"[a-z\d]+", service.lower()[:40])])


def _literal(words: list[str]) -> list[str]:
    """Keep Kubernetes from expanding `$(NAME)` in a command."""
    return [word.replace("$", "$$") for word in words]


def _base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()


class PodBuilder:
    """Builds one pod. `tools_image` is the image from which it copies Python and git, if any."""

    def __init__(
        self,
        spec: Payload,
        entry: KubernetesPoolConfig,
        containers: JobContainers,
        placement: Placement,
        tools_image: str,
    ) -> None:
        self._placement = placement
        self._spec = spec
        self._entry = entry
        self._containers = containers
        self._tools_image = tools_image
        self._volumes: dict[str, Json] = {"stoker": {}}
        """The settings of each `emptyDir`, by its name."""
        self._volume_names: dict[str, str] = {}

    def _container(self, name: str, image: str) -> Json:
        container: Json = {"name": name, "image": self._spec.containers.image_for(image), "env": [_NO_GPUS]}
        if policy := _PULL_POLICIES.get(self._spec.containers.pull):
            container["imagePullPolicy"] = policy
        return container | {"terminationMessagePolicy": "FallbackToLogsOnError"}

    def _mounts(self, container: str, definition: ContainerDefinition) -> list[Json]:
        """Add the volumes that a container needs, and return its mounts."""
        size = docker_options.shared_memory(definition)
        self._volumes[f"{container}-shm"] = {"medium": "Memory"} | ({"sizeLimit": str(size)} if size else {})
        mounts: dict[str, Json] = {"/dev/shm": {"name": f"{container}-shm"}}
        for name, target, is_read_only in docker_options.named_volumes(definition):
            key = name or f"{container}:{target}"
            volume = self._volume_names.setdefault(key, f"volume-{len(self._volume_names) + 1}")
            self._volumes[volume] = {}
            mounts[target] = {"name": volume, "readOnly": is_read_only}
        return [mount | {"mountPath": target} for target, mount in mounts.items()]

    def _limits(self) -> dict[str, str]:
        """Kubernetes takes them as the container's requests too."""
        runner, placement, limits = self._spec.runner.entry, self._placement, {}
        if placement.resource:
            limits[placement.resource] = str(placement.count)
        if runner.cpus:
            limits["cpu"] = str(runner.cpus)
        if runner.memory_gib:
            limits["memory"] = f"{math.ceil(runner.memory_gib * 1024) + _OVERHEAD_MIB}Mi"
        return limits

    def _waiting_script(self) -> str:
        if not isinstance(self._spec, GitHubRunnerSpec):
            return _WAIT
        seconds = math.ceil(self._entry.patience + _AGENT_START_SECONDS)
        return _literal([_WAIT_WHILE_USED.format(seconds=seconds, folder=FOLDER)])[0]

    def _job_container(self) -> Json:
        spec, definition = self._spec, self._containers.job
        security: Json = {"runAsUser": 0} if docker_options.named_user(definition) else docker_options.user(definition)
        is_fork = isinstance(spec, JobSpec) and spec.untrusted
        if is_fork or spec.runner.entry.sudo is False:
            security["allowPrivilegeEscalation"] = False
        if is_fork:
            security["capabilities"] = {"drop": ["ALL"], "add": list(FORK_CAPABILITIES)}
            security["seccompProfile"] = {"type": "RuntimeDefault"}
        env: list[Json] = [{"name": NODE_NAME, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
        if self._placement.resource != RESOURCES["nvidia"]:
            env.append(_NO_GPUS)
        if cpus := spec.runner.entry.cpus:  # a container sees all of its node's CPUs, whatever its limit
            env.append({"name": "OMP_NUM_THREADS", "value": str(cpus)})
        return self._container(JOB_CONTAINER, definition.image) | {
            "command": ["sh", "-c", self._waiting_script()],
            "stdin": True,
            "env": env,
            "resources": {"limits": self._limits()},
            "securityContext": security,
            "volumeMounts": [{"name": "stoker", "mountPath": FOLDER}, *self._mounts(JOB_CONTAINER, definition)],
        }

    def _service_variables(self, number: int, definition: ContainerDefinition) -> dict[str, tuple[str, str]]:
        """Return the name and the value of each of a service's variables, by its key in the Secret."""
        variables = [item for item in definition.variables().items() if item[0] != NVIDIA]
        return {f"service-{number}.{place}": item for place, item in enumerate(variables)}

    def _service(self, secret: str, number: int, service: str, definition: ContainerDefinition) -> Json:
        container = self._container(_service_container(number, service), definition.image)
        for key, (name, _) in self._service_variables(number, definition).items():
            container["env"].append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
        entrypoint = docker_options.entrypoint(definition)
        return container | {
            "terminationMessagePolicy": "File",  # its log may show a secret
            "command": _literal([entrypoint] if entrypoint else []),
            "args": _literal(definition.command),
            "securityContext": docker_options.user(definition),
            "startupProbe": docker_options.startup_probe(definition),
            "volumeMounts": self._mounts(container["name"], definition),
        }

    def _tools_container(self) -> Json:
        return self._container(_TOOLS_CONTAINER, self._tools_image) | {
            "command": _literal(["sh", "-c", copy_tools_script()]),
            "volumeMounts": [{"name": "stoker", "mountPath": FOLDER}],
        }

    def _logins(self) -> Json:
        logins = {}
        for definition in self._containers.all:
            if definition.login:
                # As with Docker, a login is for the registry that the workflow names, and never for a replacement.
                registry = qualify_image_name(definition.image).partition("/")[0]
                key = f"index.{DOCKER_HUB}" if registry == DOCKER_HUB else registry
                logins[key] = {"auth": _base64(":".join(definition.login))}
        return logins

    @staticmethod
    def _metadata(name: str, owner: Owner) -> Json:
        return {"name": name, "labels": objects.OWN_LABELS, "ownerReferences": [owner.reference]}

    def secret(self, name: str, owner: Owner) -> Json | None:
        """Return the Secret with the services' variables and the registries' logins, if there are any."""
        data = {
            key: _base64(value)
            for number, definition in enumerate(self._containers.services.values(), 1)
            for key, (_, value) in self._service_variables(number, definition).items()
        }
        if logins := self._logins():
            data[".dockerconfigjson"] = _base64(msgspec.json.encode({"auths": logins}).decode())
        kind = "kubernetes.io/dockerconfigjson" if logins else "Opaque"
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": self._metadata(name, owner),
            "type": kind,
            "data": data,
        }
        return secret if data else None

    def _pod_spec(self, secret: str) -> Json:
        placement = self._placement
        spec, entry, services = self._spec, self._entry, self._containers.services
        containers = [self._job_container()]
        containers += (self._service(secret, number, *service) for number, service in enumerate(services.items(), 1))
        host_names = [name.lower() for name in services if objects.HOST_NAME.fullmatch(name.lower())]
        longest = spec.timeout + spec.cancel_timeout + entry.start_timeout + 2 * entry.patience
        return {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": _GRACE_SECONDS,
            "activeDeadlineSeconds": math.ceil(min(longest, 2**31 - 1)),
            "initContainers": [self._tools_container()] if self._tools_image else [],
            "containers": containers,
            "volumes": [{"name": name, "emptyDir": settings} for name, settings in self._volumes.items()],
            "securityContext": {"supplementalGroups": docker_options.added_groups(self._containers.job)},
            "hostAliases": [{"ip": "127.0.0.1", "hostnames": host_names}] if host_names else [],
            "imagePullSecrets": [{"name": secret}] if self._logins() else [],
            "tolerations": [{"key": placement.resource, "operator": "Exists"}] if placement.resource else [],
        }

    def _annotations(self) -> dict[str, str]:
        spec, containers = self._spec, self._containers
        ignored = ", ".join(dict.fromkeys(option for one in containers.all for option in docker_options.dropped(one)))
        return {
            **{SERVICE_ANNOTATION + _service_container(*item): item[1] for item in enumerate(containers.services, 1)},
            **({IGNORED_ANNOTATION: ignored} if ignored else {}),
            **({objects.USER_ANNOTATION: user} if (user := docker_options.named_user(containers.job)) else {}),
            objects.JOB_ANNOTATION: one_line(spec.name)[:200],
            objects.REPOSITORY_ANNOTATION: spec.repository,
            objects.RUN_ANNOTATION: str(spec.run_id),
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        }

    def pod(self, name: str, owner: Owner) -> Json:
        spec, placement, extra = self._spec, self._placement, dict(self._entry.pod)
        metadata = merge({"annotations": self._annotations()}, extra.pop("metadata", {}))
        metadata = merge(metadata, self._metadata(name, owner))
        pod_spec = merge(self._pod_spec(name), extra)
        # A node must meet one of the operator's terms, and one of the job's too.
        terms = (own & term for own in operator_rules(spec.pool, self._entry).terms for term in placement.terms)
        affinity = msgspec.to_builtins(Affinity(NodeAffinity(NodeSelector(tuple(terms)))))
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": metadata,
            "spec": merge(pod_spec, {"affinity": affinity}),
        }
