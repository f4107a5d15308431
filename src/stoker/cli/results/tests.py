"""`stoker tests`: failures with their messages, one test's history, the slowest and the flakiest."""

import heapq
import shlex
from fnmatch import fnmatchcase
from typing import Any

import click

from stoker.cli.results.flags import by_hand_option, choose_project, filter_by_origin, project_option
from stoker.cli.terminal import output
from stoker.cli.terminal.output import dim, styled
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.results import queries
from stoker.results.model import JobObservation, ResultHistory
from stoker.results.selection import select_for_blame
from stoker.results.tally import JobTally
from stoker.store.store import Store
from stoker.wording import format_utc_time, one_line, plural, strip_escapes

Document = dict[str, Any]

_MAX_JOBS = 100_000
"""The number of a project's most recent jobs that --history and --flakiest cover."""
MESSAGE_LINES = 12
_CONCLUSIONS = {"failed": "failure", "passed": "success", "skipped": "skipped"}
_JOB_FIELDS = (
    "workflow",
    "job",
    "run",
    "attempt",
    "url",
    "commit",
    "branch",
    "machine",
    "boards",
    "hardware",
    "conclusion",
)


def _job_fields(job: JobObservation) -> Document:
    return {field: getattr(job, field) for field in _JOB_FIELDS} | {"time": format_utc_time(job.time)}


def _describe_location(job: Document) -> str:
    more = "..." if len(job["boards"]) > 2 else ""
    return one_line(" ".join([job["machine"], *job["boards"][:2], more]))


def _last_tries(store: Store, project: str, run: str | None) -> list[JobObservation]:
    """Return the last try of each job of a run, by default the latest run that has reports.

    Reports that were ingested without a run are grouped by commit.
    """
    select = store.observations.select
    if run is not None:
        if not (jobs := select("project = ? AND run = ? ORDER BY time, id", project, run)):
            hint = "'stoker runs' lists runs" if run.isdigit() else f"for a test, use --history {shlex.quote(run)}"
            raise StokerError(f"this project has no results of a run '{run}'", hint)
    else:
        reported = "project = ? AND EXISTS (SELECT 1 FROM reports WHERE observation = id) ORDER BY time DESC, id DESC"
        if not (jobs := select(f"{reported} LIMIT 1", project)):
            return []
        jobs = select("project = ? AND run = ? AND sha = ? ORDER BY time, id", project, jobs[0].run, jobs[0].commit)
    own = [job for job in jobs if job.source.startswith("stoker:") and not job.sweep]
    latest = {job.job: job.id for job in own}
    replaced = {job.id for job in own} - set(latest.values())
    attempts = {(job.workflow, job.job): job.attempt for job in sorted(jobs, key=lambda job: job.attempt)}
    return [job for job in jobs if job.id not in replaced and job.attempt == attempts[job.workflow, job.job]]


def _filter_by_job(jobs: list[JobObservation], pattern: str) -> list[JobObservation]:
    names = {name for job in jobs for name in (job.job, job.job_key) if name}
    if not (wanted := {name for name in names if name == pattern or fnmatchcase(name.lower(), pattern.lower())}):
        raise StokerError(f"there are no results of a job '{pattern}'", suggest(pattern, names))
    return [job for job in jobs if job.job in wanted or job.job_key in wanted]


def _outcome(passed: int, failed: int) -> str:
    if failed:
        return "failed"
    return "passed" if passed else "skipped"


def _case_document(tally: JobTally, test: int, names: list[str]) -> Document:
    passed, failed = tally.passes[test], tally.failures[test]
    return {
        "test": names[test],
        "outcome": _outcome(passed, failed),
        "passed": passed,
        "failed": failed,
        "seconds": round(tally.seconds.get(test, 0) / max(1, passed + failed), 6),
        "message": tally.messages.get(test, ""),
    }


def _job_documents(store: Store, project: str, jobs: list[JobObservation], every: bool) -> list[Document]:
    found, names = [], store.results.names(project)
    for observation in jobs:
        if reports := store.results.reports(observation):
            tally = store.results.tally(observation)
            failed, skipped = sorted(+tally.failures), tally.skipped - tally.seconds.keys()
            job = _job_fields(observation) | {"passed": len(tally.seconds) - len(failed), "failed": len(failed)}
            job["skipped"], job["benchmarks"] = len(skipped), len(store.results.series([observation]))
            job["reports"] = [
                {"file": report.file, "format": report.format, "problem": report.problem} for report in reports
            ]
            job["failures"] = [_case_document(tally, test, names) for test in failed]
            if every:
                job["tests"] = [_case_document(tally, test, names) for test in sorted(skipped | tally.seconds.keys())]
            found.append(job)
    return found


