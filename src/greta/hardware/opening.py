"""From a chosen device to its driver, and what detection knows about one that is open."""

from greta import config
from greta.drivers import vendor
from greta.drivers.cpu import CpuDriver, instruction_sets
from greta.drivers.protocol import DeviceInfo, Driver
from greta.drivers.vulkan import VulkanDriver, adapters
from greta.errors import DeviceUnavailable
from greta.hardware import cpu, detection, drm, selection, system


def open_driver(kind: str, index: int) -> Driver:
    if kind in ("cuda", "rocm"):
        return vendor.VendorDriver(vendor.cards(kind)[index])
    if kind == "vulkan":
        return VulkanDriver(adapters()[index])
    host = cpu.describe()
    threads = config.cpu_threads() or host.cores
    return CpuDriver(host.model, cpu_kernels(), threads, cpu.usable_memory())


def native_graphs(info: DeviceInfo) -> bool:
    """Whether captures become the driver's own graphs. A known fault turns that off."""
    wanted = config.lenient_settings({})[0].graphs
    if wanted is None and info.graph_fault:
        selection.say_once(
            f"greta: {info.graph_fault}, so kernels are launched one by one, which is slower; "
            "GRETA_GRAPHS=true turns graphs on"
        )
    return not info.graph_fault if wanted is None else wanted


def cpu_kernels() -> str:
    """The instruction set of the kernels that the CPU runs."""
    available = instruction_sets()
    chosen = config.cpu_instruction_set() or available[0]
    if chosen not in available:
        raise DeviceUnavailable(
            f"GRETA_CPU_ISA is {chosen!r}, but this processor runs {', '.join(available)}"
        )
    return chosen


def torch_device(info: DeviceInfo, index: int) -> str:
    """PyTorch calls ROCm's devices "cuda" too, and has no name for Vulkan's."""
    if info.backend in ("cuda", "rocm"):
        return f"cuda:{index}"
    if info.backend == "cpu" or info.software:
        return "cpu"
    if system.name() == "macos":
        return "mps"
    found = detection.detect()
    gpu = found.find(f"vulkan:{index}")
    twins = filter(None, map(found.find, gpu.also if gpu else ()))
    return next((f"cuda:{twin.index}" for twin in twins if twin.offered), "cpu")


def shared_bytes_left(info: DeviceInfo, index: int) -> int | None:
    """The available RAM, and what is unused of an APU's carve-out. Drivers overstate this."""
    available = cpu.memory()[1]
    if available is None or info.backend == "cpu" or info.software:
        return available
    devices = detection.backends([info.backend], config.Settings())[info.backend].devices
    gpu = next((gpu for gpu in devices if gpu.index == index), None)
    if gpu is None or gpu.vram_mb is None:
        return available
    now = (card.gpu.memory_free_mb for card in drm.cards() if card.gpu.drm_card == gpu.drm_card)
    return available + ((next(now, gpu.vram_mb) or 0) << 20)
