"""What both set-up actions do in a job: read its files, ask its programs, and change its environment."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import read_text
from stoker.worker.actions.builtin.python import interpreters
from stoker.worker.actions.builtin.python.installations import PythonInstallation, make_private
from stoker.worker.actions.builtin.python.python_requests import UvRequest
from stoker.worker.actions.builtin.python.version_files import ProjectFile
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.output import matchers
from stoker.worker.steps.running_step import RunningStep

# Inherited from the caller, these would send installers to the caller's own environments and folders.
_CALLERS_PLACES = (
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "PYTHONHOME",
    "PIP_REQUIRE_VIRTUALENV",
    "UV_PROJECT_ENVIRONMENT",
    "UV_PYTHON",
    "UV_TOOL_BIN_DIR",
    "XDG_BIN_HOME",
)
# A machine that reaches packages only through a mirror names it in these.
_INDEX_SETTINGS = (".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml")
_ASK_SCRIPT = 'answer=$("$@") && echo "answer=$answer" >> "$GITHUB_OUTPUT"'


def in_working_directory(inputs: ActionInputs, written: str) -> str:
    """Return a path that starts at the step's `working-directory` input as one that starts at the workspace."""
    return written if written.startswith("~") else os.path.join(inputs.text("working-directory"), written)


def host_path(running: RunningStep, written: str) -> Path:
    """Return the host's form of a path in an input."""
    files = running.executor.files
    return Path(files.on_host(os.path.normpath(files.resolve(written))))


def read_project_file(running: RunningStep, written: str) -> ProjectFile | None:
    """Read one of the job's files. Return None if it does not exist."""
    path = running.executor.files.readable(host_path(running, written))
    return ProjectFile(written, read_text(path)) if path.is_file() else None


def read_named_file(running: RunningStep, written: str) -> ProjectFile:
    """Read a version file that the step names."""
    if file := read_project_file(running, written):
        return file
    raise StokerError(f"the version file {written} does not exist", "check the path, and run actions/checkout first")


def run_as_later_step(running: RunningStep, argv: list[str], variables: dict[str, str] | None = None) -> None:
    """Run a command with the variables and the PATH that this step has set up so far."""
    running.job.env.apply(running.effects)
    running.execute(argv, running.effects.env | (variables or {}))


def ask(running: RunningStep, argv: list[str]) -> str:
    """Run a command as `run_as_later_step` does, and return the line that it prints."""
    run_as_later_step(running, ["sh", "-c", _ASK_SCRIPT, "sh", *argv])
    return running.effects.outputs.pop("answer", "")


def prepare_installers(running: RunningStep) -> None:
    """Give pip and uv the user's package index settings, and keep them out of the user's environments."""
    for name in _CALLERS_PLACES:
        running.job.env.host.pop(name, None)
    running.executor.default_env.setdefault("PIP_ROOT_USER_ACTION", "ignore")  # its warning is for the system's Python
    if running.job.spec.untrusted:  # the settings may hold a password
        return
    for name in _INDEX_SETTINGS:
        source, copy = Path.home() / name, running.job.folders.home / name
        if os.path.isfile(source) and not os.path.lexists(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


def add_private_python(running: RunningStep, base: PythonInstallation) -> PythonInstallation:
    """Make a private installation of a Python, and say so in the log."""
    private = make_private(running, base)
    running.log.say(f"Python {private.version}, in a private copy of {base.program}")
    return private


def put_on_path(running: RunningStep, python: PythonInstallation) -> None:
    running.effects.path += [python.scripts, f"{python.prefix}/bin"]
    running.effects.env |= python.variables


def protect_users_python(running: RunningStep, preferred: str = "") -> None:
    """If `python` is still the user's own, put a private copy in front of it. `preferred` is a request for uv.

    An image's Python needs no protection, and its packages are often why the image was chosen.
    """
    if not running.executor.has_host_programs:
        return
    env = running.job.env
    current = shutil.which("python3", path=env.search_path((env.host | running.variables())["PATH"]))
    if current != shutil.which("python3", path=env.host["PATH"]):
        return
    for text in dict.fromkeys((preferred, "")):
        if base := interpreters.find_on_path(running, UvRequest(text)):
            put_on_path(running, add_private_python(running, base))
            return


def drop_newer_outputs(running: RunningStep, inputs: ActionInputs, added: Mapping[str, tuple[int, ...]]) -> None:
    """Remove the outputs that the step's version of the action lacks. `added` has the version that first had each."""
    for name, first in added.items():
        if inputs.version < first:
            running.effects.outputs.pop(name, None)


def annotate_tracebacks(running: RunningStep) -> None:
    """Add the problem matcher that turns a `raise` in a traceback into an annotation."""
    running.log.matchers.add(matchers.load(Path(__file__).with_name("traceback_matcher.json")))
