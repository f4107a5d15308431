"""The built-in actions/setup-python and astral-sh/setup-uv.

Each job gets its own Python, so it cannot change the user's.
"""

import os
import shutil
import subprocess
from pathlib import Path

from stoker.config.warm_cache_paths import is_warm
from stoker.errors import StokerError
from stoker.gpu.inventory import cpu_architecture
from stoker.worker.actions.builtin import interpreters
from stoker.worker.actions.builtin.cache import CacheEntry
from stoker.worker.actions.builtin.python_versions import request_for, versions_in
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.warm_caches import job_caches

# For each package manager: where it caches, and the files that say what it installs.
_CACHES = {
    "pip": ("~/.cache/pip", ["**/requirements.txt", "**/pyproject.toml"]),
    "pipenv": ("~/.local/share/virtualenvs", ["**/Pipfile.lock"]),
    "poetry": ("~/.cache/pypoetry", ["**/poetry.lock"]),
}
# Inherited from a caller who has activated an environment, these would send installers there.
_CALLERS_PYTHON = (
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "PYTHONHOME",
    "PIP_REQUIRE_VIRTUALENV",
    "UV_PROJECT_ENVIRONMENT",
    "UV_PYTHON",
)
# A machine that reaches packages only through a mirror names it in these.
_INDEX_SETTINGS = (".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml")
_UV_DEPENDENCIES = ["**/*requirements*.txt", "**/*requirements*.in", "**/pyproject.toml", "**/uv.lock"]


def _host_path(running: RunningStep, written: str) -> Path:
    return running.job.folders.workspace / running.executor.files.on_host(written)


def _use_cache(
    running: RunningStep, folder: str, prefix: str, dependencies: list[str], restore: bool, save: bool
) -> None:
    entry = CacheEntry(running, [folder])
    key = f"{prefix}-{running.sequence.hash_files(*dependencies)}"
    matched = entry.restore(running, (key, f"{prefix}-")) if restore else ""
    running.effects.outputs["cache-hit"] = str(matched == key).lower()
    if save:
        entry.save_afterwards(running, key, matched)


def _wanted_versions(running: RunningStep, inputs: ActionInputs) -> list[str]:
    if versions := inputs.lines("python-version"):
        return versions
    path = running.executor.files.readable(_host_path(running, inputs.text("python-version-file", ".python-version")))
    if (inputs.text("python-version-file") or path.is_file()) and (versions := versions_in(path)):
        return versions
    running.log.annotate("warning", "No Python version is named, so the newest one on this machine is used")
    return [""]


