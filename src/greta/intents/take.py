"""Picking elements by their indices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.intents.base import Intent, Result
from greta.intents.elementwise import MOST_OPERANDS
from greta.runtime.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class Take(Intent):
    """`x[ids0, ids1, ...]`, with one tensor of indices for each of the first `axes` axes.

    The index tensors broadcast, and a negative index counts from the end. They are on the device,
    so an index out of range cannot raise: it gives NaN, or 0 if the type is not a float.
    """

    axes: int = 1

    any_strides = True
    element_types = tuple(dtypes.CODES)

    def _validate(self) -> None:
        self._number("the number of index tensors", self.axes, 1, MOST_OPERANDS // 3)
        self._set("operands", ("x", *(f"ids{axis}" for axis in range(self.axes))))
        self._set("required", 1 + self.axes)

    @property
    def missing(self) -> float:
        return np.nan if self.dtype in dtypes.FLOATS else 0

    def result(self, x: Tensor, **indices: Tensor) -> Result:
        self._tensor("x", x, (..., *["size"] * self.axes), [self.dtype])
        for ids in indices.values():
            self._tensor("an index", ids, (...,), dtypes.INTEGERS)
        shapes = [ids.shape for ids in indices.values()]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(map(str, shapes))
            raise self._fail(f"indices of shapes {listed} do not broadcast") from None
        return Result((*shape, *x.shape[self.axes :]), self.dtype, [self.dtype])

    def reference(self, x: Array, **indices: Array) -> Any:
        each = np.broadcast_arrays(*(indices[name] for name in self.operands[1:]))
        known = np.all([(i >= -n) & (i < n) for i, n in zip(each, x.shape, strict=False)], 0)
        result = np.full((*known.shape, *x.shape[self.axes :]), self.missing, x.dtype)
        result[known] = x[tuple(ids[known] for ids in each)]
        return result
