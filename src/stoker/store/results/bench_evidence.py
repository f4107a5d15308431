"""Collects what the store and the repository know about a benchmark history, for the command and for the pages."""

from functools import partial
from pathlib import Path

from stoker.config.health import VerdictsConfig
from stoker.git.ranges import RangeReader
from stoker.store.results.experiments import confirm_incident
from stoker.store.store import Store
from stoker.verdicts.benchmarks.causes import Evidence
from stoker.verdicts.benchmarks.diffs import Diffs


def collect_evidence(store: Store | None, repository: Path | None, settings: VerdictsConfig) -> Evidence:
    """Return the evidence. `store` must stay open while it is used, and is None for results from a file."""
    diffs = Diffs(RangeReader(repository), settings.inert_paths, settings.relevant_paths) if repository else None
    return Evidence(diffs, store.environments.of, partial(confirm_incident, store)) if store else Evidence(diffs)
