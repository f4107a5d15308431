"""Lists the files that make this machine's Python, git or Node run on any Linux with the same kind of CPU.

Each tool comes with its own loader and C library, and a script `run` that starts it with them. This file is also sent
as text to a container that has only Python, so it may use only the standard library.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_UNUSED_MODULE = re.compile(
    r"_?test.*|config-.*|.*-packages|ensurepip|idlelib|lib2to3|distutils|pydoc.*|_?tkinter|turtle.*|unittest|venv"
    r"|_?curses.*|_?g?dbm|_?sqlite3|readline|nis|_codecs_..|xx.*|sitecustomize|__pycache__"
)
# A GPU's driver needs these, and they work only with the C library that they were built with.
_PARTS_OF_GLIBC = "libdl.so.2 libm.so.6 libpthread.so.0 libresolv.so.2 librt.so.1 libutil.so.1 libnss_files.so.2"
_MORE_LIBRARIES = [*_PARTS_OF_GLIBC.split(), "libnss_dns.so.2", "libgcc_s.so.1"]
_LOAD = '"$top/lib/{loader}" --library-path "$top/lib${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
# Python takes `sys.executable` from this variable, and unsets it.
_RUN_PYTHON = '#!/bin/sh\ntop=${{0%/*}}\n__PYVENV_LAUNCHER__=$0 exec {load} "$top/bin/interpreter" "$@"\n'
_RUN_GIT = """#!/bin/sh
top=${{0%/*}}; top=${{top%/libexec}}
GIT_EXEC_PATH=$top/libexec GIT_TEMPLATE_DIR=$top/templates exec {load} "$top/bin/git" "$@"
"""
_RUN_NODE = '#!/bin/sh\ntop=${{0%/*}}\nexec {load} "$top/bin/node" --require "$top/start.cjs" "$@"\n'
# Node would take the loader for itself, and actions start further scripts with `process.execPath`.
_START_NODE = "process.execPath = process.argv[0] = `${__dirname}/run`; process.execArgv.splice(0, 2);\n"
_GIT_SCRIPTS = ("git-submodule", "git-sh-setup", "git-sh-i18n")

Files = dict[str, Path | str]
"""The source of each file, or the text of a script. `run` comes last, so a tool that has it is complete."""


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout


def _with_libraries(program: Path, plugins: Iterable[Path] = ()) -> tuple[Files, str]:
    """Return the libraries that a program needs, and the words that start it with them."""
    listing = _output("ldd", program) + "".join(_output("ldd", plugin) for plugin in plugins)
    paths = {name: Path(path) for name, path in re.findall(r"^\s*([^\s/]+) => (/\S+) \(", listing, re.M)}
    if not (loader := re.search(r"^\s*(/\S*/ld-\S+) ", listing, re.M)):
        return {}, ""  # it is linked statically
    if libc := paths.get("libc.so.6"):
        paths = {name: libc.with_name(name) for name in _MORE_LIBRARIES if libc.with_name(name).exists()} | paths
    paths[Path(loader[1]).name] = Path(loader[1])
    return {f"lib/{name}": path for name, path in paths.items()}, _LOAD.format(loader=Path(loader[1]).name)


def _standard_library() -> Files:
    """A module that has been compiled is taken in that form alone, which is what makes a new pod start quickly."""
    files: Files = {}
    top = Path(os.__file__).parent
    prefix = f"{sys.platlibdir}/{top.name}"
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not _UNUSED_MODULE.fullmatch(name)]
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            if not _UNUSED_MODULE.fullmatch(path.stem):
                compiled = Path(importlib.util.cache_from_source(str(path)))
                name = f"{prefix}/{path.relative_to(top)}"
                files |= {f"{name}c": compiled} if compiled.exists() else {name: path}
    extensions = next((Path(entry) for entry in sys.path if entry.endswith("lib-dynload")), top / "lib-dynload")
    for path in extensions.glob(f"*{sysconfig.get_config_var('SHLIB_SUFFIX')}"):
        if not _UNUSED_MODULE.fullmatch(path.name.partition(".")[0]):
            files[f"{prefix}/lib-dynload/{path.name}"] = path
    return {f"{prefix}/lib-dynload/.keep": "", **files}


def _python_files() -> Files:
    program, files = Path(sys.executable).resolve(), _standard_library()
    libraries, load = _with_libraries(program, (Path(path) for name, path in files.items() if name.endswith(".so")))
    return files | libraries | {"bin/interpreter": program, "run": _RUN_PYTHON.format(load=load)}


def _git_files() -> Files:
    """This git lacks the helpers for the network, since a job gets its source from the engine."""
    if not shutil.which("git"):
        return {}
    helpers = Path(_output("git", "--exec-path").strip())
    program = helpers / "git" if (helpers / "git").exists() else Path(shutil.which("git") or "")
    libraries, load = _with_libraries(program)
    scripts: Files = {f"libexec/{name}": helpers / name for name in _GIT_SCRIPTS if (helpers / name).exists()}
    run = _RUN_GIT.format(load=load)
    return libraries | scripts | {"templates/info/exclude": "", "bin/git": program, "libexec/git": run, "run": run}


def _node_files() -> Files:
    """A version manager's `node` is only a shim, so Node is asked where it is."""
    if not shutil.which("node") or not (program := Path(_output("node", "-p", "process.execPath").strip())).is_file():
        return {}
    libraries, load = _with_libraries(program)
    return libraries | {"bin/node": program, "start.cjs": _START_NODE, "run": _RUN_NODE.format(load=load)}


def tool_files(tool: str) -> Files:
    """Return the files of `git`, `node` or `runtime`, which is Python. A tool that this machine lacks has none."""
    list_files = {"runtime": _python_files, "git": _git_files, "node": _node_files}.get(tool)
    if sys.platform != "linux" or not shutil.which("ldd") or not list_files:
        return {}
    return {f"{tool}/{name}": source for name, source in list_files().items()}


def content(source: Path | str) -> bytes:
    return source.read_bytes() if isinstance(source, Path) else source.encode()


def write_files(files: Files, folder: str | Path) -> None:
    for name, source in files.items():
        target = Path(folder, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content(source))
        target.chmod(0o755)


def copy_tools(folder: str) -> None:
    """Copy both tools into a folder, for any user to run."""
    os.umask(0o022)
    write_files(tool_files("git") | tool_files("runtime"), folder)
