"""The checks of `stoker doctor` for scale sets. They open no session, and change nothing on GitHub."""

import asyncio
import os
from ctypes.util import find_library
from pathlib import Path

from msgspec import Struct

from stoker.config import runners
from stoker.config.runners import ResolvedRunner
from stoker.config.scale_sets import ScaleSetConfig
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.github.access import GitHubAccess, open_access
from stoker.github.app import GitHubApp, missing_permissions
from stoker.github.scale_sets.client import ScaleSetClient
from stoker.github.scale_sets.permissions import option_permissions
from stoker.github.scale_sets.target import Target, parse_target
from stoker.gpu.health.records import HealthFinding
from stoker.gpu.inventory import Inventory, check_fit
from stoker.server.scale_sets.configuration import check_scale_sets
from stoker.worker.github_runner.releases import LISTENER


class ScaleSetDiagnosis(Struct):
    """What `stoker doctor` found out about one scale set."""

    label: str
    url: str
    hardware: str
    """What the label resolves to."""
    pools: tuple[str, ...]
    runner_folder: str | None
    connected: bool = False
    id: int | None = None
    """None if the set is not on GitHub yet, or if that is not known."""
    runner_version: str | None = None
    """That of the download."""
    findings: list[HealthFinding] = []

    def add_fault(self, error: StokerError) -> None:
        self.findings.append(_fault(f'[scale_sets."{self.label}"]: {error.message}', error.hint))


def _fault(message: str, hint: str) -> HealthFinding:
    return HealthFinding("scale_set", "fault", message, hint)


def _check_this_machine(config: ScaleSetConfig, runner: ResolvedRunner, inventory: Inventory) -> None:
    if runner.entry.pools == ("local",):
        check_fit(runner, inventory)
    if config.runner and "local" in runner.entry.pools:
        listener = Path(os.path.expanduser(config.runner), LISTENER)
        if not os.access(listener, os.X_OK):
            hint = "name the folder into which GitHub's runner is unpacked, or remove 'runner' to have it downloaded"
            raise StokerError(f"{listener} is not a program on this machine", hint)


def _library_findings(diagnoses: list[ScaleSetDiagnosis]) -> list[HealthFinding]:
    """Only a download is known to need ICU. A runner in a folder may bring its own."""
    if not any("local" in one.pools and not one.runner_folder for one in diagnoses) or find_library("icuuc"):
        return []
    hint = "install 'libicu-dev' on Debian and Ubuntu, or 'libicu' on Fedora"
    return [HealthFinding("scale_set", "warning", "GitHub's runner does not start without ICU, which is missing", hint)]


async def _check_options(app: GitHubApp, target: Target, config: ScaleSetConfig) -> None:
    """Only an App can be asked for its permissions. Those of a plain token show when it is used."""
    granted = (await app.installation(target.name)).permissions
    if missing := missing_permissions(option_permissions(config.rerun_lost, config.comment), granted):
        hint = f"add that in the App's settings, and accept it in its installation on {target.name}"
        raise StokerError(f"the App lacks {' and '.join(missing)}, for 'rerun_lost' or 'comment'", hint)


async def _check_connection(diagnosis: ScaleSetDiagnosis, config: ScaleSetConfig, access: GitHubAccess) -> None:
    client = ScaleSetClient(access, parse_target(config.url))
    found = await client.find_set(diagnosis.label, await client.find_group(config.group))
    diagnosis.connected, diagnosis.id = True, found.id if found else None
    if not config.runner:
        diagnosis.runner_version = (await client.downloads())[0].version
    if access.app:
        await _check_options(access.app, client.target, config)


async def _diagnose(label: str, settings: Settings, inventory: Inventory, access: GitHubAccess) -> ScaleSetDiagnosis:
    config, runner = settings.scale_sets[label], runners.resolve([label], settings)
    diagnosis = ScaleSetDiagnosis(label, config.url, runner.describe(), runner.entry.pools, config.runner or None)
    try:
        await _check_connection(diagnosis, config, access)
    except StokerError as error:
        diagnosis.add_fault(error)
    try:
        _check_this_machine(config, runner, inventory)
    except StokerError as error:
        diagnosis.add_fault(error)
    return diagnosis


async def _diagnose_all(settings: Settings, inventory: Inventory) -> list[ScaleSetDiagnosis]:
    check_scale_sets(settings)
    access = open_access(settings.github)
    assert access, "a scale set without a login has been refused"
    try:
        return await asyncio.gather(*(_diagnose(label, settings, inventory, access) for label in settings.scale_sets))
    finally:
        await access.client.close()


def diagnose_scale_sets(
    settings: Settings, inventory: Inventory
) -> tuple[list[ScaleSetDiagnosis], list[HealthFinding]]:
    """Return a diagnosis for each scale set, and all findings. With a mistake in the settings, none is checked."""
    try:
        diagnoses = asyncio.run(_diagnose_all(settings, inventory))
    except StokerError as error:
        return [], [_fault(error.message, error.hint)]
    faults = [finding for diagnosis in diagnoses for finding in diagnosis.findings]
    return diagnoses, faults + _library_findings(diagnoses)
