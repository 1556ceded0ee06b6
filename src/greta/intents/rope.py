"""Rotary position embedding, alone or with the write to the KV cache."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.errors import Unsupported
from greta.intents import cache_codes
from greta.intents.base import Result, Summing
from greta.intents.portable import host
from greta.intents.rows import Norm
from greta.runtime.tensor import Tensor

_NORMS = ("q_norm", "k_norm")
# For k and for v: the operand, its pool, and the pool of its scales.
_KEYS, _VALUES = ("k", "keys", "key_scales"), ("v", "values", "value_scales")


@dataclass(frozen=True, kw_only=True)
class RoPE(Summing):
    """Rotate the first `rotary_dim` values of each head of q [batch, heads, tokens, head_dim].

    Pair i is (i, i + rotary_dim / 2), or (2i, 2i + 1) if `interleaved`. It is multiplied by `scale`
    and rotated by the token's position times `frequencies[i]`, by default
    `base ** (-2i / rotary_dim)`. The other values pass unchanged. `positions` is [batch, tokens],
    or [tokens] for every sequence alike.
    """

    head_dim: int
    base: float = 10000.0
    frequencies: Any = None
    rotary_dim: Any = None  # by default, `head_dim`
    interleaved: bool = False
    scale: float = 1.0

    operands = ("q", "positions")
    required = 2
    out_order = (0, 2, 1, 3)

    def _validate(self) -> None:
        self._set("rotary_dim", self.head_dim if self.rotary_dim is None else self.rotary_dim)
        self._counts("head_dim")
        self._counts("rotary_dim", least=0)
        self._choice("interleaved", self.interleaved, (False, True))
        self._number("scale", self.scale, least=0, most=1e6)
        self._number("base", self.base, least=1)
        if self.head_dim % 2:
            raise self._fail(f"head_dim is {self.head_dim}, but must be even")
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            raise self._fail(
                f"rotary_dim is {self.rotary_dim}, but must be even and at most {self.head_dim}"
            )
        pairs = self.rotary_dim // 2
        given = (
            host.falling(self.base, pairs, pairs) if self.frequencies is None else self.frequencies
        )
        frequencies = np.asarray(given)
        if (
            frequencies.shape != (pairs,)
            or frequencies.dtype.kind not in "fiu"
            or not np.isfinite(frequencies).all()
        ):
            raise self._fail(f"frequencies must be {pairs} finite numbers, one for each pair")
        self._set("frequencies", tuple(frequencies.tolist()))

    def pairs(self) -> Array:
        """The indices of the rotated pairs' first values, and of their second values."""
        places = np.arange(self.rotary_dim)
        return places.reshape(-1, 2).T if self.interleaved else places.reshape(2, -1)

    def turns(self) -> Array:
        """Frequencies in units of 2^-64 turns, so that integer overflow reduces the angle."""
        fractions = (math.ldexp(frequency / math.tau, 64) for frequency in self.frequencies)
        return np.array([round(fraction) % 2**64 for fraction in fractions], np.uint64)

    def result(self, q: Tensor, positions: Tensor, **cache: Tensor) -> Result:
        self._tensor("the input", q, ("batch", "heads", "tokens", self.head_dim), [self.dtype])
        batch, _, tokens, _ = q.shape
        shared = isinstance(positions, Tensor) and positions.ndim == 1
        self._tensor("positions", positions, (batch, tokens)[shared:], dtypes.INTEGERS)
        return Result(q.shape, self.dtype)

    def reference(self, q: Array, positions: Array) -> Any:
        angles = positions[..., None, :, None] * np.array(self.frequencies)
        low, high = self.pairs()
        turned = (q[..., low] + 1j * q[..., high]) * self.scale * np.exp(1j * angles)
        result = q.copy()
        result[..., low], result[..., high] = turned.real, turned.imag
        return result


@dataclass(frozen=True, kw_only=True)
class RoPECache(RoPE):
    """RoPE of q, which also writes the rotated k and the plain v to the paged KV cache.

    A token whose position or page is out of range, such as -1, is not stored. With `norm_eps`, each
    head of q and k first goes through RMSNorm, with the weights `q_norm` and `k_norm`. A latent
    cache has neither v nor `values`. A `quantised` one is as cache_codes.py describes.
    """

    norm_eps: float | None = None
    quantised: bool = False

    operands = ("q", "k", "positions", "page_table", "keys", "key_scales", *_VALUES, *_NORMS)  # type: ignore[assignment]
    required = 5
    written = ("keys", "values", "key_scales", "value_scales")

    def _validate(self) -> None:
        super()._validate()
        if self.norm_eps is not None:
            self._number("norm_eps", self.norm_eps, least=0)
        if self.quantised and self.numerics == "portable":
            raise Unsupported('numerics="portable" does not cover a q8_0 cache')

    def apart(self) -> tuple[Norm, "RoPECache"]:
        """This op as two intents: the per-head norm, and the same op without it."""
        assert self.norm_eps is not None
        alike: dict[str, Any] = dict(dtype=self.dtype, numerics=self.numerics)
        return Norm(dim=self.head_dim, eps=self.norm_eps, **alike), replace(self, norm_eps=None)

    def result(self, q: Tensor, positions: Tensor, **cache: Tensor) -> Result:
        result = super().result(q, positions)
        batch, _, tokens, _ = q.shape
        keys = cache["keys"]
        types = [cache_codes.CODE] if self.quantised else dtypes.FLOATS
        self._tensor("the cache", keys, ("pages", "kv_heads", "page_size", self.head_dim), types)
        shape = (batch, keys.shape[1], tokens, self.head_dim)
        for name, pool, scales in (_KEYS, _VALUES):
            if name in cache or pool in cache:
                self._tensor(name, cache.get(name), shape, [self.dtype])
                self._tensor(f"the cache's {pool}", cache.get(pool), keys.shape, [keys.dtype])
                cache_codes.check_scales(self, scales, cache.get(scales), cache[pool])
        self._tensor("page_table", cache["page_table"], (batch, "pages"), dtypes.INTEGERS)
        for name in _NORMS:
            if (name in cache) != (self.norm_eps is not None):
                raise self._fail("q_norm, k_norm and their eps go together")
            if name in cache:
                self._tensor(name, cache[name], (self.head_dim,))
        return result

    def reference(self, q: Array, positions: Array, **cache: Array) -> Any:
        """Also updates the pools."""
        k = cache["k"]
        if self.norm_eps is not None:
            norm = self.apart()[0].reference
            q, k = norm(q, cache["q_norm"]), norm(k, cache["k_norm"])
        stored, table = {"keys": super().reference(k, positions)}, cache["page_table"]
        if "v" in cache:
            stored["values"] = cache["v"]
        for _, pool, scales in (_KEYS, _VALUES):
            if scales in cache:
                stored[pool], stored[scales] = cache_codes.quantise(stored[pool])
        pages, _, page_size, _ = cache["keys"].shape
        for (b, t), position in np.ndenumerate(np.broadcast_to(positions, q.shape[::2])):
            entry, slot = divmod(position, page_size)
            if 0 <= entry < table.shape[1] and 0 <= (page := table[b, entry]) < pages:
                for pool, x in stored.items():
                    cache[pool][page, :, slot] = x[b, :, t]
        return super().reference(q, positions)
