"""Reports the steps that GitHub's runner runs, by following its log of the job. All that it reads is masked already."""

import re
from collections.abc import Callable
from contextlib import suppress

from stoker.protocol.events import JobEvent, StepFinished, StepStarted
from stoker.worker.github_runner.folders import RunnerFolders
from stoker.worker.github_runner.step_pages import GrowingFile, StepPages
from stoker.worker.output.step_log import StepLog
from stoker.worker.recording.recorder import JobRecorder
from stoker.workflow.model import Conclusion

CONCLUSIONS: dict[str, Conclusion] = {
    "Succeeded": "success",
    "SucceededWithIssues": "success",
    "Failed": "failure",
    "Canceled": "cancelled",
    "Skipped": "skipped",
}
"""By the runner's word for the result of a step or a job."""

_ENTRY = r"^\[[^\]\n]+ {}\] {}$"
_PATTERNS = {
    "job": _ENTRY.format("JobRunner", r"Job ID (?P<job>\S+)"),
    "next": _ENTRY.format("StepsRunner", r"Processing step: DisplayName='(?P<next>.*?)'?"),
    "start": _ENTRY.format("StepsRunner", r"(?P<start>Starting the step)\."),
    "excused": _ENTRY.format(
        "ExecutionContext", r"(?P<excused>Updated step result) .*\n.* StepsRunner\] Step result.*"
    ),
    "end": _ENTRY.format("StepsRunner", r".* job result with current step result '(?P<end>\w*)'\."),
    "background": _ENTRY.format(
        "BackgroundStepCoordinator", r"Background step '(?P<background>.*)' waiting for slot\."
    ),
    "background_end": _ENTRY.format(
        "BackgroundStepCoordinator", r"Background step '(?P<background_end>.*' completed with result: \w*)"
    ),
    "last": _ENTRY.format("JobRunner", r"(?P<last>Finalize job)\."),
    "done": _ENTRY.format("JobRunner", r"(?P<done>Job result after all job steps finish).*"),
    "id": r'^  "stepId": "(?P<id>[\w-]+)",?$',
}
_INTERESTING = re.compile("|".join(_PATTERNS.values()), re.M)
_ACTION = re.compile(
    rb"Download (?:action repository|immutable action package) '([^@'\n]+)@([^'\n]+)'"
    rb"(?: \(SHA:|\n.*\n.*\nSource commit SHA: )([0-9a-f]+)"
)
_SET_UP, _COMPLETE = "Set up job", "Complete job"
_KEPT_OUTPUT = 4 * 1024 * 1024


