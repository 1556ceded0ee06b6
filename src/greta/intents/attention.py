"""Attention over plain tensors or a paged cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.errors import Unsupported
from greta.intents import cache_codes
from greta.intents.base import Phased, Result
from greta.runtime.layout import broadcasts
from greta.runtime.tensor import Tensor

MAX_HEAD_DIM = 576
NARROW = 256  # A larger head is wide: kernels give it smaller tiles, and portable mode refuses it.
HIDDEN = -1e30  # A mask that adds this or less hides the key.


class Sequence(NamedTuple):
    """The operands of one sequence, with k and v repeated for each query head."""

    q: Array
    k: Array
    v: Array
    mask: Any  # additive
    sinks: Any


@dataclass(frozen=True, kw_only=True)
class Attention(Phased):
    """`softmax(scale * q @ k.T) @ v`, each [batch, heads, tokens, head_dim].

    The last query is aligned with the last key. With `causal`, a query sees no later key, and with
    `window` only that many keys, its own included. A query that sees none gives zeros.

    A scaled score s becomes `softcap * tanh(s / softcap)`, and then `mask` is applied: a bool mask
    hides the keys where it is false, and a float mask is added. Sequence b has only its first
    `lengths[b]` keys. `sinks` adds one score to each head's softmax, with a value vector of zero.
    """

    heads: int
    head_dim: int
    kv_heads: Any = None  # by default, `heads`
    causal: bool = False
    window: int | None = None
    scale: Any = None  # by default, 1 / sqrt(head_dim)
    kv_dtype: Any = None  # by default, `dtype`
    out_dtype: Any = None  # likewise
    v_head_dim: Any = None  # by default, `head_dim`
    softcap: float | None = None
    return_lse: bool = False  # whether a second result has the scores' log-sum-exp

    operands = ("q", "k", "v", "mask", "lengths", "sinks")
    required = 3
    out_order = (0, 2, 1, 3)  # so that joining the heads is a view
    kv_types: ClassVar[tuple[DType, ...]] = dtypes.FLOATS

    def _validate(self) -> None:
        self._set("kv_heads", self.heads if self.kv_heads is None else self.kv_heads)
        self._set("v_head_dim", self.head_dim if self.v_head_dim is None else self.v_head_dim)
        self._counts("heads", "kv_heads", "head_dim", "v_head_dim")
        if self.heads % self.kv_heads:
            raise self._fail(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")
        for field in ("head_dim", "v_head_dim"):
            if (size := getattr(self, field)) > MAX_HEAD_DIM:
                raise self._fail(f"{field} is {size}, but can be at most {MAX_HEAD_DIM}")
        if self.softcap is not None:
            self._number("softcap", self.softcap, 1e-30, 1e30)
        if self.window is not None:
            self._counts("window")
            if not self.causal:
                raise self._fail("a sliding window needs causal=True")
        self._set("scale", self.head_dim**-0.5 if self.scale is None else self.scale)
        self._number("scale", self.scale)
        for field, types in (("kv_dtype", self.kv_types), ("out_dtype", dtypes.FLOATS)):
            given = getattr(self, field)
            self._set(field, self.dtype if given is None else dtypes.resolve(given))
            self._choice(field, getattr(self, field), types)

    @property
    def quantised(self) -> bool:
        return bool(self.kv_dtype == cache_codes.CODE)

    @property
    def wider_dim(self) -> int:
        """The larger of a key's size and a value's."""
        return int(max(self.head_dim, self.v_head_dim))

    def result(
        self, q: Tensor, k: Tensor, v: Tensor, **rest: Tensor
    ) -> Result | tuple[Result, ...]:
        self._tensor("q", q, ("batch", self.heads, "tokens", self.head_dim), [self.dtype])
        first = "pages" if "page_table" in rest else q.shape[0]
        self._tensor("k", k, (first, self.kv_heads, "keys", self.head_dim), [self.kv_dtype])
        self._tensor("v", v, (*k.shape[:3], self.v_head_dim), [self.kv_dtype])
        wanted: dict[str, Any] = {
            "page_table": ((q.shape[0], "pages"), dtypes.INTEGERS),
            "lengths": ((q.shape[0],), dtypes.INTEGERS),
            "mask": ((...,), (dtypes.bool_, *dtypes.FLOATS)),
            "sinks": ((self.heads,), dtypes.FLOATS),
        }
        for name, pool in (("k_scales", k), ("v_scales", v)):
            cache_codes.check_scales(self, name, rest.pop(name, None), pool)
        for name, x in rest.items():
            self._tensor(name, x, *wanted[name])
        if "mask" in rest and not broadcasts(
            rest["mask"].shape, full := (*q.shape[:3], k.shape[2])
        ):
            raise self._fail(
                f"mask has shape {rest['mask'].shape}, but must broadcast to {full}, "
                "which is [batch, heads, tokens, keys]"
            )
        if self.numerics == "portable":
            self._refuse_what_is_not_portable({*rest} - {*self.operands[: self.required]})
        mixed = Result((*q.shape[:3], self.v_head_dim), self.out_dtype)
        lse = Result(q.shape[:3], dtypes.float32, [dtypes.float32])
        return (mixed, lse) if self.return_lse else mixed

    def _refuse_what_is_not_portable(self, optional: set[str]) -> None:
        unlike = self.v_head_dim != self.head_dim
        fields = {"softcap": self.softcap, "return_lse": self.return_lse, "a v unlike k": unlike}
        fields[f"heads of more than {NARROW}"] = self.wider_dim > NARROW
        fields["a q8_0 cache"] = self.quantised
        if asked := sorted(optional) + [name for name, value in fields.items() if value]:
            raise Unsupported(f'numerics="portable" does not cover attention with {asked[0]}')

    def reference(self, **operands: Any) -> Any:
        each = [(self.weights(x), x.v) for x in self.sequences(**operands)]
        mixed = np.stack([weights @ v for (weights, _), v in each])
        return (mixed, np.stack([lse for (_, lse), _ in each])) if self.return_lse else mixed

    def sequences(self, q: Array, k: Array, v: Array, **rest: Array) -> Iterator[Sequence]:
        if self.quantised:
            k, v = map(cache_codes.dequantise, (k, v), (rest["k_scales"], rest["v_scales"]))
        mask, sinks = rest.get("mask", np.array(0.0)), rest.get("sinks", np.array([-np.inf]))
        mask = (
            np.where(mask, 0, -np.inf)
            if mask.dtype == bool
            else np.where(mask <= HIDDEN, -np.inf, mask)
        )
        for b in range(len(q)):
            own = (self._keys(x, b, **rest) for x in (k, v))
            keys, values = (x.repeat(self.heads // self.kv_heads, axis=0) for x in own)
            if self.window:  # No query sees these, and they may hold anything.
                passed = max(keys.shape[1] - q.shape[2] + 1 - self.window, 0)
                keys[:, :passed] = values[:, :passed] = 0
            whole = (*q.shape[:3], max(k.shape[2], keys.shape[1]))
            added = np.broadcast_to(mask, whole)[b, ..., : keys.shape[1]]
            yield Sequence(q[b], keys, values, added, sinks[:, None, None])

    def _keys(self, x: Array, b: int, lengths: Any = None, **rest: Array) -> Any:
        return x[b] if lengths is None else x[b, :, : max(lengths[b], 0)]

    def weights(self, x: Sequence) -> tuple[Array, Array]:
        """The softmax weight of each key for each query, and each query's log-sum-exp."""
        tokens, keys = x.q.shape[-2], x.k.shape[-2]
        age = np.arange(keys - tokens, keys)[:, None] - np.arange(keys)
        visible = (age >= 0) & (age < (self.window or keys)) if self.causal else True
        scores = self.scale * x.q @ x.k.swapaxes(-1, -2)
        scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores
        scores = np.where(visible & (x.mask != -np.inf), scores + x.mask, -np.inf)
        peak = np.maximum(scores.max(-1, keepdims=True, initial=-1e300), x.sinks)
        weights = np.exp(scores - peak)
        total = weights.sum(-1, keepdims=True) + np.exp(x.sinks - peak)
        with np.errstate(divide="ignore"):
            return weights / np.maximum(total, 1e-300), (peak + np.log(total))[..., 0]


@dataclass(frozen=True, kw_only=True)
class PagedAttention(Attention):
    """Attention whose k and v are pools of pages, [pages, kv_heads, page_size, head_dim].

    Sequence b has `lengths[b]` keys, and key i lies in page `page_table[b, i // page_size]`. With a
    `kv_dtype` of int8, the pools are as cache_codes.py describes.

    A page that lies before a query's window may hold anything, even if earlier queries look into
    it. A tile of queries would multiply a NaN there by a weight of zero, so kernels first scan the
    values before the window of the tile's last query, and start after the last non-finite one. A
    query whose window includes that value gives NaN.
    """

    operands = ("q", "k", "v", "page_table", "lengths", "sinks", "k_scales", "v_scales")  # type: ignore[assignment]
    required = 5
    kv_types = (*dtypes.FLOATS, cache_codes.CODE)

    def _keys(self, x: Array, b: int, lengths: Any = None, **rest: Array) -> Any:
        page, slot = np.divmod(np.arange(lengths[b]), x.shape[2])
        return x[rest["page_table"][b, page], :, slot].swapaxes(0, 1)
