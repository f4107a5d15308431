"""Lists every leg that a run of a workflow may have, including those of called workflows."""

import re
from collections.abc import Callable, Iterator
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from stoker.checks.analysis import matrices
from stoker.checks.analysis.symbolic import (
    Contexts,
    Unknown,
    decide_condition,
    evaluate_node_partially,
    evaluate_partially,
    is_fully_known,
    known_text,
    symbolic_text,
    varies,
)
from stoker.expressions import syntax
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import Value, find_key
from stoker.workflow.legs import Leg
from stoker.workflow.model import Condition, JobDefinition, ScriptStep, StepDefinition, Workflow
from stoker.workflow.nodes import Node, Template, fields, text
from stoker.workflow.selection import JobSelection

MAX_LEGS = 2048

_READS_RUNNER_CONTEXT = re.compile(r"\b(?:env|runner)[.\[]|github\.job\b", re.I)
_SYSTEMS = {"Linux": "linux|ubuntu", "Windows": "windows", "macOS": "macos"}
_NOT_CANCELLED = "${{ !(cancelled()) }}"
_NEEDS_SUCCEEDED = "job${{ success() }}"

Guards: TypeAlias = frozenset[str]
"""The conditions, undecided before a run, that must all be true for a job or a step to run."""


class AnalyzedLeg(Struct, frozen=True):
    """One leg of one job, with what is known of its contexts. `caller` is the leg that called its workflow."""

    workflow: Workflow
    job: JobDefinition
    contexts: Contexts
    guards: Guards
    caller: "AnalyzedLeg | None"
    exports: str
    """The job's scripts that write to GITHUB_ENV."""

    @property
    def name(self) -> str:
        values = self.contexts["matrix"]
        shown = [known_text(value, "...") for value in values.values()] if isinstance(values, dict) else []
        own = f"{self.job.id} ({', '.join(shown)[:80]})" if any(shown) else self.job.id
        return f"{self.caller.name} / {own}" if self.caller else own

    @property
    def outermost(self) -> "AnalyzedLeg":
        """The leg of the top-level workflow that leads to this one."""
        return self.caller.outermost if self.caller else self

    def value(self, node: Node | None, step: StepDefinition | None = None) -> Value:
        """Evaluate a node in this leg as far as possible, with the `env` and `runner` that `step` would see."""
        return evaluate_node_partially(
            node, self._step_contexts(step, node.text) if step and isinstance(node, Template) else self.contexts
        )

    def step_guards(self, step: StepDefinition) -> Guards | None:
        """Return the guards of a step, or None if it does not run in this leg."""
        contexts = self._step_contexts(step, step.condition.source) if step.condition else self.contexts
        own = _find_guards(step.condition, contexts, "step", id(self))
        return None if own is None else own | self.guards

    def _step_contexts(self, step: StepDefinition, source: str) -> Contexts:
        if not _READS_RUNNER_CONTEXT.search(source):
            return self.contexts
        github = self.contexts["github"]
        own = {"github": replace(github, known=github.known | {"job": self.job.id}), "runner": self._runner_context()}
        return self._with_env(step, self.contexts | own)

    def _runner_context(self) -> Unknown:
        runs_on = evaluate_node_partially(self.job.runs_on, self.contexts)
        labels = repr(runs_on)
        systems = [name for name, words in _SYSTEMS.items() if re.search(words, labels, re.I)]
        system = systems[0] if len(systems) == 1 and is_fully_known(runs_on) else Unknown(f"the OS of {labels}")
        return Unknown("runner", True, {"os": system, "arch": Unknown(f"the architecture of {labels}")})

    def _with_env(self, step: StepDefinition, outer: Contexts) -> Contexts:
        """Add the `env` context of a step. A variable that some script exports counts as unknown."""
        known: dict[str, Value] = {}
        for level in (self.workflow.env, self.job.env, step.env):
            contexts = outer | {"env": Unknown("env", True, dict(known))}
            for name, node in fields(level).items():
                if level is step.env or f"{name}=" not in self.exports:
                    known[name] = evaluate_node_partially(node, contexts)
        return outer | {"env": Unknown("env", True, known)}


def _conjuncts(tree: syntax.Expr) -> Iterator[syntax.Expr]:
    """Yield the operands of a chain of `&&`."""
    if tree.kind == "&&":
        for arg in tree.args:
            yield from _conjuncts(arg)
    else:
        yield tree


