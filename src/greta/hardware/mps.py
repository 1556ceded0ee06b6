"""A Mac's GPUs, which greta reaches as Vulkan devices through MoltenVK."""

from dataclasses import replace

from greta.hardware import macos, system, vulkan
from greta.hardware.probes import Probe
from greta.hardware.records import Backend, Mps

_NO_MOLTENVK = "greta reaches it through MoltenVK; run `brew install molten-vk vulkan-loader`"


def detect(patience: float = 0) -> Backend:
    """A device has the index of its Vulkan adapter."""
    if system.name() != "macos":
        return Backend(problem=f"mps is the GPU of a Mac, and this is {system.name()}")
    library = Probe("MoltenVK", vulkan.offered, extra=patience)
    listing = Probe("system_profiler", macos.gpus)
    listed = list(listing.answer([]))
    devices = []
    for gpu in (gpu for gpu in library.answer([]) if not gpu.software):
        # Metal says "AMD Radeon Pro 555" where the system says "Radeon Pro 555".
        if known := next((known for known in listed if known.name in gpu.name), None):
            listed.remove(known)
            gpu = replace(gpu, memory_total_mb=known.memory_total_mb or gpu.memory_total_mb)
        devices.append(replace(gpu, backend="mps"))
    reason = library.failure if library.timed_out else _NO_MOLTENVK
    devices += [replace(gpu, index=i, reason=reason) for i, gpu in enumerate(listed, len(devices))]
    if not devices:
        return Backend(problem=listing.failure or "this Mac lists no GPU")
    best = min(devices, key=lambda gpu: (not gpu.usable, bool(gpu.memory_shared)))
    return Mps(
        devices=tuple(devices),
        timed_out=library.timed_out,
        device_name=best.name,
        memory_total_mb=best.memory_total_mb,
    )
