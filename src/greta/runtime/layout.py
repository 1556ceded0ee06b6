"""The arithmetic of shapes and strides. Strides and offsets count elements."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from greta.errors import InvalidArgument

Shape: TypeAlias = tuple[int, ...]


def as_integers(values: int | Sequence[int]) -> Shape:
    try:
        return tuple(map(operator.index, values if isinstance(values, Sequence) else [values]))
    except TypeError:
        raise InvalidArgument(f"sizes and axes are whole numbers, but got {values!r}") from None


def as_shape(sizes: int | Sequence[int]) -> Shape:
    shape = as_integers(sizes)
    if min(shape, default=0) < 0:
        raise InvalidArgument(f"a size cannot be negative, but the shape is {shape}")
    return shape


def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def extent(shape: Shape, strides: Shape) -> int:
    """The number of elements from the first to the last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def repeats(shape: Shape, strides: Shape) -> bool:
    """Whether the strides make some elements overlap. It may miss some overlaps."""
    stuck = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    return 0 not in shape and (stuck or extent(shape, strides) < math.prod(shape))


def coalesce(shape: Shape, *strides: Shape) -> list[tuple[int, Shape]]:
    """Merge the axes that are contiguous in every tensor.

    Each that remains is (size, its stride in each tensor).
    """
    axes: list[tuple[int, Shape]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(step * size for step in steps):
            size *= axes.pop()[0]
        axes.append((size, tuple(steps)))
    return axes


def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides that view the same elements as `target`, or None if it takes a copy."""
    if 0 in shape:
        return dense_strides(target)
    runs = coalesce(shape, strides)
    result, left, step = [], 1, 1
    for size in reversed(target):
        if left == 1 and size > 1:
            left, (step,) = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))


def complete_shape(sizes: Shape, shape: Shape) -> Shape:
    """`sizes` with its -1 worked out, checked to hold as many elements as `shape`."""
    count, known = math.prod(shape), -math.prod(sizes)
    target = sizes
    if sizes.count(-1) == 1 and known > 0:
        target = tuple(count // known if size == -1 else size for size in sizes)
    if min(target, default=0) < 0 or math.prod(target) != count:
        raise InvalidArgument(f"cannot reshape {shape}, of {count} elements, to {sizes}")
    return target


def broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    pairs = zip(shape, strides, strict=True)
    return (0,) * (len(target) - len(shape)) + tuple(0 if size == 1 else s for size, s in pairs)


def without_ellipsis(shape: Shape, key: Any) -> list[Any]:
    """The items of an index, with a whole slice for each axis that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0:
        raise InvalidArgument(f"too many indices for a tensor of shape {shape}")
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * spare
    return items


def index(shape: Shape, strides: Shape, key: Any) -> tuple[Shape, Shape, int]:
    """NumPy's basic indexing: the shape, strides and offset of `tensor[key]`."""
    axes = iter(zip(shape, strides, strict=True))
    kept, offset = [], 0
    for item in without_ellipsis(shape, key):
        if item is None:
            kept.append((1, 0))
            continue
        size, stride = next(axes, (0, 0))
        try:
            picked = range(size)[item]
        except (TypeError, ValueError, IndexError):
            raise InvalidArgument(
                f"cannot index an axis of size {size} with {item!r}; "
                "use an integer within it, a slice, None or one ellipsis"
            ) from None
        if isinstance(picked, int):
            offset += picked * stride
        elif picked.step > 0:
            offset += picked.start * stride if picked else 0
            kept.append((len(picked), stride * picked.step if len(picked) > 1 else stride))
        else:
            raise InvalidArgument(f"a slice's step must be positive, but it is {picked.step}")
    return tuple(size for size, _ in kept), tuple(stride for _, stride in kept), offset
