"""`stoker doctor`: checks this machine, its GPUs, and the connection of each scale set."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from stoker.cli.terminal import output
from stoker.cli.terminal.output import styled
from stoker.config import files as config
from stoker.config.settings import Settings
from stoker.errors import MachineError, StokerError
from stoker.gpu.health import quarantine, records
from stoker.gpu.health.doctor import DoctorCheck, GpuDiagnosis, machine_findings
from stoker.gpu.health.quarantine import QuarantineRecord
from stoker.gpu.health.records import HealthFinding
from stoker.gpu.inventory import Inventory, discover
from stoker.gpu.model import find_gpu
from stoker.gpu.status import quarantine_document
from stoker.processes.reaping import end_marked
from stoker.project.location import find_root
from stoker.sandbox.availability import sandbox_obstacle
from stoker.throwaway_root.launcher import throwaway_root_obstacle
from stoker.wording import format_duration, format_size, one_line, plural

if TYPE_CHECKING:
    from stoker.server.scale_sets.doctor import ScaleSetDiagnosis

_DEEP_SECONDS = 120
_RESULTS = {"pass": ("passed", "green"), "fault": ("failed", "red"), "unchecked": ("could not check", "yellow")}
_LEVELS = {"fault": "red", "warning": "yellow", "unknown": "bright_black"}


def _quarantine_findings(diagnosis: GpuDiagnosis, entry: QuarantineRecord | None) -> list[HealthFinding]:
    """Return a finding for a GPU that was already quarantined before this check."""
    if entry is None or diagnosis.action == "quarantined":
        return []
    advice = f"'stoker quarantine release {diagnosis.gpu.id}' returns it"
    if entry.automatic:
        advice += ", as does passing 'stoker doctor --deep'"
    return [HealthFinding("quarantine", "fault", f"quarantined: {entry.reason}", advice)]


def _sandbox_findings(settings: Settings) -> Iterator[HealthFinding]:
    """Yield what jobs would lack here: a sandbox, or a throwaway root that a runner asks for."""
    local = [entry for entry in settings.runners.values() if "local" in entry.pools]
    if obstacle := sandbox_obstacle():
        level: Literal["fault", "warning"] = (
            "fault" if any(entry.sandbox == "required" for entry in local) else "warning"
        )
        yield HealthFinding("sandbox", level, f"jobs get no sandbox here: {obstacle.message}", obstacle.hint)
    elif any(entry.sudo == "throwaway" for entry in local) and (obstacle := throwaway_root_obstacle()):
        yield HealthFinding("sandbox", "warning", f"sudo is refused, since {obstacle.message}", obstacle.hint)


def _finding_document(gpu: str | None, finding: HealthFinding) -> dict[str, Any]:
    return {"card": gpu} | {key: getattr(finding, key) for key in ("check", "level", "message", "advice")}


def _gpu_document(diagnosis: GpuDiagnosis, entry: QuarantineRecord | None) -> dict[str, Any]:
    gpu = {key: getattr(diagnosis.gpu, key) for key in "id board vendor model arch vbios driver".split()}
    keys = "result seconds free_memory verified_memory units arithmetic".split()
    outcome = {"action": diagnosis.action or None, "quarantine": entry and quarantine_document(entry)}
    return gpu | {key: getattr(diagnosis.checkup, key) for key in keys} | outcome


def _row(diagnosis: GpuDiagnosis) -> list[str]:
    gpu, checkup = diagnosis.gpu, diagnosis.checkup
    facts = [f"now {diagnosis.action}"] if diagnosis.action else []
    if checkup.units:
        facts.append(f"{format_size(checkup.verified_memory)} of {format_size(checkup.free_memory)} free")
        facts.append(f"{', '.join(checkup.arithmetic)} on {plural(checkup.units, 'multiprocessor')}")
        facts.append(format_duration(checkup.seconds))
    return [one_line(gpu.id), one_line(gpu.model), styled(*_RESULTS[checkup.result]), "; ".join(facts)]


def _check_scale_sets(file: Path | None, inventory: Inventory) -> tuple[list["ScaleSetDiagnosis"], list[HealthFinding]]:
    """Check the scale sets that `stoker serve` would have, which never reads a repository's own stoker.toml."""
    settings = config.load(None, file)
    if not settings.scale_sets:
        return [], []
    from stoker.server.scale_sets.doctor import diagnose_scale_sets  # slow to load

    return diagnose_scale_sets(settings, inventory)


def _scale_set_document(diagnosis: "ScaleSetDiagnosis") -> dict[str, Any]:
    keys = "label url connected id hardware pools runner_version runner_folder".split()
    return {key: getattr(diagnosis, key) for key in keys} | {"result": "fault" if diagnosis.findings else "pass"}


