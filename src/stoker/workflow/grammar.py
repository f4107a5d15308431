"""Defines every key of a workflow and of an action, and the contexts that each may use."""

from stoker.expressions.syntax import STATUS_FUNCTIONS
from stoker.workflow.nodes import Mapping, fields, text
from stoker.workflow.schema import (
    Anything,
    Either,
    IfExpression,
    Keys,
    ListOf,
    Shape,
    Text,
    Typed,
    Variant,
    WithContexts,
)

_TEXT = Text()
_NAME = Text(may_be_empty=False)
_BOOLEAN = Typed("true or false", (bool,))
_NUMBER = Typed("a number", (int, float))
_NULL = Typed("empty", (type(None),))
_NAMES = Either((_NAME, ListOf(_NAME)))
_TEXTS = Keys(others=_TEXT)

# Each stage of a run sees what the one before it saw, and more.
_AT_START = frozenset({"github", "inputs", "vars"})
_AFTER_NEEDS = _AT_START | {"needs"}
_PER_LEG = _AFTER_NEEDS | {"strategy", "matrix"}
_ON_RUNNER = _PER_LEG | {"secrets", "steps", "job", "runner", "env"}
_IN_STEP = _ON_RUNNER | {"hashFiles"}
_IN_ACTION = _IN_STEP - {"secrets", "needs", "vars"}


def _one_of(words: str) -> Text:
    return Text(choices=tuple(words.split()))


def _optional(known: dict[str, Shape], lenient: bool = False) -> Either:
    """Return the shape of a mapping that may be left empty."""
    return Either((_NULL, Keys(known, lenient=lenient)))


def _event(types: str = "", *filters: str, **more: Shape) -> Either:
    """Return the shape of an event with these activity types and filters. Each filter also has an `-ignore` form."""
    known: dict[str, Shape] = {f"{name}{suffix}": _NAMES for name in filters for suffix in ("", "-ignore")}
    if types:
        known["types"] = Either((_one_of(types), ListOf(_one_of(types))))
    return _optional(known | more)


def _input(types: str, default: Shape) -> dict[str, Shape]:
    return {"description": _TEXT, "type": _one_of(types), "required": _BOOLEAN, "default": default}


_CALL_INPUT = Keys(_input("string boolean number", WithContexts(_AT_START, _TEXT)), ("type",))
_DISPATCH_INPUT = _optional(_input("string boolean number environment choice", _TEXT) | {"options": ListOf(_TEXT)})
_EDITS = "created edited deleted"
_TRIAGE = "opened edited closed reopened assigned unassigned labeled unlabeled locked unlocked milestoned demilestoned"
_PULL_REQUEST = _event(
    f"{_TRIAGE} synchronize converted_to_draft ready_for_review enqueued dequeued review_requested "
    "review_request_removed auto_merge_enabled auto_merge_disabled stacked",
    "branches",
    "paths",
)

EVENTS: dict[str, Shape] = {
    **dict.fromkeys("create delete deployment deployment_status fork gollum page_build public status".split(), _NULL),
    **dict.fromkeys(("branch_protection_rule", "discussion_comment", "issue_comment", "label"), _event(_EDITS)),
    **dict.fromkeys(("pull_request_comment", "pull_request_review_comment"), _event(_EDITS)),
    "check_run": _event("created rerequested completed requested_action"),
    "check_suite": _event("completed"),
    "discussion": _event(
        f"{_EDITS} transferred pinned unpinned labeled unlabeled locked unlocked category_changed answered unanswered"
    ),
    "image_version": _event("created ready deleted", names=_NAMES, versions=_NAMES),
    "issues": _event(f"{_TRIAGE} deleted transferred pinned unpinned typed untyped field_added field_removed"),
    "merge_group": _event("checks_requested", "branches"),
    "milestone": _event(f"{_EDITS} opened closed"),
    "project": _event(f"{_EDITS} closed reopened"),
    "project_card": _event(f"{_EDITS} moved converted"),
    "project_column": _event("created updated moved deleted"),
    "pull_request": _PULL_REQUEST,
    "pull_request_review": _event("submitted edited dismissed"),
    "pull_request_target": _PULL_REQUEST,
    "push": _event("", "branches", "tags", "paths"),
    "registry_package": _event("published updated"),
    "release": _event(f"{_EDITS} published unpublished prereleased released"),
    "repository_dispatch": _optional({"types": _NAMES}),
    "schedule": ListOf(Keys({"cron": _NAME, "timezone": _NAME}, ("cron",))),
    "watch": _event("started"),
    "workflow_call": _optional(
        {
            "inputs": Keys(others=_CALL_INPUT),
            "secrets": Keys(others=_optional({"description": _TEXT, "required": _BOOLEAN})),
            "outputs": Keys(
                others=Keys({"description": _TEXT, "value": WithContexts(_AT_START | {"jobs"}, _TEXT)}, ("value",))
            ),
        }
    ),
    "workflow_dispatch": _optional({"inputs": Either((_NULL, Keys(others=_DISPATCH_INPUT)))}, lenient=True),
    "workflow_run": _event("requested in_progress completed", "branches", workflows=_NAMES),
}


