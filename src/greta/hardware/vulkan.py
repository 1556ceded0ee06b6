"""Vulkan's devices, and the GPUs that the operating system has but no Vulkan driver lists."""

import uuid
from dataclasses import replace

from greta.drivers.vulkan import Adapter, adapters, device_memory
from greta.hardware import drm, parsing, software, system, windows
from greta.hardware.probes import Probe
from greta.hardware.records import Backend, Gpu, Vulkan

_FROM_SYSTEM = (
    "vram_mb",
    "gtt_mb",
    "temperature_c",
    "utilization_percent",
    "numa_node",
    "drm_card",
)
_MESA = "install Mesa's (on Debian or Ubuntu: sudo apt install mesa-vulkan-drivers)"
_NVIDIA = "install NVIDIA's, or give a container NVIDIA_DRIVER_CAPABILITIES=all"
_NO_MATRICES = (
    "its driver offers no cooperative matrices, so prompts take the slower vector kernels"
)


def detect(patience: float = 0) -> Backend:
    library = Probe("Vulkan's loader", offered, extra=patience)
    on_windows = system.name() == "windows"
    others = [drm.Card(gpu, None, False) for gpu in windows.gpus()] if on_windows else drm.cards()
    devices, hidden = [], []
    for gpu in library.answer([]):
        if card := next((card for card in others if _same(card.gpu, gpu)), None):
            others.remove(card)
            gpu = gpu.completed_by(card.gpu, _FROM_SYSTEM)
        devices.append(gpu)
    for card in others:
        cure = _NVIDIA if card.gpu.vendor == "nvidia" else _MESA
        cure = "install its maker's latest driver" if on_windows else cure
        reason = card.render_node and system.refusal(card.render_node)
        reason = reason or library.failure or f"no Vulkan driver lists it; {cure}"
        gpu = replace(drm.with_shared_memory(card.gpu), reason=reason)
        if card.render_node and not system.exists(card.render_node):
            hidden.append(gpu)  # A container sees all of its host's cards in sysfs.
        else:
            devices.append(replace(gpu, index=sum(not other.software for other in devices)))
    if not (devices or hidden or library.timed_out):
        return Backend(problem=library.failure or "Vulkan's drivers list no device")
    return Vulkan(
        devices=tuple(devices),
        hidden=tuple(hidden),
        problem=library.failure if library.timed_out and not devices else None,
        timed_out=library.timed_out,
    )


def offered() -> list[Gpu]:
    return [_describe(index, adapter) for index, adapter in enumerate(adapters())]


def _describe(index: int, adapter: Adapter) -> Gpu:
    total, free = device_memory(adapter)
    lacks = adapter.missing and f"it lacks {', '.join(adapter.missing)}; update its driver"
    return Gpu(
        backend="vulkan",
        index=index,
        offered=True,
        name=adapter.name,
        vendor=parsing.vendor(adapter.vendor_id),
        reason=lacks or software.missing_compiler("vulkan"),
        warnings=() if adapter.missing or adapter.kind == "software" else _slowness(adapter),
        memory_total_mb=total >> 20 or None,
        memory_free_mb=None if free is None else free >> 20,
        memory_shared=adapter.kind != "discrete",
        driver_version=adapter.driver or None,
        numa_node=drm.numa_node(adapter.pci_address),
        software=adapter.kind == "software",
        uuid=str(uuid.UUID(bytes=adapter.uuid)) if any(adapter.uuid) else None,
        pci_address=adapter.pci_address,
        pci_id=f"{adapter.vendor_id:04x}:{adapter.device_id:04x}",
    )


def _slowness(adapter: Adapter) -> tuple[str, ...]:
    if "Dozen" in adapter.driver:
        return ("Dozen translates Vulkan to Direct3D, which is slow; use cuda or rocm under WSL",)
    cure = {
        "amd": "on RDNA 3 or newer, Mesa 23.3 or newer adds them",
        "nvidia": "on Turing or newer, a driver from 550 on adds them",
    }.get(parsing.vendor(adapter.vendor_id) or "")
    if adapter.matrix_size or cure is None or system.name() == "macos":
        return ()
    return (f"{_NO_MATRICES}; {cure if system.name() == 'linux' else 'update the driver'}",)


def _same(known: Gpu, gpu: Gpu) -> bool:
    if known.pci_address and gpu.pci_address:
        return known.pci_address == gpu.pci_address
    return known.pci_id == gpu.pci_id if known.pci_id else known.name == gpu.name
