"""`stoker secret`: manages the secrets of the server's jobs."""

import re
import sys
from typing import Any

import click

from stoker.cli.options import combine_options, repeatable_option
from stoker.cli.terminal import output
from stoker.config import files
from stoker.errors import StokerError, suggest
from stoker.project.location import WORKFLOWS, find_project
from stoker.store.history.documents import pick_fields
from stoker.store.service.secrets import MAX_SECRET_BYTES, SecretRecord, Secrets, SecretScope, check_secret_name
from stoker.store.store import Store
from stoker.wording import format_local_time, one_line
from stoker.workflow.patterns import PatternError, compile_pattern

_MAX_ENVIRONMENT_LENGTH = 255

_scope_options = combine_options(
    click.argument("name"),
    click.option("--repo", metavar="OWNER/NAME", help="The secret's repository. [default: this checkout's]"),
    click.option("--environment", metavar="NAME", help="Only for jobs with this 'environment:'."),
    click.option("--workflow", metavar="FILE", help="Only for runs of this workflow, such as nightly.yml."),
    output.json_option,
)


def _parse_repository(named: str) -> str:
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", named, re.ASCII):
        raise StokerError(f"'{named[:100]}' is not a repository's name", 'write it as in [repos."OWNER/NAME"]')
    return named.lower()


def _parse_scope(repo: str | None, environment: str | None, workflow: str | None) -> SecretScope:
    if repo is None and not (repo := find_project().tree.repository):
        raise StokerError("this folder does not say which repository is meant", "give --repo OWNER/NAME")
    if environment is not None and workflow is not None:
        raise StokerError("--environment and --workflow cannot be combined", "remove one of them")
    if environment is not None and not 0 < len(environment.strip()) <= _MAX_ENVIRONMENT_LENGTH:
        raise StokerError(f"--environment takes a name of 1 to {_MAX_ENVIRONMENT_LENGTH} characters")
    file = (workflow or "").removeprefix(f"{WORKFLOWS}/")
    if workflow is not None and not re.fullmatch(r"[^/]+\.ya?ml", file):
        raise StokerError(f"'{workflow}' is not a workflow's file", f"give its name in {WORKFLOWS}, such as ci.yml")
    return SecretScope(_parse_repository(repo), (environment or "").strip().lower(), file)


def _read_value(name: str) -> str:
    if sys.stdin.isatty():
        data = click.prompt(f"Value of {name}", hide_input=True, err=True).encode(errors="surrogateescape")
    else:  # strip the newline that `echo` adds
        data = re.sub(rb"\r?\n\Z", b"", sys.stdin.buffer.read(MAX_SECRET_BYTES + 3))
    if len(data) > MAX_SECRET_BYTES:
        raise StokerError(f"the value is larger than {MAX_SECRET_BYTES >> 10} KiB", "store a key to it instead")
    if not data.strip():
        raise StokerError("the value is empty", "type it at the prompt, or send it to standard input")
    value = data.decode(errors="replace")
    if "\0" in value or value.encode() != data:
        raise StokerError("the value is not UTF-8 text", "encode it with base64")
    return value


def _document(record: SecretRecord) -> dict[str, Any]:
    scope = {"environment": record.environment or None, "workflow": record.workflow or None}
    return pick_fields(record, "name repository branches tags updated_at") | scope


def _describe_refs(record: SecretRecord) -> str:
    refs = [*(f"branch {pattern}" for pattern in record.branches), *(f"tag {pattern}" for pattern in record.tags)]
    return one_line(", ".join(refs)) or "any ref"


@click.group()
def secret() -> None:
    """Manage secrets for the jobs of `stoker serve`.

    They are encrypted with a key that is kept outside the store. No command shows a value.
    """


@secret.command("set", context_settings={"allow_extra_args": True})
@_scope_options
@repeatable_option("--branch", "branches", "PATTERN", "Only for runs on these branches.")
@repeatable_option("--tag", "tags", "PATTERN", "Only for runs on these tags.")
def set_secret(
    name: str,
    repo: str | None,
    environment: str | None,
    workflow: str | None,
    branches: tuple[str, ...],
    tags: tuple[str, ...],
    as_json: bool,
) -> None:
    """Store a secret. Its value comes from a prompt, or from standard input.

    With --workflow, the name GITHUB_TOKEN replaces the token that the workflow's jobs get.
    """
    if click.get_current_context().args:
        hint = "leave it out and type it at the prompt, or send it to standard input"
        raise StokerError("a value is never an argument, which other users and the shell's history would see", hint)
    scope = _parse_scope(repo, environment, workflow)
    check_secret_name(name.upper() if name.isascii() else name, scope)
    for pattern in (*branches, *tags):
        try:
            compile_pattern(pattern.removeprefix("!"))
        except PatternError as error:
            raise StokerError(
                f"'{pattern}' is not a pattern: {error}", "write it as under 'on.push.branches'"
            ) from None
    with Store(files.home()) as store:
        secrets = Secrets(store.database, store.home)
        secrets.check_key()
        value = _read_value(name.upper())
        if made := secrets.create_first_key():
            output.note(f"made the key {made}; keep a copy, since no backup of the store holds it")
        record = secrets.put(scope, name.upper(), value, branches, tags)
    output.echo(one_line(f"Stored {record.name} for {scope}, on {_describe_refs(record)}"), to_stderr=as_json)
    if as_json:
        output.print_json({"secret": _document(record)})


@secret.command("list")
@click.option("--repo", metavar="OWNER/NAME", help="Only this repository's.")
@output.json_option
def list_secrets(repo: str | None, as_json: bool) -> None:
    """Show the names of the stored secrets, and who gets them."""
    with Store(files.home()) as store:
        records = Secrets(store.database, store.home).all(None if repo is None else _parse_repository(repo))
    if as_json:
        output.print_json({"secrets": list(map(_document, records))})
        return
    rows = [["NAME", "FOR", "ON", "UPDATED"]]
    for record in records:
        updated = format_local_time(record.updated_at)
        rows.append([record.name, one_line(str(record.scope)), _describe_refs(record), updated])
    output.echo(output.table(rows) if records else "No secret is stored.")


@secret.command()
@_scope_options
def remove(name: str, repo: str | None, environment: str | None, workflow: str | None, as_json: bool) -> None:
    """Remove a secret. A job that has started keeps its copy."""
    scope = _parse_scope(repo, environment, workflow)
    with Store(files.home()) as store:
        secrets = Secrets(store.database, store.home)
        stored = secrets.in_scope(scope)
        if not (record := stored.get(name.upper())):
            raise StokerError(f"{scope} has no secret '{name}'", suggest(name, stored) or "see 'stoker secret list'")
        secrets.remove(record)
    output.echo(one_line(f"Removed {record.name} from {scope}"), to_stderr=as_json)
    if as_json:
        output.print_json({"removed": _document(record)})