def activity_types(event: str) -> tuple[str, ...]:
    """Return the activity types for which GitHub starts workflows, or none if the event has no fixed list."""
    shape = EVENTS.get(event)
    keys = shape.shapes[-1] if isinstance(shape, Either) else None
    types = keys.known.get("types") if isinstance(keys, Keys) else None
    single = types.shapes[0] if isinstance(types, Either) else None
    return tuple(single.choices) if isinstance(single, Text) else ()


PERMISSIONS: dict[str, Text] = {
    **dict.fromkeys(
        "actions artifact-metadata attestations checks code-quality contents deployments discussions drives issues "
        "packages pages pull-requests repository-projects security-events statuses".split(),
        _one_of("none read write"),
    ),
    **dict.fromkeys(("copilot-requests", "id-token"), _one_of("none write")),
    **dict.fromkeys(("models", "vulnerability-alerts"), _one_of("none read")),
}
_PERMISSIONS = Either((_one_of("read-all write-all"), Keys({**PERMISSIONS})))
_CONCURRENCY = Either(
    (_TEXT, Keys({"group": _NAME, "cancel-in-progress": _BOOLEAN, "queue": _one_of("single max")}, ("group",)))
)
_RUN_DEFAULTS = Keys({"shell": _NAME, "working-directory": _NAME})
_CACHE_MODE = _one_of("read write write-only none")


def _container(**more: Shape) -> Shape:
    known: dict[str, Shape] = {
        "image": _TEXT,
        "options": _TEXT,
        "env": Keys(others=WithContexts(_ON_RUNNER, _TEXT)),
        "ports": ListOf(_NAME),
        "volumes": ListOf(_NAME),
        "credentials": WithContexts(frozenset({"secrets", "env"}), Keys({"username": _NAME, "password": _NAME})),
    }
    return Either((_TEXT, Keys(known | more, ("image",))))


def _step_condition(names: frozenset[str]) -> Shape:
    """Return the shape of a step's condition, which cannot read secrets.

    In an action, the runner offers `vars` and `needs` only to a condition that has no `${{ }}`.
    """
    return WithContexts(names - {"secrets"} | STATUS_FUNCTIONS, IfExpression(frozenset({"vars", "needs"})))


def _step_shapes(names: frozenset[str], in_action: bool) -> dict[str, Keys]:
    """Return the shape of each kind of step, by the key that identifies the kind."""
    string, strings = WithContexts(names, _TEXT), WithContexts(names, _TEXTS)
    basic: dict[str, Shape] = {"name": string, "id": _NAME, "continue-on-error": WithContexts(names, _BOOLEAN)}
    run_or_uses = basic | {"if": _step_condition(names), "env": strings}
    if not in_action:
        run_or_uses |= {"timeout-minutes": WithContexts(names, _NUMBER), "background": _BOOLEAN}
    script = {"run": string, "working-directory": string, "shell": string if in_action else _NAME}
    shapes = {
        "run": Keys(run_or_uses | script, ("run", "shell") if in_action else ("run",)),
        "uses": Keys(run_or_uses | {"uses": _NAME, "with": strings}, ("uses",)),
    }
    if not in_action:
        shapes["wait"] = Keys(basic | {"wait": _NAMES})
        shapes["wait-all"] = Keys(basic | {"wait-all": Either((_NULL, _BOOLEAN))})
        shapes["cancel"] = Keys(basic | {"cancel": _NAME})
    return shapes


def _steps(shapes: dict[str, Keys]) -> ListOf:
    def pick(step: Mapping) -> Keys:
        keys = fields(step)
        return shapes[next((key for key in keys if key in shapes), "uses" if "with" in keys else "run")]

    return ListOf(Variant(pick))


_JOB_STEPS = _step_shapes(_IN_STEP, in_action=False)
_JOB_STEPS["parallel"] = Keys({"parallel": _steps(_JOB_STEPS)})

