"""Finds a Python that fits a request, or has uv download one."""

import glob
import os
import re
from pathlib import Path

from stoker.worker.actions.builtin.python.installations import PythonInstallation, copy_from_host, inspect
from stoker.worker.actions.builtin.python.python_requests import PythonRequest, Uv, UvRequest
from stoker.worker.actions.builtin.python.uv_programs import capture_uv, run_uv, uv_in_image
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.untrusted_jobs import fork_error

_VERSION = re.compile(r"((cpython|pypy|graalpy)[@-]?)?([<>=!~]{0,2}\d+(\.\d+)*(\.\*|(a|b|rc)\d+)?t?)?")


def _pyenv_root() -> Path:
    return Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")


def _pyenv_folders() -> list[str]:
    """Return the `bin` folders of pyenv's installations, the newest first."""
    pyenv = _pyenv_root()
    found = (pyenv / name for name in glob.glob("versions/*/bin", root_dir=pyenv))  # it may be another user's
    installed = sorted(found, key=lambda path: list(map(int, re.findall(r"\d+", path.parent.name))), reverse=True)
    return list(map(str, installed))


def _users_pythons() -> dict[str, str]:
    """Return the variables with which uv finds the user's Pythons. pyenv's shims work only for the selected version."""
    shims = _pyenv_root() / "shims"
    on_path = (folder for folder in os.get_exec_path() if Path(folder) != shims)
    return {"PATH": os.pathsep.join([*_pyenv_folders(), *on_path])}


def _uv_on_host(running: RunningStep, variables: dict[str, str]) -> Uv:
    return lambda args: capture_uv(running, args, variables).stdout.strip()


def _find_installed(running: RunningStep, request: PythonRequest, variables: dict[str, str]) -> str:
    return request.find_installed(_uv_on_host(running, variables), lambda path: inspect(path, None, {}).pypy_release)


def _find_or_download(running: RunningStep, request: PythonRequest) -> str:
    """Return a Python in the tool cache. uv runs on the host, so that Stoker's user keeps owning that folder."""
    job = running.job
    tool_cache = {"UV_PYTHON_INSTALL_DIR": str(job.folders.tools / "python")}
    only_tool_cache = tool_cache | {"UV_PYTHON_PREFERENCE": "only-managed"}
    if found := _find_installed(running, request, only_tool_cache):
        return found
    if not (name := request.choose_download(_uv_on_host(running, only_tool_cache))):
        return ""
    running.log.say(f"Python {request.text} is not installed; asking uv to download it")
    if running.executor.is_isolated:  # a fork's variables must not reach a program on the host
        env = job.env.host | tool_cache
    else:
        env = job.env.for_host_process(running.variables(tool_cache), running.log)
    if not run_uv(running, ["--no-config", "python", "install", "--no-bin", name], env):
        return ""
    return _find_installed(running, request, only_tool_cache)


def _find_for_image(running: RunningStep, request: PythonRequest) -> PythonInstallation | None:
    """Try the image's Python, then a portable build. The host's comes last, being built for the host's libraries."""
    executor, tools, uv = running.executor, running.job.folders.tools, uv_in_image(running)
    in_image = request.find_installed(
        lambda args: executor.capture([*uv, *args]).stdout.strip(),
        lambda path: inspect(path, executor, {}).pypy_release,
    )
    if in_image:
        return inspect(in_image, executor, {})
    if portable := _find_or_download(running, request):
        real = Path(portable).resolve()
        if real.is_relative_to(tools.resolve()):
            program = tools / real.relative_to(tools.resolve())
            executor.files.provide(program.parents[1])
            return inspect(executor.files.inside(program), executor, {})
    on_host = _find_installed(running, request, _users_pythons())
    return copy_from_host(running, inspect(on_host, None, {})) if on_host else None


def find(running: RunningStep, request: PythonRequest) -> PythonInstallation | None:
    """Return an installed Python that fits the request, or else one that uv downloads into the tool cache."""
    is_version = not isinstance(request, UvRequest) or all(map(_VERSION.fullmatch, re.split(", ?", request.text)))
    if running.executor.is_isolated and not is_version:
        # uv on the host would take anything else for a program, and start it.
        raise fork_error(f"the Python '{request.text[:100]}'", "name it by its version")
    if not running.executor.has_host_programs:
        return _find_for_image(running, request)
    found = _find_installed(running, request, _users_pythons()) or _find_or_download(running, request)
    # uv may answer with its link for the minor version, which it moves when another job installs a later patch.
    return inspect(os.path.realpath(found), None, {}) if found else None


def find_on_path(running: RunningStep, request: UvRequest) -> PythonInstallation | None:
    """Return the first Python on the host's PATH that fits, or else one that pyenv or uv has installed."""
    path = os.pathsep.join([*os.get_exec_path(), *_pyenv_folders()])
    found = _find_installed(running, request, {"PATH": path, "UV_PYTHON_PREFERENCE": "system"})
    return inspect(found, None, {}) if found else None
