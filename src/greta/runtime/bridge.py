"""Memory through which one device hands bytes to another."""

from greta.drivers.commands import Allocation
from greta.dtypes import Array
from greta.runtime.block import Block
from greta.runtime.device import Device
from greta.runtime.memory import Memory
from greta.runtime.stream import Stream


class Bridge:
    """A transfer buffer: the source device writes `entry`, and the destination reads `exit`.

    The two are the same bytes wherever both devices can address them: the destination's own memory
    if the source has peer access to it, and otherwise pinned memory. Two GPUs that are not both
    CUDA or both HIP have a pinned buffer each, and the host copies one to the other.
    """

    def __init__(self, source: Device, destination: Device, nbytes: int) -> None:
        self._buffers: list[Array] = []
        ours, theirs = source._dispatcher, destination._dispatcher
        if source is destination:
            self.entry = self.exit = source.alloc(nbytes)
        elif ours.shares_events_with(theirs):
            with ours.lock:
                is_peer = ours.sharing.enable_peer(theirs.sharing)
            self.exit = destination.alloc(nbytes, "device" if is_peer else "pinned")
            self.entry = _borrowed(source, self.exit)
        elif source.kind == "cpu":
            self.exit = destination.alloc(nbytes, "pinned")
            self.entry = _borrowed(source, self.exit)
        elif destination.kind == "cpu":
            self.entry = source.alloc(nbytes, "pinned")
            self.exit = _borrowed(destination, self.entry)
        else:
            self.entry, self.exit = (end.alloc(nbytes, "pinned") for end in (source, destination))
            self._buffers = [end.view(nbytes, "uint8").numpy() for end in (self.entry, self.exit)]

    def deliver(self) -> None:
        """Do the host's copy, if one is needed.

        The destination's stream must already have been made to wait for the source's.
        """
        if self._buffers:
            self._buffers[1][:] = self._buffers[0]

    def cross(self, source: Stream, destination: Stream) -> None:
        """Make the source's queued writes visible to the destination's later work."""
        if source is not destination:
            destination.wait(source)
            self.deliver()


def _borrowed(device: Device, memory: Memory) -> Memory:
    """An alias of `memory` in `device`'s address space.

    Work queued on the alias keeps the owning device open.
    """
    block = memory._block()
    own = block.allocation
    address = own.host if device.kind == "cpu" else own.address
    assert address is not None
    owner = block, memory.device._dispatcher.lease
    alias = Block(Allocation(address, own.size, own.host), owner)
    return Memory(device, alias, memory.nbytes, memory.kind)
