"""The built-in actions/checkout."""

import math
import os
import re
from pathlib import Path

from stoker.containers.cleanup import remove_tree
from stoker.errors import StokerError
from stoker.git.command import Git, GitError
from stoker.git.snapshot import submodule_paths
from stoker.protocol import job_api
from stoker.worker.actions.builtin.git_credentials import PersistedCredentials, read_login, remove_credentials
from stoker.worker.actions.builtin.repository import import_source, job_git
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.warm_caches import job_caches
from stoker.worker.warm_caches.tools import INLINE_DEPENDENCIES, UV

_DEEPEST = 2**31 - 1


def _fetch_depth(running: RunningStep, inputs: ActionInputs) -> int:
    """Return the depth, or 0 for the whole history. The real action takes anything but a positive number for 0."""
    text = inputs.text("fetch-depth", "0" if inputs.version < (2,) else "1")
    try:
        return min(max(math.floor(float(text)), 0), _DEEPEST)
    except (ValueError, OverflowError):
        running.log.annotate("warning", f"'fetch-depth: {text}' is not a number, so the whole history is fetched")
        return 0


def _reset(git: Git, clean: bool) -> None:
    """Make an earlier checkout ready for the next: without its branches, its credentials and any stale locks."""
    for name in ("index.lock", "shallow.lock"):
        (git.folder / ".git" / name).unlink(missing_ok=True)
    git("update-ref", "--no-deref", "HEAD", "HEAD")
    git("update-ref", "--stdin", data="".join(f"delete {name}\n" for name in git.refs("refs/heads")))
    for key in git.try_run("config", "--local", "--name-only", "--get-regexp", r"^branch\.").split():
        git.try_run("config", "--unset-all", key)
    remove_credentials(git)
    if clean:
        git("clean", "-ffdxq")
        git("reset", "--quiet", "--hard", "HEAD")


def _prepare(running: RunningStep, folder: Path, url: str, clean: bool) -> None:
    """Empty the folder, as on GitHub, unless it holds a sound checkout of the same repository, which is reused."""
    git = job_git(running, folder)
    if (folder / ".git").is_dir() and git.try_run("config", "--local", "remote.origin.url") == url:
        try:
            return _reset(git, clean)
        except GitError as error:
            running.log.annotate("warning", f"The earlier checkout is replaced, since it cannot be reused: {error}")
    if folder.is_dir():
        for child in folder.iterdir():
            remove_tree(child)
    else:
        folder.unlink(missing_ok=True)
    return None


def _set_sparse_patterns(git: Git, inputs: ActionInputs) -> None:
    patterns, file = inputs.lines("sparse-checkout"), git.folder / ".git/info/sparse-checkout"
    if patterns and inputs.is_true("sparse-checkout-cone-mode", default=True):
        git("sparse-checkout", "set", "--cone", "--stdin", data="\n".join(patterns))
    elif patterns:  # as in the real action, these are added to the patterns of an earlier checkout
        git("config", "core.sparseCheckout", "true")
        file.parent.mkdir(exist_ok=True)
        with file.open("a") as output:
            output.write("\n".join(["", *patterns, ""]))
    elif file.exists():
        git("sparse-checkout", "disable")
        git.try_run("config", "--unset-all", "extensions.worktreeConfig")


def _guard_uv_cache(running: RunningStep, git: Git) -> None:
    """Take uv's warm cache from a job that has checked out a script with inline dependencies."""
    caches, job = job_caches.current(), running.job
    search = ("grep", "--recurse-submodules", "--files-with-matches", "-I", f"^{INLINE_DEPENDENCIES}")
    if caches and caches.has(UV) and (scripts := git.try_run(*search).splitlines()):
        caches.withdraw(UV, job.folders.home, running.executor.default_env, job.env.workflow)
        running.log.say(f"uv gets no warm cache, since jobs would share the environment of {scripts[0]} in it")


