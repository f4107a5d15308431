"""Adds up the executions and rentals of some projects into a usage report."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import cache, partial

from stoker.config.settings import Settings
from stoker.store.store import Store
from stoker.store.usage.executions import ExecutionGroup, read_executions
from stoker.store.usage.losses import find_losses
from stoker.store.usage.rental_costs import rental_costs
from stoker.store.usage.rows import Grouping, PackingGain, UsageReport, UsageSum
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
        self._guessed: Counter[str] = Counter()
        self._untimed = 0

    def add(self, project: str, group: ExecutionGroup, losses: Mapping[int | str, str]) -> None:
        usage, runner = self.sums[project, group.file, group.name, group.labels], self._runner(group.labels)
        gpus = runner.gpus if group.gpus is None else group.gpus
        self._untimed += group.jobs - group.timed_jobs
        if group.gpus is None and group.timed_jobs and runner.is_guess and (gpus or not group.is_hosted):
            self._guessed[runner.name] += group.timed_jobs
        usage.times["all"].add(group.jobs, group.seconds, gpus * group.charged_seconds)
        for job in group.failed:
            if job.id in losses:
                usage.times[losses[job.id]].add(1, job.seconds, gpus * job.gpu_share * job.seconds)
        usage.waits += group.waits
        usage.measured_gpu_seconds += gpus * group.measured_seconds
        usage.used_gpu_seconds += gpus * group.busy_seconds
        usage.packable_gpu_seconds += gpus * group.packable_seconds
        if runner.price is not None and not group.is_rented:
            usage.charge(runner.price * gpus * group.charged_seconds / 3600)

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

    def _packing_gains(self) -> list[PackingGain]:
        gains = [
            PackingGain(job, project, file, self._runner(labels).name, *usage.hours_held_and_packable)
            for (project, file, job, labels), usage in self.sums.items()
            if usage.packable_gpu_seconds
        ]
        return sorted(gains, key=lambda gain: (-gain.packable_gpu_hours, gain.name))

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
        return UsageReport(by, rows, total.to_row("total"), self._notes(), self._packing_gains())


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
    builder, rented = _ReportBuilder(settings), set()
    for rental in rental_costs(store, since, now):
        if projects is None or rental.project in projects:
            builder.sums[rental.project, rental.file, rental.name, rental.labels].charge(rental.dollars)
            rented.add(rental.job)
    chosen = known_projects(store) if projects is None else projects
    by_project = {project: list(read_executions(store, project, since, now, rented)) for project in chosen}
    counts = Counter({project: sum(group.jobs for group in groups) for project, groups in by_project.items()})
    limits = None if max_judged is None or counts.total() <= max_judged else _share_out(max_judged, counts)
    for project, groups in by_project.items():
        failed = [job for group in groups for job in group.failed]
        losses = find_losses(store, project, failed, since, limits.get(project, 0) if limits else None)
        for group in groups:
            builder.add(project, group, losses)
    report = builder.report(by)
    if limits:
        where = f" of the {_MAX_JUDGED_PROJECTS} largest projects" if len(+counts) > len(limits) else ""
        report.notes.append(
            f"Lost time is an estimate: flaky tests and bad machines were looked for in about {max_judged:,} of the "
            f"newest jobs{where}, and older failures were matched with those. 'stoker usage --judge-all' looks at all."
        )
    return report
