"""Finds the mistakes in `[scale_sets]` tables that can be found without asking GitHub."""

import re

from stoker.config import runners
from stoker.config.pools import KubernetesPoolConfig, VastPoolConfig
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.github.client import parse_api_url
from stoker.github.scale_sets.target import parse_target
from stoker.pools.base.backend import require_linux
from stoker.server.trust.runners import for_trusted

_LABEL = re.compile(r"[^\s,]{1,256}")


def _check_set(label: str, settings: Settings) -> None:
    if not _LABEL.fullmatch(label) or not label.isprintable():
        raise StokerError("its name cannot be a label", "write it as in 'runs-on', without spaces or commas")
    if sum(other.lower() == label.lower() for other in settings.scale_sets) > 1:
        raise StokerError("another set's name differs only in case, which GitHub ignores", "remove one of them")
    parse_target(settings.scale_sets[label].url).check_api(parse_api_url(settings.github.api, has_token=True))
    runner = for_trusted(runners.resolve([label], settings), settings)
    require_linux(runner)
    for pool in runner.entry.pools if runner.entry.image else ():
        if not isinstance(settings.pools.get(pool), KubernetesPoolConfig | VastPoolConfig):
            hint = "remove 'image' from the label's [runners] entry, and give the jobs a 'container'"
            raise StokerError(f"the pool '{pool}' cannot start GitHub's runner in an image", hint)
    if not (settings.github.app_id or settings.github.token_env):
        hint = "create an App with 'stoker github-app --runners', or name a token as 'token_env' under [github]"
        raise StokerError("Stoker has no login to GitHub", hint)


def check_scale_sets(settings: Settings) -> None:
    for label in settings.scale_sets:
        try:
            _check_set(label, settings)
        except StokerError as error:
            raise StokerError(f'[scale_sets."{label}"]: {error.message}', error.hint) from None
