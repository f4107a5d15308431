"""Finds the warm caches for the user as whom a container runs."""

import os
from pathlib import Path

from stoker.config.warm_cache_paths import IN_CONTAINER, OWN
from stoker.containers.engine import ContainerEngine
from stoker.containers.job_scope import RunnerCaches
from stoker.containers.root_access import as_root
from stoker.worker.warm_caches import folders
from stoker.worker.warm_caches.job_caches import JobCaches
from stoker.worker.warm_caches.tools import TOOLS

_NAMES = " ".join(tool.name for tool in TOOLS)
# Each folder is made by its own user, as pip requires, and is writable by Stoker's, who evicts from it.
_CREATE = f'(umask 0; for tool in {_NAMES}; do mkdir -p "$folder/$tool" || exit; done)'


def probe_script(caches: JobCaches) -> list[str]:
    """Return a command that creates the caches of the container's user, and prints their folder.

    The user's id may be added as an argument.
    """
    script = f"""
    if [ -O "$0" ] && [ -w "$0" ]; then folder=$0
    elif [ -O {IN_CONTAINER}/{OWN} ]; then folder={IN_CONTAINER}/{OWN}
    else folder={IN_CONTAINER}/{folders.user_folder_name("${1:-$(id -u)}")}
    fi
    {_CREATE} && echo "$folder"
    """
    return ["sh", "-c", script, caches.own]


def for_runners_containers(caches: JobCaches) -> RunnerCaches:
    return RunnerCaches(caches.volumes(), probe_script(caches))


def folder_for_root(caches: JobCaches, engine: ContainerEngine) -> str | None:
    """Return the folder, as a container sees it, for one that runs as root and may have no shell."""
    if os.geteuid() == 0:
        return caches.own
    name = folders.user_folder_name("0")
    folder = Path(caches.folder, name)
    is_ready = all((folder / tool.name).is_dir() for tool in TOOLS)
    if not is_ready and not as_root(engine, caches.folder, ["sh", "-c", f"folder=/job/{name}; {_CREATE}"]):
        return None
    is_rootless = folder.stat().st_uid == os.geteuid()
    return caches.own if is_rootless else f"{IN_CONTAINER}/{name}"
