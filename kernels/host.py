"""What the operating system says about this machine's processor and memory.

`root` is the folder that holds `proc` and `sys`.
"""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def default_threads(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a cgroup limits its CPU time.

    A quota is rounded down, since threads that overdraw it are all stalled until the next period.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([cores or 1, *map(_quota, _cgroup_folders(root, "cpu"))])))


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or less if a cgroup limits this process."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (
        _read(folder / name).strip()
        for folder in _cgroup_folders(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")  # of versions 2 and 1
    )
    return min([machine, *(int(limit) for limit in limits if limit.isdigit())])


def processor_name() -> str:
    model = re.search(r"^model name\s*:\s*(.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return model[1].strip() if model else platform.machine()


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups that may have the controller, and those ancestors that are mounted."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path)
        for top, mount_point in _mounts(root, controller if controllers else None):
            # A container is often given only its own group, under another name.
            below = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            for folder in (below, *below.parents):
                yield root / mount_point.lstrip("/") / folder


def _mounts(root: Path, controller: str | None) -> Iterator[tuple[str, str]]:
    """Each mount's topmost group and folder: for a version 1 controller, or else for version 2."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if (kind == "cgroup" and controller in options.split(",")) or (
            kind == "cgroup2" and controller is None
        ):
            top, mount_point = mount.split(" ")[3:5]
            yield _unescape(top), _unescape(mount_point)


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _quota(folder: Path) -> float:
    """In cores. Version 2 has one file, and version 1 has two."""
    words = _read(folder / "cpu.max").split() or [
        _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    return int(words[0]) / int(words[1]) if all(map(str.isdigit, words)) else math.inf


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
