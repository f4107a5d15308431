"""`stoker ingest`: takes reports from any other CI."""

import hashlib
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import msgspec

from stoker.cli import output
from stoker.config.files import home
from stoker.errors import StokerError
from stoker.git.command import Git
from stoker.project.location import Project, locate
from stoker.reports import detection, readers
from stoker.reports.duplicates import distinct
from stoker.reports.formats.sink import Mask
from stoker.results.model import Observation, Report
from stoker.store.store import Store
from stoker.wording import plural

_FROM_CI = {
    "commit": ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "GIT_COMMIT"),
    "branch": ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME", "BUILDKITE_BRANCH", "BRANCH_NAME"),
    "machine": ("RUNNER_NAME", "CI_RUNNER_DESCRIPTION", "BUILDKITE_AGENT_NAME", "NODE_NAME"),
    "job": ("GITHUB_JOB", "CI_JOB_NAME", "BUILDKITE_LABEL", "JOB_NAME"),
    "run": ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_NUMBER", "BUILD_NUMBER"),
    "try": ("GITHUB_RUN_ATTEMPT", "CI_JOB_ID", "BUILDKITE_JOB_ID"),
}
"""The variables of GitHub Actions, GitLab, Buildkite and Jenkins."""
_FORMATS = "JUnit XML, pytest's JSON, Google Benchmark's, llama.cpp's tools, or a table with 'benchmark' and 'value'"


def _from_ci(what: str) -> str:
    return next(filter(None, map(os.environ.get, _FROM_CI[what])), "")


def _moment(text: str, where: str) -> float:
    try:
        seconds = float(text) if text.replace(".", "", 1).isdecimal() and len(text) > 8 else None
        moment = datetime.fromisoformat(text) if seconds is None else datetime.fromtimestamp(seconds, UTC)
        return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    except (ValueError, OverflowError, OSError):
        raise StokerError(f"{where}: '{text}' is not a time", "write it as 2026-01-31T12:00:00Z") from None


def _files_under(top: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(set(folders) - detection.FOREIGN_FOLDERS)
        paths = (Path(folder, name) for name in sorted(names) if detection.may_be_report(name) or name.endswith(".zip"))
        yield from filter(Path.is_file, paths)


def _read(path: Path, mask: Mask | None) -> list[Report]:
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise StokerError(f"{path} is a pipe", "save it to a file first")
            if file.read(4) == b"PK\3\4":
                from stoker.reports.archives import each_report

                return list(each_report(file, str(path), mask))
            report = readers.read(file, str(path), mask)
            return [report] if report else []
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}", "check the path") from None


def _masking(variables: tuple[str, ...]) -> Mask | None:
    if not variables:
        return None
    from stoker.masking.masker import Masker

    if unset := [name for name in variables if name not in os.environ]:
        raise StokerError(f"the variable '{unset[0]}' is not set", "--mask takes the name of one that holds a secret")
    return Masker(os.environ[name] for name in variables).text


def _describe(project: Project, one: Observation) -> None:
    """Fills in what the checkout knows."""
    if not (project.tree.tracked and project.tree.head):
        return
    if not one.commit:
        one.commit, one.branch = project.tree.head, one.branch or project.tree.branch
    if one.project == project.key:
        named = ("--no-show-signature", "--format=%H %ct", "--end-of-options", f"{one.commit}^{{commit}}", "--")
        if found := Git(project.tree.root).maybe("log", "-1", *named).split():
            one.commit, one.commit_time = found[0], float(found[1])


def _store(store: Store, one: Observation, reports: list[Report], identity: object) -> list[Report]:
    """Gives back those that were new. A job without an id of its own is known by its files."""
    if not one.source:
        prefix = f"ingest:{hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:24]}:"
        known = store.results.digests(one.project, prefix)
        if not (reports := [report for report in reports if report.digest not in known]):
            return []
        one.source = prefix + reports[0].digest
    elif stored := store.observations.find(one.project, one.source):
        for field in Observation.__struct_fields__:
            setattr(one, field, stored.time if field == "time" else getattr(one, field) or getattr(stored, field))
    return store.results.add(one, reports)


def _jobs(given: Observation, explicit: set[str], reports: list[Report]) -> Iterator[tuple[Observation, list[Report]]]:
    """Plain files may name their own commit, machine and so on. A flag outranks a file of one job."""
    groups: dict[tuple[tuple[str, str], ...], list[Report]] = {}
    for whole in reports:
        for part in whole.parts:
            part.digest = _digest_of_rows(part)
            groups.setdefault(tuple(part.origin.items()), []).append(part)
        if not whole.parts:
            origin = tuple(pair for pair in whole.origin.items() if pair[0] not in explicit)
            groups.setdefault(origin, []).append(whole)
    for origin, members in groups.items():
        fields: dict[str, Any] = dict(origin)
        if "job" in fields:  # there it tells one try from another, and is no name
            fields["run"] = fields.pop("job")
        if "time" in fields:
            fields["time"] = _moment(fields["time"], members[0].file)
        if fields.get("commit", given.commit) != given.commit:
            fields |= {"commit_time": 0, "branch": fields.get("branch", given.branch * ("branch" in explicit))}
        if len(groups) > 1 and origin:
            fields["source"] = ""
        yield msgspec.structs.replace(given, **fields), members


