"""Making tensors addressable by kernels: as a view where possible, else as a copy."""

import math
from collections.abc import Mapping

from greta.dtypes import DType
from greta.intents import Stage
from greta.intents.elementwise import copy_as
from greta.intents.forms import Form, Staged
from greta.kernels.table import Encoder, Operands
from greta.runtime import internal
from greta.runtime.tensor import Tensor


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def next_power_of_two(count: int, least: int = 1, most: int = 2**30) -> int:
    """The smallest power of two that is at least `count`, clamped to `least` and `most`."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def copied(work: Encoder, x: Tensor, dtype: DType | None = None) -> Tensor:
    return work.run(copy_as(dtype or x.dtype), a=x)


def dense(work: Encoder, x: Tensor | None, dtype: DType) -> Tensor | None:
    """`x` as a contiguous tensor of `dtype`."""
    if x is None or (x.dtype == dtype and x.is_contiguous()):
        return x
    return copied(work, x, dtype)


def unit_stride(work: Encoder, x: Tensor) -> Tensor:
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else copied(work, x)


def reshaped(work: Encoder, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    view = internal.reshaped(x, shape)
    return copied(work, x).reshape(shape) if view is None else view


def rows(work: Encoder, x: Tensor) -> Tensor:
    """`x` as a matrix whose rows are contiguous."""
    return unit_stride(work, reshaped(work, x, (math.prod(x.shape[:-1]), x.shape[-1])))


def matrix(work: Encoder, x: Tensor | Staged) -> Tensor | Staged:
    """A matmul's input as a matrix, unless it is already staged."""
    return x if isinstance(x, Staged) else rows(work, x)


def staged(
    work: Encoder,
    x: Tensor | Staged,
    form: Form,
    norm: Tensor | None = None,
    eps: float | None = None,
) -> Staged:
    """`x` converted to `form`, after RMSNorm if `norm` is given. An already staged `x` is returned
    as it is."""
    if isinstance(x, Staged):
        if x.form != form or norm is not None:
            raise TypeError(f"the rows are staged as {x.form!r}, but are wanted as {form!r}")
        return x
    if form == Form(x.dtype) and norm is None:
        return Staged(form, x.shape, rows(work, x))
    stage = Stage(form=form, depth=x.shape[-1], norm_eps=eps, dtype=x.dtype)
    return Staged(form, x.shape, *work.results(stage, x=x, norm=norm))


def staged_by_format(
    work: Encoder,
    x: Tensor | Staged,
    operands: Mapping[str, Operands],
    norm: Tensor | None = None,
    eps: float | None = None,
) -> dict[str, Staged]:
    """`x` staged for each weight format. Formats that read the same form share one conversion."""
    forms = dict.fromkeys(each.input for each in operands.values())
    made = {form: staged(work, x, form, norm, eps) for form in forms}
    return {format: made[each.input] for format, each in operands.items()}
