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

_TIMEOUT = 1800.0
_SYSTEM_FOLDERS = ("/bin", "/lib", "/lib64", "/nix", "/usr")
_PATH = "/usr/bin:/bin:/nix/var/nix/profiles/system/sw/bin"


def import_empty_image(engine: ContainerEngine, name: str) -> None:
    import tarfile

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    engine.output("import", "-", name, input=archive.getvalue().decode(), timeout=CALL_TIMEOUT)


def run_arguments(image: str, options: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return the engine's arguments that run the command in an empty image."""
    system = [
        f"--mount=type=bind,source={path},target={path},readonly" for path in _SYSTEM_FOLDERS if os.path.isdir(path)
    ]
    usual = ["--rm", "--network=none", "--user=0:0", "--userns=host", "--security-opt=label=disable"]
    return ["run", *usual, f"--env=PATH={_PATH}", *system, *options, image, *command]


def as_root(engine: ContainerEngine, folder: Path, command: Sequence[str]) -> bool:
    """Run the command with `folder` at /job. Return whether it succeeded."""
    mount = write_fields([("type", "bind"), ("source", path_for_engine(engine, str(folder))), ("target", "/job")])
    with suppress(MachineError):
        if not engine.is_down():
            import_empty_image(engine, image := f"localhost/stoker-files:{os.urandom(8).hex()}")
            done = engine.run(*run_arguments(image, [f"--mount={mount}"], command), timeout=_TIMEOUT)
            engine.run("rmi", image, timeout=CALL_TIMEOUT)
            return not done.returncode
    return False
