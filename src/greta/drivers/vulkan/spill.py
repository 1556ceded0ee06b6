"""Arguments that do not fit in the push constants.

Such a launch pushes only its first `KEPT` bytes, and then the address of a buffer that holds all of
its arguments.
"""

import ctypes
import struct
from dataclasses import replace

from greta.drivers.commands import Allocation, Command, Copy, Launch, Span, Stages
from greta.drivers.vulkan.heaps import SubAllocator

PUSH_CONSTANT_BYTES = 128  # all that Vulkan guarantees
PUSHED = PUSH_CONSTANT_BYTES - 4  # The last four bytes are the dispatch's first workgroup.
KEPT = 112


def spilled(stages: Stages, allocator: SubAllocator) -> tuple[Stages, Copy | None]:
    """The stages with long arguments moved to a buffer, and the copy that must fill it first.

    The copy is None if no launch needs it; otherwise the caller must free its two allocations.

    Every thread reads the arguments, so they lie in the device's own memory.
    """
    data, starts = bytearray(), {}
    for command in (command for stage in stages for command in stage):
        if isinstance(command, Launch) and len(command.arguments) > PUSHED:
            starts[command.arguments] = len(data)
            data += command.arguments + bytes(-len(command.arguments) % 16)
    if not data:
        return stages, None

    source = allocator.allocate(len(data), "pinned")
    try:
        destination = allocator.allocate(len(data), "device")
    except BaseException:
        allocator.free(source)
        raise
    assert source.host is not None
    ctypes.memmove(source.host, bytes(data), len(data))

    def shortened(command: Command) -> Command:
        if not isinstance(command, Launch) or command.arguments not in starts:
            return command
        address = destination.address + starts[command.arguments]
        return replace(command, arguments=struct.pack(f"<{KEPT}sQ", command.arguments, address))

    def whole(allocation: Allocation) -> Span:
        return Span(allocation, allocation.address, allocation.address + len(data))

    return [list(map(shortened, stage)) for stage in stages], Copy(
        whole(destination), whole(source)
    )
