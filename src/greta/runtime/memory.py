"""Untyped device memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from greta import dtypes
from greta.drivers.protocol import MemoryKind
from greta.errors import Closed, InvalidArgument
from greta.runtime import layout
from greta.runtime.block import Block
from greta.runtime.closing import Closing
from greta.runtime.tensor import Tensor

if TYPE_CHECKING:
    from greta.runtime.device import Device


class Memory(Closing):
    """Bytes from `Device.alloc`, aligned to 256. They are freed on `close` or when unreachable."""

    def __init__(self, device: Device, block: Block, nbytes: int, kind: MemoryKind) -> None:
        self.device = device
        self.nbytes = nbytes
        self.kind = kind
        self._held: Block | None = block
        self._loan: object = None  # the view exported by `__cuda_array_interface__`

    @property
    def address(self) -> int:
        """Where kernels find the first byte."""
        return self._block().allocation.address

    def view(self, shape: int | Sequence[int], dtype: DTypeLike, offset: int = 0) -> Tensor:
        """A contiguous tensor that starts `offset` bytes in."""
        self._block()
        shape, dtype, (offset,) = (
            layout.as_shape(shape),
            dtypes.resolve(dtype),
            layout.as_integers([offset]),
        )
        if offset % dtype.itemsize:
            raise InvalidArgument(
                f"the offset of a {dtype} view must be a multiple of {dtype.itemsize}, not {offset}"
            )
        needed = math.prod(shape) * dtype.itemsize
        if not 0 <= offset <= self.nbytes - needed:
            raise InvalidArgument(
                f"a {dtype} view of shape {shape} needs {needed} bytes from offset {offset}, "
                f"but the memory has {self.nbytes}"
            )
        return Tensor(self, shape, layout.dense_strides(shape), dtype, offset)

    def close(self) -> None:
        """Release the memory. Queued work, graphs and NumPy views keep it while they need it."""
        self._held = None

    def __repr__(self) -> str:
        return f"Memory({self.nbytes} bytes of {self.kind} memory of {self.device.id})"

    def _block(self) -> Block:
        if self._held is None:
            raise Closed(f"{self!r} was used after it was closed")
        return self._held