_MATRIX_ENTRIES = ListOf(Keys(others=Anything()))
_ANY_JOB: dict[str, Shape] = {
    "name": WithContexts(_PER_LEG, _TEXT),
    "needs": _NAMES,
    "if": WithContexts(_AFTER_NEEDS | STATUS_FUNCTIONS, IfExpression()),
    "permissions": _PERMISSIONS,
    "cache-mode": _CACHE_MODE,
    "concurrency": WithContexts(_PER_LEG, _CONCURRENCY),
    "strategy": WithContexts(
        _AFTER_NEEDS,
        Keys(
            {
                "fail-fast": _BOOLEAN,
                "max-parallel": _NUMBER,
                "matrix": Keys({"include": _MATRIX_ENTRIES, "exclude": _MATRIX_ENTRIES}, others=ListOf(Anything())),
            }
        ),
    ),
}
_ENVIRONMENT = Keys(
    {"name": _TEXT, "url": WithContexts(_ON_RUNNER - {"secrets"}, _TEXT), "deployment": _BOOLEAN}, ("name",)
)
_SNAPSHOT = Keys({"image-name": _NAME, "version": _NAME, "if": WithContexts(_PER_LEG, _TEXT)}, ("image-name",))
_RUNNER_JOB = Keys(
    _ANY_JOB
    | {
        "runs-on": WithContexts(_PER_LEG, Either((_NAMES, Keys({"group": _NAME, "labels": _NAMES})))),
        "timeout-minutes": WithContexts(_PER_LEG, _NUMBER),
        "cancel-timeout-minutes": WithContexts(_PER_LEG, _NUMBER),
        "continue-on-error": WithContexts(_PER_LEG, _BOOLEAN),
        "container": WithContexts(_PER_LEG, _container()),
        "services": WithContexts(_PER_LEG, Keys(others=_container(entrypoint=_TEXT, command=_TEXT))),
        "env": WithContexts(_PER_LEG | {"secrets"}, _TEXTS),
        "environment": WithContexts(_PER_LEG, Either((_TEXT, _ENVIRONMENT))),
        "outputs": Keys(others=WithContexts(_ON_RUNNER, _TEXT)),
        "defaults": Keys({"run": WithContexts(_PER_LEG | {"env"}, _RUN_DEFAULTS)}),
        "snapshot": Either((_NAME, _SNAPSHOT)),
        "steps": _steps(_JOB_STEPS),
    },
    ("runs-on",),
)
_CALLING_JOB = Keys(
    _ANY_JOB
    | {
        "uses": _NAME,
        "with": Keys(others=WithContexts(_PER_LEG, _TEXT)),
        "secrets": Either((_one_of("inherit"), Keys(others=WithContexts(_PER_LEG | {"secrets"}, _TEXT)))),
    },
    ("uses",),
)


def _job_shape(job: Mapping) -> Keys:
    """Choose a job's shape by the first key that shows whether it calls a workflow or runs steps."""
    deciding_key = next((key for key in fields(job) if key in ("uses", "runs-on", "steps")), "")
    return _CALLING_JOB if deciding_key == "uses" else _RUNNER_JOB


_EVENT_NAME = Text(choices=EVENTS)
WORKFLOW = Keys(
    {
        "name": _TEXT,
        "description": _TEXT,
        "run-name": WithContexts(_AT_START, _TEXT),
        "on": Either((_EVENT_NAME, ListOf(_EVENT_NAME), Keys(EVENTS))),
        "permissions": _PERMISSIONS,
        "cache-mode": _CACHE_MODE,
        "env": WithContexts(_AT_START | {"secrets"}, _TEXTS),
        "defaults": Keys({"run": _RUN_DEFAULTS}),
        "concurrency": WithContexts(_AT_START, _CONCURRENCY),
        "jobs": Keys(others=Variant(_job_shape)),
    },
    ("on", "jobs"),
)

_FROM_INPUTS = frozenset({"inputs"})
_STAGES: dict[str, Shape] = {"using": _NAME, "pre-if": _NAME, "post-if": _NAME}
_USING = _one_of("composite docker node12 node16 node20 node24")
_NODE_RUNS = Keys(_STAGES | {"using": _USING, "main": _NAME, "pre": _NAME, "post": _NAME}, ("using", "main"))
_RUNS = {
    "composite": Keys({"using": _NAME, "steps": _steps(_step_shapes(_IN_ACTION, in_action=True))}, ("using", "steps")),
    "docker": Keys(
        _STAGES
        | dict.fromkeys(("image", "entrypoint", "pre-entrypoint", "post-entrypoint"), _NAME)
        | {
            "args": ListOf(WithContexts(_FROM_INPUTS, _TEXT)),
            "env": Keys(others=WithContexts(_FROM_INPUTS, _TEXT)),
        },
        ("using", "image"),
    ),
}
STAGE_CONDITION = WithContexts(_IN_STEP | STATUS_FUNCTIONS, IfExpression())
"""The shape of `pre-if` and `post-if`, which matters only if the action has that stage."""


def _runs_shape(node: Mapping) -> Keys:
    """Choose the shape of an action's `runs`. If `using` is mistyped, the other keys show what was meant."""
    keys = fields(node)
    using = text(keys.get("using")).lower()
    if using in _RUNS:
        return _RUNS[using]
    if using.startswith("node") or not keys.keys() & {"steps", "image"}:
        return _NODE_RUNS
    meant = _RUNS["composite" if "steps" in keys else "docker"]
    return Keys(meant.known | {"using": _USING}, meant.required)


# GitHub's runner accepts unknown keys at an action's top level and in its inputs, but no expression under them.
_INPUT_DEFAULT = WithContexts(_IN_ACTION - {"steps", "inputs", "env"}, _TEXT)
_ACTION_INPUT = Keys({"default": _INPUT_DEFAULT, "deprecationMessage": Typed("text", (str,))}, others=Anything())
_ACTION_OUTPUT = Keys({"description": _TEXT, "value": WithContexts(_IN_ACTION - {"hashFiles"}, _TEXT)})
ACTION = Keys(
    {
        "name": _TEXT,
        "description": _TEXT,
        "inputs": Keys(others=_ACTION_INPUT),
        "outputs": Keys(others=_ACTION_OUTPUT),
        "runs": Variant(_runs_shape),
    },
    ("runs",),
    others=Anything(),
)
