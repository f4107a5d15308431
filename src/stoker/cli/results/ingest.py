"""`stoker ingest`: stores the reports of jobs that ran on another CI system."""

import hashlib
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import msgspec

from stoker.cli.terminal import output
from stoker.config.files import home
from stoker.errors import StokerError
from stoker.git.command import Git
from stoker.project.location import Project, find_project
from stoker.reports import detection, readers
from stoker.reports.builder import Mask
from stoker.reports.duplicates import remove_duplicates
from stoker.results.model import BetterDirection, JobObservation, ParsedReport
from stoker.store.results.moves import MoveFinder, RunSoFar
from stoker.store.store import Store
from stoker.wording import one_line, plural

_CI_VARIABLES = {
    "commit": ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "GIT_COMMIT"),
    "branch": ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME", "BUILDKITE_BRANCH", "BRANCH_NAME"),
    "machine": ("RUNNER_NAME", "CI_RUNNER_DESCRIPTION", "BUILDKITE_AGENT_NAME", "NODE_NAME"),
    "job": ("GITHUB_JOB", "CI_JOB_NAME", "BUILDKITE_LABEL", "JOB_NAME"),
    "run": ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_NUMBER", "BUILD_NUMBER"),
    "try": ("GITHUB_RUN_ATTEMPT", "CI_JOB_ID", "BUILDKITE_JOB_ID"),
}
"""For each field of a job, the variables that hold it on GitHub Actions, GitLab, Buildkite and Jenkins."""
_FORMATS = (
    "JUnit XML, the JSON of the tools that docs/reference/reports.md lists, or a table with 'benchmark' and 'value'"
)


def _read_ci_variable(what: str) -> str:
    return next(filter(None, map(os.environ.get, _CI_VARIABLES[what])), "")


def _parse_time(text: str, where: str) -> float:
    """Parse a Unix timestamp or an ISO 8601 time, which defaults to UTC. `where` is for the error message."""
    try:
        seconds = float(text) if text.replace(".", "", 1).isdecimal() and len(text) > 8 else None
        moment = datetime.fromisoformat(text) if seconds is None else datetime.fromtimestamp(seconds, UTC)
        return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    except (ValueError, OverflowError, OSError):
        raise StokerError(f"{where}: '{text}' is not a time", "write it as 2026-01-31T12:00:00Z") from None


def _files_under(top: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(set(folders) - detection.THIRD_PARTY_FOLDERS)
        wanted = (name for name in names if detection.may_be_report(name) or name.endswith(".zip") or name == "data.js")
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(wanted)))


def _read_reports(path: Path, mask: Mask | None, better: BetterDirection | None) -> list[ParsedReport]:
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise StokerError(f"{path} is a pipe", "save it to a file first")
            if file.read(4) == b"PK\3\4":
                from stoker.reports.archives import iter_reports

                return list(iter_reports(file, str(path), mask, better=better))
            report = readers.read(file, str(path), mask, better=better)
            return [report] if report else []
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}", "check the path") from None


def _make_mask(variables: tuple[str, ...]) -> Mask | None:
    """Return a function that masks the values of these environment variables, or None if there are none."""
    if not variables:
        return None
    from stoker.masking.masker import Masker

    if unset := [name for name in variables if name not in os.environ]:
        raise StokerError(f"the variable '{unset[0]}' is not set", "--mask takes the name of one that holds a secret")
    return Masker(os.environ[name] for name in variables).text


def _fill_from_checkout(project: Project, job: JobObservation) -> None:
    """Fill in the job's commit, branch and commit time from the checkout."""
    if not (project.tree.is_repository and project.tree.head):
        return
    if not job.commit:
        job.commit, job.branch = project.tree.head, job.branch or project.tree.branch
    if job.project == project.key:
        named = ("--no-show-signature", "--format=%H %ct", "--end-of-options", f"{job.commit}^{{commit}}", "--")
        if found := Git(project.tree.root).try_run("log", "-1", *named).split():
            job.commit, job.commit_time = found[0], float(found[1])


