"""Quarantines the boards that a verdict names. It is run as `python -m stoker.agent.verdict WHY [BOARD...]`."""

import sys
from collections.abc import Iterator, Sequence

from stoker.gpu import quarantine
from stoker.gpu.findings import Finding
from stoker.gpu.inventory import discover


def condemn(boards: Sequence[str], why: str) -> Iterator[str]:
    """With no boards named, all of the machine's. Gives what the user is to be told."""
    gpus = discover().gpus
    for gpu in {gpu.board: gpu for gpu in gpus if not boards or gpu.board in boards}.values():
        outcome = quarantine.report(gpu, [Finding("verdict", "fault", why)], gpus)
        if outcome.message and outcome.action != "already":
            yield outcome.message


if __name__ == "__main__":
    print(*condemn(sys.argv[2:], sys.argv[1]), sep="\n")
