"""The built-in astral-sh/setup-uv."""

from collections.abc import Callable
from pathlib import Path

from stoker.errors import StokerError
from stoker.worker.actions.builtin.python import interpreters, job_setup, uv_cache, version_files
from stoker.worker.actions.builtin.python.python_requests import UvRequest, unavailable_error
from stoker.worker.actions.builtin.python.uv_programs import InstalledUv, find_uv, provide_uv
from stoker.worker.actions.builtin.python.uv_versions import UvVersions, parse_uv_versions
from stoker.worker.actions.builtin.python.version_files import ProjectFile
from stoker.worker.actions.builtin.running import Declined
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep

_SETTINGS_FILES = ["uv.toml", "pyproject.toml"]
_ADDED_OUTPUTS = {
    "uv-path": (5, 4),
    "uvx-path": (5, 4),
    "venv": (7, 1),
    "cache-key": (7, 1, 6),
    "python-version": (7, 2),
    "python-cache-hit": (7, 2),
}
_PYTHON_VERSION_SCRIPT = """
python=$("$0" python find 2> /dev/null) && "$python" -c 'import platform; print(platform.python_version())' ||
echo unknown
"""


def _path(running: RunningStep, inputs: ActionInputs, written: str) -> Path:
    return job_setup.host_path(running, job_setup.in_working_directory(inputs, written))


def _search_files(
    running: RunningStep, inputs: ActionInputs, names: list[str], read: Callable[[ProjectFile], str]
) -> tuple[str, str]:
    """Return the first value that `read` finds in these files, and the file's name. A broken file gets a warning."""
    for name in filter(None, names):
        try:
            file = job_setup.read_project_file(running, job_setup.in_working_directory(inputs, name))
            if file and (value := read(file)):
                return value, file.name
        except StokerError as error:
            running.log.annotate("warning", error.message)
    return "", ""


def _written_version(running: RunningStep, inputs: ActionInputs) -> tuple[str, str]:
    """Return the version of uv that the step or the project asks for, if any, and the place where it is written."""
    if inputs.text("version") or inputs.version < (5, 2):
        return inputs.text("version"), "the input 'version'"
    if name := inputs.text("version-file"):
        file = job_setup.read_named_file(running, job_setup.in_working_directory(inputs, name))
        if found := version_files.uv_version(file):
            return found, file.name
        hint = "name it in uv.toml, pyproject.toml, .tool-versions, uv.lock or a requirements file that ends in .txt"
        raise StokerError(f"{file.name} names no version of uv", hint)
    if inputs.version >= (6, 4):
        return _search_files(running, inputs, _SETTINGS_FILES, version_files.uv_version)
    named = inputs.text("uv-file") or inputs.text("pyproject-file")
    names = [named] if named else _SETTINGS_FILES
    return _search_files(running, inputs, names, lambda file: version_files.uv_setting(file, "required-version"))


def _wanted_uv(running: RunningStep, inputs: ActionInputs) -> UvVersions:
    text, place = _written_version(running, inputs)
    if wanted := parse_uv_versions(text or "latest"):
        return wanted
    hint = "write 'latest', a version such as '0.9.2', or a range such as '0.9.x' or '>=0.8,<0.10'"
    raise StokerError(f"{place}: {text[:100]!r} is not a version of uv", hint)


def _listed_python(file: ProjectFile) -> str:
    """Return the Python in a .tool-versions file, if it lists exactly one release."""
    versions = version_files.tool_versions(file, "python") if file.name.endswith(".tool-versions") else []
    is_release = len(versions) == 1 and versions[0] != "system" and not set(versions[0]) & set(":/")
    return versions[0] if is_release else ""


def _wanted_python(running: RunningStep, inputs: ActionInputs) -> str:
    """Return the value for UV_PYTHON, or an empty string to leave that variable as it is."""
    if inputs.text("python-version") or inputs.version < (10,) or running.variables().get("UV_PYTHON"):
        return inputs.text("python-version")
    return _search_files(running, inputs, [inputs.text("version-file")], _listed_python)[0]


def _projects_python(file: ProjectFile) -> str:
    return next(iter(version_files.python_versions(file)), "")


def _provide_python(running: RunningStep, inputs: ActionInputs, wanted: str) -> None:
    """Put a private Python on PATH. uv takes the first one that fits, so `uv pip install --system` goes there.

    The real action does not change what `python` means, so the folders that earlier steps added stay in front.
    """
    base = interpreters.find(running, UvRequest(wanted)) if wanted else None
    if base:
        job_setup.put_on_path(running, job_setup.add_private_python(running, base))
    else:
        if wanted:  # the real action does not look for it, so only a later step that needs it fails
            running.log.annotate("warning", str(unavailable_error(UvRequest(wanted))))
        preferred, _ = _search_files(running, inputs, [".python-version", "pyproject.toml"], _projects_python)
        job_setup.protect_users_python(running, running.variables().get("UV_PYTHON") or preferred)
    running.effects.path += running.job.env.path


