"""Finds the action that a `uses:` step names: built in, in the workspace, or in a repository."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stoker.errors import StokerError
from stoker.expressions.template import as_expression
from stoker.files import read_text
from stoker.protocol import job_api
from stoker.worker.steps.running_step import RunningStep
from stoker.workflow.builtins import BUILT_IN, BuiltIn
from stoker.workflow.model import Action, Origin, Reference, Uses
from stoker.workflow.nodes import text

MAX_DEPTH = 9


class ResolvedAction(Struct, frozen=True):
    folder: Path
    origin: Origin
    file: str
    action: Action

    def has(self, stage: str) -> bool:
        return stage in self.action.runs or f"{stage}-entrypoint" in self.action.runs

    def condition(self, stage: str) -> str:
        """Unlike a step's `if`, it does not imply `success()`."""
        return f"always() && ({as_expression(text(self.action.runs.get(f'{stage}-if'))) or 'true'})"


def replaced(running: RunningStep, reference: Reference) -> Reference:
    """By the configuration's `replace`. The folder inside the repository stays, and the ref unless one is given."""
    table = {name.lower(): other for name, other in running.job.spec.actions.replace.items()}
    other = table.get(f"{reference.repository}@{reference.ref}".lower()) or table.get(reference.repository.lower())
    if reference.kind != "repository" or not other:
        return reference
    repository, _, ref = other.partition("@")
    written = f"{repository}/{reference.path}".rstrip("/") + f"@{ref or reference.ref}"
    return Reference(reference.at, written, "repository", reference.path, repository, ref or reference.ref)


def built_in(running: RunningStep, reference: Reference) -> BuiltIn | None:
    return None if reference.repository.lower() in running.job.spec.actions.real else BUILT_IN.get(reference.name)


def _fetch(running: RunningStep, origin: Origin) -> Path:
    """The job's own copy of a repository's files, laid out as on GitHub."""
    import tempfile

    from stoker.worker.files.archives import untar

    job = running.job
    folder = job.folders.actions / (origin.repository or "_self") / (origin.ref.replace("/", "+") or "_head")
    with job.action_tools.lock:
        if not folder.exists():
            tree = running.api.call(job_api.GetAction(origin.repository, origin.ref), job_api.Tree)
            if tree.note:
                running.log.say(tree.note)
            with tempfile.TemporaryFile(dir=job.folders.root) as file, job.containers.own_files():
                running.api.download(tree.tar, file)
                untar(file, folder, running.check)
            if origin.repository:
                running.log.say(f"Using {origin.repository}@{origin.ref} ({tree.commit[:12]})")
    return folder


def find(running: RunningStep, reference: Reference, origin: Origin) -> ResolvedAction:
    """`origin` is that of the file which holds the reference."""
    from stoker.workflow.parse import parse_action

    if reference.kind == "repository":
        origin = Origin(reference.repository, reference.ref)
    top = running.job.folders.workspace if reference.kind == "workspace" else _fetch(running, origin)
    folder = Path(os.path.normpath(top / reference.path))
    for name in ("action.yml", "action.yaml", "Dockerfile", "dockerfile"):
        if (path := running.executor.files.readable(folder / name)).is_file():
            file = f"{reference.text.rstrip('/')}/{name}".removeprefix("./")
            source = read_text(path) if "." in name else f"runs: {{using: docker, image: {name}}}"
            return ResolvedAction(folder, origin, file, parse_action(file, source))
    hint = "is there a checkout step before this one?" if reference.kind == "workspace" else "check the path"
    raise StokerError(f"there is no action.yml in {reference.text}", hint)


def pre_condition(running: RunningStep, reference: Reference, origin: Origin, above: tuple[Path, ...] = ()) -> str:
    """When the action's `pre` stage runs, or nothing if it has none.

    An action that cannot be had has none. Its step reports that, unless it is skipped.
    """
    reference = replaced(running, reference)
    if reference.kind in ("workspace", "docker") or built_in(running, reference) or len(above) > MAX_DEPTH:
        return ""
    with suppress(StokerError, OSError):
        found = find(running, reference, origin)
        if found.has("pre"):
            return found.condition("pre")
        inner = (step.does.action for step in found.action.steps if isinstance(step.does, Uses))
        if found.folder not in above and any(
            pre_condition(running, one, found.origin, (*above, found.folder)) for one in inner
        ):
            return "always()"
    return ""
