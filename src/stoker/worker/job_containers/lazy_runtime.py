"""Connects a job to the container engine on first use, so that other jobs load no container code."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker.worker.job_containers.runtime import ContainerRuntime


class LazyRuntime:
    """Holds a job's container runtime. Its own container, its services and its Docker actions share one."""

    def __init__(self, create: Callable[[bool], "ContainerRuntime"]) -> None:
        self.runtime: ContainerRuntime | None = None
        """None until the job's first container."""
        self._create = create
        self._lock = threading.Lock()

    def get(self, mounts_home: bool = False) -> "ContainerRuntime":
        """Return the runtime, and create it if necessary. `mounts_home` says that a container sees the job's home."""
        with self._lock:
            self.runtime = self.runtime or self._create(mounts_home)
            return self.runtime

    def own_files(self) -> AbstractContextManager[None]:
        """Give the worker access, for the block, to any files that a container has created."""
        return self.runtime.ownership.held() if self.runtime else nullcontext()
