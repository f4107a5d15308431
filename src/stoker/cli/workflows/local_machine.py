"""Examines this machine for `stoker plan`. Each question is asked only when a job raises it, and only once.

Whatever only Linux has is imported where it is needed.
"""

import os
import shutil
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.config.containers import ContainersConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError, StokerError

if TYPE_CHECKING:
    from stoker.containers.engine import ContainerEngine
    from stoker.gpu.inventory import Inventory

_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")
"""`sudo` finds programs in these, whatever the user's PATH is."""


@cache
def _has_program(name: str) -> bool:
    return shutil.which(name, path=os.pathsep.join((*os.get_exec_path(), *_SYSTEM_FOLDERS))) is not None


@cache
def _sandbox_error(throwaway_root: bool) -> StokerError | None:
    from stoker.sandbox.availability import sandbox_obstacle
    from stoker.throwaway_root.launcher import throwaway_root_obstacle

    return throwaway_root_obstacle() if throwaway_root else sandbox_obstacle()


@cache
def _inventory() -> "Inventory":
    from stoker.gpu.inventory import discover

    return discover()


class LocalMachine:
    """The machine of the local pool."""

    def __init__(self, containers: ContainersConfig) -> None:
        self.home = Path.home()
        self._containers = containers
        self._images: dict[str, bool] = {}

    def has_program(self, name: str) -> bool:
        return _has_program(name)

    def can_write(self, path: str) -> bool:
        return os.access(path, os.W_OK)

    def hardware_error(self, runner: ResolvedRunner) -> StokerError | None:
        need = runner.requirements
        needs_gpus = need.count != 0 and not need.optional
        if not (runner.cpu or needs_gpus):
            return None
        try:
            from stoker.gpu.inventory import check_fit

            check_fit(runner, _inventory() if needs_gpus else None)
        except ImportError:
            return None
        except MachineError as error:
            return error
        return None

    @cached_property
    def _engine(self) -> "ContainerEngine | MachineError":
        from stoker.containers.engine import find

        try:
            engine = find(self._containers.engine or "")
        except MachineError as error:
            return error
        if engine.is_down():
            hint = "start it, and check that your user is in the group 'docker'"
            return MachineError("the job needs Docker, whose daemon does not answer", hint)
        return engine

    def engine_error(self) -> StokerError | None:
        return self._engine if isinstance(self._engine, MachineError) else None

    def has_image(self, name: str) -> bool:
        from stoker.containers.engine import PING_TIMEOUT

        if name not in self._images:
            assert not isinstance(self._engine, MachineError)
            try:
                done = self._engine.run("image", "inspect", "--format={{.Id}}", "--", name, timeout=PING_TIMEOUT)
                self._images[name] = done.returncode == 0
            except (MachineError, ValueError):  # a slow engine, or a name that cannot be passed, shows nothing
                self._images[name] = True
        return self._images[name]

    def sandbox_error(self) -> StokerError | None:
        return _sandbox_error(throwaway_root=False)

    def throwaway_root_error(self) -> StokerError | None:
        return _sandbox_error(throwaway_root=True)
