"""Picking elements, assigning to slices, and joining tensors."""

from collections.abc import Sequence
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from greta import dtypes
from greta.errors import InvalidArgument, Unsupported
from greta.intents import Take
from greta.ops import terms
from greta.ops.describe import axes_of, check_out, shape_of
from greta.ops.elementwise import cast, fill
from greta.ops.maths import where
from greta.ops.planner import plan
from greta.ops.replay import op
from greta.runtime import internal, layout
from greta.runtime.operators import picks
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor


@op
def take(
    x: Tensor,
    indices: Tensor,
    /,
    *,
    axis: int | None = None,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """The slices at those indices along an axis.

    An index out of range gives NaN, or 0 if the type is not a float.
    """
    shape_of("take", "indices", indices)
    if len(shape_of("take", "x", x)) > 1 and axis is None:
        raise InvalidArgument(f"take: x has shape {x.shape}, so it needs an axis")
    (along,) = axes_of("take", [axis or 0], x.shape)
    return _taken("take", x, {along: indices}, out, stream)


@op
def index(x: Tensor, key: Any, *, stream: Stream | None = None) -> Tensor:
    """`x[key]`, where some of the key's items are tensors, arrays or lists."""
    items = layout.without_ellipsis(x.shape, key)
    view = x[tuple(slice(None) if picks((item,)) else item for item in items)]
    axes = (item for item in items if picks((item,)) or item is None or isinstance(item, slice))
    chosen = {axis: _indices(view, axis, item) for axis, item in enumerate(axes) if picks((item,))}
    return _taken("indexing", view, chosen, None, stream)


def _indices(x: Tensor, axis: int, given: Any) -> Tensor:
    """The indices as a tensor. Only those given on the host are checked against the bounds."""
    size = x.shape[axis]
    ids = (
        given
        if isinstance(given, Tensor)
        else x.device.tensor(given, None if len(given) else "int64")
    )
    if ids.dtype == dtypes.bool_:
        raise Unsupported(
            "indexing by a mask would give a shape that depends on its values; use greta.where"
        )
    if ids is not given and not np.all((-size <= (host := np.asarray(given))) & (host < size)):
        raise InvalidArgument(
            f"indices from {host.min()} to {host.max()} do not all lie in an axis of size {size}"
        )
    return ids


def _taken(
    name: str, x: Tensor, chosen: dict[int, Tensor], out: Tensor | None, stream: Stream | None
) -> Tensor:
    """The indices' axes replace the indexed axes, or come first if those are not adjacent."""
    intent, stream = Take(axes=len(chosen), dtype=x.dtype), internal.stream_for(x.device, stream)
    source = x.permute([*chosen, *(axis for axis in range(x.ndim) if axis not in chosen)])
    operands: dict[str, Any] = dict(zip(intent.operands, (source, *chosen.values()), strict=True))
    shape = intent.result(**operands).shape or ()
    count = len(shape) - (x.ndim - len(chosen))
    before = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    order = [*range(count, count + before), *range(count), *range(count + before, len(shape))]
    check_out(name, out, final := tuple(shape[axis] for axis in order), [x.dtype], x.device)
    out = internal.empty(stream, final, x.dtype) if out is None else out
    target = out.permute([order.index(axis) for axis in range(len(order))])
    plan(intent, x.device)(**operands, out=target, stream=stream)
    return out


@op
def assign(x: Tensor, key: Any, value: Any, *, stream: Stream | None = None) -> None:
    """`x[key] = value`"""
    if isinstance(key, Tensor) and key.dtype == dtypes.bool_ and isinstance(value, Real):
        if key.shape != x.shape[: key.ndim]:
            raise InvalidArgument(f"a mask of shape {key.shape} does not index one of {x.shape}")
        same = internal.empty(internal.stream_for(x.device, stream), (), x.dtype)
        assign(same, ..., value, stream=stream)
        where(key[(..., *[None] * (x.ndim - key.ndim))], same, x, out=x, stream=stream)
        return
    if picks(key):
        raise Unsupported(
            "only slices can be assigned to, or a number through a mask, as indices may repeat; "
            "use greta.where"
        )
    target = x[key]
    if isinstance(value, Real):
        fill(target, value, stream=stream)  # type: ignore[arg-type]
        return
    source = x.device.tensor(value, x.dtype) if isinstance(value, list | np.ndarray) else value
    if not layout.broadcasts(shape_of("assigning", "the value", source), target.shape):
        raise InvalidArgument(
            f"cannot assign a value of shape {source.shape} to one of {target.shape}"
        )
    cast(internal.broadcast(source, target.shape), x.dtype, out=target, stream=stream)


def _listed(name: str, arrays: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise InvalidArgument(f"{name}: it takes a list of one tensor or more, not {arrays!r}")
    for x in arrays:
        shape_of(name, "each item", x)
    return arrays


@op
def concat(
    arrays: Sequence[Tensor],
    /,
    *,
    axis: int | None = 0,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Join tensors along an axis that they have. With `axis=None` they are flattened first."""
    if _listed("concat", arrays) and axis is None:
        arrays = [cast(x, x.dtype, stream=stream).reshape(x.size) for x in arrays]
    (along,) = axes_of("concat", [axis or 0], arrays[0].shape)
    others = {(x.ndim, x.shape[:along], x.shape[along + 1 :]) for x in arrays}
    if len(others) > 1:
        shapes = " and ".join(str(x.shape) for x in arrays)
        raise InvalidArgument(f"concat: shapes {shapes} differ outside axis {axis}")
    return _joined("concat", arrays, along, out, stream)


@op
def stack(
    arrays: Sequence[Tensor],
    /,
    *,
    axis: int = 0,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Join tensors of one shape along a new axis."""
    shapes = dict.fromkeys(x.shape for x in _listed("stack", arrays))
    if len(shapes) > 1:
        raise InvalidArgument(f"stack: shapes {' and '.join(map(str, shapes))} differ")
    (along,) = axes_of("stack", [axis], (len(arrays), *arrays[0].shape))
    return _joined("stack", [x[(*[slice(None)] * along, None)] for x in arrays], along, out, stream)


def _joined(
    name: str, arrays: Sequence[Tensor], axis: int, out: Tensor | None, stream: Stream | None
) -> Tensor:
    first, dtype = arrays[0], reduce(terms.promoted, (x.dtype for x in arrays))
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in arrays), *first.shape[axis + 1 :])
    stream = internal.stream_for(first.device, stream)
    check_out(name, out, shape, [dtype], first.device)
    direct = out is not None and not any(
        internal.span(x).overlaps(internal.span(out)) for x in arrays
    )
    whole, start = out if out is not None and direct else internal.empty(stream, shape, dtype), 0
    for x in arrays:
        place = slice(start, start := start + x.shape[axis])
        cast(x, dtype, out=whole[(*[slice(None)] * axis, place)], stream=stream)
    return whole if out is None or direct else cast(whole, dtype, out=out, stream=stream)
