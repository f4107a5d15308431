"""Installs the hooks into a copy of GitHub's runner, through the `.env` file that the runner reads as it starts."""

import hashlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker.containers.shim_install import install_shims
from stoker.errors import StokerError
from stoker.files import read_text
from stoker.gpu.leasing.placement import GpuRequest
from stoker.processes.reaping import MARK, TRACKING

VARIABLES = {"started": "ACTIONS_RUNNER_HOOK_JOB_STARTED", "completed": "ACTIONS_RUNNER_HOOK_JOB_COMPLETED"}
_RUNNERS_FILES = ("config.sh", "run.sh", ".runner", ".path", "bin/Runner.Listener")
SCOPE_FOLDER = "job"
_RECORD = "hook.json"
_LINK = ".stoker-hooks"


class GitHubRunnerHook(Struct, frozen=True):
    """What `stoker hook install` recorded for one runner."""

    runner: str
    request: GpuRequest
    config: str
    replaced: dict[str, str | None]
    """What `.env` held before. The hooks that it named still run."""


def load(folder: Path) -> GitHubRunnerHook:
    try:
        return msgspec.json.decode((folder / _RECORD).read_bytes(), type=GitHubRunnerHook)
    except (OSError, msgspec.DecodeError):
        raise StokerError(f"{folder} holds no installed hook", "run 'stoker hook install' again") from None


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
    return os.path.isabs(path) and os.path.isfile(Path(path).parent / _RECORD)


def _installed_folder(lines: list[str]) -> Path | None:
    script = _env_value(lines, VARIABLES["started"]) or ""
    return Path(script).parent if is_stokers_script(script) else None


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
    earlier = _installed_folder(lines)
    replaced = (
        load(earlier).replaced if earlier else {name: _env_value(lines, name) for name in (*VARIABLES.values(), "PATH")}
    )
    usable = _path_without_spaces(folder, runner)
    replaced = {
        name: None if value and (str(folder) in value or str(usable) in value) else value
        for name, value in replaced.items()
    }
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
    (folder / _RECORD).write_bytes(msgspec.json.encode(hook))
    _write_env(runner, lines, values)
    return folder


def uninstall(runner: Path) -> None:
    """Restore the runner's `.env`. The scripts stay, since the runner calls them until it is restarted."""
    lines = _read_env(runner)
    if (folder := _installed_folder(lines)) is None:
        raise StokerError(f"Stoker's hooks are not installed in {runner}", "give --runner FOLDER")
    _write_env(runner, lines, load(folder).replaced)