def _print_message(message: str) -> None:
    lines = [line for line in strip_escapes(message).splitlines() if line.strip()]
    if len(lines) > MESSAGE_LINES:
        lines[2 : 2 - MESSAGE_LINES] = ["..."]
    for line in lines:
        output.echo(f"      {line[:300]}")


def _print_job(job: Document, limit: int) -> None:
    counts = [f"{job[word]:,} {word}" for word in ("failed", "passed", "skipped") if job[word]]
    if job["benchmarks"]:
        counts.append(plural(job["benchmarks"], "benchmark"))
    about = ", ".join(filter(None, [job["run"] and f"run {job['run']}", job["commit"][:8], _describe_location(job)]))
    mark = output.mark(_CONCLUSIONS[_outcome(job["passed"] + job["benchmarks"], job["failed"])])
    name = styled(one_line(job["job"] or "(unnamed job)"), bold=True)
    details = dim(one_line(f"({about})")) if about else ""
    output.echo(f"{mark} {name}: {', '.join(counts) or 'no tests'} {details}".rstrip())
    if job["failed"] and job["conclusion"] == "success":
        output.echo(f"  {styled('warning:', 'yellow')} the job passed despite these failures")
    for report in [report for report in job["reports"] if report["problem"]][:limit]:
        output.echo(f"  {styled('warning:', 'yellow')} {one_line(report['file'])}: {one_line(report['problem'])}")
    for case in job.get("tests", job["failures"][:limit]):
        runs = case["passed"] + case["failed"]
        state = _CONCLUSIONS[case["outcome"]]
        share = dim(f" (failed {case['failed']} of {runs} runs)") if runs > 1 else ""
        output.echo(f"  {output.mark(state)} {one_line(case['test'])}{share}")
        _print_message(case["message"])
    if "tests" not in job and job["failed"] > limit:
        output.echo(dim(f"  and {job['failed'] - limit:,} more, which --limit shows"))


def _slowest(store: Store, project: str, jobs: list[JobObservation], limit: int) -> list[Document]:
    found, names = [], store.results.names(project)
    for job in jobs:
        tally = store.results.tally(job)
        each = ((total / (tally.passes[test] + tally.failures[test]), test) for test, total in tally.seconds.items())
        slowest = heapq.nlargest(limit, each)
        found += [
            {"test": names[test], "seconds": round(took, 6), **_job_fields(job)} for took, test in slowest if took
        ]
    return heapq.nlargest(limit, found, key=lambda case: case["seconds"])


def _test_runs(store: Store, history: ResultHistory, test: int, limit: int) -> list[Document]:
    """Return a test's results in the last `limit` jobs that reported it, newest first."""
    found: list[Document] = []
    for job in reversed(history.observations):
        if len(found) == limit:
            break
        if not (tests := history.tests.get(job.id)):
            continue
        index, (passed, failed) = queries.find_index(test, tests.ran), queries.count_in_job(tests, test)
        if index is not None or queries.find_index(test, tests.skipped) is not None:
            seconds = 0 if index is None else store.results.seconds(job)[index] / (passed + failed)
            outcome = _outcome(passed, failed)
            result = {"outcome": outcome, "passed": passed, "failed": failed, "seconds": round(seconds, 6)}
            found.append(
                _job_fields(job) | result | {"message": store.results.messages(job).get(test, "") if failed else ""}
            )
    return found


def _history_document(store: Store, history: ResultHistory, pattern: str, limit: int) -> Document:
    if not (matches := queries.find_tests(history.names, pattern)):
        hint = suggest(pattern, history.names) if 0 < len(history.names) <= 20 else ""
        raise StokerError(f"no test matches '{pattern}'", hint or "'stoker tests --all' lists the last run's tests")
    totals = queries.sum_results(history, matches, queries.count_flaky_commits(history))
    runs = _test_runs(store, history, matches[0], limit) if len(matches) == 1 else []
    return {
        "matches": len(matches),
        "tests": heapq.nlargest(limit, totals, key=lambda total: total.failed),
        "history": runs,
    }


