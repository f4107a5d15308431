"""The health check before a job. All GPUs are checked at once, each in a child process with a deadline."""

import select
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import asdict, replace

from stoker.config.health import HealthConfig
from stoker.gpu.health import quarantine
from stoker.gpu.health.check_messages import CheckFinished, CheckMessage, ProblemFound, StageStarted
from stoker.gpu.health.records import HealthFinding, HealthResult
from stoker.gpu.health.single_gpu_check import Canary, SingleGpuCheck, run_canary
from stoker.gpu.model import Gpu
from stoker.gpu.probe import ProbeProcess

_START = StageStarted("driver", "starting the check", 60, of_machine=True)


class _RunningCheck:
    """The check of one GPU: its child process, and what that has reported so far."""

    def __init__(self, gpu: Gpu, child: ProbeProcess[CheckMessage]) -> None:
        self.child = child
        self.checkup = HealthResult(gpu.id, gpu.board, "unchecked")
        self.started = time.monotonic()
        self.stage, self.deadline = _START, self.started + _START.seconds
        self.findings: list[HealthFinding] = []
        self.done = False

    def read_messages(self) -> bool:
        """Apply the child's new messages. Return True if the child has ended or missed its deadline."""
        for message in self.child.read():
            if isinstance(message, StageStarted):
                self.stage, self.deadline = message, time.monotonic() + message.seconds
            elif isinstance(message, ProblemFound):
                self.findings.append(message.finding)
            elif isinstance(message, CheckFinished):
                self.done = True
            else:
                self.checkup = replace(self.checkup, **asdict(message))
        return self.child.ended or time.monotonic() >= self.deadline

    def result(self) -> HealthResult:
        """Build the result, adding a finding if the child crashed or hung."""
        stage = self.stage
        if not self.done and self.child.ended:
            message = f"{stage.activity} ended unexpectedly: {self.child.error or 'its process died'}"
            self.findings.append(HealthFinding(stage.check, "unknown", message, "run 'stoker doctor'"))
        elif not self.done:
            message = f"{stage.activity} hung: no answer in {stage.seconds:g} s"
            advice = "see the kernel's log; the machine may need a reboot"
            if stage.check == "command":
                advice = "if it needs longer, raise timeout in [health]"
            self.findings.append(HealthFinding(stage.check, "fault", message, advice, stage.of_machine))
        levels = {finding.level for finding in self.findings}
        result: Literal["pass", "fault", "unchecked"] = "pass"
        if "fault" in levels:
            result = "fault"
        elif "unknown" in levels:
            result = "unchecked"
        return replace(
            self.checkup,
            result=result,
            findings=tuple(self.findings),
            seconds=round(time.monotonic() - self.started, 3),
        )


class HealthCheck:
    """A running health check of some GPUs.

    Call `poll` whenever this is readable or its `deadline` has passed, and then `close`. Or call `wait`, which does
    both.
    """

    def __init__(
        self,
        gpus: Sequence[Gpu],
        settings: HealthConfig,
        folder: Path,
        share: bool = False,
        soak: float = 0,
        canary: Canary = run_canary,
        in_use: Mapping[str, bool] | None = None,
    ) -> None:
        """Start the check. `folder` is on the disk that the job will use, and the canary repeats for `soak` seconds.

        `in_use` has the ids of the GPUs that other jobs share, each with whether its last full check proved it sound.
        """
        self._gpus = gpus
        self._results: dict[str, HealthResult] = {}
        self._running: dict[str, _RunningCheck] = {}
        self._pipes = select.epoll()
        examination = SingleGpuCheck(settings, folder, share, soak, canary, in_use or {})
        accepted = quarantine.accepted_counters()
        for gpu in gpus:
            child: ProbeProcess[CheckMessage] = ProbeProcess(
                CheckMessage, partial(examination.run, gpu, accepted.get(gpu.board, {}))
            )
            self._running[gpu.id] = _RunningCheck(gpu, child)
            self._pipes.register(child, select.EPOLLIN)

    def fileno(self) -> int:
        return self._pipes.fileno()

    @property
    def deadline(self) -> float:
        """The time of the next stage timeout, on the monotonic clock. It moves as the check goes on."""
        return min((running.deadline for running in self._running.values()), default=0)

    def poll(self) -> list[HealthResult] | None:
        """Return a result for each GPU, in their order, or None while any check is still running."""
        for gpu_id, running in list(self._running.items()):
            if running.read_messages():
                self._pipes.unregister(running.child)
                running.child.close()
                self._results[gpu_id] = self._running.pop(gpu_id).result()
        return None if self._running else [self._results[gpu.id] for gpu in self._gpus]

    def wait(self) -> list[HealthResult]:
        try:
            while (checkups := self.poll()) is None:
                self._pipes.poll(max(0, self.deadline - time.monotonic()))
            return checkups
        finally:
            self.close()

    def close(self) -> None:
        for running in self._running.values():
            running.child.close()
        self._pipes.close()
