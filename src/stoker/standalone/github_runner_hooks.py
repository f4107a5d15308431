"""Installs the hooks into a copy of GitHub's runner, through the `.env` file that the runner reads as it starts."""

import hashlib
import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker.containers.shim_install import install_shims
from stoker.errors import StokerError
from stoker.files import read_text
from stoker.gpu.leasing.placement import GpuRequest
from stoker.processes.reaping import MARK, TRACKING
from stoker.worker.github_runner.hooks import VARIABLES

_RUNNERS_FILES = ("config.sh", "run.sh", ".runner", ".path", "bin/Runner.Listener")
SCOPE_FOLDER = "job"
_RECORD = "hook.json"
_LINK = ".stoker-hooks"
_RECORD_IN_RUNNER = ".stoker-hook.json"
"""A copy of the record, by which `.env` can be restored after the store has been moved or deleted."""
_OWN_FOLDER = r"/(?:hooks/[A-Za-z0-9.-]*-[0-9a-f]{8}|\.stoker-hooks)"


class GitHubRunnerHook(Struct, frozen=True):
    """What `stoker hook install` recorded for one runner."""

    runner: str
    request: GpuRequest
    config: str
    replaced: dict[str, str | None]
    """What `.env` held before. The hooks that it named still run."""


def _read_record(path: Path) -> GitHubRunnerHook | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=GitHubRunnerHook)
    return None


def load(folder: Path) -> GitHubRunnerHook:
    if not (hook := _read_record(folder / _RECORD)):
        raise StokerError(f"{folder} holds no installed hook", "run 'stoker hook install' again")
    return hook


def looks_like_a_runner(runner: Path) -> bool:
    return any(os.path.exists(runner / name) for name in _RUNNERS_FILES)


def _read_env(runner: Path) -> list[str]:
    return read_text(runner / ".env").splitlines() if os.path.lexists(runner / ".env") else []


def _env_value(lines: list[str], name: str) -> str | None:
    return next((line.partition("=")[2] for line in reversed(lines) if line.startswith(f"{name}=")), None)


def _write_env(runner: Path, lines: list[str], values: dict[str, str | None]) -> None:
    kept = [line for line in lines if line.partition("=")[0] not in values]
    kept += (f"{name}={value}" for name, value in values.items() if value is not None)
    target = (runner / ".env").resolve()
    draft = target.with_name(".env.stoker-draft")
    draft.touch(0o600)
    draft.write_text("".join(f"{line}\n" for line in kept), "utf-8")
    if target.exists():
        shutil.copymode(target, draft)
    draft.replace(target)


def is_stokers_script(path: str) -> bool:
    return bool(re.search(rf"{_OWN_FOLDER}/(started|completed)\.sh$", path))


def _values_before_install(runner: Path, lines: list[str]) -> dict[str, str | None]:
    """Return the runner's own values for the variables that `install` sets, whether or not it has set them already."""
    values = {name: _env_value(lines, name) for name in (*VARIABLES.values(), "PATH")}
    script = values[VARIABLES["started"]] or ""
    if is_stokers_script(script) and (
        earlier := _read_record(Path(script).with_name(_RECORD)) or _read_record(runner / _RECORD_IN_RUNNER)
    ):
        values = earlier.replaced
    return {
        name: None if is_stokers_script(value or "") else value and re.sub(rf"^[^:]*{_OWN_FOLDER}/bin:", "", value)
        for name, value in values.items()
    }


def _path_without_spaces(folder: Path, runner: Path) -> Path:
    """Return a path to the hooks' folder that the runner can use. It does not quote the path of a hook."""
    if not re.search(r"\s", str(folder)):
        return folder
    if re.search(r"\s", str(runner)):
        hint = "set STOKER_HOME to a folder without spaces"
        raise StokerError(f"GitHub's runner cannot start a hook in {folder}, since the path has a space", hint)
    link = runner / _LINK
    link.unlink(missing_ok=True)
    link.symlink_to(folder)
    return link


def _script(stage: str, folder: Path) -> str:
    """Return a hook's script, which drops the runner's tracking id and Stoker's mark.

    Each kills the processes that carry its variable. Neither may kill the supervisor."""
    words = ["env", "-u", TRACKING, "-u", MARK]
    if sysroot := os.environ.get("STOKER_SYSROOT"):
        words.append(f"STOKER_SYSROOT={sysroot}")
    words += [sys.executable, "-P", "-m", "stoker", "hook", stage, str(folder)]
    return f"#!/bin/sh\nexec {shlex.join(words)}\n"


def install(runner: Path, home: Path, request: GpuRequest, config: Path | None) -> Path:
    """Install the hooks, and return their folder. GitHub asks that they lie outside the runner's own."""
    if runner.stat().st_uid != os.geteuid():
        raise StokerError(f"{runner} belongs to another user", "run this as the user that the runner runs as")
    lines = _read_env(runner)
    if lines and not looks_like_a_runner(runner):
        raise StokerError(f"{runner} has a .env file, but is not a runner's folder", "give --runner FOLDER")
    digest = hashlib.sha256(os.fsencode(runner)).hexdigest()[:8]
    folder = home / "hooks" / f"{re.sub(r'[^A-Za-z0-9.-]+', '-', runner.name)}-{digest}"
    if re.search(r"[:\n]", str(folder)):
        raise StokerError(f"PATH cannot hold {folder}", "set STOKER_HOME to a folder without a colon")
    replaced, usable = _values_before_install(runner, lines), _path_without_spaces(folder, runner)
    # The runner looks `docker` up on its own PATH, which a hook cannot change. `.env` outranks `.path`.
    saved = read_text(runner / ".path").strip() if os.path.isfile(runner / ".path") else ""
    path = replaced["PATH"] or saved or os.environ.get("PATH", os.defpath)
    shutil.rmtree(folder / "bin", ignore_errors=True)
    (folder / "bin").mkdir(0o755, parents=True)
    values: dict[str, str | None] = {"PATH": replaced["PATH"]}
    if install_shims(folder / "bin", folder / SCOPE_FOLDER, path, sudo=True):
        values["PATH"] = f"{folder / 'bin'}:{path}"
    for stage, name in VARIABLES.items():
        script = folder / f"{stage}.sh"
        script.write_text(_script(stage, folder), "utf-8")
        script.chmod(0o755)
        values[name] = str(usable / script.name)
    hook = GitHubRunnerHook(str(runner), request, str(config.resolve()) if config else "", replaced)
    for record in (folder / _RECORD, runner / _RECORD_IN_RUNNER):
        record.write_bytes(msgspec.json.encode(hook))
    _write_env(runner, lines, values)
    return folder


def uninstall(runner: Path) -> None:
    """Restore the runner's `.env`. The scripts stay, since the runner calls them until it is restarted."""
    lines = _read_env(runner)
    if not is_stokers_script(_env_value(lines, VARIABLES["started"]) or ""):
        raise StokerError(f"Stoker's hooks are not installed in {runner}", "give --runner FOLDER")
    _write_env(runner, lines, _values_before_install(runner, lines))
    (runner / _RECORD_IN_RUNNER).unlink(missing_ok=True)
