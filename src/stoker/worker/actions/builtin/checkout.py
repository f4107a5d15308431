"""The built-in actions/checkout."""

import os
import re
from pathlib import Path

from stoker.containers.cleanup import remove_tree
from stoker.errors import StokerError
from stoker.git.command import Git
from stoker.git.snapshot import submodule_paths
from stoker.protocol import job_api
from stoker.worker.actions.builtin.repository import import_source, job_git
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.warm_caches import job_caches
from stoker.worker.warm_caches.tools import INLINE_DEPENDENCIES, UV


def _prepare(running: RunningStep, folder: Path, url: str, clean: bool) -> None:
    """Empty the folder, as on GitHub, unless it holds an earlier checkout of the same repository, which is reused."""
    git = job_git(running, folder)
    if (folder / ".git").is_dir() and git.try_run("config", "--local", "remote.origin.url") == url:
        if clean:
            git("clean", "-ffdxq")
    elif folder.is_dir():
        for child in folder.iterdir():
            remove_tree(child)


def _fetch_lfs(running: RunningStep, git: Git, source: job_api.RepositorySource) -> None:
    if not git.try_run("lfs", "version"):
        raise StokerError("'lfs: true' needs git-lfs", "install it on this machine")
    git("lfs", "install", "--local")
    for oid in set(re.findall(r"^([0-9a-f]{64}) ", git("lfs", "ls-files", "--long"), re.M)):
        path = git.folder / ".git/lfs/objects" / oid[:2] / oid[2:4] / oid
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            running.api.download(running.api.call(job_api.GetLfsObject(source.handle, oid), job_api.Blob), file)
    git("lfs", "checkout")


def _check_out_submodules(
    running: RunningStep, git: Git, source: job_api.RepositorySource, depth: int, recursive: bool, lfs: bool
) -> None:
    rows = git.try_run("config", "--file", ".gitmodules", "--null", "--get-regexp", r"^submodule\.").split("\0")
    settings = dict(row.partition("\n")[::2] for row in rows)
    names = {value: key.removesuffix(".path") for key, value in settings.items() if key.endswith(".path")}
    for path in submodule_paths(git("ls-files", "--stage", "-z")):
        if path not in names:
            raise StokerError(f"the submodule '{path}' has no entry in .gitmodules", "add it with 'git submodule add'")
        if settings.get(f"{names[path]}.update") == "none":
            continue
        request = job_api.GetSubmodule(
            source.handle, path, settings.get(f"{names[path]}.url", ""), git("rev-parse", f"HEAD:{path}"), depth
        )
        if os.path.realpath(git.folder / path) != os.path.join(os.path.realpath(git.folder), path):
            raise StokerError(f"the path of the submodule '{path}' leads through a link")
        inner = running.api.call(request, job_api.RepositorySource)
        inner_git = import_source(running, inner, git.folder / path)
        inner_git("checkout", "--quiet", "--force", "--detach", inner.commit)
        git("submodule", "--quiet", "init", "--", path)
        running.log.say(f"Submodule {path} at {inner.commit[:12]}")
        if lfs:
            _fetch_lfs(running, inner_git, inner)
        if recursive:
            _check_out_submodules(running, inner_git, inner, depth, recursive, lfs)


def _guard_uv_cache(running: RunningStep, git: Git) -> None:
    """Take uv's warm cache from a job that has checked out a script with inline dependencies."""
    caches, job = job_caches.current(), running.job
    search = ("grep", "--recurse-submodules", "--files-with-matches", "-I", f"^{INLINE_DEPENDENCIES}")
    if caches and caches.has(UV) and (scripts := git.try_run(*search).splitlines()):
        caches.withdraw(UV, job.folders.home, running.executor.default_env, job.env.workflow)
        running.log.say(f"uv gets no warm cache, since jobs would share the environment of {scripts[0]} in it")


def _check_out(running: RunningStep, inputs: ActionInputs, folder: Path) -> None:
    """Fetch the repository into `folder`, and check it out with its LFS files and submodules."""
    depth = inputs.number("fetch-depth", 1)
    repository = inputs.text("repository", running.job.contexts.github["repository"])
    request = job_api.GetSource(repository, inputs.text("ref"), depth, inputs.is_true("fetch-tags"))
    source = running.api.call(request, job_api.RepositorySource)
    _prepare(running, folder, source.url, inputs.is_true("clean", default=True))
    git = import_source(running, source, folder)
    if sparse := inputs.lines("sparse-checkout"):
        mode = "--cone" if inputs.is_true("sparse-checkout-cone-mode", default=True) else "--no-cone"
        git("sparse-checkout", "set", mode, "--stdin", data="\n".join(sparse))
    elif (folder / ".git/info/sparse-checkout").exists():
        git("sparse-checkout", "disable")
    if (branch := source.ref.removeprefix("refs/heads/")) != source.ref:
        git("checkout", "--quiet", "--force", "-B", branch, f"refs/remotes/origin/{branch}", "--")
    else:
        git("checkout", "--quiet", "--force", "--detach", source.commit)
    running.log.say(f"Checked out {repository} at {source.commit[:12]} {source.ref}".rstrip())
    if lfs := inputs.is_true("lfs"):
        _fetch_lfs(running, git, source)
    if (submodules := inputs.choice("submodules", "false", "true", "recursive")) != "false":
        _check_out_submodules(running, git, source, depth, submodules == "recursive", lfs)
    _guard_uv_cache(running, git)
    running.effects.outputs |= {"ref": source.ref, "commit": source.commit}


def checkout(running: RunningStep, inputs: ActionInputs) -> None:
    workspace, files = running.job.folders.workspace, running.executor.files
    folder = Path(os.path.realpath(workspace / files.on_host(inputs.text("path"))))
    if not folder.is_relative_to(os.path.realpath(workspace)):
        raise StokerError(f"the path '{inputs.text('path')}' is outside the workspace", "give a relative path")
    with files.checking_out(folder, inputs.is_true("clean", default=True)) as target:
        _check_out(running, inputs, target)
