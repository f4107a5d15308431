"""Provides uv: the one that comes with Stoker, or another release from the package index."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.remote_install.installer import platform
from stoker.worker import process
from stoker.worker.actions.builtin.python.uv_versions import Release, UvVersions
from stoker.worker.actions.builtin.python.version_ranges import parse_version
from stoker.worker.output.line_reader import LineReader
from stoker.worker.steps.running_step import RunningStep

_UV_PROGRAMS: Final = ("uv", "uvx")
# The first two select an environment. uv refuses the others together with the UV_PYTHON_PREFERENCE that Stoker sets.
_NOT_FOR_STOKERS_UV = ("VIRTUAL_ENV", "UV_PYTHON", "UV_MANAGED_PYTHON", "UV_NO_MANAGED_PYTHON")


class InstalledUv(NamedTuple):
    """A release of uv, and the folder on the host that holds its programs."""

    release: Release
    folder: Path

    @property
    def version(self) -> str:
        return ".".join(map(str, self.release))


def uv_binary(running: RunningStep) -> str:
    """Return the path of Stoker's own uv."""
    try:
        from uv import find_uv_bin
    except ImportError:  # this Stoker was sent here by an engine
        return _download_uv_from_engine(running)
    try:
        return find_uv_bin()
    except FileNotFoundError:
        hint = "install Stoker again, with its dependencies"
        raise StokerError("uv is missing from Stoker's installation", hint) from None


def _download_uv_from_engine(running: RunningStep) -> str:
    """Download uv from the engine into the tool cache, for later jobs too. Its size tells its versions apart."""
    uv, uvx = (running.api.call(job_api.GetUv(name, platform()), job_api.Blob) for name in _UV_PROGRAMS)
    folder = running.job.folders.tools / f"uv-{platform()}-{uv.size}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            for name, blob in zip(_UV_PROGRAMS, (uv, uvx), strict=True):
                with (draft / name).open("wb") as file:
                    running.api.download(blob, file)
                (draft / name).chmod(0o755)
            with suppress(OSError):  # another job was first
                draft.rename(folder)
    return str(folder / "uv")


def users_environment() -> dict[str, str]:
    """Return the variables with which uv sees the user's Pythons and settings, but not an activated environment."""
    return {name: value for name, value in os.environ.items() if name not in _NOT_FOR_STOKERS_UV}


def capture_uv(running: RunningStep, args: list[str], variables: dict[str, str]) -> "subprocess.CompletedProcess[str]":
    """Run Stoker's own uv on the host, in the user's environment, and capture its output."""
    command, env = [uv_binary(running), "--no-config", *args], users_environment() | variables
    return subprocess.run(command, env=env, cwd=running.job.folders.root, capture_output=True, text=True, check=False)


def run_uv(running: RunningStep, args: list[str], env: dict[str, str]) -> bool:
    """Run Stoker's own uv on the host, with its output in the step's log. Return whether it succeeded."""
    readers = LineReader(running.log, lambda _: False), LineReader(running.log, lambda _: False)
    status = process.run([uv_binary(running), *args], env, "/", readers, running.interruption, None)
    running.check()
    return status == 0


def _installed(version: str, folder: Path) -> InstalledUv | None:
    parsed = parse_version(version)
    return InstalledUv(parsed.numbers, folder) if parsed else None


def _own_uv(running: RunningStep) -> InstalledUv | None:
    version = capture_uv(running, ["--version"], {}).stdout.removeprefix("uv ").split()[:1]
    return _installed("".join(version), Path(uv_binary(running)).parent)


def _releases_folder(running: RunningStep) -> Path:
    return running.job.folders.tools / "uv-releases" / os.uname().machine


def _download(running: RunningStep, requirement: str, resolution: str) -> InstalledUv | None:
    """Fetch uv's own wheel into the tool cache.

    Later jobs will run it, so the user's settings choose the package index, and the workflow's do not.
    """
    parent = _releases_folder(running)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as draft:
        args = ["pip", "install", "--quiet", "--no-cache", "--no-deps", "--only-binary=:all:", f"--target={draft}"]
        args += [f"--python={sys.executable}", f"--resolution={resolution}", requirement]
        if not run_uv(running, args, users_environment()):
            return None
        version = next(Path(draft).glob("uv-*.dist-info")).stem.removeprefix("uv-")
        with suppress(OSError):  # another job was first
            Path(draft, "bin").rename(parent / version)
    return _installed(version, parent / version)


def find_uv(running: RunningStep, wanted: UvVersions, resolution: str) -> InstalledUv:
    """Return a uv that fits: Stoker's own, the newest in the tool cache, or else one from the package index.

    `resolution` is `highest` or `lowest`. Only the index knows the lowest release of a range.
    """
    if resolution == "highest" or not wanted.is_range:
        cached = filter(None, (_installed(folder.name, folder) for folder in _releases_folder(running).glob("*")))
        for uv in (_own_uv(running), *sorted(cached, reverse=True)):
            if uv and uv.release in wanted:
                return uv
    running.log.say(f"Fetching uv {wanted.text} from the package index")
    if fetched := list(filter(None, (_download(running, line, resolution) for line in wanted.requirements()))):
        return max(fetched) if resolution == "highest" else min(fetched)
    hint = "check the version, and let this machine reach a package index (UV_DEFAULT_INDEX names one)"
    raise StokerError(f"uv {wanted.text} is not on this machine, and could not be downloaded", hint)


def provide_uv(running: RunningStep, source: Path) -> Path:
    """Put uv and uvx from `source` into a folder of the job in which its steps can start them. Return that folder."""
    executor = running.executor
    name = source.name if source.parent == _releases_folder(running) else "own"
    folder = running.job.folders.work / "_uv" / name
    if not folder.exists():
        folder.mkdir(parents=True)
        for program in (source / program for program in _UV_PROGRAMS):
            if executor.has_host_programs:
                (folder / program.name).symlink_to(program)
            elif program.exists():
                shutil.copy(program, folder)
    if (
        not executor.has_host_programs
        and executor.capture([executor.files.inside(folder / "uv"), "--version"]).returncode
    ):
        hint = "use an image with glibc, or install Python from the image's own packages"
        raise StokerError("uv, which sets up Python, does not start in the job's container", hint)
    return folder


def uv_in_image(running: RunningStep) -> list[str]:
    """Return the command that starts Stoker's own uv in the job's container."""
    folder = provide_uv(running, Path(uv_binary(running)).parent)
    return [running.executor.files.inside(folder / "uv"), "--no-config", "--no-cache"]
