"""Finds containers that cannot be started, for want of an engine or of their image."""

from collections.abc import Iterator

from stoker.checks.analysis.symbolic import Contexts, Unknown, evaluate_node_partially, known_text
from stoker.checks.obstacles.activities import UNKNOWN, Activity, Used
from stoker.checks.obstacles.model import Certainty, Machine, Obstacle, Place
from stoker.config.containers import ContainersConfig
from stoker.workflow.nodes import Node, fields
from stoker.workflow.plan import LegSource


def image_of(node: Node | None, contexts: Contexts) -> str:
    """Return the image of a `container` or a service. It is empty if there is none, and may hold UNKNOWN."""
    value = evaluate_node_partially(fields(node).get("image", node), contexts)
    if isinstance(value, dict):
        value = value.get("image")
    return UNKNOWN if isinstance(value, Unknown) else known_text(value).strip()


def _wanted_images(
    source: LegSource, contexts: Contexts, activities: list[Activity], runner_image: str | None, runs_on: Place
) -> Iterator[tuple[str, Place, Certainty]]:
    job = source.job
    for node in (job.container, *fields(job.services).values()):
        if node and (image := image_of(node, contexts)):
            place = Place(runs_on.file, runs_on.source, fields(node).get("image", node).at)
            yield image, place, "likely" if image == UNKNOWN else "certain"
    if runner_image and not image_of(job.container, contexts):
        yield runner_image, runs_on, "certain"
    for used in activities:
        if isinstance(used, Used) and not used.circumstances.handled:
            if used.action.kind == "docker":
                yield used.action.text, used.place, used.certainty()
            elif used.action.name in ("docker/build-push-action", "docker/setup-buildx-action"):
                yield UNKNOWN, used.place, used.certainty()


def check(
    source: LegSource,
    contexts: Contexts,
    activities: list[Activity],
    runner_image: str | None,
    runs_on: Place,
    machine: Machine,
    settings: ContainersConfig,
) -> Iterator[Obstacle]:
    """No registry is asked, so an image that would be pulled gets only a note."""
    for written, place, certainty in _wanted_images(source, contexts, activities, runner_image, runs_on):
        name = settings.image_for(written.removeprefix("docker://"))
        if error := machine.engine_error():
            yield place.obstacle("tool", certainty, "docker", error.message, error.hint)
        elif written != UNKNOWN and not machine.has_image(name):
            message = f"the image {name} is not on this machine"
            hint = "pull or build it, or map it under [containers.images]"
            if settings.pull == "never":
                yield place.obstacle("image", certainty, name, f'{message}, and pull = "never" is set', hint)
            elif name.startswith("localhost/"):
                yield place.obstacle("image", "likely", name, message, hint)
            else:
                hint = f"if its registry is out of reach or needs a login, {hint}"
                yield place.obstacle("image", "note", name, f"{message}, so the job has to pull it", hint)
