"""Linux's list of graphics cards, which needs no library and no access to a device."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from greta.hardware import parsing, system
from greta.hardware.records import Gpu

_FOLDER = "/sys/class/drm"
_MAKERS = {"amd": "AMD", "intel": "Intel", "nvidia": "NVIDIA"}
_APU = re.compile(r"gfx(902|909|90c|1013|103[3567]|1103|115.)")
_LARGEST_SURE_CARVE_OUT_MB = 512  # No usable discrete card has so little VRAM.


class Card(NamedTuple):
    gpu: Gpu
    render_node: str | None  # its device file
    partitioned: bool


def cards() -> list[Card]:
    """The AMD, Intel and NVIDIA cards only: a server's card0 is often its management display."""
    found = []
    for path in system.glob(_FOLDER, "card*"):
        name, device = os.path.basename(path), f"{path}/device"
        vendor_id, model_id = (
            parsing.find("^0x([0-9a-f]{4})$", system.read(f"{device}/{file}"))
            for file in ("vendor", "device")
        )
        vendor = parsing.vendor(int(vendor_id or "0", 16))
        if not re.fullmatch("card[0-9]+", name) or vendor not in _MAKERS:
            continue
        sizes = {
            key: parsing.mebibytes(system.read(f"{device}/mem_info_{key}"))
            for key in ("vram_total", "vram_used", "gtt_total")
        }
        heat = system.glob(device, "hwmon/hwmon*/temp*_input")
        millidegrees = parsing.number(system.read(heat[0])) if heat else None
        uevent = parsing.table(system.read(f"{device}/uevent"), "=")
        gpu = Gpu(
            backend="vulkan",
            name=system.read(f"{device}/product_name") or f"{_MAKERS[vendor]} GPU ({name})",
            vendor=vendor,
            memory_total_mb=sizes["vram_total"] or None,
            memory_free_mb=parsing.remainder(sizes["vram_total"] or None, sizes["vram_used"]),
            vram_mb=sizes["vram_total"] or None,
            gtt_mb=sizes["gtt_total"] or None,
            temperature_c=millidegrees and millidegrees // 1000,
            utilization_percent=parsing.number(system.read(f"{device}/gpu_busy_percent")),
            numa_node=parsing.number(system.read(f"{device}/numa_node")),
            pci_address=parsing.pci_address(uevent.get("pci_slot_name")),
            pci_id=model_id and f"{vendor_id}:{model_id}",
            drm_card=name,
        )
        nodes = [os.path.basename(node) for node in system.glob(device, "drm/renderD*")]
        mode = system.read(f"{device}/current_compute_partition").upper()
        partitioned = mode.endswith("PX") and mode != "SPX"
        found.append(Card(gpu, f"/dev/dri/{nodes[0]}" if nodes else None, partitioned))
    return found


def numa_node(pci_address: str | None) -> int | None:
    """The kernel writes -1 where it does not know."""
    return parsing.number(system.read(f"/sys/bus/pci/devices/{pci_address}/numa_node"))


def with_shared_memory(gpu: Gpu) -> Gpu:
    """Count an APU's GTT as its memory too: its VRAM is only a carve-out, and no faster."""
    vram, gtt = gpu.vram_mb or 0, gpu.gtt_mb or 0
    if gpu.pci_id == "1002:74a0" or "MI300A" in gpu.name:  # Its VRAM is the RAM itself.
        return replace(gpu, memory_shared=True, vram_mb=None, gtt_mb=None)
    if _APU.fullmatch(gpu.gfx_target or "") or 0 < vram <= _LARGEST_SURE_CARVE_OUT_MB < gtt:
        total = vram + gtt if gtt else gpu.memory_total_mb
        free = gpu.memory_free_mb and gpu.memory_free_mb + gtt
        return replace(gpu, memory_shared=True, memory_total_mb=total, memory_free_mb=free or None)
    return replace(gpu, memory_shared=False) if gpu.gfx_target else gpu