def _store_reports(
    store: Store, job: JobObservation, reports: list[ParsedReport], identity: object
) -> list[ParsedReport]:
    """Store a job's reports, and return those that were new. A job without an id is identified by its files."""
    if not job.source:
        prefix = f"ingest:{hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:24]}:"
        known = store.results.digests(job.project, prefix)
        if not (reports := [report for report in reports if report.digest not in known]):
            return []
        job.source = prefix + reports[0].digest
    elif stored := store.observations.find(job.project, job.source):
        for field in JobObservation.__struct_fields__:
            setattr(job, field, stored.time if field == "time" else getattr(job, field) or getattr(stored, field))
    return store.results.add(job, reports)


def _group_by_job(
    given: JobObservation, explicit: set[str], reports: list[ParsedReport]
) -> Iterator[tuple[JobObservation, list[ParsedReport]]]:
    """Group the reports by the job that produced them.

    A plain results file may name its own commit, machine and so on. If the file describes only one job, the flags in
    `explicit` override it.
    """
    groups: dict[tuple[tuple[str, str], ...], list[ParsedReport]] = {}
    for whole in reports:
        for part in whole.parts:
            part.digest = _digest_of_rows(part)
            groups.setdefault(tuple(part.origin.items()), []).append(part)
        if not whole.parts:
            origin = tuple(pair for pair in whole.origin.items() if pair[0] not in explicit)
            groups.setdefault(origin, []).append(whole)
    for origin, members in groups.items():
        fields: dict[str, Any] = dict(origin)
        if "job" in fields:  # in such a file, "job" is the id of one execution, not a name
            fields["run"] = fields.pop("job")
        if "time" in fields:
            fields["time"] = _parse_time(fields["time"], members[0].file)
        if fields.get("commit", given.commit) != given.commit:
            fields["commit_time"] = 0
            fields.setdefault("branch", given.branch if "branch" in explicit else "")
        if len(groups) > 1 and origin:
            fields["source"] = ""
        yield msgspec.structs.replace(given, **fields), members


def _digest_of_rows(part: ParsedReport) -> str:
    """Hash one job's rows, so that a history file can be ingested again after it has grown."""
    rows = (part.origin, part.tests, part.seconds, part.failures, part.skipped, part.measurements)
    return hashlib.sha256(msgspec.msgpack.encode(rows)).hexdigest()[:24]


def _check_passing_job(store: Store, job: JobObservation, default_branch: str) -> list[str]:
    """Return the warnings about a job that passed with suspicious reports."""
    observations = store.observations
    finder = MoveFinder(store.results, observations, lambda: RunSoFar(observations.in_same_run(job), "legs"))
    earlier = observations.earlier_runs(job, default_branch)
    return [f"The job passed, but {doubt}." for doubt in finder.warnings(job, earlier)]


def _summarize(report: ParsedReport, stored: set[int]) -> dict[str, Any]:
    parts = report.parts or [report]
    failed, skipped = sum(len(part.failures) for part in parts), sum(len(part.skipped) for part in parts)
    return {
        "file": report.file,
        "format": report.format,
        "passed": sum(len(part.tests) for part in parts) - failed - skipped,
        "failed": failed,
        "skipped": skipped,
        "samples": sum(len(part.measurements) for part in parts),
        "new": any(id(part) in stored for part in parts),
        "problem": report.problem,
    }


def _print_summaries(summaries: list[dict[str, Any]]) -> None:
    rows = []
    for summary in summaries:
        counts = [f"{summary[word]:,} {word}" for word in ("passed", "failed", "skipped") if summary[word]]
        if summary["samples"]:
            counts.append(plural(summary["samples"], "benchmark value"))
        text = ", ".join(counts) or "no results"
        if not summary["new"]:
            text += output.dim(" (already stored)")
        rows.append([one_line(summary["file"]), output.dim(summary["format"]), text])
    output.echo(output.table(rows))


