"""Finds expressions that read something which does not exist, and so are silently empty."""

from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import astuple, replace

from stoker.checks.findings import Findings, RuleFinding
from stoker.errors import suggest
from stoker.expressions import syntax, template
from stoker.expressions.syntax import Expr
from stoker.workflow.model import ActionDefinition, Condition, JobDefinition, StepDefinition, Workflow
from stoker.workflow.nodes import Mapping, Node, Position, Scalar, Sequence, Template, fields, items, pairs

_STEP_PROPERTIES = ("outputs", "outcome", "conclusion")
_JOB_PROPERTIES = ("outputs", "result")


class _ContextRead(Struct, frozen=True):
    """A context path that an expression reads, and its place in the file."""

    path: tuple[str, ...]
    at: Position
    within: tuple[str, int]


class _VisibleNames(Struct, frozen=True):
    """The names that exist at an expression's place. None means that the files do not determine them."""

    inputs: Collection[str]
    event_inputs: Collection[str] | None = None
    matrix: Collection[str] | None = None
    outputs: dict[str, Collection[str] | None] = {}
    """The output names of each job that may be read."""
    jobs: Collection[str] = ()
    steps: Collection[str] = ()
    later_steps: Collection[str] = ()


def context_path(node: Expr) -> tuple[str, ...]:
    """Return the names in a path such as `a.b['c']`, or an empty tuple for any other expression."""
    if node.kind == "name":
        return (node.value.lower(),)
    if node.kind == "index" and isinstance(key := node.args[1].value, str) and node.args[1].kind == "literal":
        return (*base, key) if (base := context_path(node.args[0])) else ()
    return ()


def _paths(node: Expr) -> Iterator[tuple[tuple[str, ...], int]]:
    if path := context_path(node):
        yield path, node.offset
    else:
        for arg in node.args:
            yield from _paths(arg)


def _find_reads(part: object) -> Iterator[_ContextRead]:
    """Yield every context path that a part of the workflow model reads."""
    if isinstance(part, Condition):
        yield from (_ContextRead(path, part.at, (part.source, at)) for path, at in _paths(syntax.parse(part.source)))
    elif isinstance(part, Template):
        start = 0
        for source in template.split(part.text)[1::2]:
            start = part.text.index(source, part.text.index("${{", start))
            yield from (
                _ContextRead(path, part.at, (part.text, start + at)) for path, at in _paths(syntax.parse(source))
            )
            start += len(source)
    elif isinstance(part, Struct | tuple):
        for child in astuple(part) if isinstance(part, Struct) else part:
            if child and not isinstance(child, Scalar | Position | str):
                yield from _find_reads(child)


def _lacks(names: Collection[str] | None, name: str) -> bool:
    """Return whether `name` is certainly not among `names`, ignoring case."""
    return names is not None and name not in names and name.lower() not in map(str.lower, names)


def _diagnose(path: tuple[str, ...], names: _VisibleNames) -> tuple[str, str, str] | None:
    """Return the rule, the message and the hint if the path does not exist."""
    match path:
        case ["inputs", name, *_] if _lacks(names.inputs, name):
            return "unknown-input", f"there is no input '{name}'", suggest(name, names.inputs) or "declare it"
        case ["github", "event", "inputs", name, *_] if _lacks(names.event_inputs, name):
            hint = suggest(name, names.event_inputs or ()) or "declare it under on.workflow_dispatch.inputs"
            return "unknown-input", f"there is no input '{name}'", hint
        case ["matrix", key, *_] if _lacks(names.matrix, key):
            what = f"no leg of the matrix has '{key}'" if names.matrix else "the job has no matrix"
            return "unknown-matrix-key", what, suggest(key, names.matrix or ()) or "add one, or drop this"
        case ["steps", name, *_] if _lacks(names.steps, name) and not _lacks(names.later_steps, name):
            return "unknown-step", f"the step '{name}' has not run yet", "move that step further up"
        case ["steps", name, *_] if _lacks(names.steps, name):
            hint = suggest(name, names.steps) or "give an earlier step of this job that 'id'"
            return "unknown-step", f"no earlier step has the id '{name}'", hint
        case ["steps", _, key, *_] if _lacks(_STEP_PROPERTIES, key):
            return "unknown-step", f"a step has no '{key}'", suggest(key, _STEP_PROPERTIES)
        case ["needs", name, *_] if _lacks(names.outputs, name) and not _lacks(names.jobs, name):
            return "unknown-need", f"the job does not need '{name}'", "add it to 'needs'"
        case ["needs" | "jobs", name, *_] if _lacks(names.outputs, name):
            return "unknown-need", f"there is no job '{name}'", suggest(name, names.outputs or names.jobs)
        case ["needs" | "jobs", _, key, *_] if _lacks(_JOB_PROPERTIES, key):
            return "unknown-need", f"a job has no '{key}'", suggest(key, _JOB_PROPERTIES)
        case ["needs" | "jobs", name, _, key, *_]:
            declared = next(keys for job, keys in names.outputs.items() if job.lower() == name.lower())
            if _lacks(declared, key):
                hint = suggest(key, declared or ()) or "declare it under that job's 'outputs'"
                return "unknown-need", f"the job '{name}' has no output '{key}'", hint
    return None


