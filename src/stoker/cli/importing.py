"""`stoker import`."""

import gc
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from urllib.parse import quote

import click
import msgspec

from stoker.cli import output
from stoker.cli.lookup import current_project
from stoker.cli.output import one_line
from stoker.config.files import home
from stoker.errors import MachineError, StokerError
from stoker.git.worktree import repository_name
from stoker.github.actions import Actions
from stoker.github.artifacts import BARREN_AFTER, ArtifactChoice
from stoker.github.client import ENTERPRISE_HINT, PUBLIC_API, Client, RefusedError
from stoker.github.importer import Importer, Selection
from stoker.github.limits import Pause
from stoker.github.progress import Counts
from stoker.github.runners import Unknowable
from stoker.protocol.storage_rules import RETENTION_DAYS
from stoker.store.results.imports import Imports
from stoker.store.store import Store
from stoker.wording import plural

_MIB = click.IntRange(1)
_SHOWN_WARNINGS = 20
_SHOWN_GROUPS = 5


class _LimitError(Exception):
    pass


class _Display:
    """On a terminal, one line that is rewritten; elsewhere, a line now and then."""

    def __init__(self, waits: bool) -> None:
        self.warnings: list[str] = []
        self._waits = waits
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._next = 0.0

    def advanced(self, counts: Counts, expected: int) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + (0.1 if self._live else 10)
        text = f"Run {counts.runs.total} of {expected}: {plural(counts.jobs, 'new job')}"
        if counts.artifacts.read:
            text += f", {plural(counts.reports, 'report')} in {output.size(counts.artifacts.bytes)}"
        if self._live:
            self.clear(text[: shutil.get_terminal_size().columns - 1])
        else:
            output.say(text, aside=True)

    def clear(self, text: str = "") -> None:
        if self._live:
            output.write_all(sys.stderr, f"\r\x1b[K{text}".encode())

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        if len(self.warnings) <= _SHOWN_WARNINGS:
            self.clear()
            output.note(one_line(message), "warning")

    def wait(self, pause: Pause) -> None:
        until = time.strftime("%H:%M:%S", time.localtime(time.time() + pause.seconds))
        if pause.for_limit and not self._waits:
            raise _LimitError(f"{pause.reason}; the same command goes on from here after {until}")
        self.clear()
        if pause.for_limit:
            output.note(f"{pause.reason}; waiting until {until}. Ctrl-C keeps what has been read")
        else:
            output.note(f"{one_line(pause.reason)}; trying again in {output.duration(pause.seconds)}")
        time.sleep(pause.seconds)