def _find_guards(condition: Condition | None, contexts: Contexts, level: str, owner: int) -> Guards | None:
    """Return the undecided parts of a job's or a step's condition, or None if it is certainly false.

    A guard that varies between legs is prefixed with `owner`, so that it equals no other leg's. One that calls a status
    function is prefixed with `level`, since those mean different things for a job and for a step.
    """
    tree = syntax.parse(condition.source if condition else "success()")
    parts = list(_conjuncts(tree))
    if not syntax.calls_status_function(tree):
        parts.append(syntax.parse("success()"))
    guards = set()
    for part in parts:
        answer = decide_condition(part, contexts)
        if answer is False:
            return None
        if answer is True:
            continue
        value = evaluate_partially(part, contexts)
        guard = symbolic_text(value)
        if guard == _NOT_CANCELLED:
            continue
        if varies(value):
            guard = f"{owner}{guard}"
        elif syntax.calls_status_function(part):
            guard = f"{level}{guard}"
        guards.add(guard)
    return frozenset(guards)


def default_inputs(workflow: Workflow, event: str, contexts: Contexts) -> dict[str, Value]:
    unset = {"boolean": False, "number": 0}
    return {
        name: evaluate_node_partially(spec.default, contexts) if spec.default else unset.get(spec.type, "")
        for name, spec in workflow.triggers[event].inputs.items()
    }


def _call_inputs(leg: AnalyzedLeg, callee: Workflow) -> dict[str, Value]:
    """Return the `inputs` context that a calling leg gives to the called workflow."""
    assert leg.job.call
    inputs = default_inputs(callee, "workflow_call", leg.contexts)
    for name, node in fields(leg.job.call.inputs).items():
        inputs[find_key(inputs, name) or name] = leg.value(node)
    return inputs


class _LegCollector:
    """Collects the legs of a workflow and of those that it calls, up to MAX_LEGS."""

    def __init__(self, blocks: Callable[[Workflow, JobDefinition], bool]) -> None:
        self.blocks = blocks
        self.legs: list[AnalyzedLeg] = []

    def add_workflow(
        self, workflow: Workflow, given: Contexts, selection: JobSelection, caller: AnalyzedLeg | None
    ) -> None:
        reached: dict[str, Guards] = {}
        skipped = {"result": "skipped", "outputs": {}}
        for job in selection.select_jobs(workflow):
            absent = {name: skipped for name in job.needs if name not in reached}
            contexts = given | {"needs": Unknown(f"{caller.name} / needs" if caller else "needs", known=absent)}
            status = {"success()": False} if absent else {}
            own = _find_guards(None if selection.forces(job) else job.condition, contexts | status, "job", id(job))
            if own is None or self.blocks(workflow, job):
                continue
            inherited = [reached[name] for name in job.needs if name in reached and _NEEDS_SUCCEEDED in own]
            reached[job.id] = own.union(caller.guards if caller else (), *inherited)
            scripts = (text(step.body.source) for step in job.steps if isinstance(step.body, ScriptStep))
            exports = "\n".join(script for script in scripts if "GITHUB_ENV" in script)
            self.add_job(AnalyzedLeg(workflow, job, contexts, reached[job.id], caller, exports), given, selection)

    def add_job(self, unexpanded: AnalyzedLeg, given: Contexts, selection: JobSelection) -> None:
        if len(self.legs) >= MAX_LEGS:
            return
        job = unexpanded.job
        combinations, run_together = matrices.combinations(job, unexpanded.contexts)
        candidates = [
            Leg(index, "", values if isinstance(values, dict) else None, ExpressionScope({}))
            for index, values in enumerate(combinations)
        ]
        for selected in selection.select_legs(job, candidates):
            strategy = Unknown("strategy", known={"job-index": selected.index})
            contexts = unexpanded.contexts | {"matrix": combinations[selected.index], "strategy": strategy}
            guards = unexpanded.guards if run_together else unexpanded.guards | {f"leg {len(self.legs)}"}
            leg = replace(unexpanded, contexts=contexts, guards=guards)
            self.legs.append(leg)
            callee = unexpanded.workflow.called.get(job.id)
            if callee and len(self.legs) < MAX_LEGS:
                self.add_workflow(callee, given | {"inputs": _call_inputs(leg, callee)}, selection.for_callee(job), leg)


def collect_legs(
    workflow: Workflow,
    contexts: Contexts,
    selection: JobSelection = JobSelection(),  # noqa: B008 - frozen
    blocks: Callable[[Workflow, JobDefinition], bool] = lambda *_: False,
) -> list[AnalyzedLeg]:
    """Return every leg that may run, given these contexts. A job for which `blocks` is true counts as skipped."""
    collector = _LegCollector(blocks)
    collector.add_workflow(workflow, contexts, selection, None)
    return collector.legs


def runnable_steps(
    legs: list[AnalyzedLeg], wanted: Callable[[StepDefinition], object]
) -> Iterator[tuple[AnalyzedLeg, StepDefinition, Guards]]:
    """Yield each wanted step, with its guards, in each leg where it may run."""
    chosen: dict[int, list[StepDefinition]] = {}
    for leg in legs:
        if id(leg.job) not in chosen:
            chosen[id(leg.job)] = list(filter(wanted, leg.job.steps))
        for step in chosen[id(leg.job)]:
            if (guards := leg.step_guards(step)) is not None:
                yield leg, step, guards
