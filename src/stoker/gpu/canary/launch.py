"""Runs the canary on a card, in this process or in an image, and turns its report into findings."""

from pathlib import Path

import msgspec

from stoker.config.health import Health
from stoker.gpu.canary import procedure
from stoker.gpu.canary.cuda import Cuda
from stoker.gpu.canary.device import Device
from stoker.gpu.canary.hip import Hip
from stoker.gpu.canary.procedure import Problem, Report
from stoker.gpu.card import Card
from stoker.gpu.examination import Found, Send, Stage, Verified
from stoker.gpu.findings import Finding

_SET_UP = {
    "nvidia": "check the driver's installation, and that nothing holds the card in exclusive mode",
    "amd": "install ROCm, or set hip_image in [health] to a pulled image that has ROCm and python3",
}


def _in_image(card: Card, settings: Health, gentle: bool, soak: float, send: Send) -> Report:
    import select
    import shutil
    import subprocess
    import tempfile

    def unknown(cause: str) -> Report:
        return Report([Problem("unknown", f"{settings.hip_image}: {cause}")])

    kinds = [settings.hip_engine] if settings.hip_engine else ["docker", "podman"]
    if not (engine := next(filter(None, map(shutil.which, kinds)), None)):
        return unknown(f"it needs {' or '.join(kinds)} on PATH")
    command = [engine, *"run --rm --interactive --pull=never --network=none --user=0 --workdir=/stoker".split()]
    command += ["--group-add=keep-groups"] * engine.endswith("podman")
    command += ["--device=/dev/kfd", f"--device={card.device}", f"--volume={Path(__file__).parent}:/stoker/canary:ro"]
    command += ["--entrypoint=python3", "--", settings.hip_image, "-m", "canary", str(int(gentle)), str(soak)]
    send(Stage("canary", "starting the canary's container", settings.timeout + 10, of_machine=True))
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as container,
    ):
        assert container.stdout
        if not select.select([container.stdout], [], [], settings.timeout)[0]:  # no fault of the card's
            container.kill()
            return unknown(f"the container did not start in {settings.timeout:g} s")
        send(Stage("canary", "the canary", settings.timeout + soak))
        try:
            return msgspec.json.decode(container.stdout.read().strip().rpartition(b"\n")[2], type=Report)
        except msgspec.DecodeError:
            errors.seek(0)
            return unknown(" ".join(errors.read().decode(errors="replace").split())[-300:] or "it gave no report")


def launch(
    card: Card, settings: Health, gentle: bool, soak: float, send: Send, kind: type[Device] | None = None
) -> None:
    """For the child that checks this GPU, and sees no other. Raises UnusableError if CUDA refuses the GPU."""
    report = procedure.run(kind or (Cuda if card.vendor == "nvidia" else Hip), gentle, soak)
    never_ran = not report.free_memory and all(problem.kind == "unknown" for problem in report.problems)
    if never_ran and card.vendor == "amd" and settings.hip_image:
        report = _in_image(card, settings, gentle, soak, send)
    send(Verified(report.free_memory, report.verified_memory, report.units, report.arithmetic))
    for problem in report.problems:
        if problem.kind == "unknown":
            finding = Finding("canary", "unknown", f"the canary could not run: {problem.message}", _SET_UP[card.vendor])
        elif problem.kind == "unanimous" and card.vendor == "amd":
            # HIP's kernels are compiled for each architecture by whichever ROCm is there; a defect is rarely so even.
            message = f"{problem.message}, all alike, which points at ROCm's compiler and not at the card"
            finding = Finding("canary", "unknown", message, "try another version of ROCm")
        else:
            finding = Finding("canary", "fault", problem.message, "reset the card, and replace it if this comes back")
        send(Found(finding))
