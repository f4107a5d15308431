"""Finds Pythons through uv, and makes private installations of them."""

import glob
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec
from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.remote_install.installer import platform
from stoker.worker import process
from stoker.worker.executors.base import Executor
from stoker.worker.executors.host import capture_on_host
from stoker.worker.output.line_reader import LineReader
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.untrusted_jobs import fork_error

_UV_PROGRAMS: Final = ("uv", "uvx")
_DESCRIBE_SCRIPT = """
import glob, json, os, platform, sys, sysconfig
paths, program = sysconfig.get_paths(), os.path.realpath(sys.executable)
def matches(folder, pattern):
    return glob.glob(os.path.join(glob.escape(folder), pattern))
places = [(os.path.dirname(program), "lib*.so*", "bin"), (os.path.join(sys.prefix, "lib"), "lib[pP]y*", "lib")]
places += [(paths[name], "*", os.path.relpath(paths[name], sys.prefix)) for name in ("stdlib", "platstdlib", "include")]
parts = {
    os.path.join(target, os.path.basename(path)): path
    for folder, pattern, target in reversed(places) for path in matches(folder, pattern)
    if os.path.basename(path) not in ("site-packages", "dist-packages", "EXTERNALLY-MANAGED")
}
wheels = [
    matches(folder, "pip-*.whl") + matches(folder, "setuptools-*.whl") for folder in
    (paths["stdlib"] + "/ensurepip/_bundled", sysconfig.get_config_var("WHEEL_PKG_DIR") or "/usr/share/python-wheels")
]
print(json.dumps(dict(
    version=platform.python_version(), program=program, prefix=sys.prefix, packages=paths["purelib"],
    scripts=paths["scripts"], parts=parts, wheels=wheels[0] or wheels[1],
)))
"""
# Python takes the folder around its own program for its prefix, so the program is copied and the rest linked.
_COPY_SCRIPT = """
import json, os, shutil, sys
prefix, base = sys.argv[1], json.loads(sys.argv[2])
if not os.path.exists(prefix):
    os.makedirs(prefix + "/bin")
    for place, source in base["parts"].items():
        os.makedirs(os.path.dirname(os.path.join(prefix, place)), exist_ok=True)
        os.symlink(source, os.path.join(prefix, place))
    program = os.path.basename(shutil.copy(base["program"], prefix + "/bin"))
    for name in {"python", "python3", "python%d.%d" % sys.version_info[:2]} - {program}:
        os.symlink(program, os.path.join(prefix, "bin", name))
    print("new")
"""
_LIBRARIES = "LD_LIBRARY_PATH"
_VERSION = re.compile(r"((pypy|graalpy)@?)?([<>=!~]{0,2}\d+(\.\d+)*((a|b|rc)\d+)?t?)?")


class PythonInstallation(msgspec.Struct, frozen=True):
    """An installed Python. Its paths are those of the place where it runs: the host, or the job's container."""

    version: str
    program: str
    prefix: str
    packages: str
    scripts: str
    parts: dict[str, str]
    """The libraries and headers, by their path under the prefix."""
    wheels: list[str]
    """The wheels of pip and setuptools, if it comes with any."""
    variables: dict[str, str] = {}
    """The variables that it needs in order to start."""


def uv_binary(running: RunningStep) -> str:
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


def _uv(running: RunningStep, *args: str, **variables: str) -> "subprocess.CompletedProcess[str]":
    """Run uv in the user's environment, so that it finds the user's Pythons."""
    env = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "UV_PYTHON")} | variables
    command = [uv_binary(running), "--no-config", *args]
    return subprocess.run(command, env=env, cwd=running.job.folders.root, capture_output=True, text=True, check=False)


