"""Measures a job's memory from /proc, as a cgroup would: each page once, and not the files that the kernel can drop."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from stoker.processes.reaping import read_proc_file

_SHM = "/dev/shm"
_BLOCK = 512
_FIELD = re.compile(rb"^(\w+):\s+(\d+) kB$", re.M)
_MAPPING = re.compile(rb"^\w+-\w+ \S+ \w+ (\w+):(\w+) (\d+) .*\n(?:[A-Z].*\n)*", re.M)


def _sizes(text: bytes) -> dict[bytes, int]:
    """Return the sizes that a file of /proc lists, in bytes."""
    return {name: int(kib) * 1024 for name, kib in _FIELD.findall(text)}


def resident_memory(pid: int) -> int:
    """Return the memory of a process, with each page that it shares counted in full. This is quick to read."""
    sizes = _sizes(read_proc_file(pid, "status"))
    return sum(sizes.get(name, 0) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))


def _used_bytes(folder: str) -> int:
    usage = os.statvfs(folder)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


class MemoryMeter:
    """Measures one job, again and again. It remembers which files in the machine's /dev/shm are the job's."""

    def __init__(self) -> None:
        self._machines_device = -1
        self._machines_use = 0
        with suppress(OSError):
            self._machines_device, self._machines_use = os.stat(_SHM).st_dev, _used_bytes(_SHM)
        self._paths: dict[str, int] = {}
        """The inode of each file in the machine's /dev/shm that the job was seen writing."""
        self._tmpfs_devices: dict[int, bool] = {}
        self._counted_devices: set[int] = set()
        self._counted_files: set[tuple[int, int]] = set()

    def largest_if_above(self, limit: int, pids: Collection[int]) -> int | None:
        """Return the largest of these processes, if together they use more than `limit`."""
        resident = {pid: resident_memory(pid) for pid in pids}
        if sum(resident.values()) + self._measure_shm(pids) <= limit:
            return None
        for _ in range(2):  # a process that forks or exits during one pass is counted twice
            in_files = self._measure_shm(pids)
            if in_files + sum(map(self._proportional, pids)) <= limit:
                return None
        return max(resident, key=resident.__getitem__, default=None)

    def _proportional(self, pid: int) -> int:
        """Return a process's share of its pages, without those of the files in /dev/shm that are counted already."""
        sizes = _sizes(read_proc_file(pid, "smaps_rollup"))
        if b"Pss" not in sizes:  # it belongs to another user, as after `sudo`
            return resident_memory(pid)
        shared = sizes.get(b"Pss_Shmem", 0)
        total = sizes.get(b"Pss_Anon", sizes[b"Pss"]) + shared + sizes.get(b"SwapPss", 0)
        if shared and (self._counted_devices or self._counted_files):
            total -= min(shared, self._mapped_from_counted_files(pid))
        return total

    def _mapped_from_counted_files(self, pid: int) -> int:
        total = 0
        for mapping in _MAPPING.finditer(read_proc_file(pid, "smaps")):
            device = os.makedev(int(mapping[1], 16), int(mapping[2], 16))
            if device in self._counted_devices or (device, int(mapping[3])) in self._counted_files:
                total += _sizes(mapping[0]).get(b"Pss", 0)
        return total

    def _measure_shm(self, pids: Collection[int]) -> int:
        """Return the size of the job's files in /dev/shm. In a sandbox that is the whole file system."""
        private = {}
        for pid in pids:
            with suppress(OSError):
                folder = f"/proc/{pid}/root{_SHM}"
                device = os.stat(folder).st_dev
                if device not in private and device != self._machines_device and self._is_tmpfs(device, pid):
                    private[device] = _used_bytes(folder)
        self._counted_devices = set(private)
        return sum(private.values()) or self._measure_machines_shm(pids)

    def _is_tmpfs(self, device: int, pid: int) -> bool:
        """Return whether a process's /dev/shm, which is on this device, is in memory. In a chroot it need not be."""
        if device not in self._tmpfs_devices and (mounts := read_proc_file(pid, "mounts")):
            self._tmpfs_devices[device] = re.findall(rb" /dev/shm (\S+) ", mounts)[-1:] == [b"tmpfs"]
        return self._tmpfs_devices.get(device, False)

    def _measure_machines_shm(self, pids: Collection[int]) -> int:
        with suppress(OSError):
            before, self._machines_use = self._machines_use, _used_bytes(_SHM)
            if self._machines_use > before:
                self._find_written_files(pids)
        sizes = {}
        for path, inode in list(self._paths.items()):
            try:
                file = os.stat(path)
            except OSError:
                del self._paths[path]
                continue
            if file.st_ino == inode:
                sizes[file.st_dev, inode] = file.st_blocks * _BLOCK
        self._counted_files = set(sizes)
        return sum(sizes.values())

    def _find_written_files(self, pids: Collection[int]) -> None:
        for pid in pids:
            with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
                for descriptor in descriptors:
                    with suppress(OSError):
                        path = os.readlink(descriptor)
                        if path.startswith(f"{_SHM}/") and descriptor.stat(follow_symlinks=False).st_mode & 0o200:
                            self._paths[path if os.path.exists(path) else descriptor.path] = descriptor.stat().st_ino
