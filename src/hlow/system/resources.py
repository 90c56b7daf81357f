"""How much of the machine this process may use: its CPU affinity, and its cgroups' quotas of processors and memory."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from hlow.system.launcher import ranks_on_this_machine

_ROOT = Path("/")


def usable_threads(root: Path = _ROOT) -> int:
    """The processors that this thread may run on, or fewer if a container's quota or the other ranks here say so."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = ranks_on_this_machine()
    count = max(os.cpu_count() or 1, allowed) if ranks > 1 else allowed  # which is slow to ask
    share = min([count, *processor_quotas(root)]) // ranks
    return min(allowed, max(share, 1))


def usable_memory(root: Path = _ROOT) -> int:
    """The machine's memory, or less if a container's quota says so."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (_numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes") for group in _groups(root))
    return min([physical, *(limit[0] for limit in limits if limit)])


def swap_space(root: Path = _ROOT) -> int | None:
    """Its bytes, if the system tells."""
    total = re.search(r"SwapTotal: *(\d+) kB", _text(root / "proc/meminfo"))
    return int(total[1]) << 10 if total else None


@functools.cache
def processor_quotas(root: Path) -> tuple[int, ...]:
    """The quota, in whole processors, of each control group that has one."""
    pairs = (
        _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us") + _numbers(group, "cpu.cfs_period_us")
        for group in _groups(root)
    )
    return tuple(math.ceil(pair[0] / pair[1]) for pair in pairs if len(pair) == 2 and min(pair) > 0)


def _groups(root: Path) -> Iterator[Path]:
    """The folders of this process's control groups, of either version, and of all that hold them."""
    for line in _text(root / "proc/self/cgroup").strip().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        wanted = {"cpu", "memory"} & set(controllers.split(","))
        if controllers and not wanted:  # version 2 names none
            continue
        # Version 1 mounts controllers under their joint name, in any order, and usually links each one's name to that.
        for mount in {controllers, *wanted}:
            yield from (root / "sys/fs/cgroup" / mount / each for each in (group, *group.parents))


def _numbers(group: Path, name: str) -> list[int]:
    """What a file holds, if that is only numbers."""
    words = _text(group / name).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
