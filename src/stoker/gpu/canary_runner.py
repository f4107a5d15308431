"""Runs the canary on a GPU, in this process or in an image, and turns its report into findings."""

import signal
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec

from stoker.config.health import Health
from stoker.gpu.canary import procedure
from stoker.gpu.canary.cuda import Cuda
from stoker.gpu.canary.device import Device
from stoker.gpu.canary.hip import Hip
from stoker.gpu.canary.procedure import Problem, Report
from stoker.gpu.check_messages import CanaryFinished, ProblemFound, Send, StageStarted
from stoker.gpu.child import Child
from stoker.gpu.findings import Finding
from stoker.gpu.model import Gpu

_SET_UP = {
    "nvidia": "check the driver's installation, and that nothing holds the GPU in exclusive mode",
    "amd": "install ROCm, or set hip_image in [health] to a pulled image that has ROCm and python3",
}
_ABORTED = Report([Problem("wrong", "ROCm aborted the canary, as it does when the GPU faults on a kernel")])
_ABORTED_CONTAINER = (128 + signal.SIGABRT, 128 + signal.SIGSEGV)
"""A container's first process ignores its own SIGABRT, so there abort() ends in SIGSEGV."""


def _on_host(kind: type[Device], gentle: bool, soak: float, patience: float) -> Report:
    """Runs the HIP canary in a process of its own, since ROCm reports a fault by aborting the process."""

    def work(send: Callable[[Report | str], None]) -> None:
        send(procedure.run(kind, gentle, soak, lambda: send(procedure.STARTED)))

    child: Child[Report | str] = Child(Report | str, work)
    with closing(child):
        said = []
        while not child.ended:  # the check's deadline ends a canary that hangs
            said += child.read(patience)
        if said and isinstance(said[-1], Report):
            return said[-1]
        if child.wait() == -signal.SIGABRT and procedure.STARTED in said:
            return _ABORTED
        return Report([Problem("unknown", f"the canary broke off: {child.error or 'its process died'}")])


def _in_image(gpu: Gpu, settings: Health, gentle: bool, soak: float, send: Send) -> Report:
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
    command += [
        "--device=/dev/kfd",
        f"--device={gpu.device}",
        f"--volume={Path(procedure.__file__).parent}:/stoker/canary:ro",
    ]
    command += ["--entrypoint=python3", "--", settings.hip_image, "-m", "canary", str(int(gentle)), str(soak)]
    send(StageStarted("canary", "starting the canary's container", settings.timeout + 10, of_machine=True))
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as container,
    ):
        assert container.stdout
        if not select.select([container.stdout], [], [], settings.timeout)[0]:  # no fault of the GPU's
            container.kill()
            return unknown(f"the container did not start in {settings.timeout:g} s")
        send(StageStarted("canary", "the canary", settings.timeout + soak))
        lines = container.stdout.read().decode(errors="replace").split("\n")
        try:
            return msgspec.json.decode(next(filter(None, reversed(lines)), ""), type=Report)
        except msgspec.DecodeError:
            if procedure.STARTED in lines and container.wait() in _ABORTED_CONTAINER:
                return _ABORTED
            errors.seek(0)
            return unknown(" ".join(errors.read().decode(errors="replace").split())[-300:] or "it gave no report")


def launch(gpu: Gpu, settings: Health, gentle: bool, soak: float, send: Send, kind: type[Device] | None = None) -> None:
    """For the child that checks this GPU, and sees no other. Raises UnusableError if CUDA refuses the GPU."""
    if gpu.vendor == "nvidia":
        report = procedure.run(kind or Cuda, gentle, soak)
    else:
        report = _on_host(kind or Hip, gentle, soak, settings.timeout)
    never_ran = not report.free_memory and all(problem.kind == "unknown" for problem in report.problems)
    if never_ran and gpu.vendor == "amd" and settings.hip_image:
        report = _in_image(gpu, settings, gentle, soak, send)
    send(CanaryFinished(report.free_memory, report.verified_memory, report.units, report.arithmetic))
    for problem in report.problems:
        if problem.kind == "unknown":
            finding = Finding("canary", "unknown", f"the canary could not run: {problem.message}", _SET_UP[gpu.vendor])
        elif problem.kind == "unanimous" and gpu.vendor == "amd":
            # HIP's kernels are compiled for each architecture by whichever ROCm is there; a defect is rarely so even.
            message = f"{problem.message}, all alike, which points at ROCm's compiler and not at the GPU"
            finding = Finding("canary", "unknown", message, "try another version of ROCm")
        else:
            finding = Finding("canary", "fault", problem.message, "reset the GPU, and replace it if this comes back")
        send(ProblemFound(finding))
