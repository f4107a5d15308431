"""Runs the canary on a GPU, in this process or in an image, and turns its report into findings."""

import signal
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec

from stoker.config.health import HealthConfig
from stoker.gpu.canary import procedure
from stoker.gpu.canary.cuda import Cuda
from stoker.gpu.canary.device import Device
from stoker.gpu.canary.hip import Hip
from stoker.gpu.canary.procedure import CanaryProblem, CanaryReport
from stoker.gpu.health.check_messages import CanaryFinished, ProblemFound, Send, StageStarted
from stoker.gpu.health.records import HealthFinding
from stoker.gpu.model import Gpu
from stoker.gpu.probe import ProbeProcess

_SETUP_ADVICE = {
    "nvidia": "check the driver's installation, and that nothing holds the GPU in exclusive mode",
    "amd": "install ROCm, or set hip_image in [health] to a pulled image that has ROCm and python3",
}
_ABORTED = CanaryReport([CanaryProblem("wrong", "ROCm aborted the canary, as it does when the GPU faults on a kernel")])
_ABORTED_CONTAINER = (128 + signal.SIGABRT, 128 + signal.SIGSEGV)
"""A container's first process ignores its own SIGABRT, so there abort() ends in SIGSEGV."""


def _run_hip_on_host(kind: type[Device], gentle: bool, soak: float, timeout: float) -> CanaryReport:
    """Run the HIP canary in a process of its own, since ROCm reports a fault by aborting the process."""

    def work(send: Callable[[CanaryReport | str], None]) -> None:
        send(procedure.run(kind, gentle, soak, lambda: send(procedure.STARTED)))

    child: ProbeProcess[CanaryReport | str] = ProbeProcess(CanaryReport | str, work)
    with closing(child):
        messages = []
        while not child.ended:  # the check's deadline ends a canary that hangs
            messages += child.read(timeout)
        if messages and isinstance(messages[-1], CanaryReport):
            return messages[-1]
        if child.wait() == -signal.SIGABRT and procedure.STARTED in messages:
            return _ABORTED
        return CanaryReport(
            [CanaryProblem("unknown", f"the canary ended unexpectedly: {child.error or 'its process died'}")]
        )


def _run_hip_in_image(gpu: Gpu, settings: HealthConfig, gentle: bool, soak: float, send: Send) -> CanaryReport:
    """Run the HIP canary in a container of `hip_image`, for a host that has no working ROCm."""
    import select
    import shutil
    import subprocess
    import tempfile

    def unknown(cause: str) -> CanaryReport:
        return CanaryReport([CanaryProblem("unknown", f"{settings.hip_image}: {cause}")])

    programs = [settings.hip_engine] if settings.hip_engine else ["docker", "podman"]
    if not (engine := next(filter(None, map(shutil.which, programs)), None)):
        return unknown(f"it needs {' or '.join(programs)} on PATH")
    command = [engine, *"run --rm --interactive --pull=never --network=none --user=0 --workdir=/stoker".split()]
    if engine.endswith("podman"):
        command.append("--group-add=keep-groups")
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
        if not select.select([container.stdout], [], [], settings.timeout)[0]:  # not the GPU's fault
            container.kill()
            return unknown(f"the container did not start in {settings.timeout:g} s")
        send(StageStarted("canary", "the canary", settings.timeout + soak))
        lines = container.stdout.read().decode(errors="replace").split("\n")
        try:
            return msgspec.json.decode(next(filter(None, reversed(lines)), ""), type=CanaryReport)
        except msgspec.DecodeError:
            if procedure.STARTED in lines and container.wait() in _ABORTED_CONTAINER:
                return _ABORTED
            errors.seek(0)
            return unknown(" ".join(errors.read().decode(errors="replace").split())[-300:] or "it gave no report")


def run_on_gpu(
    gpu: Gpu, settings: HealthConfig, gentle: bool, soak: float, send: Send, kind: type[Device] | None = None
) -> None:
    """Run the canary on a GPU and send its findings. Raise UnusableError if CUDA refuses the GPU.

    Call this in the child process that checks the GPU, and sees no other.
    """
    if gpu.vendor == "nvidia":
        report = procedure.run(kind or Cuda, gentle, soak)
    else:
        report = _run_hip_on_host(kind or Hip, gentle, soak, settings.timeout)
    never_ran = not report.free_memory and all(problem.kind == "unknown" for problem in report.problems)
    if never_ran and gpu.vendor == "amd" and settings.hip_image:
        report = _run_hip_in_image(gpu, settings, gentle, soak, send)
    send(CanaryFinished(report.free_memory, report.verified_memory, report.units, report.arithmetic))
    for problem in report.problems:
        if problem.kind == "unknown":
            finding = HealthFinding(
                "canary", "unknown", f"the canary could not run: {problem.message}", _SETUP_ADVICE[gpu.vendor]
            )
        elif problem.kind == "unanimous" and gpu.vendor == "amd":
            # HIP's kernels are compiled for each architecture by whichever ROCm is there; a defect is rarely uniform.
            message = f"{problem.message}, all alike, which points at ROCm's compiler and not at the GPU"
            finding = HealthFinding("canary", "unknown", message, "try another version of ROCm")
        else:
            finding = HealthFinding(
                "canary", "fault", problem.message, "reset the GPU, and replace it if this comes back"
            )
        send(ProblemFound(finding))
