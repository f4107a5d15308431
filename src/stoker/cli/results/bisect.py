"""`stoker bisect`: finds the cause of a failure or a slowdown by experiment."""

import hashlib
import math
import time
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from stoker.bisection.commit_range import Commits
from stoker.bisection.driver import BisectionDriver
from stoker.bisection.repeats import jobs_of_a_try
from stoker.cli.results.bisect_progress import Budget, TerminalOverseer
from stoker.cli.terminal import output
from stoker.cli.terminal.output import dim
from stoker.cli.workflows.flags import RunFlags, RunSetup, selection_options
from stoker.cli.workflows.foreground import ForegroundSession
from stoker.cli.workflows.run_requests import only_request, prepare_requests
from stoker.config.files import home
from stoker.engine.engine import Engine
from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.git.command import Git
from stoker.git.worktree import require_commit
from stoker.pools.local.fork_server import ForkServer
from stoker.project.location import find_project
from stoker.store.history.bisection_documents import bisection_document
from stoker.store.results.bisections import BisectionRecord, BisectionResult
from stoker.store.scheduling.owners import is_owner_alive
from stoker.store.store import Store
from stoker.verdicts.bisection.search import DEFAULT_MAX_TRIES
from stoker.wording import format_duration, strip_escapes

_RESUME_SECONDS = 86_400
"""Older tries may have met another environment, so they cannot be compared with new ones."""


def _fingerprint(record: BisectionRecord, request: RunRequest) -> str:
    question = (record.good, record.bad, record.first_parent, record.test, record.benchmark)
    setting = (request.folder, request.source, request.event.name, request.event.ref, request.inputs, request.vars)
    choices = (request.selection_key, request.selection.force, request.options)
    return hashlib.sha256(msgspec.json.encode([question, setting, choices], order="sorted")).hexdigest()


def _resumable(store: Store, wanted: BisectionRecord) -> BisectionRecord | None:
    """Return the latest bisection of the same question, if it stopped early or its command was killed."""
    same = (other for other in store.bisections.of_project(wanted.project) if other.fingerprint == wanted.fingerprint)
    if not (latest := next(same, None)) or latest.updated_at < time.time() - _RESUME_SECONDS:
        return None
    has_stopped = (
        latest.result.may_resume if latest.result else not is_owner_alive(store.home / "owners" / latest.owner)
    )
    return latest if has_stopped else None


def _report(store: Store, record: BisectionRecord, result: BisectionResult, as_json: bool) -> None:
    document = bisection_document(store, record)
    color = "yellow" if result.verdict == "unsure" else "green"
    output.echo(f"\n{output.styled(f'Verdict: {result.verdict}', color, bold=True)}", as_json)
    output.echo(strip_escapes(result.sentence), as_json)
    confidence = f"Confidence: {min(result.confidence, 0.999):.1%}. " if result.verdict != "unsure" else ""
    cost = f"Tries: {document.tries}, in {format_duration(document.gpu_seconds)} of GPU time."
    output.echo(dim(f"{confidence}{cost} 'stoker logs RUN' shows the log of each."), as_json)
    if result.may_resume:
        output.echo("To go on from here, repeat the command.", as_json)
    if as_json:
        output.print_json(document)


@click.command()
@click.option("--good", required=True, metavar="REF", help="A commit at which it passed, or was fast.")
@click.option("--bad", default="HEAD", metavar="REF", show_default=True, help="A later one at which it is not.")
@click.option("--test", default="", metavar="NAME", help="Follow this test, whatever the rest of the job does.")
@click.option("--benchmark", default="", metavar="NAME", help="Find the commit that made this benchmark worse.")
@click.option("--first-parent", is_flag=True, help="Take a merge as one commit, and do not search its branch.")
@click.option(
    "--max-tries",
    type=click.IntRange(1),
    default=DEFAULT_MAX_TRIES,
    metavar="N",
    show_default=True,
    help="Start no more tries than this.",
)
@click.option(
    "--max-hours",
    type=click.FloatRange(0, min_open=True),
    default=24,
    metavar="HOURS",
    show_default=True,
    help="Start no try after this much GPU time.",
)
@click.option(
    "--parallel",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Tries at once. Default: as many as the GPUs hold, up to 8, or 1 for a benchmark.",
)
@click.option(
    "--allow-environment", is_flag=True, help="Repeat a job even if it has an environment, and so may deploy."
)
@click.option("--fresh", is_flag=True, help="Start again, even if the same bisection could be resumed.")
@selection_options
@click.pass_obj
def bisect(
    fork_server: ForkServer | None,
    /,
    good: str,
    bad: str,
    test: str,
    benchmark: str,
    first_parent: bool,
    max_tries: int,
    max_hours: float,
    parallel: int | None,
    allow_environment: bool,
    fresh: bool,
    **options: Any,
) -> int:
    """Find the commit that broke a job or a test, or slowed a benchmark, or show that none did.

    The good and the bad commit are repeated first, until it is known whether they differ. The working tree is left
    alone. The status is 1 if the verdict is 'unsure'.
    """
    flags = RunFlags(**options, ref=bad)
    if len(flags.jobs) != 1:
        raise StokerError("a bisection takes one job", "name it with --job ID; 'stoker plan' lists the jobs")
    if test and benchmark:
        raise StokerError("--test and --benchmark cannot be combined", "remove one of them")
    if flags.shell_on_failure:
        raise StokerError("--shell-on-failure would hold up the tries", "use it with 'stoker run --ref COMMIT'")
    if math.isnan(max_hours):
        raise StokerError("--max-hours must be a number")
    good = require_commit(find_project(flags.files).tree, "--good", good)
    setup = RunSetup(flags, "--bad")
    with Store(home()) as store:
        request, workflow = only_request(*prepare_requests(setup, store), "bisect")
        deploying = (job.id for job, _ in jobs_of_a_try(workflow, setup.selection) if job.environment is not None)
        if not allow_environment and (job_id := next(deploying, "")):
            hint = "add --allow-environment if that does no harm, and leave out the steps that deploy with --skip-step"
            raise StokerError(f"'{job_id}' has an environment, so each try could deploy an old commit", hint)
        commits = Commits(Git(Path(request.folder)), good, request.sha, first_parent)
        path = setup.selection.path_of_named_job(workflow)
        request = replace(request, selection=replace(setup.selection, jobs=(path,)))
        record = BisectionRecord(
            project=request.project,
            file=workflow.file,
            job=path,
            matrix=flags.matrix,
            test=test,
            benchmark=benchmark,
            good=good,
            bad=request.sha,
            first_parent=first_parent,
        )
        record.fingerprint = _fingerprint(record, request)
        record = (not fresh and _resumable(store, record)) or record
        session = ForegroundSession(store, setup.settings, fork_server, flags, setup.secrets, shows_jobs=flags.plain)
        overseer = TerminalOverseer(session, Budget(max_tries, 3600 * max_hours), store.bisections.tries(record))

        async def drive(engine: Engine) -> BisectionResult:
            record.owner, record.result = engine.owner.name, None
            if record.id:
                store.bisections.save(record)
            else:
                store.bisections.create(record, msgspec.json.encode(request))
            overseer.announce(record, commits)
            return await BisectionDriver(engine, record, overseer, parallel).run()

        result = session.run(drive)
        _report(store, record, result, flags.as_json)
        last_try = store.bisections.tries(record)[-1:]
    if session.interrupts:
        return 130
    if result.verdict != "unsure":
        return 0
    return 3 if any(record.machine_fault for record in last_try) else 1
