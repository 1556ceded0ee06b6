"""What greta's own upper layers may ask of tensors and devices, beyond their public methods."""

from greta.drivers.commands import Span
from greta.drivers.protocol import DeviceInfo
from greta.dtypes import DType
from greta.runtime import layout
from greta.runtime.device import Device
from greta.runtime.layout import Shape
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor
from greta.runtime.work import Work


def info(device: Device) -> DeviceInfo:
    return device._info


def stream_for(device: Device, stream: Stream | None) -> Stream:
    """`stream` if given, else that of the innermost `with`, else the default stream."""
    return device._stream(stream)


def empty(stream: Stream, shape: Shape, dtype: DType) -> Tensor:
    """Memory for the result or a temporary of an op on that stream."""
    return Work(stream).empty(shape, dtype)


def span(x: Tensor) -> Span:
    """The address range from the tensor's first element to its last."""
    return x._span()


def is_aligned(x: Tensor, nbytes: int) -> bool:
    return x._span().start % nbytes == 0


def restrided(x: Tensor, shape: Shape, strides: Shape, skip: int = 0) -> Tensor:
    """A view that starts `skip` elements further on. Nothing checks that it stays in bounds."""
    return x._view(shape, strides, skip)


def reshaped(x: Tensor, shape: Shape) -> Tensor | None:
    """A view of that shape, or None if it would need a copy."""
    return x._reshaped(shape)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x._view(shape, layout.broadcast_strides(x.shape, x.strides, shape))


def retyped(x: Tensor, dtype: DType) -> Tensor:
    """The same bits, as another type of that size."""
    return Tensor(x.memory, x.shape, x.strides, dtype, x.offset)