def _scale_set_row(diagnosis: "ScaleSetDiagnosis") -> list[str]:
    facts = [f"{diagnosis.hardware} in {' or '.join(diagnosis.pools)}"]
    if diagnosis.runner_version:
        facts.append(f"runner {diagnosis.runner_version}")
    if diagnosis.runner_folder:
        facts.append(f"runner from {diagnosis.runner_folder}")
    if diagnosis.connected:
        facts.append("the set exists" if diagnosis.id else "'stoker serve' will create the set")
    result = styled(*_RESULTS["fault" if diagnosis.findings else "pass"])
    return [one_line(diagnosis.label), one_line(diagnosis.url), result, one_line("; ".join(facts))]


def _print_findings(findings: Sequence[tuple[str | None, HealthFinding]]) -> None:
    """Print the findings, most severe first. A finding that several GPUs share is printed once."""
    gpus: dict[HealthFinding, list[str]] = {}
    for gpu, finding in findings:
        gpus.setdefault(finding, []).extend([gpu] if gpu else [])
    for finding in sorted(gpus, key=lambda finding: list(_LEVELS).index(finding.level)):
        ids = gpus[finding]
        where = f"{', '.join(ids)}: " if ids else ""
        if len(ids) > 3:
            where = f"{len(ids)} GPUs: "
        output.echo(f"{styled(f'{finding.level}:', _LEVELS[finding.level], True)} {one_line(where + finding.message)}")
        if finding.advice:
            output.echo(f"  hint: {one_line(finding.advice)}")


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--deep", is_flag=True, help="Run the canary for longer, and release the quarantined GPUs that pass.")
@click.option(
    "--seconds", type=click.IntRange(1, 86_400), metavar="N", help=f"How long --deep lasts ({_DEEP_SECONDS})."
)
@click.option("--share", is_flag=True, help="Also run a light check on GPUs that other processes use.")
@click.option("--config", "file", type=click.Path(path_type=Path), help="A stoker.toml that overrides the others.")
@output.json_option
def doctor(ids: tuple[str, ...], deep: bool, seconds: int | None, share: bool, file: Path | None, as_json: bool) -> int:
    """Check this machine and its idle GPUs, and say what to do about each finding.

    It also checks the connection to GitHub of each [scale_sets] table, and changes nothing there.
    A GPU that fails is quarantined. The status is 1 if there is a fault or a quarantined GPU.
    """
    if seconds and not deep:
        raise StokerError("--seconds sets the length of --deep", "add --deep")
    loaded, inventory = config.load(find_root(), file), discover()
    settings = loaded.health.with_container_settings(loaded.containers)
    known = quarantine.known_gpus(inventory.gpus)
    only = [find_gpu(name, known) for name in ids]
    soak = (seconds or _DEEP_SECONDS) if deep else 0
    if soak and inventory.gpus:
        output.note(f"the deep check takes up to {format_duration(soak)}, and jobs wait for the GPUs meanwhile")
    findings: list[tuple[str | None, HealthFinding]] = []
    try:
        found = DoctorCheck(settings, config.home(), end_marked, share, soak).examine(inventory, only)
    except MachineError as error:
        found, findings = [], [(None, HealthFinding("lease", "fault", error.message, error.hint))]
    findings += ((None, finding) for finding in machine_findings(inventory, settings, config.home()))
    findings += ((None, finding) for finding in _sandbox_findings(loaded))
    scale_sets, scale_set_findings = ([], []) if ids else _check_scale_sets(file, inventory)
    findings += ((None, finding) for finding in scale_set_findings)
    quarantined = quarantine.active_records()
    for diagnosis in found:
        own = (
            finding
            for finding in diagnosis.checkup.findings
            if finding.check != "disk" or (None, finding) not in findings
        )
        findings += (
            (diagnosis.gpu.id, finding)
            for finding in (*own, *_quarantine_findings(diagnosis, quarantined.get(diagnosis.gpu.board)))
        )
    host = records.identify_machine(inventory.gpus)
    if as_json:
        output.print_json(
            {
                "host": host.host,
                "kernel": host.kernel,
                "gpus": [_gpu_document(diagnosis, quarantined.get(diagnosis.gpu.board)) for diagnosis in found],
                "scale_sets": list(map(_scale_set_document, scale_sets)),
                "findings": [_finding_document(*pair) for pair in findings],
            }
        )
    else:
        drivers = dict.fromkeys(f"{gpu.vendor.upper()} driver {gpu.driver}" for gpu in host.gpus)
        output.echo(one_line(", ".join([host.host, f"Linux {host.kernel}", *(drivers or ["no GPU"])])))
        if found:
            output.echo(output.table(list(map(_row, found)), "  "))
        if scale_sets:
            output.echo("Scale sets:")
            output.echo(output.table(list(map(_scale_set_row, scale_sets)), "  "))
        _print_findings(findings)
        if not findings:
            output.echo("No problem was found.")
    return int(any(finding.level == "fault" for _, finding in findings))
