"""What whoever starts a run chooses for its jobs. Unlike a spec, these are needed before there is a job."""

from msgspec import Struct


class Options(Struct, frozen=True, omit_defaults=True):
    """The choices of whoever started the run. They are stored with the run's request."""

    env: dict[str, str] = {}
    skip_steps: tuple[str, ...] = ()
    allow_sudo: bool = False
    share: bool = False
    shell_on_failure: bool = False
    keep_workspace: bool = False
    served: bool = False
    """`stoker serve` started the run. This only records the run's origin: an engine's `Policy` decides what differs."""
    in_image: bool = False
    """The machine was made from the job's image, so no container is started for it."""
    rented: bool = False
    """The machine is the job's alone, and is destroyed afterwards."""
    in_pod: bool = False
    """The machine is a pod, to which Kubernetes has granted the job's GPUs."""


class SweepTarget(Struct, frozen=True):
    """A machine, and optionally particular GPUs on it."""

    machine: str
    gpus: tuple[str, ...] = ()
