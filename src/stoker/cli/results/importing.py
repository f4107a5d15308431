"""`stoker import`: its options, its progress display and its summary."""

import asyncio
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

from stoker.cli.runs.arguments import current_project
from stoker.cli.terminal import output
from stoker.config.files import home
from stoker.errors import MachineError, StokerError
from stoker.git.worktree import repository_name
from stoker.github.client import ENTERPRISE_HINT, PUBLIC_API
from stoker.github.errors import GitHubRefusedError
from stoker.github.importing.actions import ActionsApi
from stoker.github.importing.artifacts import SKIP_AFTER_EMPTY, ArtifactFilter
from stoker.github.importing.importer import HistoryImporter, ImportFilter
from stoker.github.importing.progress import ImportCounts
from stoker.github.importing.runners import UnknownMachineGroup
from stoker.github.importing.session import ImportSession
from stoker.github.rate_limits import Pause
from stoker.protocol.storage_rules import RETENTION_DAYS
from stoker.store.results.imports import ImportProgress
from stoker.store.store import Store
from stoker.wording import format_duration, format_size, one_line, plural

_MIB = click.IntRange(1)
_SHOWN_WARNINGS = 20
_SHOWN_GROUPS = 5


class _StoppedAtRateLimitError(Exception):
    """A rate limit was reached, and --no-wait forbids waiting for it."""


class _TerminalDisplay:
    """Shows progress: on a terminal as one line that is rewritten, elsewhere as a new line now and then."""

    def __init__(self, may_wait: bool) -> None:
        self.warnings: list[str] = []
        self._may_wait = may_wait
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._next_update = 0.0

    def update(self, counts: ImportCounts, expected_runs: int) -> None:
        if time.monotonic() < self._next_update:
            return
        self._next_update = time.monotonic() + (0.1 if self._is_terminal else 10)
        text = f"Run {counts.runs.total} of {expected_runs}: {plural(counts.jobs, 'new job')}"
        if counts.artifacts.read:
            text += f", {plural(counts.reports, 'report')} in {format_size(counts.artifacts.bytes)}"
        if self._is_terminal:
            self.clear(text[: shutil.get_terminal_size().columns - 1])
        else:
            output.echo(text, to_stderr=True)

    def clear(self, text: str = "") -> None:
        if self._is_terminal:
            output.write_all(sys.stderr, f"\r\x1b[K{text}".encode())

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        if len(self.warnings) <= _SHOWN_WARNINGS:
            self.clear()
            output.note(one_line(message), "warning")

    async def wait(self, pause: Pause) -> None:
        until = time.strftime("%H:%M:%S", time.localtime(time.time() + pause.seconds))
        if pause.is_rate_limit and not self._may_wait:
            raise _StoppedAtRateLimitError(f"{pause.reason}; the same command goes on from here after {until}")
        self.clear()
        if pause.is_rate_limit:
            output.note(f"{pause.reason}; waiting until {until}. Ctrl-C keeps what has been read")
        else:
            output.note(f"{one_line(pause.reason)}; trying again in {format_duration(pause.seconds)}")
        await asyncio.sleep(pause.seconds)


def _token_from_environment(api: str) -> str:
    names = ["GH_TOKEN", "GITHUB_TOKEN"]
    if api.rstrip("/") != PUBLIC_API:
        names.insert(0, "GH_ENTERPRISE_TOKEN")
    for name in names:
        if token := os.environ.get(name, "").strip():
            return token
    return ""


