"""Bringing tensors into the forms that kernels address, with a copy only where a view won't do."""

import math

from greta import dtypes
from greta.dtypes import DType
from greta.intents import Elementwise
from greta.kernels.table import Encoder
from greta.runtime.tensor import Tensor
from greta.runtime.work import Argument, Out


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def copied(work: Encoder, x: Tensor, dtype: DType | None = None) -> Tensor:
    return work.run(Elementwise(operation="copy", dtype=dtype or x.dtype), a=x)


def dense(work: Encoder, x: Tensor | None, dtype: DType) -> Tensor | None:
    """Contiguous, and of that type."""
    if x is None or (x.dtype == dtype and x.is_contiguous()):
        return x
    return copied(work, x, dtype)


def unit_stride(work: Encoder, x: Tensor) -> Tensor:
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else copied(work, x)


def reshaped(work: Encoder, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    view = x._reshaped(shape)
    return copied(work, x).reshape(shape) if view is None else view


def rows(work: Encoder, x: Tensor) -> Tensor:
    """As a matrix whose rows are contiguous."""
    return unit_stride(work, reshaped(work, x, (math.prod(x.shape[:-1]), x.shape[-1])))


def code(x: Tensor) -> int:
    return dtypes.CODES[x.dtype]


def view(x: Tensor | Out | None, axes: int = 1) -> Argument:
    """The kernels' `Rows` (one axis) or `Matrices` (three): address, type and leading strides."""
    tensor = x.tensor if isinstance(x, Out) else x
    if tensor is None:
        return (None, 0, *[0] * axes)
    return (x, code(tensor), *tensor.strides[:axes])
