"""The `cache` input of setup-python."""

import os
from pathlib import Path

from stoker.errors import StokerError
from stoker.gpu.inventory import cpu_architecture
from stoker.worker.actions.builtin.cache import CacheEntry
from stoker.worker.actions.builtin.python.job_setup import ask, run_as_later_step
from stoker.worker.files import globs
from stoker.worker.steps.running_step import RunningStep

DEPENDENCY_FILES = {"pip": "**/requirements.txt", "pipenv": "**/Pipfile.lock", "poetry": "**/poetry.lock"}
"""For each package manager, the files that say what it installs."""
_PIP_FALLBACK = "**/pyproject.toml"


def _hash_dependencies(running: RunningStep, manager: str, patterns: list[str]) -> str:
    choices = [patterns, [_PIP_FALLBACK]] if manager == "pip" else [patterns]
    for choice in choices:
        if digest := running.executor.files.hash_files(choice, follow=True):
            return digest
    searched = " or ".join(pattern for choice in choices for pattern in choice)
    hint = "run actions/checkout first, or name the files in 'cache-dependency-path'"
    raise StokerError(f"'cache: {manager}' needs a file of dependencies, and no file matches {searched}", hint)


def _pip_folder(running: RunningStep) -> str:
    variables = running.executor.default_env | running.variables()
    return variables.get("PIP_CACHE_DIR") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/pip"


def _poetry_projects(running: RunningStep, lock_files: list[str]) -> list[Path]:
    """Return the folders that hold the lock files, as the steps see them."""
    patterns = running.executor.files.patterns(lock_files)
    with running.executor.files.reading(patterns, follow=True) as resolve:
        found = (globs.search(patterns, root, True, resolve=resolve) for root in globs.roots(patterns))
        return sorted({path.parent for matches in found for path, _ in matches})


def _poetry_folders(running: RunningStep, project: Path) -> list[str]:
    """Return the folders in which Poetry may keep a project's environment."""
    running.folder = str(project)
    try:
        folders = [ask(running, ["poetry", "config", "virtualenvs.path"])]
    except StokerError:
        hint = "install Poetry in an earlier step"
        raise StokerError("'cache: poetry' could not ask Poetry where it keeps environments", hint) from None
    if ask(running, ["poetry", "config", "virtualenvs.in-project"]) == "true":
        folders.append(os.path.join(project, ".venv"))
    return folders


def use_cache(running: RunningStep, manager: str, patterns: list[str], version: str, python: str) -> None:
    """Restore a package manager's cache, and save it after the job. `patterns` name the files that make its key."""
    patterns = patterns or [DEPENDENCY_FILES[manager]]
    prefix = f"setup-python-{cpu_architecture()}-{version}-{manager}-"
    key = prefix + _hash_dependencies(running, manager, patterns)
    projects = _poetry_projects(running, patterns) if manager == "poetry" else []
    if manager == "pip":
        folders, keys = [_pip_folder(running)], [key, prefix]
    elif manager == "pipenv":  # an environment for other dependencies would be wrong, so only the key itself will do
        folders, keys = ["~/.local/share/virtualenvs"], [key]
    else:
        folders, keys = sorted({folder for project in projects for folder in _poetry_folders(running, project)}), [key]
    entry = CacheEntry(running, folders)
    matched = entry.restore(running, tuple(keys))
    running.effects.outputs["cache-hit"] = str(matched == key).lower()
    entry.save_afterwards(running, key, matched)
    for project in projects:
        running.folder = str(project)
        try:
            run_as_later_step(running, ["poetry", "env", "use", python])
        except StokerError as error:
            running.log.annotate("warning", f"Poetry does not use this Python for {project}: {error}")
    running.folder = str(running.job.folders.workspace)
