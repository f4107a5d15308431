"""`stoker tests`: failures with their messages, one test's history, the slowest and the flakiest."""

import heapq
import shlex
import time
from fnmatch import fnmatchcase
from typing import Any

import click

from stoker.cli import output
from stoker.cli.output import faint, one_line, styled
from stoker.cli.projects import choose_project, project_option
from stoker.cli.sources import by_hand_option, shared_or_by_hand
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.results import queries
from stoker.results.model import History, Observation
from stoker.results.origins import for_verdicts
from stoker.results.tally import Tally
from stoker.store.store import Store
from stoker.wording import plural

Document = dict[str, Any]

WINDOW = 100_000
"""How many of a project's last jobs a history covers."""
MESSAGE_LINES = 12
_SHOWN = ("workflow", "job", "run", "attempt", "url", "commit", "branch", "machine", "boards", "hardware", "conclusion")


def _about(one: Observation) -> Document:
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(one.time))
    return {field: getattr(one, field) for field in _SHOWN} | {"time": started}


def _where(job: Document) -> str:
    return one_line(" ".join([job["machine"], *job["boards"][:2], "..." * (len(job["boards"]) > 2)]))


def _last_tries(store: Store, project: str, run: str | None) -> list[Observation]:
    """Of the jobs of a run; by default of the last one that has reports. Files that came with no run go by commit."""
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
    own = [one for one in jobs if one.source.startswith("stoker:") and not one.sweep]
    replaced = {one.id for one in own} - {one.id for one in {one.job: one for one in own}.values()}
    attempts = {(one.workflow, one.job): one.attempt for one in sorted(jobs, key=lambda one: one.attempt)}
    return [one for one in jobs if one.id not in replaced and one.attempt == attempts[one.workflow, one.job]]


def _named(jobs: list[Observation], pattern: str) -> list[Observation]:
    names = {name for one in jobs for name in (one.job, one.job_key) if name}
    if not (wanted := {name for name in names if name == pattern or fnmatchcase(name.lower(), pattern.lower())}):
        raise StokerError(f"there are no results of a job '{pattern}'", suggest(pattern, names))
    return [one for one in jobs if one.job in wanted or one.job_key in wanted]


def _case(tally: Tally, test: int, names: list[str]) -> Document:
    passed, failed = tally.passes[test], tally.failures[test]
    return {
        "test": names[test],
        "outcome": "failed" if failed else "passed" if passed else "skipped",
        "passed": passed,
        "failed": failed,
        "seconds": round(tally.seconds.get(test, 0) / max(1, passed + failed), 6),
        "message": tally.messages.get(test, ""),
    }


def _jobs(store: Store, project: str, jobs: list[Observation], every: bool) -> list[Document]:
    found, names = [], store.results.names(project)
    for one in jobs:
        if reports := store.results.reports(one):
            tally = store.results.tally(one)
            failed, skipped = sorted(+tally.failures), tally.skipped - tally.seconds.keys()
            job = _about(one) | {"passed": len(tally.seconds) - len(failed), "failed": len(failed)}
            job["skipped"], job["benchmarks"] = len(skipped), len(store.results.series([one]))
            job["reports"] = [{"file": r.file, "format": r.format, "problem": r.problem} for r in reports]
            job["failures"] = [_case(tally, test, names) for test in failed]
            if every:
                job["tests"] = [_case(tally, test, names) for test in sorted(skipped | tally.seconds.keys())]
            found.append(job)
    return found


def _say_message(message: str) -> None:
    lines = [line for line in output.plain(message).splitlines() if line.strip()]
    if len(lines) > MESSAGE_LINES:
        lines[2 : 2 - MESSAGE_LINES] = ["..."]
    for line in lines:
        output.say(f"      {line[:300]}")


def _say_job(job: Document, limit: int) -> None:
    counts = [f"{job[word]:,} {word}" for word in ("failed", "passed", "skipped") if job[word]]
    counts += [plural(job["benchmarks"], "benchmark")] * bool(job["benchmarks"])
    about = ", ".join(filter(None, [job["run"] and f"run {job['run']}", job["commit"][:8], _where(job)]))
    mark = output.mark("failure" if job["failed"] else "success" if job["passed"] or job["benchmarks"] else "skipped")
    name = styled(one_line(job["job"] or "(unnamed job)"), bold=True)
    output.say(
        f"{mark} {name}: {', '.join(counts) or 'no tests'} {faint(one_line(f'({about})')) * bool(about)}".rstrip()
    )
    if job["failed"] and job["conclusion"] == "success":
        output.say(f"  {styled('warning:', 'yellow')} the job passed all the same")
    for report in [report for report in job["reports"] if report["problem"]][:limit]:
        output.say(f"  {styled('warning:', 'yellow')} {one_line(report['file'])}: {one_line(report['problem'])}")
    for case in job.get("tests", job["failures"][:limit]):
        runs = case["passed"] + case["failed"]
        state = {"failed": "failure", "passed": "success", "skipped": "skipped"}[case["outcome"]]
        share = faint(f" (failed {case['failed']} of {runs} runs)") * (runs > 1)
        output.say(f"  {output.mark(state)} {one_line(case['test'])}{share}")
        _say_message(case["message"])
    if "tests" not in job and job["failed"] > limit:
        output.say(faint(f"  and {job['failed'] - limit:,} more, which --limit shows"))


