"""Recognises from its output that an item ran out of memory, by the same rules as for a job's log."""

import os
import re
from pathlib import Path

from stoker.verdicts.logs.lines import clean_lines

_KINDS = ("gpu-memory", "host-memory")
_TAIL_BYTES = 8 << 20


def last_lines(output: Path, size: int) -> list[str]:
    """Return the lines in the last `size` bytes of a file."""
    with output.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read().decode(errors="replace").split("\n")


def shows_lack_of_memory(output: Path) -> bool:
    """Any such line counts, not only the last error, since one test can run out of memory while another just fails."""
    from stoker.verdicts.logs.rules import RuleSet, built_in

    patterns = [pattern for rule in built_in().rules if rule.kind in _KINDS for pattern in rule.patterns]
    mentions_memory = re.compile("|".join(patterns)).search
    suspects = clean_lines([line for line in last_lines(output, _TAIL_BYTES) if mentions_memory(line)])
    rules = RuleSet()
    return any((rule := rules.match(line.text)) and rule.kind in _KINDS for line in suspects)
