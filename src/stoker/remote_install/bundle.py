"""Packs this version of Stoker, with the libraries that a worker needs, for a machine that has only Python.

That machine needs no network. Compiled libraries come from this installation if they fit it; otherwise this side
downloads the same versions for its Python and CPU, once.
"""

import hashlib
import importlib.metadata
import importlib.util
import io
import os
import re
import shlex
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import stoker
from stoker.errors import MachineError
from stoker.remote_install import installer, portable

_COMPILED = ("msgspec", "pyyaml", "regex")
_PURE = ("click", "h11", "httpx", "nvidia-ml-py", "platformdirs")
_MAIN = """
import gc, runpy, sys
gc.set_threshold(50_000)  # imports create many objects and no garbage
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""
_PLATFORM = re.compile(r"cp3(\d\d)-(\w{1,20})-(?:glibc2\.(\d\d)[.\d]{0,9}|musl)", re.ASCII)
_CHECK_PYTHON = (
    "import sys; sys.exit(sys.version_info < (3, 11) or sys.implementation.name != 'cpython' or 't' in sys.abiflags)"
)
_PYTHONS_OFF_PATH = (
    "/usr/local/bin/python3 /opt/conda/bin/python3 /venv/*/bin/python3 ~/.local/bin/python3* ~/*conda3/bin/python3 "
    "~/miniforge3/bin/python3 ~/.pyenv/versions/3.*/bin/python3 ~/.local/share/uv/python/*/bin/python3"
)
_ENGINE_ONLY = re.compile(r"stoker/(bisection|checks|cli|engine|fleet|github|pools|project|server|store|verdicts)/")
NO_PYTHON = 127
"""The exit status of `python_command` on a machine without a suitable Python."""
_UNCHECKED = struct.pack("<I", 1)
"""The flags of a bytecode file that Python does not compare with its source."""
_DOWNLOAD_TIMEOUT = 300
_building = threading.Lock()


def python_command(program: str, python: str = "") -> str:
    """Return a POSIX shell command that finds a suitable Python, and runs `program` with `installer`'s functions.

    Its standard input is left to the program. This side's minor version is preferred, since it needs no download.
    """
    minors = dict.fromkeys((f".{sys.version_info.minor}", "", *(f".{minor}" for minor in range(15, 10, -1))))
    on_path = [f"python3{minor}" for minor in minors]
    candidates = shell_path(python) if python else " ".join([*on_path, _PYTHONS_OFF_PATH])
    source = f"{Path(installer.__file__).read_text('utf-8')}\n{program}"
    problem = f"'{python}' is not Python 3.11 or later there" if python else "it has no Python 3.11 or later"
    return (
        f'{{ for python in {candidates}; do "$python" -ISc {shlex.quote(_CHECK_PYTHON)} </dev/null >/dev/null 2>&1 && '
        f'exec "$python" -ISc {shlex.quote(source)}; done; echo {shlex.quote(problem)} >&2; exit {NO_PYTHON}; }}\n'
    )


def shell_path(path: str) -> str:
    """Quote a path for the shell, except for a leading '~/'."""
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)


def _files_under(top: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    for path in sorted(top.rglob("*")):
        if path.is_file() and _is_wanted(name := prefix + path.relative_to(top).as_posix()):
            yield name, path


def _is_wanted(name: str) -> bool:
    return not name.startswith((".", "bin/", "regex/tests/")) and "__pycache__" not in name


@cache
def _own_files() -> dict[str, bytes]:
    """Return Stoker's files. They are read once, so that an upgrade under a running server cannot mix two versions."""
    files = {name: path.read_bytes() for name, path in _files_under(Path(stoker.__file__).parent, "stoker/")}
    return files | {"__main__.py": _MAIN.encode()}


@cache
def _libraries() -> dict[str, importlib.metadata.Distribution]:
    found, wanted = {}, [*_COMPILED, *_PURE]
    while wanted:
        if (name := wanted.pop().lower()) not in found:
            with suppress(importlib.metadata.PackageNotFoundError):  # one for another system or Python
                found[name] = importlib.metadata.distribution(name)
                requirements = found[name].requires or ()
                wanted += (re.split(r"[^\w.-]", line)[0] for line in requirements if "extra" not in line)
    return found


@cache
def version() -> str:
    """Return a version string that changes whenever the code or a library does."""
    libraries = sorted((name, library.version) for name, library in _libraries().items())
    digest = hashlib.sha256(repr(libraries).encode())
    for name, data in _own_files().items():
        digest.update(f"{name} {len(data)} ".encode() + data)
    return f"{stoker.__version__}-{digest.hexdigest()[:12]}"


def _runs_on(library: importlib.metadata.Distribution, platform: str) -> bool:
    """Return whether the copy that is installed here runs on that platform."""
    if platform == installer.platform():
        return True
    python, cpu, libc = platform.split("-")
    tags = re.findall(
        rf"^Tag: (?:{python}-{python}|py3-none)-manylinux_2_(\d+)_{cpu}$", library.read_text("WHEEL") or "", re.M
    )
    return libc != "musl" and any(int(least) <= int(libc.split(".")[1]) for least in tags)