def _token(api: str) -> str:
    names = ["GH_ENTERPRISE_TOKEN"] * (api.rstrip("/") != PUBLIC_API) + ["GH_TOKEN", "GITHUB_TOKEN"]
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _pattern(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    try:
        re.compile(value or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise click.BadParameter(f"it is not a regular expression: {error}") from None
    return value


def _explained(error: RefusedError, repository: str, workflow: str, client: Client) -> StokerError:
    if error.code == 401:
        return StokerError(error.message, "set GITHUB_TOKEN to a token that is valid there; GH_TOKEN goes before it")
    access = "that the token may read 'Actions' there" if client.has_token else "set GITHUB_TOKEN if it is private"
    if error.code == 404:
        if not client.api.host.startswith("api.") and client.api.path == "/":
            access += f"; {ENTERPRISE_HINT}"
        what = f"workflow file {workflow} in {repository}" if workflow else f"repository {repository}"
        return StokerError(f"{client.api} shows no {what}", f"check the name, and {access}")
    return StokerError(error.message, f"check {repository}, and {access}")


def _summary(repository: str, days: int, counts: Counts, complete: bool) -> Iterator[str]:
    runs, artifacts = counts.runs, counts.artifacts
    if complete and runs.known == runs.total:
        yield f"{repository} has no new result in the last {plural(days, 'day')}; --days looks further back."
        return
    jobs, reports = plural(counts.jobs, "job"), plural(counts.reports, "report")
    yield f"Imported {jobs} and {reports} from {plural(runs.imported, 'run')} of {repository}."
    remarks = (
        (runs.known, "run", "with nothing new"),
        (runs.unfinished, "run", "still going, left for the next import"),
        (runs.failed, "run", "that GitHub failed to give, left for the next import"),
        (artifacts.read, "artifact", f"downloaded, {output.size(artifacts.bytes)}"),
        (artifacts.job_unknown, "artifact", "stored with no job or machine; put the matrix values in artifacts' names"),
        (artifacts.expired, "artifact", "expired"),
        (artifacts.too_large, "artifact", "larger than --max-artifact"),
        (artifacts.passed_over, "artifact", f"left, since {BARREN_AFTER} of that name held no report; see --artifact"),
    )
    yield from (f"  {plural(count, noun)} {remark}" for count, noun, remark in remarks if count)


def _about_machines(machines: set[str], unknowable: list[Unknowable]) -> Iterator[str]:
    if machines:
        yield f"The history names {plural(len(machines), 'machine')}."
    if not unknowable:
        return
    yield f"The machine is unknowable for {plural(sum(group.jobs for group in unknowable), 'job')}:"
    for group in unknowable[:_SHOWN_GROUPS]:
        why = "GitHub's hosted runners" if group.reason == "hosted" else "one-shot runner names"
        labels = f"on {group.hardware}" if group.hardware else "on labels that never return"
        yield "  " + one_line(f"{plural(group.jobs, 'job')} {labels}: {why}, such as '{group.example}'")
    if more := unknowable[_SHOWN_GROUPS:]:
        yield f"  and {plural(sum(group.jobs for group in more), 'job')} on other labels"
    yield "They count towards verdicts on tests and commits, but not on machines."
    if any(group.reason == "one-shot" for group in unknowable):
        yield "If those names hold the host's, --machine REGEX picks it out."


@click.command("import")
@click.argument("repository", metavar="OWNER/REPO")
@click.option("--days", type=click.IntRange(1, 10_000), default=RETENTION_DAYS, metavar="N", show_default=True,
              help="How far back to read.")  # fmt: skip
@click.option("--workflow", default="", metavar="FILE", help="Only this workflow's runs, such as gpu.yml.")
@click.option("--branch", default="", metavar="NAME", help="Only this branch's runs.")
@click.option("--machine", "pattern", metavar="REGEX", callback=_pattern,
              help="The part of a runner's name that names its machine. It is remembered.")  # fmt: skip
@click.option("--artifact", "names", multiple=True, metavar="GLOB", help="Only these artifacts. Can be repeated.")
@click.option("--no-artifacts", is_flag=True, help="Only the jobs' results.")
@click.option("--max-artifact", type=_MIB, default=50, metavar="MIB", show_default=True, help="Leave larger artifacts.")
@click.option("--max-download", type=_MIB, default=2048, metavar="MIB", show_default=True,
              help="Leave artifacts for the next import after this much.")  # fmt: skip
@click.option("--no-wait", is_flag=True, help="Stop at a rate limit. The next import goes on from there.")
@click.option("--api-url", "api", envvar="GITHUB_API_URL", default=PUBLIC_API, metavar="URL", show_envvar=True,
              help="For GitHub Enterprise, such as https://HOST/api/v3.")  # fmt: skip
@output.json_option
def import_history(
    repository: str,
    days: int,
    workflow: str,
    branch: str,
    pattern: str | None,
    names: tuple[str, ...],
    no_artifacts: bool,
    max_artifact: int,
    max_download: int,
    no_wait: bool,
    api: str,
    as_json: bool,
) -> int:
    """Read a project's history on GitHub Actions, for blame, tests and bench.

    The token is taken from GH_TOKEN or GITHUB_TOKEN. Run it again to go on after an interruption, or to add what is
    new.
    """
    gc.enable()
    repository = repository_name(repository) or repository
    project, workflow = repository.lower(), workflow.rpartition("/")[2]
    display = _Display(waits=not no_wait)
    with Client(api, _token(api), display.wait) as client, Store(home()) as store:
        actions = Actions(client, repository)
        choice = None
        if not client.has_token:
            output.note("with no GITHUB_TOKEN, GitHub gives no artifacts, and github.com about 60 runs an hour")
        elif not no_artifacts:
            choice = ArtifactChoice(names, max_artifact << 20, max_download << 20)
        if pattern is not None:
            Imports(store.database, project).set_machine_pattern(pattern)
        selection = Selection(time.time() - days * 86_400, quote(workflow, safe=""), branch, choice)
        importer, status = Importer(actions, store, project, selection, display), 0
        try:
            importer.read()
        except _LimitError as stop:
            display.warn(str(stop))
        except KeyboardInterrupt:
            status = 130
        except RefusedError as error:
            raise _explained(error, repository, workflow, client) from None
        except MachineError as error:
            raise MachineError(error.message, "what has been read is kept; the same command goes on later") from None
        finally:
            display.clear()
            machines, unknowable = importer.name_machines()
    if as_json:
        about = {"project": project, "complete": importer.complete, "requests": client.requests}
        found = {"machines": sorted(machines), "unknowable": unknowable, "warnings": display.warnings}
        output.document(about | msgspec.structs.asdict(importer.counts) | found)
    else:
        lines = [
            *_summary(repository, days, importer.counts, importer.complete),
            *_about_machines(machines, unknowable),
        ]
        if (unshown := len(display.warnings) - _SHOWN_WARNINGS) > 0:
            lines.append(f"{plural(unshown, 'more warning')}; --json lists all.")
        if not importer.complete:
            lines.append("There is more to read: run the same command again.")
        if machines or unknowable:
            lines.append(f"Next: stoker blame{'' if current_project() == project else f' --project {project}'}")
        output.say("\n".join(lines))
    return status or (3 if importer.counts.runs.failed else 0)
