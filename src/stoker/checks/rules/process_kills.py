"""Finds clean-up steps that also kill the processes of other jobs on the machine."""

import re
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache

from stoker.checks.analysis.legs import AnalyzedLeg, runnable_steps
from stoker.checks.analysis.runners import RunnerResolver, container_options
from stoker.checks.analysis.symbolic import known_text
from stoker.checks.findings import Findings, RuleFinding
from stoker.workflow import shell_parser
from stoker.workflow.model import ScriptStep, StepDefinition
from stoker.workflow.nodes import text
from stoker.workflow.shell_parser import Command, Word, program


class _Targets(Enum):
    """A set of processes that includes those of other jobs. The value describes it in the finding."""

    GPU_USERS = "every process that has a GPU open"
    BY_NAME = "processes by a name that other jobs' processes have too"
    CONTAINERS = "every container on the machine"


_MAY_KILL = re.compile(r"kill|fuser|(?:docker|podman) (?:container )?(?:stop|rm)\b")
_DEVICES = r"/dev/(?:nvidia|kfd|dri)"
_COMMON = r"(?:python[\d.]*|pytest|torchrun|pt_main_thread|deepspeed|mpirun|ray|vllm|sglang)"
_COMMON_NAME = re.compile(rf"{_COMMON}(?:(?:::|\.| )(?!.*\.py|.*\$).*)?", re.I)
_LISTINGS = {
    _Targets.GPU_USERS: re.compile(
        rf"nvidia-smi|rocm-smi.*--showpid|amd-smi (?:process|monitor)|xpu-smi ps|gpustat|/kfd/proc"
        rf"|\b(?:lsof|fuser)\b.*{_DEVICES}|\blsof\b.*\bgrep\b.*(?:nvidia|kfd)",
        re.S,
    ),
    _Targets.BY_NAME: re.compile(
        rf"\b(?:pgrep|pidof|ps\b.*\bgrep)(?: -[aefilEx]+)* ['\"]?{_COMMON}(?![\w./ -]*\w\.py)", re.S
    ),
    _Targets.CONTAINERS: re.compile(r"\b(?:docker|podman) (?:ps|container ls)(?: -[aq]+| --all| --quiet)+ *(?:[|)]|$)"),
}
_OWN_ONLY = re.compile(r"VISIBLE_DEVICES|GITHUB_(?:WORKSPACE|RUN_ID)|RUNNER_|(?:-i|--id|--gpu)[ =]\"?\$|/dev/nvidia\$")
_LOOKS_FOR_A_MONITOR = re.compile(r"(?:grep|pidof)[^|]{0,20}-smi")
_ONLY_PRINTS = ("echo", "printf")


def _programs(command: Command) -> list[str]:
    return [program(word) for word in command.words]


def _find_direct_kills(command: Command) -> Iterator[tuple[Word, _Targets]]:
    """Yield the commands, such as `pkill`, that both find their targets and kill them."""
    names = _programs(command)
    for index, word in enumerate(command.words):
        rest = [later.text for later in command.words[index + 1 :]]
        if names[index] == "fuser" and re.search(_DEVICES, command.text):
            if any(re.fullmatch(r"-[a-z]*k[a-z]*|--kill", argument) for argument in rest):
                yield word, _Targets.GPU_USERS
        elif "smi" in names[index] and "--kill" in rest:
            yield word, _Targets.GPU_USERS
        elif names[index] in ("pkill", "killall"):
            narrowed = {"-P", "-g", "-s", "-F", "-0", "--parent"} & {*rest}
            if not narrowed and any(map(_COMMON_NAME.fullmatch, rest)):
                yield word, _Targets.BY_NAME


def _find_kill_word(command: Command, targets: _Targets) -> Word | None:
    """Return the word with which a command kills the targets that it is given, if it does."""
    names = _programs(command)
    if targets == _Targets.CONTAINERS:
        ends = {"docker", "podman"} & {*names} and ({"kill", "stop"} & {*names} or {"rm", "-f"} <= {*names})
        return command.words[0] if ends else None
    return command.words[names.index("kill")] if "kill" in names and "-0" not in names else None


