"""Runs this machine's own programs as a container's root. No image has to be pulled for that."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stoker.containers.arguments import write_fields
from stoker.containers.engine import CALL_TIMEOUT, ContainerEngine
from stoker.containers.sandboxed import path_for_engine
from stoker.errors import MachineError

_EMPTY_IMAGE = "localhost/stoker-empty"
_TIMEOUT = 1800.0
_SYSTEM_FOLDERS = ("/bin", "/lib", "/lib64", "/nix", "/usr")
_PATH = "/usr/bin:/bin:/nix/var/nix/profiles/system/sw/bin"


def _provide_empty_image(engine: ContainerEngine) -> None:
    import tarfile

    if engine.run("image", "inspect", _EMPTY_IMAGE, timeout=CALL_TIMEOUT).returncode:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.addfile(tarfile.TarInfo("empty"))
        engine.output("import", "-", _EMPTY_IMAGE, input=archive.getvalue().decode(), timeout=CALL_TIMEOUT)


def run_arguments(engine: ContainerEngine, options: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return the engine's arguments that run the command."""
    _provide_empty_image(engine)
    system = [
        f"--mount=type=bind,source={path},target={path},readonly" for path in _SYSTEM_FOLDERS if os.path.isdir(path)
    ]
    usual = ["--rm", "--network=none", "--user=0:0", "--userns=host", "--security-opt=label=disable"]
    return ["run", *usual, f"--env=PATH={_PATH}", *system, *options, _EMPTY_IMAGE, *command]


def as_root(engine: ContainerEngine, folder: Path, command: Sequence[str]) -> bool:
    """Run the command with `folder` at /job. Return whether it succeeded."""
    mount = write_fields([("type", "bind"), ("source", path_for_engine(engine, str(folder))), ("target", "/job")])
    with suppress(MachineError):
        if not engine.is_down():
            return not engine.run(*run_arguments(engine, [f"--mount={mount}"], command), timeout=_TIMEOUT).returncode
    return False
