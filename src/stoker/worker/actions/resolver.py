"""Finds the action that a `uses:` step names: built in, in the workspace, or in a repository."""

import os
from pathlib import Path

from msgspec import Struct

from stoker.errors import StokerError
from stoker.expressions.template import as_expression
from stoker.files import read_text
from stoker.protocol import job_api
from stoker.worker.steps.running_step import RunningStep
from stoker.workflow.builtin_actions import BUILT_IN_ACTIONS, BuiltInAction
from stoker.workflow.diagnostics import InvalidFileError
from stoker.workflow.model import ActionDefinition, FileOrigin, UsesReference, UsesStep
from stoker.workflow.nodes import text

MAX_DEPTH = 9


class ResolvedAction(Struct, frozen=True):
    """An action's definition, and where its files are."""

    folder: Path
    origin: FileOrigin
    file: str
    action: ActionDefinition
    action_path: str
    """The folder as GITHUB_ACTION_PATH gives it. A local action's has `/./` after the workspace, as on GitHub."""

    def has(self, stage: str) -> bool:
        """Return whether the action has a `pre` or `post` stage."""
        return stage in self.action.runs or f"{stage}-entrypoint" in self.action.runs

    def condition(self, stage: str) -> str:
        """Return the condition of a `pre` or `post` stage. Unlike a step's `if`, it does not imply `success()`."""
        return f"always() && ({as_expression(text(self.action.runs.get(f'{stage}-if'))) or 'true'})"


def apply_replacement(running: RunningStep, reference: UsesReference) -> UsesReference:
    """Apply the `replace` setting.

    The folder inside the repository is kept, and so is the ref unless the setting has one.
    """
    table = {name.lower(): other for name, other in running.job.spec.actions.replace.items()}
    other = table.get(f"{reference.repository}@{reference.ref}".lower()) or table.get(reference.repository.lower())
    if reference.kind != "repository" or not other:
        return reference
    repository, _, ref = other.partition("@")
    written = f"{repository}/{reference.path}".rstrip("/") + f"@{ref or reference.ref}"
    return UsesReference(reference.at, written, "repository", reference.path, repository, ref or reference.ref)


def find_built_in(running: RunningStep, reference: UsesReference) -> BuiltInAction | None:
    """Return Stoker's own implementation of an action, unless there is none or the `real` setting lists it."""
    return (
        None if reference.repository.lower() in running.job.spec.actions.real else BUILT_IN_ACTIONS.get(reference.name)
    )


def _fetch(running: RunningStep, origin: FileOrigin) -> Path:
    """Return the job's own copy of a repository's files, laid out as on GitHub. It is downloaded on first use."""
    import tempfile

    from stoker.worker.files.archives import untar

    job = running.job
    folder = job.folders.actions / (origin.repository or "_self") / (origin.ref.replace("/", "+") or "_head")
    with job.action_tools.lock:
        if not folder.exists():
            login = job_api.GitLogin(job.contexts.github["token"], is_job_token=True)
            tree = running.api.call(job_api.GetAction(origin.repository, origin.ref, login), job_api.ActionArchive)
            if tree.note:
                running.log.say(tree.note)
            with tempfile.TemporaryFile(dir=job.folders.root) as file, job.containers.own_files():
                running.api.download(tree.tar, file)
                untar(file, folder, running.check)
            if origin.repository:
                job.recorder.note_commit("action", origin.repository, origin.ref, tree.commit)
                running.log.say(f"Using {origin.repository}@{origin.ref} ({tree.commit[:12]})")
    return folder


def resolve_action(running: RunningStep, reference: UsesReference, origin: FileOrigin) -> ResolvedAction:
    """Fetch and parse an action. `origin` is that of the file which holds the reference."""
    from stoker.workflow.parse import parse_action

    if reference.kind == "repository":
        origin = FileOrigin(reference.repository, reference.ref)
    top = running.job.folders.workspace if reference.kind == "workspace" else _fetch(running, origin)
    folder = Path(os.path.normpath(f"{top}/{reference.path}"))
    for name in ("action.yml", "action.yaml", "Dockerfile", "dockerfile"):
        if (path := running.executor.files.readable(folder / name)).is_file():
            file = f"{reference.text.rstrip('/')}/{name}".removeprefix("./")
            source = read_text(path) if "." in name else f"runs: {{using: docker, image: {name}}}"
            action_path = f"{top}/{reference.text}" if reference.kind == "workspace" else str(folder)
            return ResolvedAction(folder, origin, file, parse_action(file, source), action_path)
    hint = "is there a checkout step before this one?" if reference.kind == "workspace" else "check the path"
    raise StokerError(f"there is no action.yml in {reference.text}", hint)


def pre_condition(
    running: RunningStep, reference: UsesReference, origin: FileOrigin, ancestors: tuple[Path, ...] = ()
) -> str:
    """Return the condition for the action's `pre` stage, or an empty string if it has none.

    As on GitHub, an invalid `action.yml` fails the job before any step runs.

    An action that cannot be fetched has none. Its step reports the error, unless it is skipped. A built-in
    action has none, even if it later declines the step, since no release of their real code has a `pre` stage.
    """
    reference = apply_replacement(running, reference)
    if reference.kind in ("workspace", "docker") or find_built_in(running, reference) or len(ancestors) > MAX_DEPTH:
        return ""
    try:
        resolved = resolve_action(running, reference, origin)
    except InvalidFileError:
        raise
    except (StokerError, OSError):
        return ""
    if resolved.has("pre"):
        return resolved.condition("pre")
    if resolved.folder in ancestors:
        return ""
    inner = (step.body.action for step in resolved.action.steps if isinstance(step.body, UsesStep))
    conditions = [pre_condition(running, nested, resolved.origin, (*ancestors, resolved.folder)) for nested in inner]
    return "always()" if any(conditions) else ""
