"""Host memory. Large allocations lie side by side, in regions of huge pages.

Weights are streamed once per token, so small pages would cause constant TLB misses, and a page
fault each while loading. A matrix with a mapping of its own would have small pages at both ends.
"""

import ctypes
import mmap

from greta import host
from greta.drivers.cpu import native
from greta.drivers.protocol import ALIGNMENT

_LARGE_BYTES = 256 << 10
_REGION_BYTES = 64 << 20


class Heap:
    """The CPU's allocator.

    Freeing a large allocation returns its pages to the OS, and a region is unmapped with its last
    allocation.
    """

    def __init__(self) -> None:
        self._native = native.library()
        self._small: set[int] = set()
        self._pieces: dict[int, tuple[mmap.mmap, int, int]] = {}  # the region, start and size
        self._region: mmap.mmap | None = None
        self._used = 0  # bytes of the current region

    def allocate(self, size: int) -> int | None:
        """None if the system refuses."""
        if size >= _LARGE_BYTES:
            return self._carve(size + -size % mmap.PAGESIZE)
        address: int | None = self._native.greta_allocate(size, ALIGNMENT)
        if address:
            self._small.add(address)
        return address

    def free(self, address: int) -> None:
        if address in self._pieces:
            host.release_pages(*self._pieces.pop(address))
        else:
            self._small.remove(address)
            self._native.greta_free(address)

    def close(self) -> None:
        self._region = None
        self._pieces.clear()
        while self._small:
            self._native.greta_free(self._small.pop())

    def _carve(self, size: int) -> int | None:
        if self._region is None or self._used + size > len(self._region):
            try:
                region = host.anonymous_memory(max(size, _REGION_BYTES))
            except (OSError, OverflowError):
                return None
            if size >= _REGION_BYTES:
                return self._piece(region, 0, size)
            self._region, self._used = region, 0
        self._used += size
        return self._piece(self._region, self._used - size, size)

    def _piece(self, region: mmap.mmap, start: int, size: int) -> int:
        address = ctypes.addressof(ctypes.c_char.from_buffer(region, start))
        self._pieces[address] = region, start, size
        return address
