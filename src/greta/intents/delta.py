"""The two ops of a gated delta net, which carry a state from call to call."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.intents.base import Phase, Phased, Result
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor

MAX_WIDTH = 8
HEAD_DIMS = (16, 32, 64, 128)
NORM_EPS = 1e-6
_BATCH = ("state", "positions", "offsets", "slots")


class Sequence(NamedTuple):
    initial: Array  # its state before its tokens
    # For each row: its tokens' (row, column) indices, and the slot that gets the state after them.
    rows: list[tuple[list[tuple[int, int]], Array]]


def sequences(
    phase: Phase, state: Array, positions: Array, offsets: Array, slots: Array
) -> Iterator[Sequence]:
    """The batch's non-empty sequences."""

    def slot(index: int) -> Any:
        return state[index] if 0 <= index < len(state) else np.zeros(state.shape[1:])

    for first, end in pairwise(offsets.clip(0, len(positions))):
        rows = [
            (
                [(row, at) for at in np.flatnonzero(positions[row] >= 0).tolist()],
                slot(slots[row, 1] if phase == "decode" or row == end - 1 else -1),
            )
            for row in range(first, end)
        ]
        if rows:
            yield Sequence(slot(slots[first, 0]).copy(), rows)


@dataclass(frozen=True, kw_only=True)
class _Recurrent(Phased):
    """An op over rows of tokens. Sequence s has the rows from `offsets[s]` up to `offsets[s + 1]`.

    A token whose position is negative is padding: it is skipped, and its results are zeros. All
    rows outside the sequences must be padding. In decode, a row has one token.

    A sequence reads its initial state from `state[slots[r, 0]]` of its first row r, and writes its
    final state to `state[slots[r, 1]]` of its last. In decode the state after every row r is
    written there, so that a caller can go back to any token. A slot that is out of range reads as
    zeros, and is not written. No sequence may use a slot that another writes.
    """

    written = ("state",)
    element_types = (dtypes.float32,)

    def _sequences(
        self, shape: Shape, state: Tensor, positions: Tensor, offsets: Tensor, slots: Tensor
    ) -> None:
        """`shape` is that of a slot."""
        self._tensor("positions", positions, ("rows", "tokens"), [dtypes.int32])
        rows, tokens = positions.shape
        if self.phase == "decode" and tokens != 1:
            raise self._fail(f"a row has {tokens} tokens, but in decode must have one")
        self._tensor("offsets", offsets, (rows + 1,), [dtypes.int32])
        self._tensor("slots", slots, (rows, 2), [dtypes.int32])
        self._tensor("state", state, ("slots", *shape), [self.dtype])
        if not state.is_contiguous():
            raise self._fail(f"state has the strides {state.strides}, but must be contiguous")


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(_Recurrent):
    """SiLU of a causal depthwise convolution of x [rows, tokens, channels].

    A channel's last weight multiplies the current token. The state is the `width - 1` latest
    inputs, the oldest first.
    """

    channels: int
    width: int

    operands = ("x", "weight", *_BATCH)
    required = 6

    def _validate(self) -> None:
        self._counts("channels", "width")
        self._number("width", self.width, 2, MAX_WIDTH)

    def result(self, x: Tensor, weight: Tensor, **batch: Tensor) -> Result:
        self._sequences((self.width - 1, self.channels), **batch)
        self._tensor("x", x, (*batch["positions"].shape, self.channels), [self.dtype])
        self._tensor("weight", weight, (self.channels, self.width), [self.dtype])
        return Result(x.shape, self.dtype, [self.dtype])

    def reference(self, **operands: Array) -> Any:
        """Also updates `state`."""
        sums = self.sums(**operands)
        return sums * _sigmoid(sums)

    def sums(self, x: Array, weight: Array, **batch: Array) -> Array:
        out = np.zeros(x.shape)
        for latest, rows in sequences(self.phase, **batch):
            for tokens, kept in rows:
                for token in tokens:
                    window = np.vstack([latest, x[token]])
                    out[token], latest = (window * weight.T).sum(0), window[1:]
                kept[:] = latest
        return out


class Step(NamedTuple):
    """One token's inputs to the recurrence, for each value head."""

    q: Array  # normalised and scaled
    k: Array  # normalised
    v: Array
    g: Array  # [heads, 1]
    beta: Array  # [heads, 1]

    def after(self, state: Array) -> Any:
        state = np.exp(self.g)[..., None] * state
        update = self.beta * (self.v - np.einsum("hk,hkv->hv", self.k, state))
        return state + self.k[..., None] * update[:, None]


@dataclass(frozen=True, kw_only=True)
class GatedDelta(_Recurrent):
    """The gated delta rule. Each value head has a state S [key_dim, value_dim], and for each token

        S = exp(g) * S;  S += outer(k, beta * (v - k @ S));  result = q @ S / sqrt(key_dim)

    where q and k are L2-normalised, `g = decay * softplus(a + dt_bias)` and `beta = sigmoid(b)`.
    `decay` is not positive.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False  # Value head h reads key head h % key_heads; else neighbours share one.

    operands = ("q", "k", "v", "a", "b", "decay", "dt_bias", *_BATCH)
    required = 11

    def _validate(self) -> None:
        self._counts("key_heads", "value_heads", "key_dim", "value_dim")
        if self.value_heads % self.key_heads:
            raise self._fail(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
            )
        for field in ("key_dim", "value_dim"):
            self._choice(field, getattr(self, field), HEAD_DIMS)
        self._choice("tiled", self.tiled, (False, True))

    @property
    def run(self) -> int:
        """Value head h reads key head `h // run % key_heads`."""
        return 1 if self.tiled else self.value_heads // self.key_heads

    def result(
        self, state: Tensor, positions: Tensor, offsets: Tensor, slots: Tensor, **given: Tensor
    ) -> Result:
        heads = self.value_heads
        self._sequences((heads, self.key_dim, self.value_dim), state, positions, offsets, slots)
        keys, gates = (*positions.shape, self.key_heads, self.key_dim), (*positions.shape, heads)
        values = (*gates, self.value_dim)
        shapes = dict(q=keys, k=keys, v=values, a=gates, b=gates, decay=(heads,), dt_bias=(heads,))
        for name, shape in shapes.items():
            self._tensor(name, given[name], shape, [self.dtype])
        return Result(values, self.dtype, [self.dtype])

    def reference(
        self, state: Array, positions: Array, offsets: Array, slots: Array, **given: Array
    ) -> Any:
        """Also updates `state`."""
        out = np.zeros(given["v"].shape)
        for current, rows in sequences(self.phase, state, positions, offsets, slots):
            for tokens, kept in rows:
                for token in tokens:
                    step = self.step(token, **given)
                    current = step.after(current)
                    out[token] = np.einsum("hk,hkv->hv", step.q, current)
                kept[:] = current
        return out

    def step(self, token: tuple[int, int], decay: Array, dt_bias: Array, **given: Array) -> Step:
        q, k, v, a, b = (given[name][token] for name in "qkvab")
        heads = np.arange(self.value_heads) // self.run % self.key_heads
        q, k = (x[heads] / np.sqrt((x[heads] ** 2).sum(1)[:, None] + NORM_EPS) for x in (q, k))
        g = decay * np.logaddexp(0, a + dt_bias)
        return Step(q * self.key_dim**-0.5, k, v, g[:, None], _sigmoid(b)[:, None])


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))
