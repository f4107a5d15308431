"""The parts of Kubernetes's objects that Stoker reads, and the names that it gives its own. No I/O."""

import re
from typing import Generic, TypeVar

from msgspec import Struct, field

NODES = "/api/v1/nodes"
PODS = "/api/v1/namespaces/{namespace}/pods"
SECRETS = "/api/v1/namespaces/{namespace}/secrets"
EVENTS = "/api/v1/namespaces/{namespace}/events"
JOBS = "/apis/batch/v1/namespaces/{namespace}/jobs"

MANAGED_BY = "app.kubernetes.io/managed-by"
OWN_LABELS = {MANAGED_BY: "stoker"}
JOB_ANNOTATION, REPOSITORY_ANNOTATION, RUN_ANNOTATION = "stoker/job", "stoker/repository", "stoker/run"
USER_ANNOTATION = "stoker/user"
"""The user to whom Stoker switches in a container that starts as root."""
JOB_CONTAINER = "job"
HOST_NAME = re.compile(r"[a-z\d]([a-z\d-]*[a-z\d])?(\.[a-z\d]([a-z\d-]*[a-z\d])?)*")
"""What the API accepts as the name of a node or of a host."""

_SUFFIXES = {
    "m": 1e-3,
    **{letter: 1000.0**power for power, letter in enumerate("kMGTPE", 1)},
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)},
}

T = TypeVar("T")


def parse_quantity(text: str) -> float:
    """Return the number in a quantity such as `500m` or `16Gi`, or 0 if it is not one."""
    match = re.fullmatch(r"(\d*\.?\d+(?:[eE][-+]?\d+)?)([A-Za-z]*)", text)
    return float(match[1]) * _SUFFIXES.get(match[2], 1) if match else 0


class _Part(Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class Metadata(_Part, frozen=True):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class ApiObject(_Part, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def name(self) -> str:
        return self.metadata.name


class ObjectList(ApiObject, Generic[T], frozen=True):
    items: list[T] = []


class Event(ApiObject, frozen=True):
    reason: str = ""
    message: str = ""


class Condition(_Part, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class Taint(_Part, frozen=True):
    key: str
    effect: str
    value: str = ""


class NodeSpec(_Part, frozen=True):
    unschedulable: bool = False
    taints: list[Taint] = []


class NodeStatus(_Part, frozen=True):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: list[Condition] = []


class Node(ApiObject, frozen=True):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def is_ready(self) -> bool:
        return any((one.type, one.status) == ("Ready", "True") for one in self.status.conditions)

    def capacity(self, resource: str) -> float:
        return parse_quantity(self.status.capacity.get(resource, ""))

    def allocatable(self, resource: str) -> float:
        """Return how much pods may have of a resource. Unhealthy GPUs are not counted."""
        return parse_quantity(self.status.allocatable.get(resource, ""))


class Toleration(_Part, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def allows(self, taint: Taint) -> bool:
        has_value = self.operator == "Exists" or self.value == taint.value
        return self.key in ("", taint.key) and self.effect in ("", taint.effect) and has_value


class Resources(_Part, frozen=True):
    requests: dict[str, str] = {}


class Container(_Part, frozen=True):
    name: str
    image: str = ""
    startup_probe: dict[str, object] | None = None
    resources: Resources = field(default_factory=Resources)


class Requirement(_Part, frozen=True):
    """A condition on one of a node's labels or fields."""

    key: str
    operator: str
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        if self.operator in ("Gt", "Lt"):
            number, limit = parse_quantity(value or ""), parse_quantity("".join(self.values))
            return value is not None and (number > limit if self.operator == "Gt" else number < limit)
        is_met = value in self.values if self.operator in ("In", "NotIn") else value is not None
        return is_met == (self.operator in ("In", "Exists"))


class SelectorTerm(_Part, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def accepts(self, node: Node) -> bool:
        has_labels = all(one.accepts(node.metadata.labels.get(one.key)) for one in self.match_expressions)
        return has_labels and all(one.accepts(node.name) for one in self.match_fields)

    def __and__(self, other: "SelectorTerm") -> "SelectorTerm":
        return SelectorTerm(self.match_expressions + other.match_expressions, self.match_fields + other.match_fields)


class NodeSelector(_Part, frozen=True):
    node_selector_terms: tuple[SelectorTerm, ...] = ()
    """A node must meet one of them."""


class NodeAffinity(_Part, frozen=True):
    required: NodeSelector = field(default=NodeSelector(), name="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(_Part, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()


class PodSpec(_Part, frozen=True):
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: list[Toleration] = []
    containers: list[Container] = []
    init_containers: list[Container] = []

    @property
    def terms(self) -> tuple[SelectorTerm, ...]:
        return self.affinity.node_affinity.required.node_selector_terms or (SelectorTerm(),)

    def selects(self, node: Node) -> bool:
        has_labels = self.node_selector.items() <= node.metadata.labels.items()
        return has_labels and any(term.accepts(node) for term in self.terms)


class StateDetails(_Part, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class ContainerState(_Part, frozen=True):
    waiting: StateDetails | None = None
    running: StateDetails | None = None
    terminated: StateDetails | None = None


class ContainerStatus(_Part, frozen=True):
    name: str
    ready: bool = False
    image_id: str = field(default="", name="imageID")
    state: ContainerState = ContainerState()


class PodStatus(_Part, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(ApiObject, frozen=True):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def has_finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def job_image(self) -> str:
        return self.image_of(JOB_CONTAINER)

    def image_of(self, container: str) -> str:
        containers = (*self.spec.init_containers, *self.spec.containers)
        return next((one.image for one in containers if one.name == container), "")

    def condition(self, kind: str, status: str) -> Condition | None:
        return next((one for one in self.status.conditions if (one.type, one.status) == (kind, status)), None)

    def container(self, name: str) -> ContainerStatus:
        return next((one for one in self.status.container_statuses if one.name == name), ContainerStatus(name))

    def requested(self, resource: str) -> float:
        return sum(parse_quantity(one.resources.requests.get(resource, "")) for one in self.spec.containers)
