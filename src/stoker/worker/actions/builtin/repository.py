"""Builds a git repository from the objects and refs that the job API sends."""

import tempfile
from pathlib import Path

from stoker.git.command import Git
from stoker.git.export import colliding_refs
from stoker.protocol import job_api
from stoker.worker.steps.running_step import RunningStep


def job_git(running: RunningStep, folder: Path) -> Git:
    """Return a git that uses the job's settings and not the user's. LFS files stay pointers unless requested."""
    home = running.job.folders.home
    env = {"HOME": home, "XDG_CONFIG_HOME": home / ".config", "GIT_CONFIG_GLOBAL": home / ".gitconfig"}
    trust_options = (
        ("-c", "safe.directory=*") if running.job.containers.runtime else ()
    )  # a container's user may own the folder
    return Git(folder, {name: str(path) for name, path in env.items()} | {"GIT_LFS_SKIP_SMUDGE": "1"}, trust_options)


def _write_shallow(path: Path, commits: set[str]) -> None:
    if commits:
        path.write_text("".join(f"{sha}\n" for sha in sorted(commits)))
    else:
        path.unlink(missing_ok=True)


def _has_parents(git: Git, commit: str) -> bool:
    header = git("cat-file", "commit", commit).partition("\n\n")[0].split("\n")
    return all(git.resolve_commit(line.removeprefix("parent ")) for line in header if line.startswith("parent "))


def _update_shallow(git: Git, path: Path, source: job_api.RepositorySource) -> None:
    """Cut the history off where the source does, and keep the earlier cuts that the source does not reach past."""
    earlier = set(path.read_text().split()) if path.exists() else set()
    _write_shallow(path, set(source.shallow))
    if earlier:
        tips = "".join(f"{sha}\n" for sha in (source.commit, *source.refs.values()))
        earlier -= set(git("rev-list", "--stdin", data=tips).split())
        if not source.shallow:  # the whole history has come, so a merge commit of a pull request may be whole now too
            earlier = {sha for sha in earlier if not _has_parents(git, sha)}
        _write_shallow(path, {*earlier, *source.shallow})


def _prune(git: Git, source: job_api.RepositorySource) -> None:
    """Delete the refs that the source no longer has, and those that are in the way of its own."""
    others = git.refs().keys() - source.refs.keys()
    stale = {name for name in others if name.startswith(tuple(source.complete_prefixes))}
    stale |= colliding_refs(others, source.refs)
    git("update-ref", "--no-deref", "--stdin", data="".join(f"delete {name}\n" for name in stale))


def import_source(running: RunningStep, source: job_api.RepositorySource, folder: Path) -> Git:
    """Add the source's objects and refs to the repository in `folder`, creating it if needed. Check nothing out."""
    if source.note:
        running.log.say(source.note)
    git = job_git(running, folder)
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / ".git").exists():
        git_dir = Path(git("rev-parse", "--absolute-git-dir"))
        git("config", "remote.origin.url", source.url)
        _prune(git, source)
    else:
        git_dir = folder / ".git"
        git("init", "--quiet", f"--object-format={'sha1' if len(source.commit) == 40 else 'sha256'}")
        git("config", "gc.auto", "0")
        git("remote", "add", "--", "origin", source.url)
    with tempfile.TemporaryFile(dir=running.job.folders.root) as pack:
        running.api.download(source.pack, pack)
        git.output("index-pack", "--stdin", data=pack)
    _update_shallow(git, git_dir / "shallow", source)
    if source.refs:
        git("update-ref", "--stdin", data="".join(f"update {ref} {sha}\n" for ref, sha in source.refs.items()))
    if source.default_branch:  # `git submodule update --remote` follows this, once it has fetched the branch
        git("symbolic-ref", "refs/remotes/origin/HEAD", f"refs/remotes/origin/{source.default_branch}")
    return git
