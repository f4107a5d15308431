"""`stoker doctor`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from stoker.cli import output
from stoker.cli.output import one_line, styled
from stoker.config import files as config
from stoker.errors import MachineError, StokerError
from stoker.gpu import identity, quarantine
from stoker.gpu.diagnosis import Diagnosis, Doctor, machine_findings
from stoker.gpu.findings import Finding
from stoker.gpu.inventory import discover
from stoker.gpu.model import named
from stoker.gpu.quarantine import Quarantined
from stoker.gpu.status import quarantine_document
from stoker.processes.reaping import end_marked
from stoker.project.location import find_root
from stoker.wording import plural

_SOAK = 120
_RESULTS = {"pass": ("passed", "green"), "fault": ("failed", "red"), "unchecked": ("could not check", "yellow")}
_LEVELS = {"fault": "red", "warning": "yellow", "unknown": "bright_black"}


def _standing(one: Diagnosis, entry: Quarantined | None) -> list[Finding]:
    if entry is None or one.action == "quarantined":
        return []
    advice = f"'stoker quarantine release {one.gpu.id}' returns it"
    advice += ", as does passing 'stoker doctor --deep'" * entry.automatic
    return [Finding("quarantine", "fault", f"quarantined: {entry.reason}", advice)]


def _finding_document(gpu: str | None, finding: Finding) -> dict[str, Any]:
    return {"card": gpu} | {key: getattr(finding, key) for key in ("check", "level", "message", "advice")}


def _gpu_document(one: Diagnosis, entry: Quarantined | None) -> dict[str, Any]:
    gpu = {key: getattr(one.gpu, key) for key in "id board vendor model arch vbios driver".split()}
    keys = "result seconds free_memory verified_memory units arithmetic".split()
    outcome = {"action": one.action or None, "quarantine": entry and quarantine_document(entry)}
    return gpu | {key: getattr(one.checkup, key) for key in keys} | outcome


def _row(one: Diagnosis) -> list[str]:
    gpu, checkup = one.gpu, one.checkup
    facts = [f"now {one.action}"] * bool(one.action)
    if checkup.units:
        facts.append(f"{output.size(checkup.verified_memory)} of {output.size(checkup.free_memory)} free")
        facts.append(f"{', '.join(checkup.arithmetic)} on {plural(checkup.units, 'multiprocessor')}")
        facts.append(output.duration(checkup.seconds))
    return [one_line(gpu.id), one_line(gpu.model), styled(*_RESULTS[checkup.result]), "; ".join(facts)]


def _show(findings: Sequence[tuple[str | None, Finding]]) -> None:
    """What many GPUs have in common is said once."""
    gpus: dict[Finding, list[str]] = {}
    for gpu, finding in findings:
        gpus.setdefault(finding, []).extend([gpu] if gpu else [])
    for finding in sorted(gpus, key=lambda finding: list(_LEVELS).index(finding.level)):
        ids = gpus[finding]
        where = f"{len(ids)} GPUs: " if len(ids) > 3 else f"{', '.join(ids)}: " * bool(ids)
        output.say(f"{styled(f'{finding.level}:', _LEVELS[finding.level], True)} {one_line(where + finding.message)}")
        if finding.advice:
            output.say(f"  hint: {one_line(finding.advice)}")


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--deep", is_flag=True, help="Keep the canary going, and release the quarantined GPUs that pass.")
@click.option("--seconds", type=click.IntRange(1, 86_400), metavar="N", help=f"How long --deep lasts ({_SOAK}).")
@click.option("--share", is_flag=True, help="Also check, gently, the GPUs that other processes use.")
@click.option("--config", "file", type=click.Path(path_type=Path), help="A stoker.toml that outranks the others.")
@output.json_option
def doctor(ids: tuple[str, ...], deep: bool, seconds: int | None, share: bool, file: Path | None, as_json: bool) -> int:
    """Check this machine and its idle GPUs, and say what to do about each finding.

    A GPU that fails is quarantined. The status is 1 if there is a fault or a quarantined GPU.
    """
    if seconds and not deep:
        raise StokerError("--seconds sets the length of --deep", "add --deep")
    loaded, inventory = config.load(find_root(), file), discover()
    settings = loaded.health.under(loaded.containers)
    known = quarantine.known_gpus(inventory.gpus)
    only = [named(name, known) for name in ids]
    soak = seconds or _SOAK if deep else 0
    if soak and inventory.gpus:
        output.note(f"the deep check takes up to {output.duration(soak)}, and jobs wait for the GPUs meanwhile")
    findings: list[tuple[str | None, Finding]] = []
    try:
        found = Doctor(settings, config.home(), end_marked, share, soak).examine(inventory, only)
    except MachineError as error:
        found, findings = [], [(None, Finding("lease", "fault", error.message, error.hint))]
    findings += ((None, finding) for finding in machine_findings(inventory, settings, config.home()))
    barred = quarantine.current()
    for one in found:
        own = (
            finding for finding in one.checkup.findings if finding.check != "disk" or (None, finding) not in findings
        )
        findings += ((one.gpu.id, finding) for finding in (*own, *_standing(one, barred.get(one.gpu.board))))
    host = identity.describe(inventory.gpus)
    if as_json:
        output.document(
            {
                "host": host.host,
                "kernel": host.kernel,
                "gpus": [_gpu_document(one, barred.get(one.gpu.board)) for one in found],
                "findings": [_finding_document(*pair) for pair in findings],
            }
        )
    else:
        drivers = dict.fromkeys(f"{gpu.vendor.upper()} driver {gpu.driver}" for gpu in host.gpus)
        output.say(one_line(", ".join([host.host, f"Linux {host.kernel}", *(drivers or ["no GPU"])])))
        if found:
            output.say(output.table(list(map(_row, found)), "  "))
        _show(findings)
        if not findings:
            output.say("No problem was found.")
    return int(any(finding.level == "fault" for _, finding in findings))
