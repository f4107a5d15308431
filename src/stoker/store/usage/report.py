"""Adds up the executions and rentals of some projects into a usage report."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import cache, partial

from stoker.config.settings import Settings
from stoker.store.store import Store
from stoker.store.usage.executions import Execution, read_executions
from stoker.store.usage.losses import find_losses
from stoker.store.usage.rental_costs import rental_costs
from stoker.store.usage.rows import Grouping, UsageReport, UsageSum
from stoker.store.usage.runners import find_runner
from stoker.wording import plural

MAX_JUDGED = 6000
"""By default the statistics see only so many jobs, since they take far longer for each than the sums do."""
_MIN_JUDGED = 200
_MAX_JUDGED_PROJECTS = 6
_NAMED_RUNNERS = 3


def known_projects(store: Store) -> list[str]:
    """Return the projects that have had runs, or whose history was imported."""
    query = "SELECT project FROM run_numbers UNION SELECT project FROM imported_runs ORDER BY 1"
    return [project for (project,) in store.database.execute(query)]


class _ReportBuilder:
    """Keeps a sum for each project, workflow file, job and set of labels, and merges those into rows at the end."""

    def __init__(self, settings: Settings) -> None:
        self._runner = cache(partial(find_runner, settings=settings))
        self.sums: defaultdict[tuple[str, str, str, str], UsageSum] = defaultdict(UsageSum)
        self.rented: set[int | None] = set()
        self._guessed: Counter[str] = Counter()
        self._untimed = 0

    def add(self, project: str, job: Execution, loss: str | None) -> None:
        usage, runner = self.sums[project, job.file, job.name, job.labels], self._runner(job.labels)
        gpus, seconds = runner.gpus if job.gpus is None else job.gpus, job.seconds or 0
        if job.seconds is None:
            self._untimed += 1
        elif job.gpus is None and runner.is_guess and (gpus or not job.is_hosted):
            self._guessed[runner.name] += 1
        gpu_seconds = gpus * seconds
        usage.times["all"].add(1, seconds, gpu_seconds)
        if loss:
            usage.times[loss].add(1, seconds, gpu_seconds)
        if job.waited is not None:
            usage.waits.append(job.waited)
        if job.utilisation is not None:
            usage.measured_gpu_seconds += gpu_seconds
            usage.used_gpu_seconds += gpu_seconds * job.utilisation
        if runner.price is not None and job.id not in self.rented:
            usage.charge(runner.price * gpu_seconds / 3600)

    def _notes(self) -> list[str]:
        notes = []
        if self._untimed:
            notes.append(
                f"The times of {plural(self._untimed, 'imported job')} are missing, since an earlier release imported "
                "them. Run 'stoker import' again."
            )
        if self._guessed:
            names = "; ".join(name for name, _ in self._guessed.most_common(_NAMED_RUNNERS))
            notes.append(
                f"The labels of {plural(self._guessed.total(), 'imported job')} give no number of GPUs (such as "
                f"{names}), so one is counted where they name a GPU, and none elsewhere. Set 'gpus' under [runners]."
            )
        return notes

    def report(self, by: Grouping) -> UsageReport:
        groups: defaultdict[tuple[str, ...], UsageSum] = defaultdict(UsageSum)
        total = UsageSum()
        for (project, file, job, labels), usage in self.sums.items():
            keys = {
                "project": (project, project),
                "workflow": (os.path.basename(file), project, file),
                "job": (job, project, file),
                "runner": (self._runner(labels).name,),
            }
            groups[keys[by]].merge(usage)
            total.merge(usage)
        rows = [usage.to_row(*key) for key, usage in groups.items()]
        rows.sort(key=lambda row: (-row.gpu_hours, -row.hours, row.name))
        return UsageReport(by, rows, total.to_row("total"), self._notes())


def _share_out(max_judged: int, counts: Counter[str]) -> dict[str, int]:
    """Divide the jobs to judge among the largest projects, by their sizes. Each analysis also has a fixed cost."""
    largest = (+counts).most_common(_MAX_JUDGED_PROJECTS)
    total = sum(count for _, count in largest)
    return {project: max(_MIN_JUDGED, max_judged * count // total) for project, count in largest}


def usage_report(
    store: Store,
    settings: Settings,
    by: Grouping,
    projects: Collection[str] | None = None,
    days: float | None = None,
    max_judged: int | None = MAX_JUDGED,
) -> UsageReport:
    """Report on the jobs that started in the last `days`, in these projects or else in all."""
    now = time.time()
    since = 0 if days is None else now - days * 86_400
    store.gpu_health.add_up_packed_samples()
    builder = _ReportBuilder(settings)
    for rental in rental_costs(store, since, now):
        if projects is None or rental.project in projects:
            builder.sums[rental.project, rental.file, rental.name, rental.labels].charge(rental.dollars)
            builder.rented.add(rental.job)
    chosen = known_projects(store) if projects is None else projects
    by_project = {project: list(read_executions(store, project, since, now)) for project in chosen}
    counts = Counter({project: len(executions) for project, executions in by_project.items()})
    limits = None if max_judged is None or counts.total() <= max_judged else _share_out(max_judged, counts)
    for project, executions in by_project.items():
        losses = find_losses(store, project, executions, since, limits.get(project, 0) if limits else None)
        for job in executions:
            builder.add(project, job, losses.get(job.id))
    report = builder.report(by)
    if limits:
        where = f" of the {_MAX_JUDGED_PROJECTS} largest projects" if len(+counts) > len(limits) else ""
        report.notes.append(
            f"Lost time is an estimate: flaky tests and bad machines were looked for in about {max_judged:,} of the "
            f"newest jobs{where}, and older failures were matched with those. 'stoker usage --judge-all' looks at all."
        )
    return report
