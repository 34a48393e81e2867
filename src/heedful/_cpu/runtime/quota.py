"""A container's CPU limit. Its process still sees every core of the host, and that many threads would be throttled."""

import contextlib
import functools
import math
import os
from pathlib import Path


def _limit_in(folder: Path) -> int | None:
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # versions 2 and 1 of control groups
        with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


@functools.cache
def cpu_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """In whole CPUs: the lowest limit of this process's control group and of those above it."""
    folders = []
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount, group = root / "cpu" if controllers else root, Path(name.lstrip("/"))
                folders += [mount / each for each in (group, *group.parents)]
    return min(filter(None, map(_limit_in, folders)), default=None)


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, cpu_limit() or cpus)
