"""Runs every search for obstacles over one planned leg."""

from collections.abc import Iterable, Iterator

from stoker.checks.obstacles import credentials, home_paths, images, machine_paths, privileges, tools
from stoker.checks.obstacles.activities import leg_contexts, list_activities
from stoker.checks.obstacles.model import CERTAINTIES, Machine, Obstacle, Place, Placement, RunConditions
from stoker.config.pools import KubernetesPoolConfig, VastPoolConfig
from stoker.config.runners import ResolvedRunner, find_entry_name
from stoker.workflow.plan import LegSource


def runs_on_place(source: LegSource) -> Place:
    job = source.job
    return Place(source.workflow.file, source.workflow.source, job.runs_on.at if job.runs_on else job.at)


def _search(
    source: LegSource, runner: ResolvedRunner | None, pool: str, machine: Machine | None, conditions: RunConditions
) -> Iterator[Obstacle]:
    contexts, settings = leg_contexts(source), conditions.settings
    activities = list_activities(source, contexts, (runner.entry.env if runner else {}) | conditions.env, conditions)
    yield from credentials.check_environment(source, contexts, conditions.secrets)
    yield from credentials.check_tokens(source, activities)
    if runner is None:
        return
    runs_on = runs_on_place(source)
    if machine:
        if error := machine.hardware_error(runner):
            yield runs_on.obstacle("hardware", "certain", runner.label, error.message, error.hint)
        yield from images.check(source, contexts, activities, runner.entry.image, runs_on, machine, settings.containers)
    if runner.entry.image or images.image_of(source.job.container, contexts):
        return  # the steps have what the image has
    placement = Placement(
        runner=runner,
        table=f'[runners."{find_entry_name(runner.labels, settings) or runner.label}"]',
        machine=machine,
        is_rented=isinstance(settings.pools.get(pool), KubernetesPoolConfig | VastPoolConfig),
    )
    yield from privileges.check(activities, placement, conditions.allow_sudo, runs_on)
    yield from home_paths.check(activities, placement)
    if machine:
        yield from machine_paths.check(activities, placement, machine)
        yield from tools.check(activities, placement, machine)


def _distinct(obstacles: Iterable[Obstacle]) -> list[Obstacle]:
    """Keep the first of the most certain obstacles for each kind and subject."""
    found: dict[tuple[str, str], Obstacle] = {}
    for obstacle in sorted(obstacles, key=lambda obstacle: CERTAINTIES.index(obstacle.certainty)):
        found.setdefault((obstacle.kind, obstacle.subject), obstacle)
    return list(found.values())


def find_obstacles(
    source: LegSource, runner: ResolvedRunner | None, pool: str, machine: Machine | None, conditions: RunConditions
) -> list[Obstacle]:
    """Return the obstacles of a leg on Linux, the most certain first.

    `runner` is None if the leg's labels are not known yet, and `machine` if its machine cannot be examined from here.
    """
    return _distinct(_search(source, runner, pool, machine, conditions))