def _set_folders(running: RunningStep, inputs: ActionInputs) -> None:
    """Tell uv where to install tools and Pythons."""
    folders, inside, env = running.job.folders, running.executor.files.inside, running.effects.env
    for name, variable in (("tool-dir", "UV_TOOL_DIR"), ("tool-bin-dir", "UV_TOOL_BIN_DIR")):
        if written := inputs.text(name):
            env[variable] = inside(_path(running, inputs, written))
    if "UV_PYTHON_INSTALL_DIR" not in running.variables():
        # uv links its Pythons by absolute paths, which differ in a container.
        parent = folders.tools if running.executor.has_host_programs else folders.temp
        env["UV_PYTHON_INSTALL_DIR"] = inside(parent / "python")


def _tool_bin_folder(running: RunningStep) -> str:
    """Return the folder in which `uv tool install` puts commands."""
    variables = running.variables(running.effects.env)
    if folder := variables.get("UV_TOOL_BIN_DIR") or variables.get("XDG_BIN_HOME"):
        return folder
    data = variables.get("XDG_DATA_HOME")
    return f"{data}/../bin" if data else str(running.job.folders.home / ".local/bin")


def _set_cache_folder(running: RunningStep, inputs: ActionInputs, is_saved: bool) -> None:
    written = inputs.text("cache-local-path")
    if not written and is_saved and inputs.version >= (7,):
        names = [inputs.text("version-file"), *_SETTINGS_FILES]
        written, _ = _search_files(running, inputs, names, lambda file: version_files.uv_setting(file, "cache-dir"))
    if written:
        running.effects.env["UV_CACHE_DIR"] = running.executor.files.inside(_path(running, inputs, written))
    elif folder := uv_cache.default_folder(running, is_saved):
        running.effects.env["UV_CACHE_DIR"] = folder


def _activate(running: RunningStep, inputs: ActionInputs, uv: InstalledUv) -> None:
    """Create a virtual environment, and activate it for later steps."""
    folder = _path(running, inputs, inputs.text("venv-path", ".venv"))
    command = [str(uv.folder / "uv"), "venv", str(folder), *(["--no-project"] if inputs.flag("no-project") else [])]
    job_setup.run_as_later_step(running, command, {"UV_VENV_CLEAR": "1"})  # an older uv would refuse --clear
    running.effects.path.append(str(folder / "bin"))
    running.effects.env["VIRTUAL_ENV"] = running.effects.outputs["venv"] = running.executor.files.inside(folder)


def _decline_other_sources(inputs: ActionInputs) -> None:
    """Leave a step to the real action if it says where uv must come from."""
    if inputs.text("checksum"):
        raise Declined("installs uv from a wheel, to which 'checksum' does not apply")
    if inputs.text("manifest-file") or inputs.text("server-url").rstrip("/") not in ("", "https://github.com"):
        raise Declined("gets uv only from the package index")


def setup_uv(running: RunningStep, inputs: ActionInputs) -> None:
    _decline_other_sources(inputs)
    effects, python = running.effects, _wanted_python(running, inputs)
    activates = bool(python) if inputs.version.major == 5 else inputs.flag("activate-environment")
    changes_path = inputs.version < (7,) or "UV_NO_MODIFY_PATH" not in running.variables()
    if activates and not changes_path:
        raise StokerError("'activate-environment' changes PATH, which UV_NO_MODIFY_PATH forbids", "remove one of them")
    if inputs.text("venv-path") and not activates:
        running.log.annotate("warning", "'venv-path' is used only with 'activate-environment: true'")

    found = find_uv(running, _wanted_uv(running, inputs), inputs.choice("resolution-strategy", "highest", "lowest"))
    uv = InstalledUv(found.release, provide_uv(running, found.folder))
    running.log.say(f"uv {uv.version}, from {found.folder}")
    effects.outputs["uv-version"] = uv.version
    effects.outputs |= {f"{name}-path": running.executor.files.inside(uv.folder / name) for name in ("uv", "uvx")}

    job_setup.prepare_installers(running)
    _provide_python(running, inputs, python)
    if python:
        effects.env["UV_PYTHON"] = python
    _set_folders(running, inputs)
    if changes_path:
        effects.path += [_tool_bin_folder(running), str(uv.folder)]
    saves_cache = inputs.is_true("enable-cache")  # `auto` means false on a runner that GitHub does not host
    _set_cache_folder(running, inputs, saves_cache)
    if inputs.is_true("add-problem-matchers", default=True):
        job_setup.annotate_tracebacks(running)

    running.folder = str(_path(running, inputs, "."))
    if activates:
        _activate(running, inputs, uv)
    if inputs.version >= _ADDED_OUTPUTS["python-version"] or saves_cache:
        ask_uv = ["sh", "-c", _PYTHON_VERSION_SCRIPT, str(uv.folder / "uv")]
        effects.outputs["python-version"] = python or job_setup.ask(running, ask_uv)
    if saves_cache:
        uv_cache.use_cache(running, inputs, uv, effects.outputs["python-version"])
    job_setup.drop_newer_outputs(running, inputs, _ADDED_OUTPUTS)