def _check_reads(file: str, part: object, names: _VisibleNames) -> Findings:
    for read in _find_reads(part):
        if diagnosis := _diagnose(read.path, names):
            rule, what, hint = diagnosis
            yield RuleFinding(
                rule, file, read.at, f"{what}, so {'.'.join(read.path)} is always empty", hint, read.within
            )


def _keys(node: Node | None) -> list[str] | None:
    """Return a mapping's keys, or None if an expression computes any of them."""
    computed = isinstance(node, Template) or any(isinstance(key, Template) for key, _ in pairs(node))
    return None if computed else list(fields(node))


def _matrix_keys(job: JobDefinition) -> list[str] | None:
    matrix = fields(job.strategy).get("matrix")
    include = fields(matrix).get("include")
    entries = items(include) if isinstance(include, Sequence | Template) else ()
    found = [_keys(node) for node in (matrix, *entries)]
    if _keys(job.strategy) is None or None in found:
        return None
    return [key for keys in found for key in keys or () if key not in ("include", "exclude")]


def _outputs(workflow: Workflow, job: JobDefinition) -> Collection[str] | None:
    if job.call:
        return workflow.called[job.id].triggers["workflow_call"].outputs if job.id in workflow.called else None
    return _keys(job.outputs) if isinstance(job.outputs, Mapping) else []


def _check_steps(file: str, steps: tuple[StepDefinition, ...], rest: object, names: _VisibleNames) -> Findings:
    """Check each step against the steps before it, and then `rest` against all of them."""
    step_ids = dict.fromkeys(step.id for step in steps if not step.id.startswith("__"))
    earlier: dict[str, None] = {}
    for step in steps:
        yield from _check_reads(file, step, replace(names, steps=earlier, later_steps=step_ids))
        if step.id in step_ids:
            earlier[step.id] = None
    yield from _check_reads(file, rest, replace(names, steps=step_ids))


def check(workflow: Workflow) -> Findings:
    triggers = workflow.triggers
    inputs = [name for trigger in triggers.values() for name in trigger.inputs]
    outputs = {job.id: _outputs(workflow, job) for job in workflow.jobs.values()}
    names = _VisibleNames(inputs, None if "workflow_call" in triggers else inputs, jobs=workflow.jobs)
    declared = [node for trigger in triggers.values() for node in trigger.outputs.values()]
    top = (workflow.run_name, workflow.env, workflow.concurrency, *declared)
    yield from _check_reads(workflow.file, top, replace(names, outputs=outputs))
    for job in workflow.jobs.values():
        job_names = replace(names, matrix=_matrix_keys(job), outputs={name: outputs[name] for name in job.needs})
        yield from _check_steps(workflow.file, job.steps, replace(job, steps=()), job_names)


def check_action(file: str, action: ActionDefinition) -> Findings:
    return _check_steps(file, action.steps, tuple(action.outputs.values()), _VisibleNames(action.defaults))