def _slowest(store: Store, project: str, jobs: list[Observation], limit: int) -> list[Document]:
    found, names = [], store.results.names(project)
    for one in jobs:
        tally = store.results.tally(one)
        each = ((total / (tally.passes[test] + tally.failures[test]), test) for test, total in tally.seconds.items())
        slowest = heapq.nlargest(limit, each)
        found += [{"test": names[test], "seconds": round(took, 6), **_about(one)} for took, test in slowest if took]
    return heapq.nlargest(limit, found, key=lambda case: case["seconds"])


def _runs_of(store: Store, history: History, test: int, limit: int) -> list[Document]:
    """Newest first."""
    found: list[Document] = []
    for one in reversed(history.observations):
        if len(found) == limit:
            break
        if not (tests := history.tests.get(one.id)):
            continue
        place, (passed, failed) = queries.place_of(test, tests.ran), queries.counts(tests, test)
        if place is not None or queries.place_of(test, tests.skipped) is not None:
            seconds = 0 if place is None else store.results.seconds(one)[place] / (passed + failed)
            outcome = "failed" if failed else "passed" if passed else "skipped"
            result = {"outcome": outcome, "passed": passed, "failed": failed, "seconds": round(seconds, 6)}
            found.append(
                _about(one) | result | {"message": store.results.messages(one).get(test, "") if failed else ""}
            )
    return found


def _history(store: Store, history: History, pattern: str, limit: int) -> Document:
    if not (matches := queries.matching(history.names, pattern)):
        hint = suggest(pattern, history.names) if 0 < len(history.names) <= 20 else ""
        raise StokerError(f"no test matches '{pattern}'", hint or "'stoker tests --all' lists the last run's tests")
    totals = queries.totals(history, matches, queries.flips(history))
    runs = _runs_of(store, history, matches[0], limit) if len(matches) == 1 else []
    return {
        "matches": len(matches),
        "tests": heapq.nlargest(limit, totals, key=lambda one: one.failed),
        "history": runs,
    }


def _say_totals(totals: list[queries.Totals]) -> None:
    rows = [
        [f"{one.failed:,} of {one.passed + one.failed:,}", f"{one.flaky_commits:,}", one_line(one.test)]
        for one in totals
    ]
    output.say(output.table([list(map(faint, ("FAILED", "FLAKY COMMITS", "TEST"))), *rows]))


def _say_history(found: Document) -> None:
    _say_totals(found["tests"])
    if found["matches"] > 1:
        output.say(faint(f"{found['matches']:,} tests match. Give one whole name to see its runs."))
        return
    rows = [list(map(faint, ("OUTCOME", "STARTED", "COMMIT", "RUN", "JOB", "WHERE", "TOOK", "MESSAGE")))]
    for run in found["history"]:
        count = run["passed"] + run["failed"]
        outcome = run["outcome"] + f" {run['failed'] or count}/{count}" * (count > 1)
        cells = (run["time"], run["commit"][:8], run["run"], run["job"], _where(run))
        took = f"{run['seconds']:.3g}s" * bool(run["seconds"])
        color = {"failed": "red", "passed": "green"}.get(run["outcome"])
        rows.append([styled(outcome, color), *map(one_line, cells), took, one_line(run["message"])[:80]])
    output.say(f"\n{output.table(rows)}")


def _say(found: Document, limit: int) -> None:
    if "history" in found:
        _say_history(found)
    elif found.get("flakiest"):
        _say_totals(found["flakiest"])
        output.say(faint("'stoker blame' tells a flaky test from a bad machine."))
    elif "flakiest" in found:
        output.say("No test has both passed and failed on one commit.")
    elif "slowest" in found:
        rows = [[f"{case['seconds']:.3f}s", one_line(case["job"]), one_line(case["test"])] for case in found["slowest"]]
        output.say(output.table(rows) or "No test's time is known.")
    elif not found["jobs"]:
        output.say("There are no reports. Jobs' reports are picked up by themselves, and 'stoker ingest' takes others.")
    for job in found.get("jobs", ()):
        _say_job(job, limit)


@click.command()
@click.argument("run", required=False)
@click.option("--all", "every", is_flag=True, help="List every test of the run, not only those that failed.")
@click.option("--slowest", is_flag=True, help="The run's slowest tests.")
@click.option("--history", "pattern", metavar="TEST", help="How a test fared. A part of its name or a glob will do.")
@click.option("--flakiest", is_flag=True, help="The tests that most often both passed and failed on one commit.")
@click.option("--job", metavar="JOB", help="Only this job: its id, its name or a glob.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="The most to list.")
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
        jobs = store.observations.latest(project, limit=WINDOW) if over_time else _last_tries(store, project, run)
        jobs = _named(jobs, job) if job else jobs
        jobs = shared_or_by_hand(jobs, by_hand, for_verdicts) if over_time else jobs
        history = History(jobs, store.results.tests(jobs), store.results.names(project)) if over_time else None
        if history and pattern is not None:
            found = _history(store, history, pattern, limit)
        elif history:
            flipped = queries.flips(history)
            found = {"flakiest": queries.totals(history, [test for test, _ in flipped.most_common(limit)], flipped)}
        elif slowest:
            found = {"slowest": _slowest(store, project, jobs, limit)}
        else:
            found = {"jobs": _jobs(store, project, jobs, every)}
    if as_json:
        output.document({"project": project} | found)
    else:
        _say(found, limit)
    return int(any(one["failed"] for one in found.get("jobs", ())))
