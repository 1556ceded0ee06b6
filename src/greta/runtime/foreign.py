"""Memory and streams that belong to another library."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from greta.drivers.commands import Allocation, Command
from greta.errors import CaptureError, InvalidArgument
from greta.runtime import layout
from greta.runtime.block import Block
from greta.runtime.dlpack import Description
from greta.runtime.memory import Memory
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor
from greta.runtime.timeline import CommandList, Point

if TYPE_CHECKING:
    from greta.runtime.device import Device


def adopt(device: Device, array: Description, owner: object) -> Tensor:
    """A tensor over external memory. Queued work and graphs keep `owner` alive."""
    nbytes = layout.extent(array.shape, array.strides) * array.dtype.itemsize
    allocation = Allocation(array.address, nbytes, array.address if device.kind == "cpu" else None)
    memory = Memory(device, Block(allocation, owner, array.read_only), nbytes, "device")
    return Tensor(memory, array.shape, array.strides, array.dtype, 0)


class ForeignStream(Stream):
    """Wraps another library's native stream. Queries and waits cover that library's work too."""

    _own = False

    def __init__(self, device: Device, source: object) -> None:
        self.device = device
        self._source = source  # Kept alive, as its finaliser may destroy the stream.
        self._handle = _handle_of(source)
        self._refuse_foreign_capture()
        self._open = device._dispatcher.timeline(self._handle)

    def query(self) -> bool:
        self._end("query")
        self._refuse_foreign_capture()
        return self.device._dispatcher.sharing.idle(self._handle)

    def synchronize(self) -> None:
        self._end("synchronize")
        self.record().synchronize()

    def _allocate(self, nbytes: int) -> Block:
        self._refuse_foreign_capture()
        return super()._allocate(nbytes)

    def _submit(
        self, batch: CommandList, after: Sequence[Point] = (), awaited: bool = False
    ) -> Point:
        self._refuse_foreign_capture()
        return super()._submit(batch, after, awaited)

    def _refuse_foreign_capture(self) -> None:
        if self.device._dispatcher.sharing.capturing(self._handle):
            raise CaptureError(
                "another library is capturing this stream, and greta cannot tell how long its "
                "graph will need memory; use the ops of greta.interop.torch, or stream.capture()"
            )


@lru_cache(maxsize=64)
def kept_stream(device: Device, handle: int) -> Stream:
    """A cached wrapper, for a library that passes the same handle on every call."""
    return ForeignStream(device, handle)


class GuestStream(Stream):
    """Runs ops on another library's stream, with that library's stream-ordered allocator.

    It records no event and waits for nothing, so that library may be capturing a graph.
    `allocate` gives an address, and an object that owns it.
    """

    def __init__(
        self, device: Device, handle: int, allocate: Callable[[int], tuple[int, object]]
    ) -> None:
        self.device = device
        self._handle = handle
        self._allocator = allocate

    def _allocate(self, nbytes: int) -> Block:
        address, owner = self._allocator(nbytes)
        return Block(Allocation(address, nbytes, None), owner)

    def _enqueue(self, commands: list[Command], blocks: Collection[Block]) -> None:
        self.device._dispatcher.issue(commands, self._handle)


def _handle_of(source: Any) -> int:
    """From `__cuda_stream__`, from an older PyTorch's or CuPy's attribute, or a bare integer."""
    handle = source
    if protocol := getattr(source, "__cuda_stream__", None):
        _, handle = protocol() if callable(protocol) else protocol
    for name in ("cuda_stream", "ptr"):
        handle = getattr(handle, name, handle)
    if not isinstance(handle, int) or isinstance(handle, bool) or handle < 0:
        raise InvalidArgument(
            f"{source!r} is no CUDA or HIP stream; pass an object with __cuda_stream__, or a handle"
        )
    return handle
