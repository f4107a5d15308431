"""Parses the text of one file into a workflow or an action."""

from graphlib import CycleError, TopologicalSorter

from stoker.errors import suggest
from stoker.expressions.evaluator import ExpressionScope
from stoker.workflow import grammar, matrix, yaml_reader
from stoker.workflow.diagnostics import DiagnosticCollector
from stoker.workflow.evaluation import EvaluationError, evaluate_node
from stoker.workflow.model import ActionDefinition, FileOrigin, JobDefinition, Workflow, WorkflowCall
from stoker.workflow.nodes import Mapping, Node, Position, Scalar, Template, fields, is_true, items, pairs, text, walk
from stoker.workflow.parse_steps import check_id, parse_condition, parse_reference, parse_steps
from stoker.workflow.parse_triggers import parse_triggers
from stoker.workflow.schema import Shape, Validator


def _valid_keys(root: Node | None, shape: Shape, name: str, report: DiagnosticCollector) -> dict[str, Node]:
    """Validate a file, and return its top-level keys. Invalid values are reported and left out."""
    return fields(Validator(report).check(root, shape, name)) if root else {}


def _parse_permissions(node: Node | None) -> dict[str, str] | None:
    """Return the level of each permission. `read-all` and `write-all` give each the highest level that it allows."""
    if isinstance(node, Scalar):
        levels = ("read", "none") if node.text == "read-all" else ("write", "read", "none")
        return {
            name: next(level for level in levels if level in shape.choices)
            for name, shape in grammar.PERMISSIONS.items()
        }
    return {name: text(level) for name, level in fields(node).items()} if node else None


def _parse_concurrency(node: Node | None, report: DiagnosticCollector) -> Node | None:
    keys = fields(node)
    if text(keys.get("queue")) == "max" and is_true(keys.get("cancel-in-progress")):
        report.error(keys["queue"].at, "'queue: max' cannot be combined with 'cancel-in-progress: true'", "drop one")
    return node


def _check_constant_matrix(node: Node | None, report: DiagnosticCollector) -> None:
    """Report errors in a matrix that has no expressions, which can be expanded before any run."""
    if node and not any(isinstance(part, Template) for part in walk(node)):
        try:
            matrix.expand(evaluate_node(node, ExpressionScope({})))
        except matrix.MatrixError as error:
            report.error(fields(node).get(error.key, node).at, error.message, error.hint, "matrix")
        except EvaluationError as error:
            report.error(error.at, error.message, error.hint, "matrix")


def _check_runner_group(node: Node | None, report: DiagnosticCollector) -> None:
    if isinstance(node, Scalar) and "/" in node.text:
        owner, _, name = node.text.partition("/")
        if owner not in ("org", "organization", "ent", "enterprise") or not name or "/" in name:
            hint = "write NAME, organization/NAME or enterprise/NAME"
            report.error(node.at, f"'{node.text}' is not a runner group", hint)


def _parse_call(keys: dict[str, Node], report: DiagnosticCollector) -> WorkflowCall | None:
    workflow = parse_reference(keys["uses"], report) if "uses" in keys else None
    if workflow and (workflow.kind == "docker" or not workflow.path.endswith((".yml", ".yaml"))):
        hint = "a job uses a file in .github/workflows; an action goes in a step"
        report.error(workflow.at, f"'{workflow.text}' is not a workflow file", hint)
        return None
    return WorkflowCall(workflow, keys.get("with"), keys.get("secrets")) if workflow else None