def _search_path() -> str:
    """Return pyenv's installations, newest first, and then PATH. pyenv's shims work only for the selected version."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = (pyenv / name for name in glob.glob("versions/*/bin", root_dir=pyenv))  # it may be another user's
    installed = sorted(found, key=lambda path: list(map(int, re.findall(r"\d+", path.parent.name))))
    on_path = (
        folder for folder in os.environ.get("PATH", os.defpath).split(os.pathsep) if Path(folder) != pyenv / "shims"
    )
    return os.pathsep.join([*map(str, reversed(installed)), *on_path])


def _find_installed(running: RunningStep, request: str, variables: dict[str, str]) -> str | None:
    found = _uv(running, *_find_arguments(request), **variables)
    return None if found.returncode else found.stdout.strip()


def _find_arguments(request: str) -> list[str]:
    return ["python", "find", "--system", "--no-project", "--no-python-downloads", *filter(None, [request])]


def _tool_cache(running: RunningStep) -> dict[str, str]:
    return {"UV_PYTHON_INSTALL_DIR": str(running.job.folders.tools / "python")}


def _download(running: RunningStep, request: str) -> str | None:
    """Download a Python with uv. This always runs on the host, so that Stoker's user keeps owning the tool cache."""
    if request in ("3.1", "3.2"):
        hint = f"YAML reads {request}0 as the number {request}, so write '{request}0' in quotes"
        raise StokerError(f"there is no Python {request} to be had", hint)
    running.log.say(f"Python {request} is not installed; asking uv to download it")
    command = [uv_binary(running), "--no-config", "python", "install", "--no-bin", request]
    job, root = running.job, str(running.job.folders.root)
    if running.executor.is_isolated:  # a fork's variables must not reach a program on the host
        env = job.env.host | _tool_cache(running)
    else:
        env = job.env.for_host_process(running.variables(_tool_cache(running)), running.log)
    readers = LineReader(running.log, lambda _: False), LineReader(running.log, lambda _: False)
    status = process.run(command, env, root, readers, running.interruption, None)
    running.check()
    return None if status else _find_installed(running, request, _tool_cache(running))


def _run(
    interpreter: str, args: list[str], executor: Executor | None, variables: dict[str, str], as_root: bool = False
) -> str:
    """Run Python code in the executor, or on the host if that is None. Return its output."""
    command = [interpreter, "-E", "-s", "-c", *args]
    done = executor.capture(command, variables, as_root) if executor else capture_on_host(command)
    if done.returncode:
        in_image = executor and not executor.has_host_programs
        hint = "use an image that has this Python, or a newer C library" if in_image else "reinstall it"
        raise StokerError(f"{interpreter} does not start: {(done.stderr or done.stdout).strip()[-300:]}", hint)
    return done.stdout


def _inspect(interpreter: str, executor: Executor | None, variables: dict[str, str]) -> PythonInstallation:
    try:
        installation = msgspec.json.decode(
            _run(interpreter, [_DESCRIBE_SCRIPT], executor, variables), type=PythonInstallation
        )
    except msgspec.DecodeError as error:
        raise StokerError(f"{interpreter} does not answer as a Python does: {error}") from None
    return replace(installation, variables=variables)


def uv_folder(running: RunningStep) -> Path:
    """Return a folder with uv and uvx in which the job's steps can start them."""
    executor, folder = running.executor, running.job.folders.work / "_uv"
    if not folder.exists():
        folder.mkdir()
        for program in map(Path(uv_binary(running)).with_name, _UV_PROGRAMS):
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


def _library_path(running: RunningStep) -> str:
    """Return LD_LIBRARY_PATH as a step in the job's image would have it."""
    if value := running.variables().get(_LIBRARIES):
        return value
    if _LIBRARIES in running.executor.default_env:
        return running.executor.default_env[_LIBRARIES]
    return running.executor.capture(["sh", "-c", f'printf %s "${_LIBRARIES}"']).stdout


def _copy_from_host(running: RunningStep, base: PythonInstallation) -> PythonInstallation:
    """Copy one of the host's Pythons for use in the job's image, which needs the libraries that it was built with."""
    inside = running.executor.files.inside
    folder = running.job.folders.work / "_python" / f"host-{base.version}"
    program = folder / "bin" / Path(base.program).name
    if not folder.exists():
        for place, source in (base.parts | {f"bin/{program.name}": base.program}).items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            if os.path.isfile(source):
                shutil.copy(source, folder / place)
            elif os.path.isdir(source) and os.path.basename(source) != "test":
                shutil.copytree(source, folder / place, ignore_dangling_symlinks=True)
    variables = {}
    if any(folder.glob("lib/libpython*.so*")):
        variables[_LIBRARIES] = ":".join(filter(None, [inside(folder / "lib"), _library_path(running)]))
    return _inspect(inside(program), running.executor, variables)


