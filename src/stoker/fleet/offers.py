"""What a pool can do for a waiting job at this moment, and which of several pools' offers is the best. No I/O."""

from typing import TypeAlias

from msgspec import Struct

from stoker.errors import MachineError
from stoker.protocol.events import Waiting

ANSWER_GRACE = 5.0
"""How many seconds a job that could start waits for other machines to say whether they suit it better."""
_CAUSES_IN_MESSAGE = 8


class Start(Struct, frozen=True):
    """The job can start now."""

    machine: str = ""
    """Empty if the pool chooses the machine."""
    gpus: tuple[str, ...] = ()
    """The GPUs that it is expected to get."""
    is_second_best: bool = False
    """The job would rather wait for another pool, for example because it has already failed on this machine."""
    warnings: tuple[str, ...] = ()


class Join(Struct, frozen=True):
    """The job can wait in the queue of a machine or of a cluster, where it holds its place among other people's."""

    machine: str = ""
    is_second_best: bool = False
    warnings: tuple[str, ...] = ()


class Busy(Struct, frozen=True):
    """A machine fits the job, and will come free. With no `waiting`, the wait is too short to mention."""

    waiting: Waiting | None
    is_second_best: bool = False


class Undecided(Struct, frozen=True):
    """The pool's machines have just been asked, and their answer is worth waiting for."""


class OutOfService(Struct, frozen=True):
    """Every machine that may fit the job is drained, quarantined or out of reach."""

    waiting: Waiting
    error: MachineError
    """For a job that cannot wait, or has waited too long."""
    quarantined_boards: tuple[str, ...] = ()


class Refusal(Struct, frozen=True):
    """No machine of the pool can take the job, however long it waits."""

    error: MachineError


Offer: TypeAlias = Start | Join | Busy | Undecided | OutOfService | Refusal


def rank(offer: Offer) -> tuple[int, int]:
    """Return a key by which better offers sort first."""
    match offer:
        case Undecided():
            return 0, 0
        case Start() | Join() | Busy():
            return offer.is_second_best, (Start, Join, Busy).index(type(offer))
        case OutOfService():
            return 2, 0
        case Refusal():
            return 2, 1


def for_next_in_line(offer: Offer) -> Offer:
    """Return the offer for the jobs behind one that asks for the same. It leaves out details that change often."""
    if isinstance(offer, Busy) and offer.waiting and offer.waiting.detail:
        return Busy(Waiting(f"{offer.waiting.reason}, behind other jobs that ask for the same"))
    return offer


def list_causes(causes: dict[str, str]) -> str:
    """Say what is wrong with each machine."""
    sentences = [f"{machine}: {cause}" for machine, cause in causes.items()]
    if len(sentences) > _CAUSES_IN_MESSAGE:
        sentences[_CAUSES_IN_MESSAGE:] = [f"{len(sentences) - _CAUSES_IN_MESSAGE} more machines"]
    return ". ".join(sentences)
