"""Which cards a request gets. Pure."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Set

from msgspec import Struct

from stoker.config.labels import Need
from stoker.gpu.card import Card

# From the widest grouping to the tightest.
_GROUPINGS: tuple[Callable[[Card], object], ...] = (
    lambda card: (card.vendor, card.arch, card.model),
    lambda card: card.island or card.numa,
    lambda card: card.numa,
    lambda card: card.board,
)


class Request(Struct, frozen=True):
    need: Need
    exclusive: bool = False
    """Waits for, and holds, every card of the machine."""
    share: bool = False
    """Takes cards that processes outside Stoker are using."""
    cards: tuple[str, ...] = ()
    """If given, only the cards with these ids will do."""
    avoid: tuple[str, ...] = ()
    """Boards that will not do."""
    quarantined_too: bool = False
    priority: int = 0
    """Higher ones are served first, and equal ones in order of arrival."""

    def accepts(self, card: Card) -> bool:
        return card.fits(self.need) and card.board not in self.avoid and (not self.cards or card.id in self.cards)


def closest(cards: Sequence[Card], count: int, level: int = 0) -> list[Card]:
    """`count` well-connected cards, from the smallest group that has them, so that large groups stay whole."""
    if level == len(_GROUPINGS) or count >= len(cards):
        return list(cards[:count])
    groups: dict[object, list[Card]] = defaultdict(list)
    for card in cards:
        groups[_GROUPINGS[level](card)].append(card)
    if enough := [group for group in groups.values() if len(group) >= count]:
        return closest(min(enough, key=len), count, level + 1)
    largest = max(groups.values(), key=len)
    return largest + closest([card for card in cards if card not in largest], count - len(largest), level)


def groups(cards: Sequence[Card], size: int) -> list[tuple[str, ...]]:
    """The ids, in groups that cover all cards. A last one that is short is filled up with cards of the others."""
    found, waiting = [], list(cards) if len(cards) >= size else []
    while waiting:
        group = closest(waiting, size)
        group += closest([card for card in cards if card not in group], size - len(group)) if len(group) < size else []
        found.append(tuple(card.id for card in cards if card in group))
        waiting = [card for card in waiting if card not in group]
    return sorted(found)


def _wants(request: Request, cards: Sequence[Card], busy: set[str], barred: Set[str]) -> tuple[list[Card], int]:
    """The cards that would do, and how many of them are needed."""
    fitting = [
        card for card in cards if request.accepts(card) and (request.quarantined_too or card.board not in barred)
    ]
    if request.need.count is None and not request.cards:  # a MIG instance would hide the whole GPUs from CUDA
        fitting = [card for card in fitting if not card.is_mig] or fitting
    usable = [card for card in fitting if request.share or card.id not in busy]
    return usable, request.need.count or max(len(usable), 0 if request.need.optional and not fitting else 1)


def place(
    request: Request,
    earlier: Sequence[Request],
    cards: Sequence[Card],
    leased: set[str],
    busy: set[str],
    barred: Set[str] = frozenset(),
) -> list[Card] | None:
    """The cards to take now, or None to wait. `barred` holds the quarantined boards.

    An earlier request that must wait keeps the free cards it could use, so small ones cannot starve it. One that
    waits for a process outside Stoker keeps nothing, since that may never end.
    """
    free = {card.id for card in cards} - leased
    chosen = None
    for one in (*earlier, request):
        usable, count = _wants(one, cards, busy, barred)
        open_to_it = [card for card in usable if card.id in free]
        chosen = None
        if len(usable) < count:
            continue
        if len(open_to_it) >= count and (not one.exclusive or len(free) == len(cards)):
            chosen = closest(open_to_it, count)
        free -= {card.id for card in (cards if one.exclusive else open_to_it if chosen is None else chosen)}
    return None if chosen is None else sorted(chosen, key=cards.index)
