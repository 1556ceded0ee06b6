"""What the machine has, and which device to use."""

from greta.hardware.detection import capabilities, clear_cache, detect, info
from greta.hardware.fingerprint import identity
from greta.hardware.records import Cpu, Cuda, Gpu, Hardware, Mps, Rocm, Vulkan
from greta.hardware.selection import select, select_with_fallback

__all__ = [
    "Cpu",
    "Cuda",
    "Gpu",
    "Hardware",
    "Mps",
    "Rocm",
    "Vulkan",
    "capabilities",
    "clear_cache",
    "detect",
    "identity",
    "info",
    "select",
    "select_with_fallback",
]
