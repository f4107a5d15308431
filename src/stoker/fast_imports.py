"""Makes imports quicker for a command that starts jobs, which loads about 400 modules before the first step.

Much of that time would go into work that changes nothing: searching for files whose folder is known, compiling regular
expressions that are never used, and loading what a library only might need. Whatever is put off here happens on first
use. `benchmarks/beside_act.py` measures the effect.
"""

import importlib
import marshal
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import MAGIC_NUMBER
from types import CodeType, ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.path.dirname(re.__file__))
_PACKAGES = ("stoker", "click", "msgspec", "platformdirs", "yaml")
_compile = re.compile
_lazy_patterns: list["_LazyPattern"] = []


class _LazyPattern:
    """Stands in for a compiled regular expression, and compiles it when it is first used."""

    def __init__(self, pattern: Any, flags: int = 0) -> None:
        self._arguments = pattern, flags
        _lazy_patterns.append(self)

    def compile(self) -> re.Pattern[Any]:
        return _compile(*self._arguments)  # which `re` caches

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """With this, `isinstance` and the functions of `re` take it for the real thing."""
        return re.Pattern

    def __reduce__(self) -> tuple[Any, ...]:
        return _compile, self._arguments

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(self.compile(), name))  # so that later uses cost nothing extra
        return value


@contextmanager
def lazy_patterns() -> Iterator[None]:
    """Inside, `re.compile` puts its work off. Only imports belong there, since a bad pattern is not noticed."""
    re.compile = _LazyPattern  # type: ignore[assignment]
    try:
        yield
    finally:
        re.compile = _compile


def compile_patterns() -> None:
    """Stop putting patterns off, and compile those that were. Otherwise each fork of this process would do so again."""
    re.compile = _compile
    for pattern in _lazy_patterns:
        pattern.compile()


class _LoadedBytecode(SourceFileLoader):
    def __init__(self, name: str, path: str, code: CodeType) -> None:
        super().__init__(name, path)
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        return self._code


class _DirectFinder:
    """Goes straight to the cached bytecode of a module whose folder is known. Python's own finder does the rest."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, stem = name.partition(".")[0], name.rpartition(".")[2]
        if package not in sys.stdlib_module_names and not (path and package in _PACKAGES):
            return None
        folder = path[0] if path else _STANDARD_LIBRARY
        if is_package := not os.access(f"{folder}/{stem}.py", os.F_OK):
            folder, stem = f"{folder}/{stem}", "__init__"
        source, cached = f"{folder}/{stem}.py", f"{folder}/__pycache__/{stem}.{sys.implementation.cache_tag}.pyc"
        try:
            status = os.stat(source)
            with open(cached, "rb", buffering=0) as file:
                data = file.read()
        except OSError:
            return None
        fields = (0, int(status.st_mtime), status.st_size)  # the header of PEP 552
        header = MAGIC_NUMBER + b"".join((field % 2**32).to_bytes(4, "little") for field in fields)
        if not data.startswith(header) or os.fsencode(source) not in data:  # the source has changed, or was moved
            return None
        spec = ModuleSpec(name, _LoadedBytecode(name, source, marshal.loads(data[len(header) :])), origin=source)
        spec.has_location, spec.cached = True, cached
        spec.submodule_search_locations = [folder] if is_package else None
        return spec


def find_modules_directly() -> None:
    if not sys.flags.optimize and not sys.pycache_prefix:  # either gives the cached files other names
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _DirectFinder)


def _import_with_stand_in(name: str, optional: str, stand_in: ModuleType | None) -> None:
    """Import a module, which gets `stand_in` in place of one that it imports. With None, that one seems missing."""
    if optional not in sys.modules:
        sys.modules[optional] = stand_in  # type: ignore[assignment]
        try:
            importlib.import_module(name)
        finally:
            if sys.modules.get(optional) is stand_in:
                del sys.modules[optional]


def import_msgspec() -> None:
    """msgspec imports typing_extensions if that is installed, for what Python 3.11 already has."""
    _import_with_stand_in("msgspec", "typing_extensions", None)


def import_asyncio() -> None:
    """asyncio imports `ssl`, which few runs need. At that time it takes only two exceptions from there."""

    def load_attribute(name: str) -> Any:
        if sys.modules.get("ssl") is stand_in:
            del sys.modules["ssl"]
        return getattr(importlib.import_module("ssl"), name)

    with suppress(ImportError):  # a Python need not have TLS
        from _ssl import SSLSyscallError, SSLWantReadError

        stand_in = ModuleType("ssl")
        vars(stand_in).update(
            SSLSyscallError=SSLSyscallError, SSLWantReadError=SSLWantReadError, __getattr__=load_attribute
        )
        _import_with_stand_in("asyncio", "ssl", stand_in)