def _download(pins: list[str], platform: re.Match[str], into: Path) -> None:
    from uv import find_uv_bin

    minor, cpu, glibc = platform.groups()
    system = "unknown-linux-musl"
    if glibc:
        system = "manylinux_2_28" if int(glibc) >= 28 else "manylinux_2_17"
    command = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "--link-mode=copy"]
    command += [f"--python={sys.executable}", f"--python-version=3.{minor}", f"--python-platform={cpu}-{system}"]
    into.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=into.parent) as scratch:
        try:
            subprocess.run(
                [*command, "--target=draft", *pins],
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_DOWNLOAD_TIMEOUT,
                check=True,
            )
        except subprocess.SubprocessError as error:
            errors = " ".join((getattr(error, "stderr", None) or b"it timed out").decode(errors="replace").split())
            raise MachineError(
                f"cannot download {', '.join(pins)} for its Python 3.{minor} on {cpu}: {errors[:300]}",
                "let this machine reach a package index (UV_DEFAULT_INDEX names one), or give both the same Python",
            ) from None
        with suppress(OSError):  # another process was first
            os.rename(f"{scratch}/draft", into)


def _downloaded(names: list[str], platform: str, home: Path) -> Path:
    """Return a folder with these libraries for that platform, in the versions installed here. This blocks."""
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in names]
    folder = home / "bundles" / f"{platform}-{hashlib.sha256(repr(pins).encode()).hexdigest()[:12]}"
    if not folder.exists():
        _download(pins, _parse_platform(platform), folder)
    return folder


def uv_folder(platform: str, home: Path) -> Path:
    """Return a folder that holds uv and uvx for that platform. This blocks."""
    from uv import find_uv_bin

    _parse_platform(platform)
    if _runs_on(importlib.metadata.distribution("uv"), platform):
        return Path(find_uv_bin()).parent
    return _downloaded(["uv"], platform, home) / "bin"


def _parse_platform(platform: str) -> re.Match[str]:
    if not (match := _PLATFORM.fullmatch(platform)):
        raise MachineError(f"jobs run on Linux only, and it is {platform[:60]!a}")
    return match


def _bytecode(path: Path, source: bytes) -> bytes:
    """Return this installation's bytecode for a module, marked as valid for any copy of it. It may have none."""
    with suppress(OSError):
        compiled, status = Path(importlib.util.cache_from_source(str(path))).read_bytes(), path.stat()
        stamp = struct.pack("<III", 0, int(status.st_mtime) & 0xFFFFFFFF, status.st_size)
        header = importlib.util.MAGIC_NUMBER + _UNCHECKED + importlib.util.source_hash(source)
        # The first form is that of an installation that has itself come from an archive.
        if compiled.startswith((header, importlib.util.MAGIC_NUMBER + stamp)) and path.read_bytes() == source:
            return header + compiled[16:]
    return b""


def _compiled_files(files: dict[str, bytes], paths: dict[str, Path]) -> dict[str, bytes]:
    """Without these, a machine that lasts for one job would spend most of its start on compiling Stoker."""
    top = Path(stoker.__file__).parents[1]
    modules = (name for name in files if name.endswith(".py") and not _ENGINE_ONLY.match(name))
    found = {name: _bytecode(paths.get(name, top / name), files[name]) for name in modules}
    return {
        f"{Path(name).parent}/__pycache__/{Path(name).stem}.{sys.implementation.cache_tag}.pyc".removeprefix("./"): data
        for name, data in found.items()
        if data
    }


@cache
def _archive(platform: str, home: Path) -> bytes:
    _parse_platform(platform)
    foreign = [name for name in _COMPILED if not _runs_on(_libraries()[name], platform)]
    paths = dict(_files_under(_downloaded(foreign, platform, home))) if foreign else {}
    for name, library in _libraries().items():
        if name in foreign:
            continue
        for file in library.files or ():
            if _is_wanted(str(file)) and (path := Path(str(file.locate()))).is_file():
                paths[str(file)] = path
    files = {name: path.read_bytes() for name, path in paths.items()} | _own_files()
    if platform.startswith(f"cp3{sys.version_info.minor}-"):
        files |= _compiled_files(files, paths)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for name, data in files.items():
            packed.writestr(name, data)
    return buffer.getvalue()


def archive(platform: str, home: Path) -> bytes:
    """Return the archive for `installer.install` on that platform. This blocks, and may raise MachineError."""
    with _building:
        return _archive(platform, home)


@cache
def _tool_edition(tool: str) -> tuple[portable.Files, str]:
    """Return a tool's files, and a name that changes with them."""
    files = portable.tool_files(tool)
    stamps = sorted((name, one.stat().st_mtime if isinstance(one, Path) else one) for name, one in files.items())
    return files, hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]


def _write_tool_archive(files: portable.Files, path: Path) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    with tarfile.open(draft, mode="w:gz", compresslevel=1) as packed:
        for name, source in files.items():
            member, data = tarfile.TarInfo(name), portable.content(source)
            member.size, member.mode = len(data), 0o755
            packed.addfile(member, io.BytesIO(data))
    draft.replace(path)


def tool_archive(tool: str, cpu: str, home: Path) -> Path | None:
    """Return a .tar.gz of `portable.tool_files`, or None if there are none that run on that CPU. This blocks."""
    with _building:
        files, edition = _tool_edition(tool)
        if not files or cpu != os.uname().machine:
            return None
        path = home / "bundles" / f"{tool}-{edition}.tar.gz"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            for outdated in set(path.parent.glob(f"{tool}-*.tar.gz")) - {path}:
                outdated.unlink(missing_ok=True)
            _write_tool_archive(files, path)
        return path
