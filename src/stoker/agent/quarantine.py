"""`python -m stoker.agent.quarantine REASON [PHYSICAL_GPU...]`: quarantines the GPUs that a verdict names."""

import sys
from collections.abc import Iterator, Sequence

from stoker.gpu.health import quarantine
from stoker.gpu.health.records import HealthFinding
from stoker.gpu.inventory import discover


def quarantine_gpus(boards: Sequence[str], reason: str) -> Iterator[str]:
    """Quarantine these physical GPUs, or all of the machine's if none is named. Yield messages for the user."""
    gpus = discover().gpus
    by_board = {gpu.board: gpu for gpu in gpus if not boards or gpu.board in boards}
    for gpu in by_board.values():
        outcome = quarantine.auto_quarantine(gpu, [HealthFinding("verdict", "fault", reason)], gpus)
        if outcome.message and outcome.action != "already":
            yield outcome.message


if __name__ == "__main__":
    print(*quarantine_gpus(sys.argv[2:], sys.argv[1]), sep="\n")