@click.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--commit", help="What was tested. [default: from the CI's variables, or HEAD]")
@click.option("--branch", help="[default: from the CI's variables, or the current one]")
@click.option("--machine", help="Where the job ran. [default: from the CI's variables]")
@click.option("--board", "boards", multiple=True, help="A GPU that it ran on, by serial number or UUID.")
@click.option("--hardware", help="The kind of hardware, such as h100 or gfx1151.")
@click.option("--job", help="The job's name, the same in every run. [default: from the CI's variables]")
@click.option("--workflow", default="", help="The workflow or pipeline of the job.")
@click.option("--run", help="The run's id. [default: from the CI's variables]")
@click.option("--id", "job_id", default="", help="An id for this execution. Calls with one id add to one job.")
@click.option("--time", "started", metavar="TIME", help="When the job started, in ISO 8601. [default: now]")
@click.option("--conclusion", type=click.Choice(["success", "failure", "cancelled"]), help="How the job ended.")
@click.option("--throttled", is_flag=True, help="Its GPUs were throttled, so its benchmarks count for less.")
@click.option(
    "--better", type=click.Choice(["lower", "higher"]), help="For the benchmarks of a table that does not say."
)
@click.option("--mask", multiple=True, metavar="VARIABLE", help="Hide this variable's value in what is stored.")
@click.option("--project", metavar="OWNER/REPO", help="[default: this repository]")
@output.json_option
def ingest(
    paths: tuple[Path, ...],
    job_id: str,
    started: str | None,
    better: BetterDirection | None,
    mask: tuple[str, ...],
    project: str | None,
    as_json: bool,
    **about: Any,
) -> None:
    """Store the test and benchmark reports of one job that ran elsewhere.

    Each FILE is a report, a zip file or a folder. Its format is detected from its content.
    Ingesting a file twice is harmless.
    """
    fields = {name: value for name, value in about.items() if value}
    explicit = {*fields, "time"} if started else set(fields)
    fields = {name: _read_ci_variable(name) for name in _CI_VARIABLES if name != "try"} | fields
    here, mask_text, warnings, found = find_project(), _make_mask(mask), [], []
    key = here.key
    if project is not None:
        key = project if project.startswith("/") else project.lower()
    moment = _parse_time(started, "--time") if started else time.time()
    given = JobObservation(project=key, source=job_id and f"ingest:id:{job_id}", time=moment, **fields)
    _fill_from_checkout(here, given)
    for path in paths:
        files = _files_under(path) if os.path.isdir(path) else [path]
        reports = [report for file in files for report in _read_reports(file, mask_text, better)]
        if not reports:
            warnings.append(f"{path} holds no report.")
        warnings += [readers.format_warning(report) for report in reports if report.problem]
        found += reports
    if not found:
        raise StokerError(f"found no report in {', '.join(map(str, paths[:5]))}", f"Stoker reads {_FORMATS}")
    had_tests = {report.digest for report in found if report.tests}
    found = [
        report
        for report in remove_duplicates(found)
        if report.tests or report.problem or report.digest not in had_tests
    ]
    stored: set[int] = set()
    jobs = list(_group_by_job(given, explicit, found))
    with Store(home()) as store:
        for job, reports in jobs:
            dated = job.time if started or job.time != moment else None
            identity = (job.commit, job.workflow, job.job, job.run, job.machine, job.boards, job.hardware, dated)
            new = _store_reports(store, job, reports, (*identity, _read_ci_variable("try")))
            stored.update(map(id, new))
            if job.id and job.conclusion == "success":
                warnings += _check_passing_job(store, job, here.tree.default_branch)
    for warning in warnings:
        output.note(one_line(warning), "warning")
    summaries = [_summarize(report, stored) for report in found]
    if as_json:
        output.print_json({"project": key, "reports": summaries, "warnings": warnings})
    else:
        _print_summaries(summaries)
