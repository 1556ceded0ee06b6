"""From a device's name to a back end and an index, and from those to a driver."""

from collections.abc import Sequence

from greta import config
from greta.drivers.cpu import CpuDriver, instruction_sets
from greta.drivers.protocol import Driver
from greta.drivers.vendor import VendorDriver, cards
from greta.drivers.vulkan import VulkanDriver, adapters
from greta.errors import DeviceUnavailable, InvalidArgument
from greta.hardware import cpu

_NAMES = 'use "auto", "cpu", "vulkan", "vulkan:N" or "vulkan:software"'


def select(preference: str = "auto") -> tuple[str, int]:
    """The (kind, index) that a name such as "auto", "cpu" or "vulkan:1" means. Opens nothing."""
    if not isinstance(preference, str):
        raise InvalidArgument(f"a device is named by a string, not {preference!r}; {_NAMES}")
    kind, colon, which = preference.strip().lower().partition(":")
    if kind == "auto" and not colon:
        return select_with_fallback(["vulkan", "cpu"])
    if kind == "cpu" and (not colon or which == "0"):
        return "cpu", 0
    if kind == "vulkan" and (not colon or which == "software" or which.isdecimal()):
        return "vulkan", _vulkan_index(which)
    if kind in ("cuda", "rocm") and (not colon or which.isdecimal()):
        found, index = cards(kind), int(which or 0)
        if index >= len(found):
            raise DeviceUnavailable(f"there is no {kind}:{index}; {len(found)} GPU(s) are visible")
        if found[index].missing:
            raise DeviceUnavailable(f"cannot use {found[index].name}: {found[index].missing}")
        return kind, index
    if kind == "mps":
        raise DeviceUnavailable(f'greta has no {kind} back end; "vulkan" reaches the same GPU')
    raise InvalidArgument(f"there is no device called {preference!r}; {_NAMES}")


def select_with_fallback(preferences: Sequence[str]) -> tuple[str, int]:
    """The first of several names that is available."""
    reasons = []
    for preference in preferences:
        try:
            return select(preference)
        except DeviceUnavailable as error:
            reasons.append(f"{preference}: {error}")
    raise DeviceUnavailable("; ".join(reasons) or f"the list of devices is empty; {_NAMES}")


def _vulkan_index(which: str) -> int:
    found = adapters()
    named = [
        (index, adapter)
        for index, adapter in enumerate(found)
        if (adapter.kind == "software") == (which == "software")
        and (not which.isdecimal() or index == int(which))
    ]
    for index, adapter in named:
        if not adapter.missing:
            return index
    if named:
        adapter = named[0][1]
        raise DeviceUnavailable(
            f"{adapter.name} lacks {', '.join(adapter.missing)}; update its driver"
        )
    listed = ", ".join(
        f"{adapter.name} as vulkan:{'software' if adapter.kind == 'software' else index}"
        for index, adapter in enumerate(found)
    )
    wanted = "software device" if which == "software" else f"GPU {which}".strip()
    raise DeviceUnavailable(f"Vulkan has no {wanted}; it offers {listed or 'nothing'}")


def open_driver(kind: str, index: int) -> Driver:
    if kind == "vulkan":
        return VulkanDriver(adapters()[index])
    if kind in ("cuda", "rocm"):
        return VendorDriver(cards(kind)[index])
    available = instruction_sets()
    chosen = config.cpu_instruction_set() or available[0]
    if chosen not in available:
        raise DeviceUnavailable(
            f"GRETA_CPU_ISA is {chosen!r}, but this processor runs {' and '.join(available)}"
        )
    threads = config.cpu_threads() or cpu.usable_cores()
    return CpuDriver(cpu.model_name(), chosen, threads, cpu.usable_memory())
