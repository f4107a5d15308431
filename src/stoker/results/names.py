"""The names of tests and benchmarks, and the parts that Stoker adds to them."""

import re
import unicodedata

from stoker.wording import strip_escapes

_OUTSIDE_TESTS = "(outside a test)"
_NOT_A_TEST = re.compile(
    r"[^:]*\.py|\(collection\)|pytest\.py::internal|(.*\.)?(setUp|tearDown)(Class|Module)( \(.*\))?"
    rf"|.*{re.escape(_OUTSIDE_TESTS)}"
)


def clean_name(name: str) -> str:
    """Remove the invisible differences that a terminal, a spreadsheet or a file system gives to a name."""
    if name.isascii() and name.isprintable():
        return name.strip()
    return unicodedata.normalize("NFC", strip_escapes(name)).replace("\xa0", " ").strip()


def outside_tests(suite: str) -> str:
    """Return the name for a failure that belongs to a suite, and to none of its tests."""
    return f"{suite} {_OUTSIDE_TESTS}".strip()


def with_setting(name: str, setting: str) -> str:
    return f"{name} [{setting}]" if setting else name


def split_setting(name: str) -> tuple[str, str]:
    """Undo `with_setting`."""
    base, _, rest = name.rpartition(" [")
    return (base, rest[:-1]) if base and rest.endswith("]") else (name, "")


def positions_with_setting(names: list[str]) -> set[int]:
    return {position for position, name in enumerate(names) if " [" in name and split_setting(name)[1]}


def is_real_test(name: str) -> bool:
    """Return whether a name is a test's. Reports list a module or a suite's set-up only while it fails."""
    return not _NOT_A_TEST.fullmatch(split_setting(name)[0])