def _check_pattern(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    try:
        re.compile(value or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise click.BadParameter(f"it is not a regular expression: {error}") from None
    return value


def _explain_refusal(error: GitHubRefusedError, repository: str, workflow: str, session: ImportSession) -> StokerError:
    if error.code == 401:
        return StokerError(error.message, "set GITHUB_TOKEN to a token that is valid there; GH_TOKEN goes before it")
    access = "that the token may read 'Actions' there" if session.has_token else "set GITHUB_TOKEN if it is private"
    if error.code == 404:
        if not session.api.host.startswith("api.") and session.api.path == "/":
            access += f"; {ENTERPRISE_HINT}"
        what = f"workflow file {workflow} in {repository}" if workflow else f"repository {repository}"
        return StokerError(f"{session.api} shows no {what}", f"check the name, and {access}")
    return StokerError(error.message, f"check {repository}, and {access}")


def _summary_lines(repository: str, days: int, counts: ImportCounts, complete: bool) -> Iterator[str]:
    runs, artifacts = counts.runs, counts.artifacts
    if complete and runs.known == runs.total:
        yield f"{repository} has no new result in the last {plural(days, 'day')}; --days looks further back."
        return
    jobs, reports = plural(counts.jobs, "job"), plural(counts.reports, "report")
    yield f"Imported {jobs} and {reports} from {plural(runs.imported, 'run')} of {repository}."
    remarks = (
        (runs.known, "run", "with nothing new"),
        (runs.unfinished, "run", "still in progress, left for the next import"),
        (runs.failed, "run", "that GitHub failed to return, left for the next import"),
        (artifacts.read, "artifact", f"downloaded, {format_size(artifacts.bytes)}"),
        (artifacts.job_unknown, "artifact", "stored with no job or machine; put the matrix values in artifacts' names"),
        (artifacts.expired, "artifact", "expired"),
        (artifacts.too_large, "artifact", "larger than --max-artifact"),
        (artifacts.passed_over, "artifact", f"skipped: {SKIP_AFTER_EMPTY} of that name held no report; see --artifact"),
    )
    yield from (f"  {plural(count, noun)} {remark}" for count, noun, remark in remarks if count)


def _machine_lines(machines: set[str], unknown: list[UnknownMachineGroup]) -> Iterator[str]:
    if machines:
        yield f"The history names {plural(len(machines), 'machine')}."
    if not unknown:
        return
    yield f"The machine is unknowable for {plural(sum(group.jobs for group in unknown), 'job')}:"
    for group in unknown[:_SHOWN_GROUPS]:
        why = "GitHub's hosted runners" if group.reason == "hosted" else "one-shot runner names"
        labels = f"on {group.hardware}" if group.hardware else "on labels used only once"
        yield "  " + one_line(f"{plural(group.jobs, 'job')} {labels}: {why}, such as '{group.example}'")
    if more := unknown[_SHOWN_GROUPS:]:
        yield f"  and {plural(sum(group.jobs for group in more), 'job')} on other labels"
    yield "They count towards verdicts on tests and commits, but not on machines."
    if any(group.reason == "one-shot" for group in unknown):
        yield "If those names contain the host's name, --machine REGEX extracts it."


@click.command("import")
@click.argument("repository", metavar="OWNER/REPO")
@click.option("--days", type=click.IntRange(1, 10_000), default=RETENTION_DAYS, metavar="N", show_default=True,
              help="How far back to read.")  # fmt: skip
@click.option("--workflow", default="", metavar="FILE", help="Only this workflow's runs, such as gpu.yml.")
@click.option("--branch", default="", metavar="NAME", help="Only this branch's runs.")
@click.option("--machine", "pattern", metavar="REGEX", callback=_check_pattern,
              help="The part of a runner's name that names its machine. It is remembered.")  # fmt: skip
@click.option("--artifact", "names", multiple=True, metavar="GLOB", help="Only these artifacts. Can be repeated.")
@click.option("--no-artifacts", is_flag=True, help="Only the jobs' results.")
@click.option("--max-artifact", type=_MIB, default=50, metavar="MIB", show_default=True, help="Leave larger artifacts.")
@click.option("--max-download", type=_MIB, default=2048, metavar="MIB", show_default=True,
              help="Leave artifacts for the next import after this much.")  # fmt: skip
@click.option("--no-wait", is_flag=True, help="Stop at a rate limit. The next import goes on from there.")
@click.option("--api-url", envvar="GITHUB_API_URL", default=PUBLIC_API, metavar="URL", show_envvar=True,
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
    api_url: str,
    as_json: bool,
) -> int:
    """Read a project's history on GitHub Actions, for blame, tests and bench.

    The token is taken from GH_TOKEN or GITHUB_TOKEN. Run it again to go on after an interruption, or to add what is
    new.
    """
    gc.enable()
    repository = repository_name(repository) or repository
    project, workflow = repository.lower(), workflow.rpartition("/")[2]
    display = _TerminalDisplay(may_wait=not no_wait)
    with ImportSession(api_url, _token_from_environment(api_url), display.wait) as session, Store(home()) as store:
        api = ActionsApi(session, repository)
        artifact_filter = None
        if not session.has_token:
            output.note("with no GITHUB_TOKEN, GitHub gives no artifacts, and github.com about 60 runs an hour")
        elif not no_artifacts:
            artifact_filter = ArtifactFilter(names, max_artifact << 20, max_download << 20)
        if pattern is not None:
            ImportProgress(store.database, project).set_machine_pattern(pattern)
        import_filter = ImportFilter(time.time() - days * 86_400, quote(workflow, safe=""), branch, artifact_filter)
        importer = HistoryImporter(api, store, project, import_filter, display)
        status = 0
        try:
            importer.import_runs()
        except _StoppedAtRateLimitError as stop:
            display.warn(str(stop))
        except KeyboardInterrupt:
            status = 130
        except GitHubRefusedError as error:
            raise _explain_refusal(error, repository, workflow, session) from None
        except MachineError as error:
            raise MachineError(error.message, "what has been read is kept; the same command goes on later") from None
        finally:
            display.clear()
            machines, unknown = importer.update_machines()
    if as_json:
        about = {"project": project, "complete": importer.complete, "requests": session.requests}
        found = {"machines": sorted(machines), "unknowable": unknown, "warnings": display.warnings}
        output.print_json(about | msgspec.structs.asdict(importer.counts) | found)
    else:
        lines = [
            *_summary_lines(repository, days, importer.counts, importer.complete),
            *_machine_lines(machines, unknown),
        ]
        if (unshown := len(display.warnings) - _SHOWN_WARNINGS) > 0:
            lines.append(f"{plural(unshown, 'more warning')}; --json lists all.")
        if not importer.complete:
            lines.append("There is more to read: run the same command again.")
        if machines or unknown:
            project_option = "" if current_project() == project else f" --project {project}"
            lines.append(f"Next: stoker blame{project_option}")
        output.echo("\n".join(lines))
    return status or (3 if importer.counts.runs.failed else 0)
