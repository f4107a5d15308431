"""The check before a job: every GPU at once, each in a child process with a deadline."""

import select
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import asdict, replace

from stoker.config.health import Health
from stoker.gpu import quarantine
from stoker.gpu.check_messages import CheckFinished, CheckMessage, ProblemFound, StageStarted
from stoker.gpu.child import Child
from stoker.gpu.examination import Canary, Examination, run_canary
from stoker.gpu.findings import Checkup, Finding
from stoker.gpu.model import Gpu

_START = StageStarted("driver", "starting the check", 60, of_machine=True)


class _Patient:
    """What the child of one GPU has said so far."""

    def __init__(self, gpu: Gpu, child: Child[CheckMessage]) -> None:
        self.child = child
        self.checkup = Checkup(gpu.id, gpu.board, "unchecked")
        self.began = time.monotonic()
        self.stage, self.deadline = _START, self.began + _START.seconds
        self.findings: list[Finding] = []
        self.done = False

    def listen(self) -> bool:
        """Says whether the check is over."""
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

    def conclude(self) -> Checkup:
        stage = self.stage
        if not self.done and self.child.ended:
            message = f"{stage.activity} broke off: {self.child.error or 'its process died'}"
            self.findings.append(Finding(stage.check, "unknown", message, "run 'stoker doctor'"))
        elif not self.done:
            message = f"{stage.activity} hung: no answer in {stage.seconds:g} s"
            advice = "see the kernel's log; the machine may need a reboot"
            if stage.check == "command":
                advice = "if it needs longer, raise timeout in [health]"
            self.findings.append(Finding(stage.check, "fault", message, advice, stage.of_machine))
        levels = {finding.level for finding in self.findings}
        return replace(
            self.checkup,
            result="fault" if "fault" in levels else "unchecked" if "unknown" in levels else "pass",
            findings=tuple(self.findings),
            seconds=round(time.monotonic() - self.began, 3),
        )


class Check:
    """Call `poll` whenever this is readable or its `deadline` has passed, or else `wait`. Then `close` it."""

    def __init__(
        self,
        gpus: Sequence[Gpu],
        settings: Health,
        folder: Path,
        share: bool = False,
        soak: float = 0,
        canary: Canary = run_canary,
    ) -> None:
        """`folder` is on the disk that the job will use. The canary keeps going for `soak` seconds."""
        self._gpus = gpus
        self._results: dict[str, Checkup] = {}
        self._patients: dict[str, _Patient] = {}
        self._pipes = select.epoll()
        examination = Examination(settings, folder, share, soak, canary)
        accepted = quarantine.accepted_counters()
        for gpu in gpus:
            child: Child[CheckMessage] = Child(CheckMessage, partial(examination.run, gpu, accepted.get(gpu.board, {})))
            self._patients[gpu.id] = _Patient(gpu, child)
            self._pipes.register(child, select.EPOLLIN)

    def fileno(self) -> int:
        return self._pipes.fileno()

    @property
    def deadline(self) -> float:
        """On the monotonic clock. It moves as the check goes on."""
        return min((patient.deadline for patient in self._patients.values()), default=0)

    def poll(self) -> list[Checkup] | None:
        """A checkup for each GPU, in their order, once all are known."""
        for name, patient in list(self._patients.items()):
            if patient.listen():
                self._pipes.unregister(patient.child)
                patient.child.close()
                self._results[name] = self._patients.pop(name).conclude()
        return None if self._patients else [self._results[gpu.id] for gpu in self._gpus]

    def wait(self) -> list[Checkup]:
        try:
            while (checkups := self.poll()) is None:
                self._pipes.poll(max(0, self.deadline - time.monotonic()))
            return checkups
        finally:
            self.close()

    def close(self) -> None:
        for patient in self._patients.values():
            patient.child.close()
        self._pipes.close()
