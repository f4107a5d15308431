"""Reads the file that `--times` names."""

import json
from pathlib import Path

from stoker.errors import StokerError, invisible_character_hint
from stoker.files import read_text
from stoker.protocol.job_api import MAX_ITEM_SECONDS

_FORM = 'write a JSON object from item to seconds, such as {"tests/test_gemm.py": 41.5}'


def read_times_file(path: Path) -> dict[str, float]:
    text = read_text(path)
    if "\0" in text:
        raise StokerError(f"{path} is not UTF-8 text, and may be UTF-16", "save it as UTF-8")
    try:
        times = json.loads(text, parse_int=float)
    except json.JSONDecodeError as error:
        hint = invisible_character_hint(text[error.pos : error.pos + 1]) or _FORM
        raise StokerError(f"{path}:{error.lineno}: the file is not valid JSON: {error.msg}", hint) from None
    except RecursionError:
        raise StokerError(f"{path} is nested too deeply", _FORM) from None
    if not isinstance(times, dict):
        raise StokerError(f"{path} does not hold a JSON object", _FORM)
    for item, seconds in times.items():
        if not isinstance(seconds, float) or not 0 <= seconds <= MAX_ITEM_SECONDS:
            message = f"{path}: the time of '{item[:200]}' is {json.dumps(seconds)[:50]}"
            raise StokerError(message, f"give a number of seconds from 0 to {MAX_ITEM_SECONDS:,}")
    return times