def _digest_of_rows(part: Report) -> str:
    """So that a history which has grown can be taken again."""
    rows = (part.origin, part.tests, part.seconds, part.failures, part.skipped, part.measurements)
    return hashlib.sha256(msgspec.msgpack.encode(rows)).hexdigest()[:24]


def _summary(report: Report, stored: set[int]) -> dict[str, Any]:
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


def _say(summaries: list[dict[str, Any]]) -> None:
    rows = []
    for one in summaries:
        counts = [f"{one[word]:,} {word}" for word in ("passed", "failed", "skipped") if one[word]]
        counts += [plural(one["samples"], "benchmark value")] * bool(one["samples"])
        said = (", ".join(counts) or "no results") + output.faint(" (already stored)") * (not one["new"])
        rows.append([output.one_line(one["file"]), output.faint(one["format"]), said])
    output.say(output.table(rows))


@click.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--commit", help="What was tested. [default: as the CI says, or HEAD]")
@click.option("--branch", help="[default: as the CI says, or the current one]")
@click.option("--machine", help="Where the job ran. [default: as the CI says]")
@click.option("--board", "boards", multiple=True, help="A GPU that it ran on, by serial number or UUID.")
@click.option("--hardware", help="What like machines have in common, such as h100 or gfx1151.")
@click.option("--job", help="The job's name, the same in every run. [default: as the CI says]")
@click.option("--workflow", default="", help="The workflow or pipeline of the job.")
@click.option("--run", help="The run's id. [default: as the CI says]")
@click.option("--id", "job_id", default="", help="Names this try at the job: calls with one id add to one job.")
@click.option("--time", "started", metavar="TIME", help="When the job started, in ISO 8601. [default: now]")
@click.option("--conclusion", type=click.Choice(["success", "failure", "cancelled"]), help="How the job ended.")
@click.option("--throttled", is_flag=True, help="Its GPUs were throttled, so its benchmarks count for less.")
@click.option("--mask", multiple=True, metavar="VARIABLE", help="Hide this variable's value in what is stored.")
@click.option("--project", metavar="OWNER/REPO", help="[default: this repository]")
@output.json_option
def ingest(
    paths: tuple[Path, ...],
    job_id: str,
    started: str | None,
    mask: tuple[str, ...],
    project: str | None,
    as_json: bool,
    **about: Any,
) -> None:
    """Store the test and benchmark reports of one job that ran elsewhere.

    Each FILE is a report, a zip file or a folder. Formats are told by content. Taking a file twice is harmless.
    """
    fields = {name: value for name, value in about.items() if value}
    explicit = {*fields, *["time"] * bool(started)}
    fields = {name: _from_ci(name) for name in _FROM_CI if name != "try"} | fields
    here, hide, warnings, found = locate(), _masking(mask), [], []
    key = here.key if project is None else project if project.startswith("/") else project.lower()
    moment = _moment(started, "--time") if started else time.time()
    given = Observation(project=key, source=job_id and f"ingest:id:{job_id}", time=moment, **fields)
    _describe(here, given)
    for path in paths:
        reports = [one for file in (_files_under(path) if os.path.isdir(path) else [path]) for one in _read(file, hide)]
        warnings += (
            [readers.warning(one) for one in reports if one.problem] if reports else [f"{path} holds no report."]
        )
        found += reports
    if not found:
        raise StokerError(f"found no report in {', '.join(map(str, paths[:5]))}", f"Stoker reads {_FORMATS}, in UTF-8")
    had_tests = {report.digest for report in found if report.tests}
    found = [report for report in distinct(found) if report.tests or report.problem or report.digest not in had_tests]
    stored: set[int] = set()
    jobs = list(_jobs(given, explicit, found))
    with Store(home()) as store:
        for one, reports in jobs:
            dated = one.time if started or one.time != moment else None
            identity = (one.commit, one.workflow, one.job, one.run, one.machine, one.boards, one.hardware, dated)
            new = _store(store, one, reports, (*identity, _from_ci("try")))
            stored.update(map(id, new))
            if one.id and one.conclusion == "success":
                earlier = store.observations.before(one, here.tree.default_branch)
                warnings += (f"The job passed, but {doubt}." for doubt in store.results.doubts(one, earlier))
    for warning in warnings:
        output.note(output.one_line(warning), "warning")
    summaries = [_summary(report, stored) for report in found]
    if as_json:
        output.document({"project": key, "reports": summaries, "warnings": warnings})
    else:
        _say(summaries)
