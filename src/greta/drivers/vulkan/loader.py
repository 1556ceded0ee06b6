"""The Vulkan loader and the process's one instance.

The loader finds the drivers: it honours VK_ICD_FILENAMES and VK_DRIVER_FILES, and passes over
those that do not load.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref
from functools import cache
from typing import Any

from greta import forking
from greta.drivers.protocol import refuse_after_fork
from greta.drivers.vulkan import binding as vk
from greta.drivers.vulkan.structure import strings
from greta.errors import DeviceLost, DeviceUnavailable, Error, OutOfMemory

# A Mac's linker does not look where Homebrew installs, and MoltenVK also works with no loader.
_ON_MACOS = [
    folder + name
    for name in ("libvulkan.1.dylib", "libMoltenVK.dylib")
    for folder in ("", "/opt/homebrew/lib/", "/usr/local/lib/")
]
_LIBRARIES, _INSTALL = {
    "darwin": (_ON_MACOS, "run `brew install molten-vk vulkan-loader`"),
    "win32": (["vulkan-1.dll"], "install the latest driver of the GPU's maker"),
}.get(
    sys.platform,
    (["libvulkan.so.1"], "on Debian or Ubuntu: sudo apt install libvulkan1 mesa-vulkan-drivers"),
)
_PORTABILITY = "VK_KHR_portability_enumeration"


def version(major: int, minor: int) -> int:
    return major << 22 | minor << 12


class Api:
    """Vulkan's commands as attributes. One that fails raises."""

    def __init__(self, find: Callable[[bytes], int | None]) -> None:
        self._find = find
        self.lost = False

    def __getattr__(self, name: str) -> Any:
        address = self._find(name.encode())
        if not address:
            raise DeviceUnavailable(f"the Vulkan driver lacks {name}; update the driver")
        result, *parameters = vk.SIGNATURES[name]
        function = ctypes.CFUNCTYPE(result, *parameters)(address)
        if result is ctypes.c_int32:
            function.errcheck = lambda code, *_: self.check(name, code)  # type: ignore[assignment]
        setattr(self, name, function)
        return function

    def check(self, command: str, code: int) -> int:
        if code >= 0:
            return code
        failure = f"{command} failed with {vk.RESULTS.get(code, code)}"
        if code == vk.ERROR_DEVICE_LOST:
            self.lost = True
            raise DeviceLost(
                f"the GPU stopped working ({failure}), and what it held is gone; "
                "open it again with greta.device() and reload"
            )
        if code in (vk.ERROR_OUT_OF_HOST_MEMORY, vk.ERROR_OUT_OF_DEVICE_MEMORY):
            raise OutOfMemory(failure)
        raise Error(f"Vulkan: {failure}")


def enumerate_all(command: Callable[..., int], element: Any, *arguments: Any) -> list[Any]:
    """Call a command twice, for the count and then for the items."""
    count = ctypes.c_uint32()
    command(*arguments, byref(count), None)
    items = (element * count.value)(*(element() for _ in range(count.value)))
    command(*arguments, byref(count), items)
    return list(items[: count.value])


def _entry_point() -> Any:
    for name in _LIBRARIES:
        with suppress(OSError, AttributeError):
            return ctypes.CDLL(name).vkGetInstanceProcAddr
    raise DeviceUnavailable(f"the Vulkan loader {_LIBRARIES[0]} is missing; {_INSTALL}")


class Instance:
    def __init__(self) -> None:
        self.process = os.getpid()
        find = _entry_point()
        # In a forked child, NVIDIA's exit handlers crash, and destroy the parent's GPU memory.
        forking.in_child(forking.skip_native_exit_handlers)
        find.restype, find.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_char_p)
        self.handle = ctypes.c_void_p()
        self.api = api = Api(lambda command: find(self.handle, command))
        try:
            offered = enumerate_all(
                api.vkEnumerateInstanceExtensionProperties, vk.ExtensionProperties, None
            )
            wanted = [_PORTABILITY] * any(e.extensionName.decode() == _PORTABILITY for e in offered)
            create = vk.InstanceCreateInfo(
                flags=vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if wanted else 0,
                pApplicationInfo=vk.ApplicationInfo(
                    pEngineName=ctypes.create_string_buffer(b"greta"), apiVersion=version(1, 3)
                ),
                enabledExtensionCount=len(wanted),
                ppEnabledExtensionNames=strings(wanted),
            )
            api.vkCreateInstance(byref(create), None, byref(self.handle))
            self.physical_devices: list[int] = enumerate_all(
                api.vkEnumeratePhysicalDevices, ctypes.c_void_p, self.handle
            )
        except Error as error:
            raise DeviceUnavailable(f"no Vulkan driver works ({error}); {_INSTALL}") from None
        self._find_on_device = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(
            find(self.handle, b"vkGetDeviceProcAddr")
        )

    def device_api(self, device: ctypes.c_void_p) -> Api:
        return Api(lambda command: self._find_on_device(device, command))


_guard = forking.Guard()
_only_instance = cache(Instance)


def instance() -> Instance:
    with _guard.lock:  # An adapter's handle is good for the instance that listed it, and no other.
        only = _only_instance()
    refuse_after_fork("Vulkan", only.process)
    return only
