"""The processor and memory that this process may use, within its affinity and cgroup limits."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from greta.hardware import macos, parsing, system, windows
from greta.hardware.records import Cpu

# Only the features that affect arithmetic. The full list also changes with the kernel and the
# microcode.
_FEATURES = (
    *("sse2", "ssse3", "sse4_1", "sse4_2", "avx", "avx2", "fma", "f16c", "avx_vnni", "avx512f"),
    *("avx512bw", "avx512dq", "avx512vl", "avx512_vnni", "avx512_bf16", "avx512_fp16"),
    *("amx_bf16", "amx_int8", "neon", "fp16", "dotprod", "i8mm", "bf16", "sve", "sve2", "sme"),
)
_SPELLINGS = {name.replace("_", ""): name for name in _FEATURES} | {
    "avx10": "avx",  # A Mac's "AVX1.0".
    "asimd": "neon",
    "advsimd": "neon",
    "asimdhp": "fp16",
    "asimddp": "dotprod",
}
_ARM_MAKERS = {
    "0x41": "Arm",
    "0x46": "Fujitsu",
    "0x48": "HiSilicon",
    "0x4e": "NVIDIA",
    "0x51": "Qualcomm",
    "0x61": "Apple",
    "0xc0": "Ampere",
}
_ARM_PARTS = {
    "0xd03": "Cortex-A53",
    "0xd08": "Cortex-A72",
    "0xd0b": "Cortex-A76",
    "0xd0c": "Neoverse-N1",
    "0xd40": "Neoverse-V1",
    "0xd42": "Cortex-A78AE",
    "0xd49": "Neoverse-N2",
    "0xd4f": "Neoverse-V2",
}
_TRANSLATED = "Python runs translated by Rosetta, which is slow; install one built for arm64"


def architecture() -> str:
    """The architecture that Python was built for."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine or "unknown")


def describe() -> Cpu:
    machine, translated = architecture(), False
    threads = cores = os.cpu_count() or 1
    if system.name() == "macos":
        values = macos.sysctl()
        model, flags = values.get("machdep.cpu.brand_string"), macos.processor_features(values)
        cores = parsing.number(values.get("hw.physicalcpu")) or cores
        if macos.is_apple_silicon(values):
            machine, translated = "arm64", machine != "arm64"
    elif system.name() == "windows":
        model, flags = windows.processor_name(), windows.processor_features()
        cores = windows.psutil().cpu_count(logical=False) or cores
        threads = len(windows.psutil().Process().cpu_affinity()) or threads
    else:
        model, flags = parse_cpuinfo(system.read("/proc/cpuinfo"))
        cores, threads = _linux_cores()
    total, available = memory()
    return Cpu(
        model=model or f"{machine} processor",
        architecture=machine,
        cores=min(cores, threads),
        threads=threads,
        features=features(flags),
        memory_total_mb=total and total >> 20,
        memory_available_mb=available and available >> 20,
        translated=translated,
        warnings=(_TRANSLATED,) if translated else (),
    )


def usable_cores() -> int:
    """Physical cores within the quota: SMT adds no bandwidth, and throttled threads stall every
    barrier."""
    return describe().cores


def usable_memory() -> int:
    """Bytes of RAM, or the tightest cgroup limit if that is less."""
    return memory()[0] or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory() -> tuple[int | None, int | None]:
    """The total and the available bytes of RAM."""
    if system.name() == "macos":
        return parsing.number(macos.sysctl().get("hw.memsize")) or None, macos.available_memory()
    if system.name() == "windows":
        status = windows.psutil().virtual_memory()
        return status.total, status.available
    sizes = parsing.table(system.read("/proc/meminfo"))
    total, free = (parsing.number(sizes.get(key)) for key in ("memtotal", "memavailable"))
    totals = [total << 10] if total else []
    frees = [] if free is None else [free << 10]
    for group in _cgroups("memory"):
        limit = _number(group, "memory.max", "memory.limit_in_bytes")
        if not limit or limit >= 2**62:  # Version 1 writes a huge number for no limit.
            continue
        totals.append(limit)
        if (used := _number(group, "memory.current", "memory.usage_in_bytes")) is not None:
            # Usage includes cached files, such as a model's, which the kernel gives up on demand.
            stat = parsing.table(system.read(f"{group}/memory.stat"), " ")
            for key in ("inactive_file", "active_file"):
                used -= parsing.number(stat.get(f"total_{key}", stat.get(key))) or 0
            frees.append(max(limit - max(used, 0), 0))
    return min(totals, default=None), min(frees + totals) if frees else None


def parse_cpuinfo(text: str) -> tuple[str | None, str]:
    """The model and the flags. On Arm, cpuinfo has numeric ids in place of a model name."""
    entries = parsing.table(text)
    model = parsing.known(entries.get("model name"))
    if (maker := entries.get("cpu implementer")) and (not model or model.startswith("ARMv")):
        part = entries.get("cpu part", "unknown")
        core = _ARM_PARTS.get(part) if maker == "0x41" else None
        model = f"{_ARM_MAKERS.get(maker, f'Implementer {maker}')} {core or f'part {part}'}"
    return model or entries.get("cpu"), entries.get("flags") or entries.get("features", "")


def features(flags: str) -> tuple[str, ...]:
    found = {_SPELLINGS.get(re.sub("[._]", "", flag)) for flag in flags.lower().split()}
    return tuple(name for name in _FEATURES if name in found)


def _linux_cores() -> tuple[int, int]:
    """Physical cores in the affinity mask, and its threads within the quota."""
    allowed = set(range(os.cpu_count() or 1))
    with suppress(AttributeError, OSError):
        allowed = os.sched_getaffinity(0)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores, threads = len({system.read(siblings.format(i)) or i for i in allowed}), len(allowed)
    for group in _cgroups("cpu"):
        quota, _, period = system.read(f"{group}/cpu.max").partition(" ")
        share = parsing.number(quota) or _number(group, "cpu.cfs_quota_us")
        whole = parsing.number(period) or _number(group, "cpu.cfs_period_us")
        if share and whole:
            threads = min(threads, -(-share // whole))
    return cores, threads


def _number(group: str, *files: str) -> int | None:
    """From the first of a cgroup's files that is there. "max" is None."""
    return parsing.number(next(filter(None, (system.read(f"{group}/{f}") for f in files)), None))


def _cgroups(controller: str) -> Iterator[str]:
    """This process's cgroup folders and their ancestors, of version 1 or 2."""
    for line in system.read("/proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = PurePosixPath("/sys/fs/cgroup", controller if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (str(mount / folder) for folder in (group, *group.parents))
