"""The logical device and its compute queue."""

import ctypes
from collections.abc import Callable
from ctypes import byref
from typing import Any

from greta.drivers.vulkan import adapter as needs
from greta.drivers.vulkan import binding as vk
from greta.drivers.vulkan import extras
from greta.drivers.vulkan.adapter import Adapter
from greta.drivers.vulkan.loader import instance
from greta.drivers.vulkan.structure import Structure, strings
from greta.errors import DeviceUnavailable, Error


class Context:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.device = _create_device(adapter)
        self.api = instance().device_api(self.device)
        self.queue = ctypes.c_void_p()
        self.api.vkGetDeviceQueue(self.device, adapter.queue_family, 0, byref(self.queue))

    def create(self, command: Callable[..., int], description: Structure) -> int:
        """Call one of the commands that make an object from its description."""
        handle = ctypes.c_uint64()
        command(self.device, byref(description), None, byref(handle))
        return handle.value


def _create_device(adapter: Adapter) -> ctypes.c_void_p:
    def on(names: tuple[str, ...], structure: type = object) -> dict[str, bool]:
        return dict.fromkeys(names, True) | extras.within(structure, adapter.extras)

    extensions = sorted(adapter.extensions & {"VK_EXT_memory_budget", "VK_KHR_portability_subset"})
    features_1_2 = on(needs.FEATURES_1_2, vk.PhysicalDeviceVulkan12Features)
    features_1_3: dict[str, Any] = on((), vk.PhysicalDeviceVulkan13Features)
    if adapter.matrix_size:
        extensions.append(needs.MATRIX_EXTENSION)
        features_1_2 |= on(needs.MATRIX_FEATURES_1_2)
        features_1_3 |= on(needs.MATRIX_FEATURES_1_3)
        features_1_3["pNext"] = vk.PhysicalDeviceCooperativeMatrixFeaturesKHR(
            cooperativeMatrix=True
        )
    newest = vk.PhysicalDeviceVulkan13Features(**features_1_3) if features_1_3 else None
    description = vk.DeviceCreateInfo(
        pNext=vk.PhysicalDeviceVulkan11Features(
            pNext=vk.PhysicalDeviceVulkan12Features(pNext=newest, **features_1_2),
            **on(needs.FEATURES_1_1, vk.PhysicalDeviceVulkan11Features),
        ),
        queueCreateInfoCount=1,
        pQueueCreateInfos=vk.DeviceQueueCreateInfo(
            queueFamilyIndex=adapter.queue_family, queueCount=1, pQueuePriorities=ctypes.c_float(1)
        ),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=strings(extensions),
        pEnabledFeatures=vk.PhysicalDeviceFeatures(
            **on(needs.CORE_FEATURES, vk.PhysicalDeviceFeatures)
        ),
    )
    api, device = instance().api, ctypes.c_void_p()
    try:
        api.vkCreateDevice(adapter.handle, byref(description), None, byref(device))
    except Error as error:
        raise DeviceUnavailable(f"{adapter.name} would not open: {error}") from None
    return device