class _Checkout:
    """One step's checkout of a repository, with its LFS files and its submodules."""

    def __init__(self, running: RunningStep, inputs: ActionInputs, folder: Path) -> None:
        self._running = running
        self._inputs = inputs
        self._depth = _fetch_depth(running, inputs)
        self._login = read_login(running, inputs)
        # An empty `persist-credentials` is false. Version 1 has no such input, and keeps no credentials.
        persists = inputs.is_true("persist-credentials", "persist-credentials" not in inputs and inputs.version >= (2,))
        self._credentials = PersistedCredentials(running, folder, self._login if persists else job_api.NO_LOGIN)

    def _fetch_lfs(self, git: Git, source: job_api.RepositorySource) -> None:
        if not git.try_run("lfs", "version"):
            raise StokerError("'lfs: true' needs git-lfs", "install it on this machine")
        git("lfs", "install", "--local")
        objects = Path(git("rev-parse", "--absolute-git-dir"), "lfs/objects")
        files = re.findall(r"^([0-9a-f]{64}) . (.+)", git("lfs", "ls-files", "--long"), re.M)
        for oid in {oid for oid, name in files if (git.folder / name).exists()}:  # a sparse checkout lacks some
            path = objects / oid[:2] / oid[2:4] / oid
            path.parent.mkdir(parents=True, exist_ok=True)
            blob = self._running.api.call(job_api.GetLfsObject(source.handle, oid, self._login), job_api.Blob)
            with path.open("wb") as file:
                self._running.api.download(blob, file)
        git("lfs", "checkout")
        if git.try_run("config", "core.sparseCheckout") == "true":  # git-lfs has also written the files outside it
            git("sparse-checkout", "reapply")

    def _check_out_submodule(self, git: Git, request: job_api.GetSubmodule, recursive: bool) -> None:
        path, folder = request.path, git.folder / request.path
        if os.path.realpath(folder) != os.path.join(os.path.realpath(git.folder), path):
            raise StokerError(f"the path of the submodule '{path}' leads through a link")
        source = self._running.api.call(request, job_api.RepositorySource)
        inner_git = import_source(self._running, source, folder)
        inner_git("checkout", "--quiet", "--force", "--detach", source.commit)
        git("submodule", "--quiet", "init", "--", path)
        remove_credentials(inner_git)
        self._credentials.add_to(inner_git, source, is_submodule=True)
        self._running.log.say(f"Submodule {path} at {source.commit[:12]}")
        if self._inputs.is_true("lfs"):
            self._fetch_lfs(inner_git, source)
        if recursive:
            self._check_out_submodules(inner_git, source, recursive)

    def _check_out_submodules(self, git: Git, source: job_api.RepositorySource, recursive: bool) -> None:
        rows = git.try_run("config", "--blob", "HEAD:.gitmodules", "--null", "--list").split("\0")
        settings = dict(row.partition("\n")[::2] for row in rows)
        names = {value: key.removesuffix(".path") for key, value in settings.items() if key.endswith(".path")}
        for path in submodule_paths(git("ls-files", "--stage", "-z")):
            if path not in names:
                hint = "add it with 'git submodule add'"
                raise StokerError(f"the submodule '{path}' has no entry in .gitmodules", hint)
            if settings.get(f"{names[path]}.update") != "none":
                url, commit = settings.get(f"{names[path]}.url", ""), git("rev-parse", f"HEAD:{path}")
                request = job_api.GetSubmodule(source.handle, path, url, commit, self._depth, self._login)
                self._check_out_submodule(git, request, recursive)

    def run(self, folder: Path) -> None:
        running, inputs = self._running, self._inputs
        repository, ref = inputs.text("repository", running.job.contexts.github["repository"]), inputs.text("ref")
        tags = inputs.is_true("fetch-tags")
        request = job_api.GetSource(repository, ref, self._depth, tags, inputs.version >= (6, 0, 2), self._login)
        source = running.api.call(request, job_api.RepositorySource)
        _prepare(running, folder, source.url, inputs.is_true("clean", default=True))
        git = import_source(running, source, folder)
        self._credentials.add_to(git, source)
        _set_sparse_patterns(git, inputs)
        if (branch := source.ref.removeprefix("refs/heads/")) != source.ref and inputs.version >= (2,):
            git("checkout", "--quiet", "--force", "-B", branch, f"refs/remotes/origin/{branch}", "--")
        else:
            git("checkout", "--quiet", "--force", "--detach", source.commit)
        running.log.say(f"Checked out {repository} at {source.commit[:12]} {source.ref}".rstrip())
        running.job.recorder.note_checkout(folder, repository, ref, source.commit)
        if inputs.is_true("lfs"):
            self._fetch_lfs(git, source)
        if (submodules := inputs.text("submodules").lower()) in ("true", "recursive"):
            self._check_out_submodules(git, source, submodules == "recursive")
            git.try_run("submodule", "absorbgitdirs")  # this moves their repositories to .git/modules, as git has them
        _guard_uv_cache(running, git)
        if inputs.version >= (4, 2):
            running.effects.outputs |= {"ref": source.ref and (ref or source.ref), "commit": source.commit}


def checkout(running: RunningStep, inputs: ActionInputs) -> None:
    workspace, files = running.job.folders.workspace, running.executor.files
    folder = Path(os.path.realpath(workspace / files.on_host(inputs.text("path"))))
    if not folder.is_relative_to(os.path.realpath(workspace)):
        raise StokerError(f"the path '{inputs.text('path')}' is outside the workspace", "give a relative path")
    with files.checking_out(folder, inputs.is_true("clean", default=True)) as target:
        _Checkout(running, inputs, folder).run(target)
