"""A typed, strided view of device memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from greta import dtypes
from greta.drivers.commands import Span
from greta.dtypes import Array, DType
from greta.errors import InvalidArgument
from greta.runtime import export, layout, transfer
from greta.runtime.layout import Shape
from greta.runtime.operators import Operators, ops, picks

if TYPE_CHECKING:
    from greta.runtime.device import Device
    from greta.runtime.memory import Memory

_ALIGNED = 16  # bytes. No kernel of ours asks for more.


class Tensor(Operators):
    """Made by `Device.tensor`, `Device.empty`, `Memory.view` and the ops.

    `strides` count elements; `offset` is in bytes from the start of `memory`. Reshaping,
    transposing and slicing give views of the same memory. Operators queue work and give new
    tensors, but `==` compares identities: `greta.equal` compares elements.
    """

    __slots__ = ("_signature", "dtype", "memory", "offset", "shape", "strides")

    def __init__(
        self, memory: Memory, shape: Shape, strides: Shape, dtype: DType, offset: int
    ) -> None:
        self.memory = memory
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.offset = offset
        self._signature: Hashable = None

    @property
    def device(self) -> Device:
        return self.memory.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != step:
                return self.size == 0
            step *= size
        return True

    def contiguous(self) -> Tensor:
        """Itself if it is contiguous, else a copy that is."""
        return self if self.is_contiguous() else ops().cast(self, self.dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """A view in another shape, of which one size may be -1. It never copies."""
        view = self._reshaped(layout.complete_shape(_unpack(shape), self.shape))
        if view is None:
            raise InvalidArgument(
                f"a tensor of shape {self.shape} and strides {self.strides} cannot be viewed as "
                f"{_unpack(shape)}; x.contiguous() can"
            )
        return view

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """With no axes, reverse them all. With two, swap them. Otherwise, as `permute`."""
        given, order = _unpack(axes), list(range(self.ndim))
        if len(given) != 2:
            return self.permute(given or order[::-1])
        first, second = map(self._axis, given)
        order[first], order[second] = second, first
        return self.permute(order)

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        order = [self._axis(axis) for axis in _unpack(axes)]
        if sorted(order) != list(range(self.ndim)):
            raise InvalidArgument(f"{_unpack(axes)} is not an order of the axes of {self.shape}")
        return self._view(
            tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order)
        )

    def __getitem__(self, key: Any) -> Tensor:
        """A view. With a tensor or a list among the indices, a copy."""
        if picks(key):
            return ops().index(self, key)  # type: ignore[no-any-return]
        return self._view(*layout.index(self.shape, self.strides, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        ops().assign(self, key, value)

    def __bool__(self) -> bool:
        """A bool tensor or a 0-d tensor gives its one value. Others are true unless empty."""
        return bool(self._only() if self.dtype == dtypes.bool_ or not self.shape else len(self))

    def __float__(self) -> float:
        return float(self._only())

    def __int__(self) -> int:
        return int(self._only())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def numpy(self) -> Array:
        """Wait for the work that touches this memory, and give its contents.

        Device memory is copied. For pinned and unified memory the array is the memory itself.
        """
        return transfer.read(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return export.array(self, dtype, copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return export.array_interface(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return export.cuda_array_interface(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return export.place(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return export.capsule(self, stream, max_version, dl_device, copy)

    def close(self) -> None:
        """Close the memory, for every view of it."""
        self.memory.close()

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype}, {self.memory.kind} memory of {self.device.id})"

    def _only(self) -> Any:
        if self.size != 1:
            raise InvalidArgument(
                f"a tensor of shape {self.shape} is not one number; reduce it, as with greta.max"
            )
        return self.numpy().item()

    def _sign(self) -> Hashable:
        """Compute the replay cache's key: all that a launch may depend on, except the address."""
        memory, block = self.memory, self.memory._block()
        place = (block.allocation.address + self.offset) % _ALIGNED, self.offset % _ALIGNED
        facts = memory.kind, block.read_only, id(memory.device)
        self._signature = self.shape, self.strides, self.dtype, place, facts
        return self._signature

    def _axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise InvalidArgument(f"a tensor of shape {self.shape} has no axis {axis}")
        return axis % self.ndim

    def _view(self, shape: Shape, strides: Shape, skip: int = 0) -> Tensor:
        offset = self.offset + skip * self.dtype.itemsize
        return Tensor(self.memory, shape, strides, self.dtype, offset)

    def _reshaped(self, shape: Shape) -> Tensor | None:
        strides = layout.reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self._view(shape, strides)

    def _span(self) -> Span:
        allocation = self.memory._block().allocation
        start = allocation.address + self.offset
        size = layout.extent(self.shape, self.strides) * self.dtype.itemsize
        return Span(allocation, start, start + size)


def _unpack(arguments: tuple[Any, ...]) -> Shape:
    return layout.as_integers(arguments[0] if len(arguments) == 1 else arguments)
