"""Builds a git repository from the objects and refs that the job API sends."""

import tempfile
from pathlib import Path

from stoker.git.command import Git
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


def import_source(running: RunningStep, source: job_api.RepositorySource, folder: Path) -> Git:
    """Add the source's objects and refs to the repository in `folder`, creating it if needed. Check nothing out."""
    if source.note:
        running.log.say(source.note)
    git = job_git(running, folder)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ".git").is_dir():
        git("init", "--quiet", f"--object-format={'sha1' if len(source.commit) == 40 else 'sha256'}")
        git("config", "gc.auto", "0")
        git("remote", "add", "--", "origin", source.url)
    with tempfile.TemporaryFile(dir=running.job.folders.root) as pack:
        running.api.download(source.pack, pack)
        git.output("index-pack", "--stdin", data=pack)
    shallow = folder / ".git/shallow"
    if source.shallow:
        earlier = shallow.read_text().split() if shallow.exists() else []
        shallow.write_text("".join(f"{sha}\n" for sha in {*earlier, *source.shallow}))
    else:
        shallow.unlink(missing_ok=True)
    if source.refs:
        git("update-ref", "--stdin", data="".join(f"update {ref} {sha}\n" for ref, sha in source.refs.items()))
    return git
