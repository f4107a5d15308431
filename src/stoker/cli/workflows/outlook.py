"""Works out where each planned leg would run and what would stop it there, and formats that for `stoker plan`."""

import sys
from collections.abc import Iterator

from msgspec import Struct

from stoker.checks.obstacles.model import CERTAINTIES, Certainty, Obstacle, RunConditions
from stoker.checks.obstacles.search import find_obstacles, runs_on_place
from stoker.cli.terminal.output import dim, styled
from stoker.cli.workflows.flags import RunSetup
from stoker.cli.workflows.local_machine import LocalMachine
from stoker.config.runners import ResolvedRunner, resolve
from stoker.engine.left_out import other_system_error, why_left_out
from stoker.expressions.evaluator import ExpressionScope
from stoker.wording import one_line
from stoker.workflow.legs import evaluate_labels
from stoker.workflow.nodes import Template, walk
from stoker.workflow.plan import Plan, PlannedJob

_MAX_NAMED_LEGS = 3
_HEADINGS: dict[Certainty, tuple[str, str]] = {
    "certain": ("Will stop", "red"),
    "likely": ("May stop", "yellow"),
    "note": ("Note on", "cyan"),
}


class Outlook(Struct, frozen=True):
    """What awaits one leg. `runner` is None for a call, and while the labels are not known."""

    runner: ResolvedRunner | None = None
    pool: str = ""
    left_out: str | None = None
    obstacles: list[Obstacle] = []

    @property
    def mismatch(self) -> str | None:
        """Why the machine is not of the kind that the labels ask for."""
        return next((found.message for found in self.obstacles if found.kind in ("system", "hardware")), None)

    def marker(self) -> str:
        """Return the words that follow the leg in the plan's table."""
        if not self.obstacles or self.obstacles[0].certainty == "note":
            return ""
        words, color = _HEADINGS[self.obstacles[0].certainty]
        return styled(f"  {words.lower()}", color)


def _labels(job: PlannedJob) -> list[str] | None:
    """Return the labels of a leg, or of all the legs of a matrix that is not known yet."""
    definition = job.source.job
    if job.runs_on or not definition.runs_on or any(isinstance(node, Template) for node in walk(definition.runs_on)):
        return job.runs_on
    return evaluate_labels(definition, ExpressionScope({}))


class Outlooks:
    """The outlook of each leg of one command's plans."""

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self._machine = LocalMachine(setup.settings.containers) if sys.platform == "linux" else None
        self._conditions = RunConditions(
            root=setup.project.tree.root,
            settings=setup.settings,
            secrets=frozenset(setup.secrets),
            env=setup.options.env,
            skip_steps=setup.options.skip_steps,
            allow_sudo=setup.options.allow_sudo,
        )
        self._known: dict[int, Outlook] = {}

    def of(self, job: PlannedJob) -> Outlook:
        if id(job) not in self._known:
            self._known[id(job)] = Outlook() if job.error or job.source.job.call else self._work_out(job)
        return self._known[id(job)]

    def _work_out(self, job: PlannedJob) -> Outlook:
        settings = self._setup.settings
        if not (labels := _labels(job)):
            return Outlook(obstacles=find_obstacles(job.source, None, "", None, self._conditions))
        runner = resolve(labels, settings)
        pool = self._setup.flags.pool or " or ".join(runner.entry.pools)
        if reason := why_left_out(runner, settings):
            return Outlook(runner, pool, reason)
        if error := other_system_error(runner):
            obstacles = [runs_on_place(job.source).obstacle("system", "certain", runner.os, error.message, error.hint)]
        else:
            machine = self._machine if pool == "local" else None
            obstacles = find_obstacles(job.source, runner, pool, machine, self._conditions)
        return Outlook(runner, pool, None, obstacles)

    def _legs_by_obstacle(self, plan: Plan, prefix: str = "") -> Iterator[tuple[Obstacle, str]]:
        for job in plan.jobs:
            yield from ((obstacle, prefix + job.name) for obstacle in self.of(job).obstacles)
            if job.called:
                yield from self._legs_by_obstacle(job.called, f"{prefix}{job.name} / ")

    def obstacle_lines(self, plan: Plan) -> Iterator[str]:
        """Yield each obstacle of a plan once, under the legs that it concerns."""
        legs: dict[Obstacle, list[str]] = {}
        for obstacle, name in self._legs_by_obstacle(plan):
            legs.setdefault(obstacle, []).append(name)
        previous = ""
        for obstacle in sorted(legs, key=lambda obstacle: CERTAINTIES.index(obstacle.certainty)):
            names, (words, color) = legs[obstacle], _HEADINGS[obstacle.certainty]
            more = f" and {len(names) - _MAX_NAMED_LEGS} more" if len(names) > _MAX_NAMED_LEGS else ""
            heading = f"  {styled(words, color, bold=True)} {one_line(', '.join(names[:_MAX_NAMED_LEGS]))}{more}:"
            if heading != previous:
                yield (previous := heading)
            yield f"    {one_line(f'{obstacle.file}:{obstacle.line}: {obstacle.message}')}"
            yield dim(f"      hint: {one_line(obstacle.hint)}")
