"""Describes the App that Stoker needs, in the form of GitHub's manifests. No I/O."""

import re
from collections.abc import Iterable

from msgspec import Struct

from stoker.errors import StokerError, suggest
from stoker.github.access import SERVICE_PERMISSIONS
from stoker.github.app import Permissions

_SERVICE_EVENTS = ("check_run", "check_suite", "pull_request", "push")
_EVENTS_BY_PERMISSION = {
    "actions": "workflow_run",
    "administration": "branch_protection_rule",
    "checks": "check_run check_suite",
    "contents": "create delete fork gollum push release repository_dispatch workflow_dispatch",
    "deployments": "deployment deployment_status",
    "discussions": "discussion discussion_comment",
    "issues": "issue_comment issues milestone",
    "merge_queues": "merge_group",
    "metadata": "label public watch",
    "packages": "registry_package",
    "pages": "page_build",
    "pull_requests": "pull_request pull_request_review pull_request_review_comment",
    "statuses": "status",
}
"""The events that can start a workflow, by the permission to read without which an App cannot subscribe to them."""
EVENT_PERMISSIONS = {event: name for name, events in _EVENTS_BY_PERMISSION.items() for event in events.split()}
PERMISSIONS = (
    *_EVENTS_BY_PERMISSION,
    *("artifact_metadata", "attestations", "code_quality", "repository_projects", "security_events"),
    "vulnerability_alerts",
)
_MAX_NAME_LENGTH = 34


class Manifest(Struct, kw_only=True, omit_defaults=True):
    """The settings of a new App. The fields have GitHub's names."""

    name: str
    url: str
    """Its home page."""
    description: str
    public: bool
    default_permissions: dict[str, str]
    default_events: list[str] = []
    hook_attributes: dict[str, str | bool] = {}
    redirect_url: str = ""


def _permissions(needed: Permissions, added: Iterable[str], events: Iterable[str] = ()) -> dict[str, str]:
    """Return the needed permissions, with those that the events need and those given as `NAME=LEVEL`."""
    wanted = [(name.replace("-", "_"), level) for name, level in needed.items()]
    wanted += [(EVENT_PERMISSIONS[event], "read") for event in events]
    for text in added:
        name, _, level = text.replace("-", "_").partition("=")
        if name not in PERMISSIONS:
            raise StokerError(f"--permission: unknown permission '{name}'", suggest(name, PERMISSIONS))
        if level not in ("read", "write"):
            raise StokerError(f"--permission cannot be '{text}'", f"write {name}=read or {name}=write")
        wanted.append((name, level))
    if any(name in PERMISSIONS for name, _ in wanted):  # any permission on repositories needs it
        wanted.append(("metadata", "read"))
    return dict(sorted(wanted))  # "write" sorts after "read", and so wins


def _private_app(name: str, url: str, description: str, permissions: dict[str, str]) -> Manifest:
    if not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise StokerError(f"an App's name must have 1 to {_MAX_NAME_LENGTH} characters", "give another with --name")
    return Manifest(name=name, url=url, description=description, public=False, default_permissions=permissions)


def build_runner_manifest(name: str, home_page: str, needed: Permissions, added: Iterable[str]) -> Manifest:
    """Return the manifest of an App for scale sets, which has no webhook."""
    return _private_app(name, home_page, "Starts runners on GPUs with Stoker.", _permissions(needed, added))


def build_manifest(
    name: str, home_page: str, service_url: str, permissions: Iterable[str], events: Iterable[str]
) -> Manifest:
    """Return a private App's manifest. Without a `service_url`, it has no webhook, and so no events."""
    added = {"pull_request" if event == "pull_request_target" else event for event in events}
    for event in added - EVENT_PERMISSIONS.keys():
        raise StokerError(f"--event: an App cannot subscribe to '{event}'", suggest(event, EVENT_PERMISSIONS))
    if added and not service_url:
        raise StokerError("--event needs a webhook, and the service has no address", "give its address with --url")
    description = "Runs GPU workflows with Stoker, and reports their jobs as checks."
    granted = _permissions(SERVICE_PERMISSIONS, permissions, added)
    manifest = _private_app(name, service_url or home_page, description, granted)
    if service_url:
        manifest.hook_attributes = {"url": f"{service_url.rstrip('/')}/webhooks/github", "active": True}
        manifest.default_events = sorted({*_SERVICE_EVENTS, *added})
    return manifest


def default_name(owner: str) -> str:
    """Suggest a name, which must be unique on GitHub, and which the user can change on its page."""
    return f"Stoker for {owner}"[:_MAX_NAME_LENGTH] if owner else "Stoker"


def form_address(server_url: str, organisation: str) -> str:
    """Return where a browser posts the manifest, for an App of that organisation or else of the user."""
    if organisation and not re.fullmatch(r"\w[\w-]{0,99}", organisation, re.ASCII):
        raise StokerError(
            f"--org: '{organisation[:100]}' is not an organisation's name", "give it as in its address on GitHub"
        )
    owner = f"/organizations/{organisation}" if organisation else ""
    return f"{server_url}{owner}/settings/apps/new"
