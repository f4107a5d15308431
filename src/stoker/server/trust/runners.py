"""Which runner may take a served job."""

from msgspec.structs import replace

from stoker.config import runners
from stoker.config.runners import ResolvedRunner
from stoker.config.settings import Settings
from stoker.errors import MachineError, suggest


def _is_for_forks(pool: str, settings: Settings) -> bool:
    return pool in settings.pools and settings.pools[pool].forks


def for_trusted(runner: ResolvedRunner, settings: Settings) -> ResolvedRunner:
    """Check the runner of a trusted job.

    A workflow for GitHub's disposable machines runs here only if that is configured.
    """
    is_hosted = runner.requirements.count == 0 and any(label.lower().startswith("ubuntu") for label in runner.labels)
    if (is_hosted or runner.requirements.optional) and not runners.find_entry_name(runner.labels, settings):
        what = "is a GitHub-hosted runner" if is_hosted else "names no hardware"
        hint = (
            f"to run it here, add [runners.\"{runner.label}\"] with 'gpus = 0', or the number of GPUs, to stoker.toml"
        )
        raise MachineError(f"'{', '.join(runner.labels)}' {what}, and no runner is configured for it", hint)
    if pool := next((pool for pool in runner.entry.pools if _is_for_forks(pool, settings)), None):
        hint = "give this label another pool, and send its forks to an entry of their own with 'forks = \"ENTRY\"'"
        raise MachineError(f"the pool '{pool}' is set aside for forks, so it takes no trusted job", hint)
    return runner


def for_fork(runner: ResolvedRunner, settings: Settings) -> ResolvedRunner:
    """Return the runner for a fork's job. Raises MachineError unless it takes forks and isolates them."""
    name = runners.find_entry_name(runner.labels, settings) or runner.label
    if (other := runner.entry.forks) and isinstance(other, str):
        if other not in settings.runners:
            message = f"'forks' in [runners.\"{name}\"] names the unknown entry '{other}'"
            raise MachineError(message, suggest(other, settings.runners))
        name, runner = other, runners.resolve_with_entry(runner.labels, other, settings)
    entry, table = runner.entry, f'[runners."{name}"]'
    if entry.forks is not True:
        hint = f"to allow it, set 'forks = true' and an 'image' under {table} in stoker.toml"
        raise MachineError(f"'{', '.join(runner.labels)}' takes no job of a fork's pull request", hint)
    if not entry.image and not all(_is_for_forks(pool, settings) for pool in entry.pools):
        hint = f"set 'image' under {table}, or give it a remote pool that has 'forks = true'"
        raise MachineError("a fork's job cannot run directly on a machine that trusted jobs use", hint)
    return replace(runner, entry=replace(entry, keep=()))
