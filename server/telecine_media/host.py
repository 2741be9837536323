"""The cores and memory that this process may use: the host's, or less under a cgroup's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def usable_cores(sharers: int = 1) -> int:
    """Returns how many cores can be kept busy. `sharers` processes divide any CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups("cpu"):
        # Version 2 has the quota and its period in one file. "No limit" is "max" there, or else -1.
        match _read(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period) / sharers))
    return min(limits)


def usable_memory() -> int:
    """Returns the bytes of memory that this process shares with the others in its cgroup."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        values = _read(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        limits += [int(value) for value in values if value.isdigit()]
    return min(limits)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, whose limits all apply."""
    paths = {}
    for line in _lines(_PROC / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)
    for line in _lines(_PROC / "mountinfo"):
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container may see only a part of the tree, mounted from that part's root.
        if paths[kind].is_relative_to(root):
            own = paths[kind].relative_to(root)
            yield from (Path(mount_point, group) for group in (own, *own.parents))


def _read(group: Path, *names: str) -> list[str]:
    """Returns the words in those of the files that exist."""
    return [word for name in names for line in _lines(group / name) for word in line.split()]


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except (FileNotFoundError, PermissionError):
        return []
