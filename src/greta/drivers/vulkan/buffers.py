"""Device allocations, each covered by one buffer that kernels reach by address.

No buffer is ever bound to a descriptor, so maxStorageBufferRange does not apply.
"""

import ctypes
from contextlib import ExitStack
from ctypes import byref

from greta.drivers.commands import Allocation
from greta.drivers.protocol import ALIGNMENT
from greta.drivers.vulkan import binding as vk
from greta.drivers.vulkan.context import Context
from greta.drivers.vulkan.heaps import MemoryType
from greta.errors import OutOfMemory

_USAGE = (
    vk.BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.BUFFER_USAGE_TRANSFER_DST_BIT
)


class Buffers:
    """An Allocation made here has (buffer, memory, the buffer's address) as its handle."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def create(self, size: int, memory_type: MemoryType) -> Allocation:
        context, api, device = self._context, self._context.api, self._context.device
        with ExitStack() as undo:
            # The extra bytes allow aligning the address, which the driver may not do.
            buffer = context.create(
                api.vkCreateBuffer, vk.BufferCreateInfo(size=size + ALIGNMENT, usage=_USAGE)
            )
            undo.callback(api.vkDestroyBuffer, device, buffer, None)
            needs = vk.MemoryRequirements()
            api.vkGetBufferMemoryRequirements(device, buffer, byref(needs))
            if not needs.memoryTypeBits >> memory_type.index & 1:
                raise OutOfMemory(f"memory type {memory_type.index} does not hold buffers")
            request = vk.MemoryAllocateInfo(
                pNext=vk.MemoryAllocateFlagsInfo(flags=vk.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT),
                allocationSize=needs.size,
                memoryTypeIndex=memory_type.index,
            )
            memory = context.create(api.vkAllocateMemory, request)
            undo.callback(api.vkFreeMemory, device, memory, None)
            api.vkBindBufferMemory(device, buffer, memory, 0)
            host = ctypes.c_void_p()
            if memory_type.mapped:
                api.vkMapMemory(device, memory, 0, vk.WHOLE_SIZE, 0, byref(host))
            undo.pop_all()
        base = api.vkGetBufferDeviceAddress(
            device, byref(vk.BufferDeviceAddressInfo(buffer=buffer))
        )
        skip = -base % ALIGNMENT
        return Allocation(
            base + skip, size, host.value and host.value + skip, (buffer, memory, base)
        )

    def destroy(self, buffer: Allocation) -> None:
        api, device = self._context.api, self._context.device
        handle, memory, _ = buffer.handle
        api.vkDestroyBuffer(device, handle, None)
        api.vkFreeMemory(device, memory, None)


def locate(allocation: Allocation, address: int) -> tuple[int, int]:
    """The buffer that holds an address of a sub-allocation, and its offset there."""
    buffer, _, base = allocation.handle.buffer.handle
    return buffer, address - base
