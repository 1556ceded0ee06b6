"""The processor and memory that this process may use, within its affinity and cgroup limits."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def model_name(root: Path = _ROOT) -> str:
    for line in _read(root / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the CPU quota.

    A core's second thread adds no bandwidth, and threads beyond a quota stall every barrier.
    """
    allowed = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    topology = root / "sys/devices/system/cpu"
    cores = len({_read(topology / f"cpu{i}/topology/thread_siblings_list") or i for i in allowed})
    for group in _cgroups(root, "cpu"):
        fields = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
            cores = min(cores, math.ceil(int(fields[0]) / int(fields[1])))
    return cores


def usable_memory(root: Path = _ROOT) -> int:
    """Bytes of RAM, or the tightest cgroup limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        text = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if text.isdecimal():
            limits.append(int(text))
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, of version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace").strip()
    except OSError:
        return ""
