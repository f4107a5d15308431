"""Turns a Source from the job API into a git repository."""

import tempfile
from pathlib import Path

from stoker.git.command import Git
from stoker.protocol import job_api
from stoker.worker.steps.running_step import RunningStep


def job_git(running: RunningStep, folder: Path) -> Git:
    """git with the job's settings and not the user's. LFS files stay pointers unless they are asked for."""
    home = running.job.folders.home
    env = {"HOME": home, "XDG_CONFIG_HOME": home / ".config", "GIT_CONFIG_GLOBAL": home / ".gitconfig"}
    trusting = (
        ("-c", "safe.directory=*") if running.job.containers.runtime else ()
    )  # a container's user may own the folder
    return Git(folder, {name: str(path) for name, path in env.items()} | {"GIT_LFS_SKIP_SMUDGE": "1"}, trusting)


def receive(running: RunningStep, source: job_api.Source, folder: Path) -> Git:
    """Gives the repository the source's objects and refs. Nothing is checked out yet."""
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
