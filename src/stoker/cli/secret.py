"""`stoker secret`."""

import re
import sys
import time
from typing import Any

import click

from stoker.cli import output
from stoker.cli.options import all_of, many
from stoker.config import files
from stoker.errors import StokerError, suggest
from stoker.project.location import WORKFLOWS, locate
from stoker.store.history.documents import picked
from stoker.store.service.secrets import MAX_SIZE, Scope, SecretRecord, Secrets, check_name
from stoker.store.store import Store
from stoker.workflow.patterns import PatternError, compile_pattern

_LONGEST_ENVIRONMENT = 255

_scope_options = all_of(
    click.argument("name"),
    click.option("--repo", metavar="OWNER/NAME", help="Whose secret. [default: this checkout's]"),
    click.option("--environment", metavar="NAME", help="Only for jobs with this 'environment:'."),
    click.option("--workflow", metavar="FILE", help="Only for runs of this workflow, such as nightly.yml."),
    output.json_option,
)


def _repository(named: str) -> str:
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", named, re.ASCII):
        raise StokerError(f"'{named[:100]}' is not a repository's name", 'write it as in [repos."OWNER/NAME"]')
    return named.lower()


def _scope(repo: str | None, environment: str | None, workflow: str | None) -> Scope:
    if repo is None and not (repo := locate().tree.repository):
        raise StokerError("this folder does not say which repository is meant", "give --repo OWNER/NAME")
    if environment is not None and workflow is not None:
        raise StokerError("--environment and --workflow cannot be combined", "drop one")
    if environment is not None and not 0 < len(environment.strip()) <= _LONGEST_ENVIRONMENT:
        raise StokerError(f"--environment takes a name of 1 to {_LONGEST_ENVIRONMENT} characters")
    file = (workflow or "").removeprefix(f"{WORKFLOWS}/")
    if workflow is not None and not re.fullmatch(r"[^/]+\.ya?ml", file):
        raise StokerError(f"'{workflow}' is not a workflow's file", f"give its name in {WORKFLOWS}, such as ci.yml")
    return Scope(_repository(repo), (environment or "").strip().lower(), file)


def _read_value(name: str) -> str:
    if sys.stdin.isatty():
        data = click.prompt(f"Value of {name}", hide_input=True, err=True).encode(errors="surrogateescape")
    else:  # the line's end that `echo` adds is no part of it
        data = re.sub(rb"\r?\n\Z", b"", sys.stdin.buffer.read(MAX_SIZE + 3))
    if len(data) > MAX_SIZE:
        raise StokerError(f"the value is larger than {MAX_SIZE >> 10} KiB", "store a key to it instead")
    if not data.strip():
        raise StokerError("the value is empty", "type it at the prompt, or send it to standard input")
    if "\0" in (value := data.decode(errors="replace")) or value.encode() != data:
        raise StokerError("the value is not UTF-8 text", "encode it with base64")
    return value


def _document(record: SecretRecord) -> dict[str, Any]:
    scope = {"environment": record.environment or None, "workflow": record.workflow or None}
    return picked(record, "name repository branches tags updated_at") | scope


def _refs(record: SecretRecord) -> str:
    refs = [*(f"branch {one}" for one in record.branches), *(f"tag {one}" for one in record.tags)]
    return output.one_line(", ".join(refs)) or "any ref"


@click.group()
def secret() -> None:
    """Keep secrets for the jobs of `stoker serve`.

    They are encrypted with a key that lies outside the store. No command shows a value.
    """


@secret.command("set", context_settings={"allow_extra_args": True})
@_scope_options
@many("--branch", "branches", "PATTERN", "Only for runs on these branches.")
@many("--tag", "tags", "PATTERN", "Only for runs on these tags.")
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
    scope = _scope(repo, environment, workflow)
    check_name(name.upper() if name.isascii() else name, scope)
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
        if made := secrets.new_key():
            output.note(f"made the key {made}; keep a copy, since no backup of the store holds it")
        record = secrets.put(scope, name.upper(), value, branches, tags)
    output.say(output.one_line(f"Stored {record.name} for {scope}, on {_refs(record)}"), aside=as_json)
    if as_json:
        output.document({"secret": _document(record)})


@secret.command("list")
@click.option("--repo", metavar="OWNER/NAME", help="Only this repository's.")
@output.json_option
def list_secrets(repo: str | None, as_json: bool) -> None:
    """Show the names of the stored secrets, and who gets them."""
    with Store(files.home()) as store:
        records = Secrets(store.database, store.home).all(None if repo is None else _repository(repo))
    if as_json:
        output.document({"secrets": list(map(_document, records))})
        return
    rows = [["NAME", "FOR", "ON", "UPDATED"]]
    for one in records:
        updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(one.updated_at))
        rows.append([one.name, output.one_line(str(one.scope)), _refs(one), updated])
    output.say(output.table(rows) if records else "No secret is stored.")


@secret.command()
@_scope_options
def remove(name: str, repo: str | None, environment: str | None, workflow: str | None, as_json: bool) -> None:
    """Forget a secret. A job that has started keeps its copy."""
    scope = _scope(repo, environment, workflow)
    with Store(files.home()) as store:
        secrets = Secrets(store.database, store.home)
        stored = secrets.in_scope(scope)
        if not (record := stored.get(name.upper())):
            raise StokerError(f"{scope} has no secret '{name}'", suggest(name, stored) or "see 'stoker secret list'")
        secrets.remove(record)
    output.say(output.one_line(f"Removed {record.name} from {scope}"), aside=as_json)
    if as_json:
        output.document({"removed": _document(record)})
