"""The Vulkan back end, over the system's loader."""

from greta.drivers.vulkan.adapter import Adapter, adapters, device_memory
from greta.drivers.vulkan.driver import VulkanDriver

__all__ = ["Adapter", "VulkanDriver", "adapters", "device_memory"]