def _parse_job(
    at: Position, job_id: str, keys: dict[str, Node], ids: dict[str, str], report: DiagnosticCollector
) -> JobDefinition:
    """Parse one job. `ids` maps the lower-case id of every job to its spelling in the file."""
    check_id(job_id, at, report)
    _check_constant_matrix(fields(keys.get("strategy")).get("matrix"), report)
    _check_runner_group(fields(keys.get("runs-on")).get("group"), report)
    needs = []
    for need in items(keys.get("needs")):
        if (name := text(need)).lower() in ids:
            needs.append(ids[name.lower()])
        else:
            hint = suggest(name, (other for other in ids.values() if other != job_id)) or "add it, or drop the need"
            report.error(need.at, f"job '{job_id}' needs '{name}', which does not exist", hint, "needs")
    return JobDefinition(
        at,
        job_id,
        needs=tuple(dict.fromkeys(needs)),
        condition=parse_condition(keys.get("if")),
        permissions=_parse_permissions(keys.get("permissions")),
        cache_mode=text(keys.get("cache-mode")),
        steps=parse_steps(keys.get("steps"), report),
        call=_parse_call(keys, report),
        name=keys.get("name"),
        strategy=keys.get("strategy"),
        concurrency=_parse_concurrency(keys.get("concurrency"), report),
        runs_on=keys.get("runs-on"),
        timeout_minutes=keys.get("timeout-minutes"),
        cancel_timeout_minutes=keys.get("cancel-timeout-minutes"),
        continue_on_error=keys.get("continue-on-error"),
        container=keys.get("container"),
        services=keys.get("services"),
        env=keys.get("env"),
        environment=keys.get("environment"),
        outputs=keys.get("outputs"),
        defaults=fields(keys.get("defaults")).get("run"),
        snapshot=keys.get("snapshot"),
    )


def _parse_jobs(node: Node | None, report: DiagnosticCollector) -> dict[str, JobDefinition]:
    """Parse the jobs, and order them so that each comes after those that it needs."""
    if isinstance(node, Mapping) and not node.pairs and not report.problems:
        report.error(node.at, "the workflow has no job", "add one under 'jobs'")
    ids = {key.text.lower(): key.text for key, _ in pairs(node)}
    jobs = {key.text: _parse_job(key.at, key.text, fields(value), ids, report) for key, value in pairs(node)}
    stage: dict[str, int] = {}
    try:
        for name in TopologicalSorter({job.id: job.needs for job in jobs.values()}).static_order():
            stage[name] = 1 + max((stage[need] for need in jobs[name].needs), default=0)
    except CycleError as error:
        cycle = error.args[1][::-1]
        message = f"jobs need each other in a cycle: {' -> '.join(cycle)}"
        report.error(jobs[cycle[0]].at, message, "remove one of these needs", "needs")
        return jobs
    return {name: jobs[name] for name in sorted(jobs, key=stage.__getitem__)}


def parse_workflow(source: str, report: DiagnosticCollector, origin: FileOrigin) -> Workflow:
    """Return the valid parts of a workflow. Errors are added to `report`, and leave the result incomplete."""
    keys = _valid_keys(yaml_reader.read(source, report), grammar.WORKFLOW, "the workflow", report)
    return Workflow(
        report.file,
        source,
        name=text(keys.get("name")) or report.file,
        triggers=parse_triggers(keys.get("on"), report),
        jobs=_parse_jobs(keys.get("jobs"), report),
        run_name=keys.get("run-name"),
        env=keys.get("env"),
        defaults=fields(keys.get("defaults")).get("run"),
        concurrency=_parse_concurrency(keys.get("concurrency"), report),
        permissions=_parse_permissions(keys.get("permissions")),
        cache_mode=text(keys.get("cache-mode")),
        origin=origin,
        warnings=tuple(report.warnings),
    )


def parse_action(file: str, source: str) -> ActionDefinition:
    """Parse an `action.yml`. Raise InvalidFileError with every error in it."""
    report = DiagnosticCollector(file, source)
    keys = _valid_keys(yaml_reader.read(source, report, allows_anchors=False), grammar.ACTION, "the action", report)
    runs = fields(keys.get("runs"))
    for stage in ("pre", "post"):
        if (condition := runs.get(f"{stage}-if")) and (stage in runs or f"{stage}-entrypoint" in runs):
            Validator(report).check(condition, grammar.STAGE_CONDITION, f"'{stage}-if'")
    inputs = {
        name: {key.lower(): value for key, value in fields(node).items()}
        for name, node in fields(keys.get("inputs")).items()
    }
    outputs = {name: fields(node) for name, node in fields(keys.get("outputs")).items()}
    action = ActionDefinition(
        name=text(keys.get("name")),
        using=text(runs.get("using")).lower(),
        defaults={name: spec.get("default") for name, spec in inputs.items()},
        deprecations={
            name: message for name, spec in inputs.items() if (message := text(spec.get("deprecationmessage")))
        },
        outputs={name: spec["value"] for name, spec in outputs.items() if "value" in spec},
        runs=runs,
        steps=parse_steps(runs.get("steps"), report, in_action=True),
    )
    report.raise_errors()
    return action
