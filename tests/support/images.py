"""Root file systems for test images, made of this machine's own programs, because the tests reach no registry."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BUSYBOX = "/bin/busybox"
PROGRAMS = "bash git python3 grep sed tar gzip zstd unzstd zstdmt find xargs ps pgrep pkill diff getent".split()
LIBRARIES = "libstdc++.so.6 libgcc_s.so.1 libdl.so.2 librt.so.1 libpthread.so.0 libutil.so.1".split()


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def small(root):
    """Fill `root` with BusyBox and the usual folders."""
    for folder in ("usr/bin", "usr/sbin", "usr/lib", "usr/lib64", "usr/local/bin", "etc", "root", "tmp", "run", "var"):
        (root / folder).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "var/run").symlink_to("../run")
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nuser:x:1234:1234::/tmp:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nvideo:x:44:\nrender:x:109:\nuser:x:1234:\n")
    shutil.copy(BUSYBOX, root / "bin/busybox")
    for applet in set(output(BUSYBOX, "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")


def full(root):
    """Fill `root` as `small` does, and add PROGRAMS, coreutils and the libraries that they and Node need."""
    small(root)
    library = Path(output("/usr/bin/python3", "-c", "import os; print(os.path.dirname(os.__file__))").strip())
    unused = shutil.ignore_patterns("test", "config-*", "idlelib", "tkinter", "lib2to3", "sitecustomize.py")
    shutil.copytree(library, root / library.relative_to("/"), symlinks=True, ignore=unused)
    shutil.copytree("/usr/share/git-core", root / "usr/share/git-core")
    shutil.copytree("/usr/lib/git-core", root / "usr/lib/git-core", symlinks=True)
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS]
    programs += re.findall(r"^(?:/usr)?/bin/.+", output("dpkg-query", "-L", "coreutils"), re.MULTILINE)
    known = dict(re.findall(r"(\S+) \(libc6,.*=> (\S+)", output("/sbin/ldconfig", "-p")))
    files = [*filter(None, programs), *(known[name] for name in LIBRARIES)]
    linked = output("ldd", *files, *library.glob("lib-dynload/*.so"))
    for path in {*files, *re.findall(r"(/\S+) \(0x", linked)}:
        target = root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        shutil.copy(path, target)
    (root / "usr/bin/python3").rename(root / "usr/bin" / library.name)
    (root / "usr/bin/python3").symlink_to(library.name)
    (root / "etc/os-release").write_text('ID=debian\nVERSION_ID="12"\n')


def tarball(fill):
    """Return the archive of what `fill` makes. All test runs on the machine share it, until this file changes."""
    edition = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"stoker-test-images-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{fill.__name__}-{edition}.tar"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                fill(Path(scratch, "root"))
                Path(shutil.make_archive(f"{scratch}/image", "tar", f"{scratch}/root")).rename(path)
    return path
