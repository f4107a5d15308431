"""Describes each break once, however many jobs, branches and kinds of hardware it reached."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from stoker.results.model import Observation
from stoker.verdicts.arrays import Flags, Ints, combine, holds
from stoker.verdicts.findings import Broken, listed, short
from stoker.verdicts.rates import interval
from stoker.verdicts.sheets import WHOLE_JOB, Fleet
from stoker.verdicts.streaks import Judged
from stoker.wording import plural


@dataclass(frozen=True)
class _Spell:
    test: int
    failed: Ints
    good: int | None
    fixed: int | None
    """Jobs, as are the two above."""


@dataclass(frozen=True)
class Break:
    finding: Broken
    failed: Ints


def _spells(judged: Judged) -> list[_Spell]:
    sheet, spells = judged.sheet, []
    for episode in np.flatnonzero(judged.broken).tolist():
        rows = sheet.row[sheet.first[episode] : sheet.last[episode] + 1]
        column = sheet.column[sheet.first[episode]]
        if not judged.trusted[rows].any():  # it only coincides with a break elsewhere
            continue
        rows = rows[_start(judged, rows, column) :]
        passed, start, end = sheet.passed[:, column], sheet.stage[rows[0]], sheet.stage[rows[-1]]
        good = sheet.stage_start[start - 1 - passed[:start][::-1].argmax()] if sheet.passed_before[episode] else None
        fixed = sheet.stage_start[end + passed[end:].argmax()] if sheet.passed_after[episode] else None
        around = (None if row is None else int(sheet.jobs[row]) for row in (good, fixed))
        spells.append(_Spell(int(sheet.tests[column]), sheet.jobs[rows], *around))
    return spells


def _start(judged: Judged, rows: Ints, column: int) -> int:
    """A break does not begin on bad hardware that fails this test most of the time anyway."""
    if judged.trusted[rows[0]]:
        return 0
    sheet = judged.sheet
    failures = (~judged.trusted[sheet.row[sheet.column == column]]).sum()
    return int(judged.trusted[rows].argmax()) if 2 * failures > sheet.ran[~judged.trusted, column].sum() else 0


def _joined(fleet: Fleet, spells: list[_Spell]) -> list[list[_Spell]]:
    """A later spell is the same break if it began while the first lasted, and had not passed since the first began."""
    groups: list[list[_Spell]] = []
    by_name: dict[tuple[int, str], list[list[_Spell]]] = {}
    for spell in sorted(spells, key=lambda spell: (fleet.commit[spell.failed[0]], spell.good is None)):
        earlier = by_name.setdefault((spell.test, fleet.name_of(spell.test, spell.failed[0])), [])
        for group in reversed(earlier):
            head, start = group[0], fleet.commit[spell.failed[0]]
            lasted = start < fleet.commit[head.fixed] if head.fixed is not None else start <= _end(fleet, head)
            if lasted and (spell.good is None or fleet.commit[spell.good] < fleet.commit[head.failed[0]]):
                group.append(spell)
                break
        else:
            earlier.append([spell])
            groups.append(earlier[-1])
    return groups


def _end(fleet: Fleet, spell: _Spell) -> int:
    return int(fleet.commit[spell.failed[-1]])


def _distinct(fleet: Fleet, jobs: Ints, code: Ints) -> list[Observation]:
    return [fleet.jobs[job] for job in jobs[np.unique(code[jobs], return_index=True)[1]].tolist()]


class _Extent:
    """Where and when a break was seen. The thousands of tests that one commit can break share this."""

    def __init__(self, fleet: Fleet, group: list[_Spell], clean: Flags) -> None:
        head = group[0]
        self.failed = failed = np.concatenate([spell.failed for spell in group])
        goods = [spell.good for spell in group if spell.good is not None]
        ends = [spell.fixed for spell in group if fleet.branch[spell.failed[0]] == fleet.branch[head.failed[0]]]
        fixes = [job for job in ends if job is not None]
        first = fleet.jobs[head.failed[0]]
        self.facts = Broken(
            test="",
            kind="job" if head.test == WHOLE_JOB else "test",
            commit=first.commit,
            last_good=fleet.jobs[max(goods, key=fleet.commit.__getitem__)].commit if goods else None,
            fixed_by=fleet.jobs[min(fixes, key=fleet.commit.__getitem__)].commit if fixes == ends else None,
            branch=first.branch,
            hardware=tuple(sorted({job.hardware for job in _distinct(fleet, failed, fleet.hardware)} - {""})),
            machines=tuple(sorted({job.machine for job in _distinct(fleet, failed, fleet.machine)} - {""})),
            commits=len(np.unique(fleet.commit[failed])),
            failures=len(failed),
            tries=len(failed),
            interval=interval(len(failed), len(failed)),
            sentence="",
        )
        others = np.flatnonzero(clean & np.isin(fleet.commit, fleet.commit[failed]))
        others = others[~np.isin(fleet.hardware[others], fleet.hardware[failed])]
        _, kinds = combine(fleet.hardware[others], fleet.suite[others] + 1)
        self._green = [(fleet.jobs[job].hardware, fleet.suites[fleet.suite[job]]) for job in others[kinds].tolist()]

    def passed_on(self, test: int) -> list[str]:
        """The other kinds of hardware on which it passed at the same commits."""
        return sorted({hardware for hardware, suite in self._green if hardware and holds(suite, test)})


def _sentence(name: str, facts: Broken, passed_on: list[str]) -> str:
    where = f" on {listed(facts.hardware)}" * bool(facts.hardware)
    if facts.last_good:
        opening = f"{name} broke{where} at {short(facts.commit)}, after passing at {short(facts.last_good)}"
    else:
        opening = f"{name} has failed{where} since its first run" + f" on {facts.branch}" * bool(facts.branch)
        opening += f", at {short(facts.commit)}" * bool(facts.commit)
    failed = f"it failed {facts.failures} of {facts.tries} jobs over {plural(facts.commits, 'commit')}"
    if facts.machines:
        failed += f" on {len(facts.machines)} machines" if facts.machines[1:] else f" on {facts.machines[0]} alone"
    parts = [failed, f"passed on {listed(passed_on)}" * bool(passed_on)]
    parts.append(f"passed again at {short(facts.fixed_by)}" if facts.fixed_by else "")
    return f"{opening}: {listed(list(filter(None, parts)))}."


def breaks(fleet: Fleet, sheets: list[Judged]) -> list[Break]:
    """Oldest first."""
    clean = np.ones(len(fleet.jobs), bool)
    for sheet in fleet.sheets:
        clean[sheet.jobs[sheet.row]] = False
    extents: dict[object, _Extent] = {}
    found = []
    for group in _joined(fleet, [spell for judged in sheets for spell in _spells(judged)]):
        test = group[0].test
        key = test == WHOLE_JOB, *((spell.failed.tobytes(), spell.good, spell.fixed) for spell in group)
        extent = extents[key] = extents.get(key) or _Extent(fleet, group, clean)
        name = fleet.name_of(test, extent.failed[0])
        sentence = _sentence(name, extent.facts, extent.passed_on(test))
        found.append(Break(replace(extent.facts, test=name, sentence=sentence), extent.failed))
    return found
