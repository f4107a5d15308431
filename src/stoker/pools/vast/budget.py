"""Decides how long a new rental may last. Each reserves the most that it can cost, so the budget always holds."""

from msgspec import Struct

from stoker.config.pools import VastPoolConfig
from stoker.errors import MachineError
from stoker.protocol.events import Waiting
from stoker.protocol.spec import Payload
from stoker.store.rentals import TEARDOWN_SECONDS, BudgetUse, format_dollars
from stoker.wording import format_duration, plural

_SHORTEST_TIMEOUT = 600
"""A job's timeout is not cut to fewer seconds than this."""
_PRICE_MARGIN = 1.25
"""An offer's price may rise between the search and the request."""


class RentalTerms(Struct, frozen=True):
    price_ceiling: float
    job_timeout: float
    lifetime: float
    """The seconds from the request to the rental's deadline."""


def rental_terms(
    price: float, spec: Payload, entry: VastPoolConfig, use: BudgetUse, pool: str
) -> RentalTerms | Waiting:
    """Return the terms of a rental at this price, or why the job must wait. Raise MachineError if that is no use."""
    ceiling, overhead = min(entry.max_price, price * _PRICE_MARGIN), entry.boot_timeout + spec.cancel_timeout
    left = entry.budget - use.spent - use.reserved
    timeout = min(spec.timeout, left / ceiling * 3600 - overhead - TEARDOWN_SECONDS)
    if use.open >= entry.max_rentals:
        return Waiting(f"one of the pool's {plural(use.open, 'rental')} to end")
    if use.open and timeout < spec.timeout:
        return Waiting(f"the {format_dollars(use.reserved)} that other rentals have set aside")
    least = min(spec.timeout, _SHORTEST_TIMEOUT)
    if timeout < least:
        needed = ceiling * (overhead + least + TEARDOWN_SECONDS) / 3600
        raise MachineError(
            f"nothing was rented: {format_dollars(max(0, left))} is left "
            f"of the budget of {format_dollars(entry.budget)} for "
            f"{entry.budget_days:g} days, and a job of {format_duration(least)} may cost {format_dollars(needed)}",
            f"raise 'budget' under [pools.{pool}]; 'stoker rentals' lists what was spent",
        )
    return RentalTerms(ceiling, timeout, overhead + timeout)
