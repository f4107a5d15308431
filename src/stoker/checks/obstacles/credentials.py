"""Finds what only GitHub can give a job: an OIDC token, and the secrets and rules of an environment."""

from collections.abc import Iterator

from msgspec import Struct

from stoker.checks.analysis.symbolic import Contexts, evaluate_node_partially, known_text
from stoker.checks.obstacles.activities import UNKNOWN, Activity, Called, Used
from stoker.checks.obstacles.model import Obstacle, Place
from stoker.workflow.nodes import fields
from stoker.workflow.plan import LegSource
from stoker.workflow.secret_usage import find_secret_names


class _TokenUse(Struct, frozen=True):
    """When an action asks for an OIDC token."""

    given: str = ""
    """Only if this input is set."""
    unless: tuple[str, ...] = ()
    """Not if one of these is."""
    has_fallback: bool = False
    """Without a token, it tries credentials that the machine may have."""


_ACTIONS = {
    "actions/attest": _TokenUse(),
    "actions/attest-build-provenance": _TokenUse(),
    "actions/attest-sbom": _TokenUse(),
    "actions/deploy-pages": _TokenUse(),
    "anthropics/claude-code-action": _TokenUse(unless=("github_token",)),
    "aws-actions/configure-aws-credentials": _TokenUse(
        "role-to-assume", ("aws-access-key-id", "web-identity-token-file", "role-chaining"), has_fallback=True
    ),
    "azure/login": _TokenUse("client-id", ("creds", "auth-type")),
    "codecov/codecov-action": _TokenUse("use_oidc"),
    "google-github-actions/auth": _TokenUse("workload_identity_provider"),
    "pypa/gh-action-pypi-publish": _TokenUse(unless=("password",)),
    "rust-lang/crates-io-auth-action": _TokenUse(),
    "sigstore/gh-action-sigstore-python": _TokenUse(unless=("identity-token",)),
}
_NO_TOKEN = "an OIDC token, which only GitHub can issue"
_LEAVE_OUT = "leave the step out with --skip-step, or run this job on GitHub"


def _check_action(used: Used) -> Iterator[Obstacle]:
    name, use = used.action.name, _ACTIONS[used.action.name]
    inputs = {key: value for key, value in used.inputs.items() if value != "false"}
    if (not use.given or use.given in inputs) and inputs.keys().isdisjoint(use.unless):
        is_sure = not use.has_fallback and inputs.get(use.given) != UNKNOWN
        hint = f"give it '{use.unless[0]}' from a secret, {_LEAVE_OUT}" if use.unless else _LEAVE_OUT
        yield used.place.obstacle("oidc", used.certainty(is_sure), name, f"{name} asks for {_NO_TOKEN}", hint)


def _check_requests(activities: list[Activity]) -> Iterator[Obstacle]:
    for activity in activities:
        if not isinstance(activity, Called | Used) or activity.circumstances.handled:
            continue
        if isinstance(activity, Called):
            asks = activity.call.name == "curl" and "ACTIONS_ID_TOKEN_REQUEST_URL" in activity.call.command.text
        else:
            asks = "getIDToken(" in activity.inputs.get("script", "")
            if activity.action.name in _ACTIONS:
                yield from _check_action(activity)
        if asks:
            yield activity.place.obstacle("oidc", "likely", "script", f"the script asks for {_NO_TOKEN}", _LEAVE_OUT)


def check_tokens(source: LegSource, activities: list[Activity]) -> list[Obstacle]:
    """`id-token: write` alone gets a note. Many jobs have it and never ask for a token."""
    found = list(_check_requests(activities))
    workflow, job = source.workflow, source.job
    permissions = workflow.permissions if job.permissions is None else job.permissions
    if found or not permissions or permissions.get("id-token") != "write":
        return found
    message = f"it has 'id-token: write', and stops if a step asks for {_NO_TOKEN}"
    return [Place(workflow.file, workflow.source, job.at).obstacle("oidc", "note", "id-token", message, _LEAVE_OUT)]


def check_environment(source: LegSource, contexts: Contexts, secrets: frozenset[str]) -> Iterator[Obstacle]:
    if (node := source.job.environment) is None:
        return
    if not (name := known_text(evaluate_node_partially(fields(node).get("name", node), contexts), "...").strip()):
        return
    place = Place(source.workflow.file, source.workflow.source, node.at)
    if unset := sorted(find_secret_names((source.job,)) - secrets - {"GITHUB_TOKEN", "*"}):
        message = f"the secrets of its environment '{name}' stay on GitHub, and these are unset: {', '.join(unset)}"
        yield place.obstacle("environment", "likely", name, message, "pass them with --secret")
    else:
        message = f"GitHub's rules for its environment '{name}' do not apply here: 'stoker run' starts it unasked"
        hint = "'stoker serve' holds it for approval, unless stoker.toml says which refs may use the environment"
        yield place.obstacle("environment", "note", name, message, hint)