class StepFollower:
    """Call `advance` now and then, and whenever one of the `descriptors` is readable."""

    def __init__(self, folders: RunnerFolders, log: StepLog, emit: Callable[[JobEvent], None]) -> None:
        self.has_passed_hook = False
        """Whether the runner has gone on from its job-started hook."""
        self.is_unfinished = False
        """Whether the runner's log has told of steps, and not of the end of the last."""
        self.first_failed = ""
        self.recent_output = bytearray()
        """The end of what the steps have printed."""
        self._folders = folders
        self._job_log = log
        self._emit = emit
        self._pages = StepPages(folders.pages)
        self.descriptors = self._pages.descriptors
        self._logs: dict[str, GrowingFile] = {}
        self._unread = ""
        self._recorder: JobRecorder | None = None
        self._name = ""
        self._step: StepLog | None = None
        self._is_excused = False
        self._ended: list[str] = []
        """The runner's ids of the steps that have ended, and whose output is not read to its end yet."""
        self._background: dict[str, str] = {}
        """The names of the steps that run in the background, by their ids in the workflow."""

    def log_text(self) -> str:
        """Return the runner's log of the job so far. Call this before `begin`."""
        self._read_log()
        return self._unread

    def _read_log(self) -> None:
        for path in sorted(self._folders.logs.glob("Worker_*.log")):
            with suppress(OSError):
                if path.name not in self._logs:
                    self._logs[path.name] = GrowingFile(path)
                self._unread += b"".join(self._logs[path.name].new_lines()).decode(errors="replace")

    def begin(self, recorder: JobRecorder, job_name: str) -> None:
        """Start to report steps. If the runner keeps no log of them, the whole job is reported as one."""
        self._recorder = recorder
        self._name = _SET_UP if re.search(_PATTERNS["job"], self._unread, re.M) else job_name
        self._start()
        self.advance()

    def advance(self) -> None:
        self._pages.open_new()
        earlier = self._pages.steps  # the log that is read next tells of the start of each of these
        self._read_log()
        if not self._recorder:
            self.has_passed_hook = len(re.findall(_PATTERNS["next"], self._unread, re.M)) > 1
            return
        text, self._unread = self._unread, ""
        for found in _INTERESTING.finditer(text):
            assert found.lastgroup
            self._follow(found.lastgroup, found[found.lastgroup])
        for step in earlier if self._step else ():
            self._copy_output(step)

    def _follow(self, kind: str, value: str) -> None:
        match kind:
            case "job":  # its file repeats those of the steps
                self._pages.close(value)
            case "next":
                self.is_unfinished = True
                self._finish("success")
                self._name = self._job_log.masker.text(value)
            case "start" if not self._step:
                self._start()
            case "background" if not self._step:  # the result that the runner logs next is not this step's
                self._background[value], self._name = self._name, ""
            case "background_end":
                self._finish_in_background(value.rpartition("' ")[0], value.rpartition(" ")[2])
            case "last":
                self._finish("success")
                self._name = _COMPLETE
                self._start()
            case "done":
                self.is_unfinished = False
                self._finish("success")
            case "excused":
                self._is_excused = True
            case "id":  # the runner writes out the rest of the step's output only after this
                self._ended.append(value)
            case "end":
                self._finish(CONCLUSIONS.get(value or "Succeeded", "failure"))

    def _start(self) -> None:
        assert self._recorder
        self._step = self._job_log.for_next_step()
        self._recorder.step_started(self._step.number)
        self._emit(StepStarted(self._step.number, self._name))

    def _copy_output(self, step: str) -> None:
        assert self._recorder
        for lines in self._pages.new_lines(step):
            if self._name and not self._step:  # its condition or its variables are at fault
                self._start()
            (self._step or self._job_log).write(lines)
            self.recent_output += lines
            del self.recent_output[:-_KEPT_OUTPUT]
            if self._name == _SET_UP:
                for action in _ACTION.findall(lines):
                    self._recorder.note_commit("action", *(part.decode(errors="replace") for part in action))

    def _finish(self, conclusion: Conclusion) -> None:
        assert self._recorder
        self._pages.open_new()
        for step in self._ended:
            self._copy_output(step)
            self._pages.close(step)
        self._ended.clear()
        if not self._name and not self._step:
            return
        number = (self._step or self._job_log.for_next_step()).number
        self._emit(StepFinished(number, self._name, "failure" if self._is_excused else conclusion, conclusion))
        if conclusion in ("failure", "cancelled"):
            self._recorder.step_stopped_job(number)
            self.first_failed = self.first_failed or self._name
        self._name, self._step, self._is_excused = "", None, False

    def _finish_in_background(self, step_id: str, result: str) -> None:
        """Report only its result. Its output has gone to the steps that ran meanwhile."""
        if name := self._background.pop(step_id, ""):
            conclusion = CONCLUSIONS.get(result or "Succeeded", "failure")
            self._emit(StepFinished(self._job_log.for_next_step().number, name, conclusion, conclusion))
            if conclusion == "failure":  # a workflow may cancel such a step, and still pass
                self.first_failed = self.first_failed or name

    def end(self, conclusion: Conclusion) -> None:
        """Finish the step that the runner has left unfinished, if there is one."""
        if self._step:
            self._finish(conclusion)
