"""`stoker sweep`: repeats one job, or one of its steps, on every machine and GPU that fits it."""

from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import StokerError, suggest
from stoker.expressions import syntax
from stoker.protocol.choices import SweepTarget
from stoker.workflow.model import JobDefinition, ScriptStep, StepDefinition, UsesStep, WaitStep
from stoker.workflow.nodes import Scalar, text


class SweepCopy(Struct, frozen=True):
    """One copy of a swept leg, and where it runs."""

    place: SweepTarget
    label: str


class Sweep(Struct, frozen=True):
    repeats: int
    step: str = ""
    """The step to repeat. If empty, the whole job is repeated."""
    fail_pattern: str = ""
    gpus: int | None = None
    """How many GPUs each try gets, if not what its runner asks for."""

    def copies(self, places: list[SweepTarget]) -> list[SweepCopy]:
        """Return the copies of a leg round by round, so that a sweep that is cut short has tried every place alike."""
        suffixes = [""] if self.step else [f"#{number + 1}" for number in range(self.repeats)]
        has_several_machines = len({place.machine for place in places}) > 1
        return [
            SweepCopy(place, _label(place, has_several_machines) + suffix) for suffix in suffixes for place in places
        ]

    def rewrite(self, job: JobDefinition) -> JobDefinition:
        """Return the job with the steps before the swept one, its repeats, and the steps that follow a failure."""
        if not self.step:
            return job
        index = find_step(job, self.step)
        step = job.steps[index]
        once = replace(step, background=False, continue_on_error=Scalar(step.at, True))
        names = (f"Try {number + 1} of {self.repeats}: {_title(step)}" for number in range(self.repeats))
        tries = (replace(once, name=Scalar(step.at, name)) for name in names)
        after = (later for later in job.steps[index + 1 :] if _is_clean_up(later))
        return replace(job, steps=(*job.steps[:index], *tries, *after))


def _label(place: SweepTarget, name_the_machine: bool) -> str:
    gpus = "+".join(place.gpus)
    if gpus and place.machine and name_the_machine:
        return f"{place.machine}:{gpus}"
    return gpus or place.machine


def _title(step: StepDefinition) -> str:
    does = step.body
    written = ""
    if isinstance(does, UsesStep):
        written = does.action.text
    elif isinstance(does, ScriptStep):
        written = text(does.source)
    return (text(step.name) or written or step.id).strip().partition("\n")[0]


def _is_clean_up(step: StepDefinition) -> bool:
    return isinstance(step.body, WaitStep) or bool(
        step.condition and syntax.calls_status_function(syntax.parse(step.condition.source))
    )


def find_step(job: JobDefinition, wanted: str) -> int:
    """Return the index of the step with this id or name, or of the only one whose name contains `wanted`."""
    titles = {index: _title(step) for index, step in enumerate(job.steps) if not isinstance(step.body, WaitStep)}
    exact = [index for index, title in titles.items() if wanted.lower() in (title.lower(), job.steps[index].id.lower())]
    found = exact or [index for index, title in titles.items() if wanted.lower() in title.lower()]
    if not found:
        raise StokerError(f"--step: the job '{job.id}' has no step '{wanted}'", suggest(wanted, titles.values()))
    if len(found) > 1:
        names = ", ".join(f"'{titles[index]}'" for index in found)
        raise StokerError(
            f"--step: '{wanted}' fits several steps of '{job.id}': {names}", "give more of a name, or an id"
        )
    return found[0]
