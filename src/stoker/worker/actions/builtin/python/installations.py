"""Describes an installed Python, and makes a private installation of it for one job."""

import os
import shutil
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.worker.actions.builtin.python.uv_programs import capture_uv, uv_in_image
from stoker.worker.executors.base import Executor
from stoker.worker.executors.host import capture_on_host
from stoker.worker.steps.running_step import RunningStep

_DESCRIBE_SCRIPT = """
import glob, json, os, platform, sys, sysconfig
paths, program = sysconfig.get_paths(), os.path.realpath(sys.executable)
def matches(folder, pattern):
    return glob.glob(os.path.join(glob.escape(folder), pattern))
config = "python%s-config" % sysconfig.get_config_var("LDVERSION")
places = [(os.path.dirname(program), pattern, "bin") for pattern in ("lib*.so*", config)]
pypy_release = ".".join(map(str, getattr(sys, "pypy_version_info", ())[:3]))
places += [(os.path.join(sys.prefix, "lib"), "lib*.so*" if pypy_release else "lib[pP]y*", "lib")]
places += [(paths[name], "*", os.path.relpath(paths[name], sys.prefix)) for name in ("stdlib", "platstdlib", "include")]
parts = {
    os.path.join(target, os.path.basename(path)): path
    for folder, pattern, target in reversed(places) for path in matches(folder, pattern)
    if os.path.basename(path) not in ("site-packages", "dist-packages", "EXTERNALLY-MANAGED")
}
def last(folder, pattern):  # a Python that was installed over an older one also has that one's wheels
    return sorted(matches(folder, pattern))[-1:]
wheels = [
    last(folder, "pip-*.whl") + last(folder, "setuptools-*.whl") for folder in
    (paths["stdlib"] + "/ensurepip/_bundled", sysconfig.get_config_var("WHEEL_PKG_DIR") or "/usr/share/python-wheels")
]
print(json.dumps(dict(
    version=platform.python_version(), program=program, prefix=sys.prefix, packages=paths["purelib"],
    scripts=paths["scripts"], parts=parts, wheels=wheels[0] or wheels[1], pypy_release=pypy_release,
    is_freethreaded=bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
)))
"""
# Python takes the folder around its own program for its prefix, so the program is copied and the rest linked.
# The files for pkg-config are written anew, since those of the original name its prefix.
_COPY_SCRIPT = """
import json, os, shutil, sys, sysconfig
prefix, base = sys.argv[1], json.loads(sys.argv[2])
if os.path.exists(prefix):
    sys.exit()
def link(source, place):
    path = os.path.join(prefix, place)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if not os.path.lexists(path):
        os.symlink(source, path)
os.makedirs(prefix + "/bin")
program = os.path.basename(shutil.copy(base["program"], prefix + "/bin"))
for place, source in base["parts"].items():
    link(source, place)
link("bin/" + program, "python")
minor, setting = "%d.%d" % sys.version_info[:2], sysconfig.get_config_var
for name in ["python", "pypy"] if base["pypy_release"] else ["python"]:
    for suffix in ("", "3", minor):
        link(program, "bin/" + name + suffix)
config = "python%s-config" % setting("LDVERSION")
if "bin/" + config in base["parts"]:
    for suffix in ("", "3", minor):
        link(config, "bin/python%s-config" % suffix)
if not base["pypy_release"]:
    for kind, libraries in (("", ""), ("-embed", "-L${libdir} -lpython" + setting("LDVERSION"))):
        name = "python-%s%s.pc" % (setting("LDVERSION"), kind)
        link(name, "lib/pkgconfig/python3%s.pc" % kind)
        with open(os.path.join(prefix, "lib/pkgconfig", name), "w") as file:
            print(
                "prefix=" + prefix.replace(" ", "\\\\ "), "exec_prefix=${prefix}", "libdir=${prefix}/lib",
                "includedir=${prefix}/include", "Name: Python", "Description: The job's Python", "Version: " + minor,
                "Cflags: -I${includedir}/" + os.path.basename(sysconfig.get_path("include")), "Libs: " + libraries,
                "Libs.private: %s %s" % (setting("LIBS"), setting("SYSLIBS")), sep="\\n", file=file,
            )
print("new")
"""
LIBRARIES = "LD_LIBRARY_PATH"


class PythonInstallation(msgspec.Struct, frozen=True):
    """An installed Python. Its paths are those of the place where it runs: the host, or the job's container."""

    version: str
    pypy_release: str
    """The version of PyPy itself. It is empty for any other Python."""
    is_freethreaded: bool
    program: str
    prefix: str
    packages: str
    scripts: str
    parts: dict[str, str]
    """The libraries, the headers and python3-config, by their path under the prefix."""
    wheels: list[str]
    """The wheels of pip and setuptools, if it comes with any."""
    variables: dict[str, str] = {}
    """The variables that it needs in order to start."""


