"""Parses steps, and the keys that jobs share with them: ids, `if` and `uses`."""

import re

from msgspec.structs import replace

from stoker.errors import suggest
from stoker.expressions.template import as_expression
from stoker.workflow.diagnostics import DiagnosticCollector
from stoker.workflow.model import Condition, ScriptStep, StepDefinition, UsesReference, UsesStep, WaitStep
from stoker.workflow.nodes import Node, Position, Scalar, fields, is_true, items, text

_ID = re.compile(r"[A-Za-z_][\w-]{0,99}", re.ASCII)
_REMOTE = re.compile(r"(?P<repository>[^/@]+/[^/@]+)(?:/(?P<path>[^@]*))?@(?P<ref>[^@]+)")


def check_id(name: str, at: Position, report: DiagnosticCollector, in_action: bool = False) -> None:
    if not _ID.fullmatch(name):
        hint = "use up to 100 letters, digits, '-' and '_', and start with a letter or '_'"
        report.error(at, f"'{name[:120]}' is not a valid id", hint)
    elif name.startswith("__") and not in_action:
        report.error(at, f"'{name}' is not a valid id", "ids that start with '__' are reserved")


def parse_condition(node: Node | None) -> Condition | None:
    source = as_expression(text(node))
    return Condition(node.at, source) if node and source else None


def parse_reference(node: Node, report: DiagnosticCollector) -> UsesReference | None:
    written = text(node)
    if written.startswith("docker://") and written != "docker://":
        return UsesReference(node.at, written, "docker", written.removeprefix("docker://"))
    if written.startswith(("./", ".\\", "$/")):
        return UsesReference(node.at, written, "self" if written[0] == "$" else "workspace", written[2:])
    if match := _REMOTE.fullmatch(written):
        return UsesReference(node.at, written, "repository", match["path"] or "", match["repository"], match["ref"])
    report.error(node.at, f"cannot use '{written}'", "write owner/repo[/path]@ref, ./path or docker://image")
    return None


class _StepParser:
    """Parses the steps of one job or action, and keeps their ids unique."""

    def __init__(self, report: DiagnosticCollector, in_action: bool) -> None:
        self.report = report
        self.in_action = in_action
        self.ids: dict[str, str] = {}
        self.generated: dict[str, int] = {}

    def assign_id(self, node: Node | None, stem: str) -> str:
        """Validate and return the id in `node`. Without one, generate an id from `stem`."""
        if node is None:
            count = self.generated[stem] = self.generated.get(stem, 0) + 1
            return f"__{stem}" if count == 1 else f"__{stem}_{count}"
        name = text(node)
        check_id(name, node.at, self.report, self.in_action)
        if name.lower() in self.ids:
            self.report.error(node.at, f"the step id '{name}' is used twice", "ids ignore case; rename one")
        self.ids[name.lower()] = name
        return name

    def parse_targets(self, node: Node) -> tuple[str, ...]:
        """Return the ids of the earlier steps that a `wait` or `cancel` names."""
        for target in items(node):
            if text(target).lower() not in self.ids:
                hint = suggest(text(target), self.ids.values()) or "give the background step an 'id'"
                self.report.error(target.at, f"no earlier step has the id '{text(target)}'", hint)
        return tuple(self.ids.get(text(target).lower(), "") for target in items(node))

    def parse_body(self, keys: dict[str, Node]) -> ScriptStep | UsesStep | WaitStep | None:
        if "run" in keys:
            return ScriptStep(keys["run"], keys.get("shell"), keys.get("working-directory"))
        if "uses" in keys:
            action = parse_reference(keys["uses"], self.report)
            return UsesStep(action, keys.get("with")) if action else None
        if "wait-all" in keys:
            if isinstance(flag := keys["wait-all"], Scalar) and flag.value is False:
                self.report.error(flag.at, "'wait-all' cannot be false", "remove the step")
            return WaitStep(None)
        target = keys.get("wait") or keys.get("cancel")
        return WaitStep(self.parse_targets(target), cancel="cancel" in keys) if target else None

    def parse_parallel(self, node: Node) -> list[StepDefinition]:
        """Turn a `parallel` group into background steps, followed by a step that waits for them."""
        members = self.parse_steps(node)
        for step in members:
            if step.background or isinstance(step.body, WaitStep):
                hint = "it takes 'run' and 'uses' steps, and puts them in the background itself"
                self.report.error(step.at, "this step is not allowed inside 'parallel'", hint)
        wait = StepDefinition(node.at, self.assign_id(None, "parallel"), WaitStep(tuple(step.id for step in members)))
        return [*(replace(step, background=True) for step in members), wait]

    def parse_steps(self, node: Node | None) -> list[StepDefinition]:
        found = []
        for item in items(node):
            keys = fields(item)
            if "parallel" in keys:
                found += self.parse_parallel(keys["parallel"])
                continue
            body = self.parse_body(keys)
            stem = "run" if isinstance(body, ScriptStep) else "wait"
            if isinstance(body, UsesStep):
                stem = re.sub(r"[^\w-]", "_", body.action.repository or "self")
            step_id = self.assign_id(keys.get("id"), stem)
            if body:
                found.append(
                    StepDefinition(
                        item.at,
                        step_id,
                        body,
                        name=keys.get("name"),
                        condition=parse_condition(keys.get("if")),
                        env=keys.get("env"),
                        timeout=keys.get("timeout-minutes"),
                        continue_on_error=keys.get("continue-on-error"),
                        background=is_true(keys.get("background")),
                    )
                )
        return found


def parse_steps(node: Node | None, report: DiagnosticCollector, in_action: bool = False) -> tuple[StepDefinition, ...]:
    return tuple(_StepParser(report, in_action).parse_steps(node))
