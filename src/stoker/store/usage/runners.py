"""Works out a runner's name, price and number of GPUs from a job's labels."""

import msgspec
from msgspec import Struct

from stoker.config.runners import GENERIC_LABELS, resolve
from stoker.config.settings import Settings

_RELEVANT_KEYS = ("gpus", "vendor", "arch", "model", "gpu_hour_price")


class Runner(Struct, frozen=True):
    """What a set of labels stands for."""

    name: str
    price: float | None
    gpus: int
    """How many GPUs an imported job is taken to have had."""
    is_guess: bool
    """Whether the labels leave that number open. It is then 1 if they name a GPU, and otherwise 0."""


def encode_runner_settings(settings: Settings) -> str:
    """Return what `find_runner` needs of the settings, as JSON. The rest of a runner's entry may hold credentials."""
    runners = {name: {key: getattr(entry, key) for key in _RELEVANT_KEYS} for name, entry in settings.runners.items()}
    return msgspec.json.encode({"runners": runners}).decode()


def find_runner(encoded_labels: str, settings: Settings) -> Runner:
    """Resolve a JSON list of labels. The name leaves out those that say nothing, such as `self-hosted`."""
    labels = [label for label in msgspec.json.decode(encoded_labels, type=list[str]) if label]
    if not labels:
        return Runner("(unknown)", None, 0, True)
    runner, lowered = resolve(labels, settings, merge_env=False), set(map(str.lower, labels))
    wanted = runner.requirements
    gpus = int(not wanted.optional) if wanted.count is None else wanted.count
    name = ",".join(sorted(lowered - GENERIC_LABELS or lowered))
    return Runner(name, runner.entry.gpu_hour_price, gpus, wanted.count is None)
