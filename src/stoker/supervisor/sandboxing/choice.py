"""Decides whether a job gets a sandbox, and what that must show it."""

import os
import re
from contextlib import suppress

from stoker.errors import MachineError, StokerError
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import to_text
from stoker.gpu import slurm
from stoker.gpu.model import Gpu
from stoker.protocol.spec import JobSpec, Payload
from stoker.sandbox import slurm_shim
from stoker.sandbox.layout import SandboxRequest
from stoker.worker.environment import kept_folders
from stoker.worker.warm_caches.folders import shared_folders
from stoker.worker.warm_caches.tools import CACHE_VARIABLES
from stoker.worker.workspace import JobFolders
from stoker.workflow.evaluation import evaluate_node
from stoker.workflow.model import ScriptStep
from stoker.workflow.nodes import fields, text

_SLURM_COMMAND = re.compile(rf"^[^#\n]*\b({'|'.join(slurm_shim.PROGRAMS)})(?![\w./-])", re.M)


def runs_on_host(spec: Payload) -> bool:
    """Return False for a job whose steps run in a container, which is a machine of its own already."""
    if not isinstance(spec, JobSpec) or spec.options.in_image:
        return True
    if spec.runner.entry.image:
        return False
    container = spec.job.container
    with suppress(StokerError):  # the worker reports it
        image = evaluate_node(fields(container).get("image", container), ExpressionScope(spec.contexts))
        return not to_text(image.get("image") if isinstance(image, dict) else image).strip()
    return False


def needs_setuid_sudo(spec: Payload) -> bool:
    """Return whether the job was given the real `sudo`, which no sandbox has. Root on a rented machine needs none."""
    return spec.may_sudo and not (spec.options.rented and os.geteuid() == 0)


def refuse_if_required(spec: Payload, obstacle: MachineError) -> None:
    """Raise if the job may not run without a sandbox."""
    if spec.runner.entry.sandbox == "required":
        raise MachineError(f"the runner requires a sandbox, and there is none: {obstacle.message}", obstacle.hint)


def keeps_host_paths(spec: Payload) -> bool:
    """Return whether the job's steps may start Slurm tasks. Those run outside, and must find its virtual environment.

    Any mention counts, as in `LAUNCH="srun -n 2"`. A job that keeps the host's paths in vain only shares fewer caches.
    """
    if not isinstance(spec, JobSpec):
        return False
    scripts = [step.body for step in spec.job.steps if isinstance(step.body, ScriptStep)]
    nodes = [
        *(node for script in scripts for node in (script.source, script.shell)),
        *(fields(spec.workflow_env) | fields(spec.job.env) | fields(spec.job.defaults)).values(),
    ]
    return any(_SLURM_COMMAND.search(text(node)) for node in nodes)


def _own_caches(spec: Payload, variables: dict[str, str]) -> list[str]:
    """Return the folders that variables such as HF_HOME name. They take the place of the warm caches."""
    written = fields(spec.workflow_env) | fields(spec.job.env) if isinstance(spec, JobSpec) else {}
    named = (text(written.get(name)) or variables.get(name) or os.environ.get(name, "") for name in CACHE_VARIABLES)
    return [path for path in named if path.startswith("/") and path.strip("/")]


def request_for(spec: Payload, folders: JobFolders, gpus: list[Gpu]) -> SandboxRequest:
    entry = spec.runner.entry
    variables = entry.env | spec.options.env
    return SandboxRequest(
        folders.root,
        folders.store,
        gpus,
        hides_gpus=bool(gpus) or spec.runner.requirements.count == 0 or not slurm.job_gpus(),
        shared=[folders.tools, *kept_folders(entry.keep), *shared_folders(spec.runner.warm_caches, folders.store)],
        private=spec.private_paths,
        variables=variables,
        lasting=_own_caches(spec, variables),
        private_network=entry.network == "private",
    )
