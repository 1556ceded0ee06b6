"""Looking up rows of a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.intents.base import Result, Summing
from greta.intents.formats import Packed
from greta.runtime.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class Embedding(Summing):
    """`table[ids]`. The ids are on the device, so an id out of range gives NaN, not an error."""

    dtype: Any = "int32"

    operands = ("ids", "table")
    required = 2
    element_types = dtypes.INTEGERS

    def result(self, ids: Tensor, table: Packed | Tensor) -> Result:
        self._tensor("ids", ids, (...,), [self.dtype])
        if isinstance(table, Packed):
            if len(table.shape) != 2:
                raise self._fail(f"table has shape {table.shape}, but must be [rows, dim]")
            return Result((*ids.shape, table.shape[1]), dtypes.float32)
        self._tensor("table", table, ("rows", "dim"))
        return Result((*ids.shape, table.shape[1]), table.dtype)

    def reference(self, ids: Array, table: Array) -> Any:
        known = (ids >= 0) & (ids < len(table))
        return np.where(known[..., None], table[np.where(known, ids, 0)], np.nan)
