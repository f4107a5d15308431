"""What the pages ask of the analyst."""

from typing import Literal

import msgspec
from msgspec import Struct

from stoker.store.history.queries import Public


class Causes(Struct, tag=True):
    project: str
    jobs: list[int]


class Telemetry(Struct, tag=True):
    job: int


class Results(Struct, tag=True):
    kind: Literal["blame", "heat", "trends", "charts"]
    project: str
    days: int | None
    by_hand: bool
    public: Public | None
    least_change: float


Question = Causes | Telemetry | Results


def command(question: Question) -> tuple[str, ...]:
    return "stoker.server.web.analyst", msgspec.json.encode(question).decode()
