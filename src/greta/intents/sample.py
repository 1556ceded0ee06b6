"""Drawing the next token."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.intents.base import Result, Summing
from greta.intents.logits import MAX_VOCABULARY
from greta.runtime.tensor import Tensor


class Setting(NamedTuple):
    dtype: DType
    default: float
    least: float
    most: float


# Each is one number, or a tensor with one for each row. Kernels take them in this order.
SETTINGS = {
    "temperature": Setting(dtypes.float32, 1, 0, 1e30),
    "top_k": Setting(dtypes.int32, 0, 0, 2**31 - 1),
    "top_p": Setting(dtypes.float32, 1, 0, 1),
    "min_p": Setting(dtypes.float32, 0, 0, 1),
    "seed": Setting(dtypes.int64, 0, -(2**63), 2**63 - 1),
    "choice": Setting(dtypes.int32, 0, 0, 2**31 - 1),
    "position": Setting(dtypes.int32, 0, 0, 2**31 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Sample(Summing):
    """A token id for each row of logits [..., vocabulary].

    Temperature 0 takes the first of the largest. Otherwise top-k, top-p and min-p filter the tokens
    in that order, keeping ties, and one random number samples the rest by inverse CDF in id order.
    A row with a NaN, with +inf or with no finite logit gives -1. `logprobs` receives each token's
    log probability under the unfiltered logits.
    """

    vocabulary: int

    operands = ("logits", *SETTINGS, "logprobs")
    written = ("logprobs",)
    required = 1

    def _validate(self) -> None:
        self._counts("vocabulary")
        self._number("vocabulary", self.vocabulary, 1, MAX_VOCABULARY)

    def check_setting(self, name: str, value: object) -> None:
        setting = SETTINGS[name]
        if setting.dtype in dtypes.FLOATS:
            self._number(name, value, setting.least, setting.most)
        elif not isinstance(value, Integral) or not setting.least <= int(value) <= setting.most:
            raise self._fail(
                f"{name} is {value!r}, but must be a whole number from {setting.least} to "
                f"{setting.most}"
            )

    def result(
        self, logits: Tensor, logprobs: Tensor | None = None, **settings: Tensor | float
    ) -> Result:
        self._tensor("logits", logits, (..., self.vocabulary), [self.dtype])
        rows = logits.shape[:-1]
        for name, value in settings.items():
            if isinstance(value, Tensor):
                floats = SETTINGS[name].dtype in dtypes.FLOATS
                self._tensor(name, value, rows, dtypes.FLOATS if floats else dtypes.INTEGERS)
            else:
                self.check_setting(name, value)
        if logprobs is not None:
            self._tensor("logprobs", logprobs, rows, [dtypes.float32])
            if not logprobs.is_contiguous():
                raise self._fail("logprobs must be contiguous")
        return Result(rows, dtypes.int32, [dtypes.int32])

    def reference(self, logits: Array, logprobs: Array | None = None, **settings: Any) -> Any:
        """Also fills `logprobs`."""
        tokens = np.empty(logits.shape[:-1], np.int32)
        for at in np.ndindex(tokens.shape):
            row = logits[at]
            own = {
                n: np.broadcast_to(settings.get(n, s.default), tokens.shape)[at].item()
                for n, s in SETTINGS.items()
            }
            tokens[at] = token = _draw(row, **own) if np.isfinite(row.max()) else -1
            if logprobs is not None:
                logprobs[at] = row[token] - np.logaddexp.reduce(row) if token >= 0 else np.nan
        return tokens


def _draw(
    row: Array, temperature: float, top_k: int, top_p: float, min_p: float, **counter: int
) -> int:
    if temperature == 0:
        return int(row.argmax())
    weights = np.exp((row - row.max()) / temperature)
    order = np.argsort(-row, kind="stable")
    if 0 < top_k < len(row):
        weights[row < row[order[top_k - 1]]] = 0
    if top_p < 1:
        mass = weights[order].cumsum()
        weights[row < row[order[np.searchsorted(mass, top_p * mass[-1])]]] = 0
    weights[weights < min_p] = 0
    return int(np.searchsorted(weights.cumsum(), uniform(**counter) * weights.sum(), side="right"))


def uniform(seed: int, choice: int, position: int) -> float:
    """24 bits of Philox 4x32-10, with the seed as key and (position, choice, 0, 0) as counter."""
    word = 2**32
    counter, key = (position, choice, 0, 0), (seed % word, seed // word % word)
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], word)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], word)
        counter = (high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0)
        key = ((key[0] + 0x9E3779B9) % word, (key[1] + 0xBB67AE85) % word)
    return (counter[0] >> 8) / 2**24