def _find_for_image(running: RunningStep, request: str) -> PythonInstallation | None:
    """Try the image's Python, then a portable build. The host's comes last, being built for the host's libraries."""
    executor, tools = running.executor, running.job.folders.tools
    uv = executor.files.inside(uv_folder(running) / "uv")
    found = executor.capture([uv, "--no-config", "--no-cache", *_find_arguments(request)])
    if not found.returncode:
        return _inspect(found.stdout.strip(), executor, {})
    managed = _tool_cache(running) | {"UV_PYTHON_PREFERENCE": "only-managed"}
    on_host = _find_installed(running, request, {"PATH": _search_path()})
    if portable := _find_installed(running, request, managed) or _download(running, request):
        real = Path(portable).resolve()
        if real.is_relative_to(tools.resolve()):
            program = tools / real.relative_to(tools.resolve())
            executor.files.provide(program.parents[1])
            return _inspect(executor.files.inside(program), executor, {})
    return _copy_from_host(running, _inspect(on_host, None, {})) if on_host else None


def _find_on_host(running: RunningStep, request: str) -> PythonInstallation | None:
    found = (
        _find_installed(running, request, {"PATH": _search_path()})
        or _find_installed(running, request, _tool_cache(running))
        or _download(running, request)
    )
    return _inspect(found, None, {}) if found else None


def find(running: RunningStep, request: str) -> PythonInstallation:
    """Return an installed Python that fits the request, or else one that uv downloads into the tool cache."""
    if running.executor.is_isolated and not all(map(_VERSION.fullmatch, request.split(","))):
        # uv on the host would take anything else for a program, and start it.
        raise fork_error(f"the Python '{request[:100]}'", "name it by its version")
    search = _find_on_host if running.executor.has_host_programs else _find_for_image
    if python := search(running, request):
        return python
    hint = f"install it (such as with 'uv python install {request}'), or pick another leg with --matrix"
    raise StokerError(f"Python {request} is not on this machine, and could not be downloaded", hint)


def _install_pip(running: RunningStep, base: PythonInstallation, private: PythonInstallation) -> None:
    folders, executor, wheels = running.job.folders, running.executor, base.wheels
    if not executor.has_host_programs and not wheels:  # many images strip them, and any Python's will do
        own = _inspect(os.path.realpath(sys.executable), None, {}).wheels
        wheels = [executor.files.inside(shutil.copy(wheel, folders.work / "_python")) for wheel in own]
    args = ["pip", "install", "--quiet", "--python", private.program, *(["--no-index", *wheels] if wheels else ["pip"])]
    if executor.has_host_programs:
        done = _uv(running, *args, UV_CACHE_DIR=str(folders.tools / "uv-cache"), UV_LINK_MODE="copy")
    else:
        uv = executor.files.inside(folders.work / "_uv/uv")
        done = executor.capture([uv, "--no-config", "--no-cache", *args], private.variables, as_root=True)
    if done.returncode:
        raise StokerError(f"cannot install pip for {base.program}: {done.stderr.strip()}")


def make_private(running: RunningStep, base: PythonInstallation) -> PythonInstallation:
    """Create an installation for this job alone, with pip and no other package.

    As on GitHub, it is not a virtual environment: `pip install --user`, `uv pip install --system` and tools that make
    their own environment all behave differently inside one.
    """
    executor, parent = running.executor, running.job.folders.work / "_python"
    parent.mkdir(exist_ok=True)
    prefix = executor.files.inside(parent / f"{Path(base.program).name}-{base.version}")
    args = [_COPY_SCRIPT, prefix, msgspec.json.encode(base).decode()]
    is_new = _run(base.program, args, executor, base.variables, as_root=True)
    private = _inspect(f"{prefix}/bin/python", executor, base.variables)
    for path in (private.packages, private.scripts):
        if not Path(path).resolve().is_relative_to(Path(prefix).resolve()):
            hint = "install one with 'uv python install'"
            raise StokerError(f"{base.program} cannot be given a private folder", hint)
    if is_new:
        _install_pip(running, base, private)
    return private
