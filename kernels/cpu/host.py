"""What the operating system says about this machine's processor."""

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
    `root` is the folder that holds `proc` and `sys`.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([cores or 1, *map(_quota, _cgroup_folders(root))])))


def processor_name() -> str:
    model = re.search(r"^model name\s*:\s*(.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return model[1].strip() if model else platform.machine()


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's CPU cgroups and their ancestors. A container may see only the topmost."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _quota(folder: Path) -> float:
    """In cores. Version 2 has one file, and version 1 has two."""
    words = _read(folder / "cpu.max").split() or [
        _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    return int(words[0]) / int(words[1]) if all(map(str.isdigit, words)) else math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