def _run(
    interpreter: str, args: list[str], executor: Executor | None, variables: dict[str, str], as_root: bool = False
) -> str:
    """Run Python code in the executor, or on the host if that is None. Return its output."""
    command = [interpreter, "-E", "-s", "-c", *args]
    done = executor.capture(command, variables, as_root) if executor else capture_on_host(command)
    if done.returncode:
        in_image = executor and not executor.has_host_programs
        hint = "use an image that has this Python, or a newer C library" if in_image else "reinstall it"
        raise StokerError(f"{interpreter} does not start: {(done.stderr or done.stdout).strip()[-300:]}", hint)
    return done.stdout


def inspect(interpreter: str, executor: Executor | None, variables: dict[str, str]) -> PythonInstallation:
    """Describe a Python that runs in the executor, or on the host if that is None."""
    try:
        installation = msgspec.json.decode(
            _run(interpreter, [_DESCRIBE_SCRIPT], executor, variables), type=PythonInstallation
        )
    except msgspec.DecodeError as error:
        raise StokerError(f"{interpreter} does not answer as a Python does: {error}") from None
    return replace(installation, variables=variables)


def library_path_with(running: RunningStep, folder: str) -> str:
    """Return LD_LIBRARY_PATH as the next step would have it, with a folder in front."""
    value = (running.executor.default_env | running.variables(running.effects.env)).get(LIBRARIES)
    if value is None and not running.executor.has_host_programs:
        value = running.executor.capture(["sh", "-c", f'printf %s "${LIBRARIES}"']).stdout
    others = [other for other in (value or "").split(":") if other and other != folder]
    return ":".join([folder, *others])


def copy_from_host(running: RunningStep, base: PythonInstallation) -> PythonInstallation:
    """Copy one of the host's Pythons for use in the job's image, which needs the libraries that it was built with."""
    inside = running.executor.files.inside
    folder = running.job.folders.work / "_python" / f"host-{base.version}"
    program = folder / "bin" / Path(base.program).name
    if not folder.exists():
        for place, source in (base.parts | {f"bin/{program.name}": base.program}).items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            if os.path.isfile(source):
                shutil.copy(source, folder / place)
            elif os.path.isdir(source) and os.path.basename(source) != "test":
                shutil.copytree(source, folder / place, ignore_dangling_symlinks=True)
    variables = {}
    if any(folder.glob("lib/libpython*.so*")):
        variables[LIBRARIES] = library_path_with(running, inside(folder / "lib"))
    return inspect(inside(program), running.executor, variables)


def _install_pip(running: RunningStep, base: PythonInstallation, private: PythonInstallation) -> None:
    folders, executor, wheels = running.job.folders, running.executor, base.wheels
    if not executor.has_host_programs and not wheels:  # many images strip them, and any Python's will do
        own = inspect(os.path.realpath(sys.executable), None, {}).wheels
        wheels = [executor.files.inside(shutil.copy(wheel, folders.work / "_python")) for wheel in own]
    args = ["pip", "install", "--quiet", "--python", private.program, *(["--no-index", *wheels] if wheels else ["pip"])]
    if executor.has_host_programs:
        done = capture_uv(running, args, {"UV_CACHE_DIR": str(folders.tools / "uv-cache"), "UV_LINK_MODE": "copy"})
    else:
        done = executor.capture([*uv_in_image(running), *args], private.variables, as_root=True)
    if done.returncode:
        raise StokerError(f"cannot install pip for {base.program}: {done.stderr.strip()}")


def make_private(running: RunningStep, base: PythonInstallation) -> PythonInstallation:
    """Create an installation for this job alone, with pip and no other package.

    As on GitHub, it is not a virtual environment: `pip install --user`, `uv pip install --system` and tools that make
    their own environment all behave differently inside one.
    """
    executor, parent = running.executor, running.job.folders.work / "_python"
    parent.mkdir(exist_ok=True)
    prefix = executor.files.inside(parent / f"{Path(base.program).name}-{base.version}")
    args = [_COPY_SCRIPT, prefix, msgspec.json.encode(base).decode()]
    is_new = _run(base.program, args, executor, base.variables, as_root=True)
    private = inspect(f"{prefix}/bin/python", executor, base.variables)
    for path in (private.packages, private.scripts):
        if not Path(path).resolve().is_relative_to(Path(prefix).resolve()):
            hint = "install one with 'uv python install'"
            raise StokerError(f"{base.program} cannot be given a private folder", hint)
    if is_new:
        _install_pip(running, base, private)
    return private