def _print_totals(totals: list[queries.CaseTotals]) -> None:
    rows = [
        [f"{total.failed:,} of {total.passed + total.failed:,}", f"{total.flaky_commits:,}", one_line(total.test)]
        for total in totals
    ]
    output.echo(output.table([list(map(dim, ("FAILED", "FLAKY COMMITS", "TEST"))), *rows]))


def _print_history(found: Document) -> None:
    _print_totals(found["tests"])
    if found["matches"] > 1:
        output.echo(dim(f"{found['matches']:,} tests match. Give one whole name to see its runs."))
        return
    rows = [list(map(dim, ("OUTCOME", "STARTED", "COMMIT", "RUN", "JOB", "WHERE", "TOOK", "MESSAGE")))]
    for run in found["history"]:
        count = run["passed"] + run["failed"]
        outcome = run["outcome"]
        if count > 1:
            outcome += f" {run['failed'] or count}/{count}"
        cells = (run["time"], run["commit"][:8], run["run"], run["job"], _describe_location(run))
        took = f"{run['seconds']:.3g}s" if run["seconds"] else ""
        color = {"failed": "red", "passed": "green"}.get(run["outcome"])
        rows.append([styled(outcome, color), *map(one_line, cells), took, one_line(run["message"])[:80]])
    output.echo(f"\n{output.table(rows)}")


def _print_results(found: Document, limit: int) -> None:
    if "history" in found:
        _print_history(found)
    elif found.get("flakiest"):
        _print_totals(found["flakiest"])
        output.echo(dim("'stoker blame' tells a flaky test from a bad machine."))
    elif "flakiest" in found:
        output.echo("No test has both passed and failed on one commit.")
    elif "slowest" in found:
        rows = [[f"{case['seconds']:.3f}s", one_line(case["job"]), one_line(case["test"])] for case in found["slowest"]]
        output.echo(output.table(rows) or "No test's time is known.")
    elif not found["jobs"]:
        output.echo("There are no reports. Stoker collects those of its own jobs, and 'stoker ingest' adds others.")
    for job in found.get("jobs", ()):
        _print_job(job, limit)


@click.command()
@click.argument("run", required=False)
@click.option("--all", "every", is_flag=True, help="List every test of the run, not only those that failed.")
@click.option("--slowest", is_flag=True, help="The run's slowest tests.")
@click.option("--history", "pattern", metavar="TEST", help="A test's past results. Give part of its name, or a glob.")
@click.option("--flakiest", is_flag=True, help="The tests that most often both passed and failed on one commit.")
@click.option("--job", metavar="JOB", help="Only this job: its id, its name or a glob.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="The most rows to list.")
@by_hand_option
@project_option
@output.json_option
def tests(
    run: str | None,
    every: bool,
    slowest: bool,
    pattern: str | None,
    flakiest: bool,
    job: str | None,
    limit: int,
    by_hand: bool,
    project: str | None,
    as_json: bool,
) -> int:
    """Show the failed tests of a run, with their messages.

    RUN defaults to the last one that has reports. The status is 1 if any of its tests failed.
    """
    over_time = flakiest or pattern is not None
    if every + slowest + flakiest + (pattern is not None) > 1 or (over_time and run):
        raise click.UsageError("give one of --all, --slowest, --history and --flakiest; the last two take no RUN.")
    if by_hand and not over_time:
        raise click.UsageError("--by-hand goes with --history or --flakiest.")
    with Store(home()) as store:
        project = choose_project(store, project)
        jobs = store.observations.latest(project, limit=_MAX_JOBS) if over_time else _last_tries(store, project, run)
        jobs = _filter_by_job(jobs, job) if job else jobs
        jobs = filter_by_origin(jobs, by_hand, select_for_blame) if over_time else jobs
        history = ResultHistory(jobs, store.results.tests(jobs), store.results.names(project)) if over_time else None
        if history and pattern is not None:
            found = _history_document(store, history, pattern, limit)
        elif history:
            flipped = queries.count_flaky_commits(history)
            found = {
                "flakiest": queries.sum_results(history, [test for test, _ in flipped.most_common(limit)], flipped)
            }
        elif slowest:
            found = {"slowest": _slowest(store, project, jobs, limit)}
        else:
            found = {"jobs": _job_documents(store, project, jobs, every)}
    if as_json:
        output.print_json({"project": project} | found)
    else:
        _print_results(found, limit)
    return int(any(entry["failed"] for entry in found.get("jobs", ())))