class _KillTracer:
    """Follows lists of processes through pipes, variables and files."""

    def __init__(self) -> None:
        self.stored_lists: dict[str, _Targets | None] = {}
        """What each variable (`$name`) or file holds a list of."""
        self.found: list[tuple[Word, _Targets]] = []

    def find_listed(self, words: str) -> _Targets | None:
        """Return what a command line lists, directly or through a variable or file. None means no other job's."""
        if _OWN_ONLY.search(words):
            return None
        words = _LOOKS_FOR_A_MONITOR.sub("", words[:1000])
        for kind, listing in _LISTINGS.items():
            if listing.search(words):
                return kind
        for name in re.findall(r"\$\w+|[\w./-]+", words.replace("${", "$")):
            if stored := self.stored_lists.get(name):
                return stored
        return None

    def trace_script(self, script: shell_parser.Script, piped: _Targets | None, nesting: int) -> None:
        for pipeline in script:
            upstream = []
            for command in pipeline.commands:
                upstream.append(" ".join(word.text for word in (*command.words, *command.reads)))
                self.trace_command(command, self.find_listed(" | ".join(upstream[-8:])) or piped, nesting)

    def trace_command(self, command: Command, targets: _Targets | None, nesting: int) -> None:
        for keyword, part in command.parts:
            head = next(shell_parser.commands_in(part), None)
            if keyword == "for" and head:
                self.stored_lists[f"${head.words[0].text}"] = self.find_listed(head.text)
            elif not (
                keyword == "do" and any(_OWN_ONLY.search(inner.text) for inner in shell_parser.commands_in(part))
            ):
                self.trace_script(part, targets if keyword in ("while", "{", "(") else None, nesting)
        self.stored_lists |= {target.text: targets for target in command.writes if target.text != "/dev/null"}
        names = _programs(command)
        if not names or names[0] in _ONLY_PRINTS or _OWN_ONLY.search(command.text):
            return
        if "exec" in names and {"docker", "podman", "kubectl"} & {*names}:  # it sees that container's processes alone
            return
        self.found += _find_direct_kills(command)
        if targets and (word := _find_kill_word(command, targets)):
            self.found.append((word, targets))
        for word in command.words:
            if assignment := re.match(r"(\w+)\+?=", word.text):
                self.stored_lists[f"${assignment[1]}"] = self.find_listed(word.text)
            elif {"read", "mapfile", "readarray"} & {*names}:
                self.stored_lists[f"${word.text}"] = targets
            elif nesting < 3 and " " in word.text and {"sh", "bash", "ssh", "trap"} & {*names}:
                self.trace_script(shell_parser.parse(word.text, word.line), targets, nesting + 1)


@lru_cache(maxsize=256)
def _find_kills(script: str) -> list[tuple[Word, _Targets]]:
    for name, devices in re.findall(rf"\bfor (\w+) in \"?({_DEVICES})", script)[:8]:
        script = re.sub(rf"\$\{{?{name}\b\}}?", devices, script)
    tracer = _KillTracer()
    tracer.trace_script(shell_parser.parse(script), None, 0)
    return tracer.found


def _may_kill(step: StepDefinition) -> bool:
    return isinstance(step.body, ScriptStep) and bool(_MAY_KILL.search(text(step.body.source)))


def check(legs: list[AnalyzedLeg], hardware: RunnerResolver) -> Findings:
    for leg, step, _ in runnable_steps(legs, _may_kill):
        assert isinstance(step.body, ScriptStep)
        source = step.body.source
        is_isolated = leg.job.container and not re.search(r"--pid[ =]host", container_options(leg))
        if is_isolated or hardware.resolve(leg).entry.exclusive:
            continue
        for word, targets in _find_kills(known_text(leg.value(source, step), "$UNKNOWN"))[:1]:
            if targets == _Targets.GPU_USERS or hardware.describe_gpu_runner(leg):
                yield RuleFinding(
                    "kills-foreign-gpu-processes",
                    leg.workflow.file,
                    source.at,
                    f"this kills {targets.value}, so on a shared machine it also ends other jobs",
                    "kill only what the job started, by id; 'stoker run' and 'stoker hook' clean up after every job",
                    shell_parser.locate_word(text(source), word),
                )
