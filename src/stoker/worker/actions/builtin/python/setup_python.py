"""The built-in actions/setup-python."""

import re

from stoker.errors import StokerError
from stoker.gpu.inventory import cpu_architecture
from stoker.worker.actions.builtin.python import interpreters, job_setup, package_caches
from stoker.worker.actions.builtin.python.installations import LIBRARIES, PythonInstallation, library_path_with
from stoker.worker.actions.builtin.python.python_requests import (
    RangeRequest,
    parse_request,
    to_semver,
    unavailable_error,
)
from stoker.worker.actions.builtin.python.version_files import python_versions
from stoker.worker.actions.builtin.running import Declined
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep

_PREFIX_VARIABLES = ("pythonLocation", "Python_ROOT_DIR", "Python2_ROOT_DIR", "Python3_ROOT_DIR")
_ADDED_OUTPUTS = {"cache-hit": (3, 1), "python-path": (4,)}


def _wanted_versions(running: RunningStep, inputs: ActionInputs) -> tuple[list[str], str]:
    """Return the versions that the step names, and the name of the file that they come from, if any."""
    name = inputs.text("python-version-file")
    if versions := inputs.lines("python-version"):
        if name:
            running.log.annotate("warning", "'python-version-file' is not used, since 'python-version' is set too")
        return versions, ""
    if inputs.version < (4,):
        return [] if "python-version" in inputs else ["3.x"], ""
    file = job_setup.read_named_file(running, name) if name else job_setup.read_project_file(running, ".python-version")
    return (python_versions(file), file.name) if file else ([], "")


def _parse(text: str, file: str, inputs: ActionInputs) -> RangeRequest:
    """Read one wanted version. `file` is empty if it comes from the input."""
    if text.startswith("graalpy") or (text.startswith("pypy") and text.endswith("-nightly")):
        raise Declined(f"cannot install {text}")
    # The real action reads `requires-python` as a semver range too, and skips what that cannot express, such as `!=`.
    is_toml = file.endswith(".toml")
    freethreaded = inputs.flag("freethreaded") or inputs.text("architecture").endswith("-freethreaded")
    wanted = text.replace(",", " ") if is_toml else text
    if request := parse_request(wanted, freethreaded, inputs.flag("allow-prereleases"), skip_invalid=is_toml):
        return request
    place = file or "the input 'python-version'"
    hint = "write a version or a range, such as '3.12', '3.13t', '>=3.10 <3.13' or 'pypy3.11'"
    raise StokerError(f"{place}: {text[:100]!r} is not a version of Python", hint)


def _check_inputs(inputs: ActionInputs) -> None:
    architecture = inputs.text("architecture", cpu_architecture()).removesuffix("-freethreaded")
    if architecture != cpu_architecture():
        raise StokerError(f"this machine runs {cpu_architecture()} programs, not {architecture}", "drop 'architecture'")
    if (pip := inputs.text("pip-version")) and not re.fullmatch(r"[0-9]+(\.[0-9]+){0,2}", pip):
        raise StokerError(f"the input 'pip-version' cannot be '{pip}'", "write a version such as 25, 25.1 or 25.1.1")


def _version_output(python: PythonInstallation) -> str:
    if python.pypy_release:
        return f"pypy{python.version}-{python.pypy_release}"
    return to_semver(python.version) + ("t" if python.is_freethreaded else "")


def _make_default(running: RunningStep, python: PythonInstallation) -> None:
    """Make later steps use a Python, and build against it."""
    running.effects.path.append(python.prefix)
    job_setup.put_on_path(running, python)
    running.effects.env |= dict.fromkeys(_PREFIX_VARIABLES, python.prefix)
    running.effects.env["PKG_CONFIG_PATH"] = f"{python.prefix}/lib/pkgconfig"
    if not python.pypy_release:  # PyPy brings its own copies of common libraries, which other programs must not load
        running.effects.env[LIBRARIES] = library_path_with(running, f"{python.prefix}/lib")


def _pip_install(running: RunningStep, python: PythonInstallation, arguments: list[str]) -> None:
    running.execute([f"{python.prefix}/bin/python", "-m", "pip", "install", *arguments], python.variables)


def _install(running: RunningStep, inputs: ActionInputs, request: RangeRequest) -> PythonInstallation:
    if not (base := interpreters.find(running, request)):
        raise unavailable_error(request)
    python = job_setup.add_private_python(running, base)
    if inputs.flag("update-environment", default=True):
        _make_default(running, python)
    if pip := inputs.text("pip-version"):
        _pip_install(running, python, ["--disable-pip-version-check", "--no-warn-script-location", f"pip=={pip}"])
    return python


def setup_python(running: RunningStep, inputs: ActionInputs) -> None:
    versions, file = _wanted_versions(running, inputs)
    requests = [_parse(text, file, inputs) for text in versions]
    job_setup.prepare_installers(running)
    job_setup.annotate_tracebacks(running)
    if not requests:
        place = f" in {file}" if file else ""
        running.log.annotate("warning", f"No Python version is named{place}, so the job keeps the one that is on PATH")
        job_setup.protect_users_python(running)
        return
    _check_inputs(inputs)
    manager = inputs.choice("cache", "", *package_caches.DEPENDENCY_FILES)
    for request in requests:  # the last one ends up first on PATH
        python = _install(running, inputs, request)
    version, program = _version_output(python), f"{python.prefix}/bin/python"
    running.effects.outputs |= {"python-version": version, "python-path": program}
    if manager:
        package_caches.use_cache(running, manager, inputs.lines("cache-dependency-path"), version, program)
    if packages := inputs.text("pip-install").split():
        _pip_install(running, python, packages)
    job_setup.drop_newer_outputs(running, inputs, _ADDED_OUTPUTS)
