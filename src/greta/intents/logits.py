"""What happens to logits before and after a token is drawn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.intents.base import Result, Summing
from greta.runtime.tensor import Tensor

MAX_VOCABULARY = 2**24  # Kernels count tokens in floats.


@dataclass(frozen=True, kw_only=True)
class Steer(Summing):
    """A logits processor: penalties, a bias and a mask for logits [rows, vocabulary].

    Row r uses entry `slots[r]` of each table, or is copied unchanged if that is out of range. A
    `seen` token's logit is multiplied by `factors[0]` if positive, else by `factors[1]`. Then
    `bias` is added, and a token that is not `allowed` gets -inf. In `seen` and `allowed`, token t
    is bit t % 32 of word t // 32.
    """

    vocabulary: int

    operands = ("logits", "slots", "seen", "factors", "bias", "allowed")
    required = 6
    element_types = (dtypes.float32,)

    def _validate(self) -> None:
        self._counts("vocabulary")

    def result(self, logits: Tensor, slots: Tensor, bias: Tensor, **tables: Tensor) -> Result:
        self._tensor("logits", logits, ("rows", self.vocabulary), [dtypes.float32])
        self._tensor("slots", slots, (len(logits),), dtypes.INTEGERS)
        self._tensor("bias", bias, ("slots", self.vocabulary), [dtypes.float32])
        self._tensor("factors", tables["factors"], (len(bias), 2), [dtypes.float32])
        for name in ("seen", "allowed"):
            self._tensor(name, tables[name], (len(bias), -(-self.vocabulary // 32)), [dtypes.int32])
        return Result(logits.shape, dtypes.float32, [dtypes.float32])

    def reference(self, logits: Array, slots: Array, bias: Array, **tables: Array) -> Any:
        word, bit = np.divmod(np.arange(self.vocabulary), 32)
        out = logits.copy()
        for row, slot in zip(out, slots, strict=True):
            if 0 <= slot < len(bias):
                seen, allowed = (tables[n][slot, word] >> bit & 1 for n in ("seen", "allowed"))
                factor = np.where(seen, np.where(row > 0, *tables["factors"][slot]), 1)
                row[:] = np.where(allowed, row * factor + bias[slot], -np.inf)
        return out


@dataclass(frozen=True, kw_only=True)
class Score(Summing):
    """Log probabilities under logits [rows, vocabulary], as [rows, 1 + alternatives].

    Column 0 is for `tokens[r]`. The next columns are for the row's `counts[r]` likeliest tokens, in
    descending order with ties by id, and their ids are the second result. A negative count skips
    the row. Skipped entries, a token out of range and alternatives of probability 0 are NaN, with
    id -1.
    """

    vocabulary: int
    alternatives: int

    operands = ("logits", "tokens", "counts")
    required = 3
    element_types = (dtypes.float32,)

    def _validate(self) -> None:
        self._counts("vocabulary")
        self._counts("alternatives", least=0)
        self._number("vocabulary", self.vocabulary, 1, MAX_VOCABULARY)

    def result(self, logits: Tensor, tokens: Tensor, counts: Tensor) -> tuple[Result, Result]:
        self._tensor("logits", logits, ("rows", self.vocabulary), [dtypes.float32])
        self._tensor("tokens", tokens, (len(logits),), dtypes.INTEGERS)
        self._tensor("counts", counts, (len(logits),), dtypes.INTEGERS)
        return (
            Result((len(logits), 1 + self.alternatives), dtypes.float32, [dtypes.float32]),
            Result((len(logits), self.alternatives), dtypes.int32, [dtypes.int32]),
        )

    def reference(self, logits: Array, tokens: Array, counts: Array) -> Any:
        out = np.full((len(logits), 1 + self.alternatives), np.nan)
        best = np.full((len(logits), self.alternatives), -1)
        for r in np.flatnonzero(counts >= 0):
            row = logits[r] - np.logaddexp.reduce(logits[r])
            if 0 <= tokens[r] < self.vocabulary:
                out[r, 0] = row[tokens[r]]
            order = np.argsort(-logits[r], kind="stable")[: min(counts[r], best.shape[1])]
            order = order[row[order] > -np.inf]
            best[r, : len(order)], out[r, 1 : 1 + len(order)] = order, row[order]
        return out, best
