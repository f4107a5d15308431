"""How long a new rental may last. Each one sets aside the most that it can cost, so the budget holds in any case."""

from msgspec import Struct

from stoker.config.vast import VastEntry
from stoker.errors import MachineError
from stoker.pools.vast.ledger import TEARDOWN, Account, dollars
from stoker.protocol.spec import Payload
from stoker.wording import duration, plural

_LEAST = 600
"""A job's time limit is not cut to less than this."""
_LEEWAY = 1.25
"""An offer's price may rise between the search and the request."""


class Terms(Struct, frozen=True):
    ceiling: float
    timeout: float
    """The job's."""
    seconds: float
    """From the request to the deadline."""


def terms(price: float, spec: Payload, entry: VastEntry, account: Account, pool: str) -> Terms | str:
    """Or what the job waits for. Raises MachineError if waiting would not help."""
    ceiling, overhead = min(entry.max_price, price * _LEEWAY), entry.boot_timeout + spec.cancel_timeout
    left = entry.budget - account.spent - account.reserved
    timeout = min(spec.timeout, left / ceiling * 3600 - overhead - TEARDOWN)
    if account.open >= entry.max_rentals:
        return f"one of the pool's {plural(account.open, 'rental')} to end"
    if account.open and timeout < spec.timeout:
        return f"the {dollars(account.reserved)} that other rentals have set aside"
    if timeout < (least := min(spec.timeout, _LEAST)):
        needed = ceiling * (overhead + least + TEARDOWN) / 3600
        raise MachineError(
            f"nothing was rented: {dollars(max(0, left))} is left of the budget of {dollars(entry.budget)} for "
            f"{entry.budget_days:g} days, and a job of {duration(least)} may cost {dollars(needed)}",
            f"raise 'budget' under [pools.{pool}]; 'stoker rentals' lists what was spent",
        )
    return Terms(ceiling, timeout, overhead + timeout)