def _make_default(running: RunningStep, python: interpreters.PythonInstallation) -> None:
    """Make a Python the default for later steps, with the user's package index settings."""
    running.effects.path += [python.scripts, f"{python.prefix}/bin"]
    running.effects.env |= python.variables
    for name in _CALLERS_PYTHON:
        running.job.env.host.pop(name, None)
    running.executor.default_env.setdefault("PIP_ROOT_USER_ACTION", "ignore")  # its warning is for the system's Python
    if running.job.spec.untrusted:  # the settings may hold a password
        return
    for name in _INDEX_SETTINGS:
        source, copy = Path.home() / name, running.job.folders.home / name
        if os.path.isfile(source) and not os.path.lexists(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


def setup_python(running: RunningStep, inputs: ActionInputs) -> None:
    if (
        architecture := inputs.text("architecture", cpu_architecture()).removesuffix("-freethreaded")
    ) != cpu_architecture():
        raise StokerError(f"this machine runs {cpu_architecture()} programs, not {architecture}", "drop 'architecture'")
    effects = running.effects
    for wanted in _wanted_versions(running, inputs):
        base = interpreters.find(running, request_for(wanted, inputs.flag("freethreaded")))
        private = interpreters.make_private(running, base)
        version, python = private.version, f"{private.prefix}/bin/python"
        running.log.say(f"Python {version}, in a private copy of {base.program}")
        effects.outputs |= {"python-version": version, "python-path": python}
        if inputs.flag("update-environment", default=True):
            _make_default(running, private)
            roots = ("pythonLocation", "Python_ROOT_DIR", "Python2_ROOT_DIR", "Python3_ROOT_DIR")
            effects.env |= dict.fromkeys(roots, private.prefix)
    if manager := inputs.choice("cache", "", *_CACHES):
        cached, dependencies = _CACHES[manager]
        prefix = f"setup-python-{cpu_architecture()}-{version}-{manager}"
        _use_cache(running, cached, prefix, inputs.lines("cache-dependency-path") or dependencies, True, True)
    if pip := inputs.text("pip-version"):
        exact = f"pip=={pip}" if pip.count(".") > 1 else f"pip=={pip}.*"
        running.execute([python, "-m", "pip", "install", exact], private.variables)
    if packages := inputs.text("pip-install"):
        running.execute([python, "-m", "pip", "install", *packages.split()], private.variables)


def _activate(running: RunningStep, inputs: ActionInputs, uv: Path, interpreter: str) -> None:
    """Create a virtual environment with uv, and activate it for later steps."""
    folder = _host_path(running, os.path.join(inputs.text("working-directory"), inputs.text("venv-path", ".venv")))
    command = [str(uv), "venv", "--clear", *(("--python", interpreter) if interpreter else ()), str(folder)]
    running.execute(command, running.effects.env)
    running.effects.path.append(str(folder / "bin"))
    running.effects.env["VIRTUAL_ENV"] = running.effects.outputs["venv"] = running.executor.files.inside(folder)


def _uv_cache(running: RunningStep, inputs: ActionInputs, saves_cache: bool) -> str:
    """Return the folder for uv's cache as steps see it, or an empty string to leave the choice to uv."""
    inside = running.executor.files.inside
    if written := inputs.text("cache-local-path"):
        return inside(_host_path(running, written))
    present = (running.executor.default_env | running.variables()).get("UV_CACHE_DIR")
    if present and not (saves_cache and is_warm(present)):
        return present
    return inside(running.job.folders.temp / "setup-uv-cache") if saves_cache or not job_caches.current() else ""


def setup_uv(running: RunningStep, inputs: ActionInputs) -> None:
    folders, effects = running.job.folders, running.effects
    inside, has_host_programs = running.executor.files.inside, running.executor.has_host_programs
    binary, folder = interpreters.uv_binary(running), interpreters.uv_folder(running)
    version = subprocess.run([binary, "--version"], capture_output=True, text=True, check=False).stdout.split()[1]
    asked = inputs.text("version", "latest")
    running.log.say(f"uv {version}" + ("" if asked in ("latest", version) else f", Stoker's own, in place of {asked}"))
    saves_cache = inputs.choice("enable-cache", "auto", "true", "false") == "true"
    if cache := _uv_cache(running, inputs, saves_cache):
        effects.env["UV_CACHE_DIR"] = cache
    tool_bin = _host_path(running, inputs.text("tool-bin-dir", str(folders.home / ".local/bin")))
    effects.env["UV_TOOL_BIN_DIR"] = inside(tool_bin)
    # uv links its Pythons by absolute paths, which differ in a container.
    effects.env["UV_PYTHON_INSTALL_DIR"] = inside((folders.tools if has_host_programs else folders.temp) / "python")
    if tools := inputs.text("tool-dir"):
        effects.env["UV_TOOL_DIR"] = inside(_host_path(running, tools))
    effects.path += [str(tool_bin), str(folder)]
    effects.outputs |= {"uv-version": version} | {f"{name}-path": inside(folder / name) for name in ("uv", "uvx")}
    wanted = inputs.text("python-version")
    # uv takes the first fitting Python on PATH, so this one shields the user's from `uv pip install --system`.
    # An image's Python needs no shield, and its packages are often why the image was chosen.
    if wanted or (has_host_programs and "pythonLocation" not in running.job.env.workflow):
        private = interpreters.make_private(
            running, interpreters.find(running, request_for(wanted, freethreaded=False))
        )
        _make_default(running, private)
    if wanted:
        effects.env["UV_PYTHON"] = wanted
    if inputs.flag("activate-environment"):
        _activate(running, inputs, folder / "uv", private.program if wanted else "")
    if saves_cache:
        prefix = f"setup-uv-{cpu_architecture()}-{wanted or 'any'}-{inputs.text('cache-suffix')}".replace(",", "_")
        dependencies = inputs.lines("cache-dependency-glob") or _UV_DEPENDENCIES
        restore, save = (inputs.flag(name, default=True) for name in ("restore-cache", "save-cache"))
        _use_cache(running, running.executor.files.on_host(cache), prefix, dependencies, restore, save)
