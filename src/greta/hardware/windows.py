"""What Windows says of its processor and its display adapters."""

import ctypes
import importlib
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from greta.hardware import parsing
from greta.hardware.records import Gpu

_PROCESSOR = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
_DISPLAYS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_MOST_ADAPTERS = 64
# The PF_ constants of IsProcessorFeaturePresent. FMA and F16C have none, but come with AVX2.
_FEATURES = {
    10: "sse2",
    19: "neon",
    36: "ssse3",
    37: "sse4_1",
    38: "sse4_2",
    39: "avx",
    40: "avx2 fma f16c",
    41: "avx512f",
    43: "dotprod",
    46: "sve",
}


def _values(path: str) -> dict[str, Any]:
    """The values of one registry key."""
    registry = importlib.import_module("winreg")
    with suppress(OSError), registry.OpenKey(registry.HKEY_LOCAL_MACHINE, path) as key:
        count = registry.QueryInfoKey(key)[1]
        return dict(registry.EnumValue(key, i)[:2] for i in range(count))
    return {}


def processor_name() -> str | None:
    return parsing.known(_values(_PROCESSOR).get("ProcessorNameString"))


def processor_features() -> str:
    present = vars(ctypes)["windll"].kernel32.IsProcessorFeaturePresent
    return " ".join(names for number, names in _FEATURES.items() if present(number))


def psutil() -> Any:
    """Installed on Windows alone, for its cores and memory."""
    return importlib.import_module("psutil")


def gpus() -> list[Gpu]:
    """From the registry. WMI's Win32_VideoController is slow, and cuts every size to 32 bits."""
    found = (parse_adapter(_values(rf"{_DISPLAYS}\{i:04}")) for i in range(_MOST_ADAPTERS))
    return [gpu for gpu in found if gpu]


def parse_adapter(values: Mapping[str, object]) -> Gpu | None:
    """None for a display adapter that is not a GPU, such as a remote desktop's."""
    name = parsing.known(values.get("DriverDesc"))
    hardware = parsing.known(values.get("MatchingDeviceId")) or ""
    ids = re.search("ven_([0-9a-f]{4})&dev_([0-9a-f]{4})", hardware.lower())
    maker = parsing.find(r"^(amd|nvidia|intel)\b", (name or "").lower())
    vendor = parsing.vendor(int(ids[1], 16)) if ids else maker
    if name is None or vendor is None:
        return None
    size = values.get("HardwareInformation.qwMemorySize")
    if isinstance(size, bytes):
        size = int.from_bytes(size[:8], "little")
    return Gpu(
        backend="vulkan",
        name=name,
        vendor=vendor,
        memory_total_mb=parsing.mebibytes(size) or None,
        vram_mb=parsing.mebibytes(size) or None,
        driver_version=parsing.known(values.get("DriverVersion")),
        pci_id=f"{ids[1]}:{ids[2]}" if ids else None,
    )
