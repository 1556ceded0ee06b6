"""Self-attention over a paged cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from greta.dtypes import DType
from greta.llm.layers.base import MIXER_NORMS, Fused, Sublayer
from greta.llm.layers.forward import Inputs, Pass
from greta.llm.layers.norms import RMSNorm
from greta.llm.layers.state import Pages
from greta.llm.layers.tensors import Converted, Floats, Projections, Table, Wanted, Weights, spans
from greta.llm.rope import Rope
from greta.ops.attention import paged_attention, rope, rope_cache
from greta.ops.elementwise import add, cast, mul
from greta.ops.fuse import fuse
from greta.ops.kv_cache import KVCache
from greta.ops.maths import sigmoid
from greta.ops.products import gemm
from greta.ops.rows import embedding, rms_norm
from greta.ops.weight import form_for
from greta.runtime import internal
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor

_SPREAD = 128  # the most channels that one Hadamard matrix mixes
# Split-KV decode keeps _SPLITS partial results per head, or one per _SPLIT_KEYS keys if that is
# more.
_SPLITS, _SPLIT_KEYS = 64, 64


@dataclass(frozen=True)
class QueryScaling:
    """A query at position p is multiplied by `factors[p // period]`. The first factor is 1."""

    period: int
    factors: tuple[float, ...]

    def at(self, positions: Tensor, table: Tensor, run: Pass) -> Tensor:
        """The factors, as [rows, tokens, 1]. Adding 0.5 keeps rounding from crossing a period."""
        periods = cast(mul(add(positions, 0.5), 1 / self.period), "int32")
        return embedding(periods, table[:, None], numerics=run.numerics)


@fuse
def _gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * sigmoid(gate)


@cache
def _hadamard(size: int) -> tuple[tuple[float, ...], ...]:
    """The orthonormal Hadamard matrix. `size` must be a power of two."""
    indices = range(size)
    return tuple(tuple((-1) ** (i & j).bit_count() / size**0.5 for j in indices) for i in indices)


def _empty(beside: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Memory for an op's result, which a graph can reuse as it does that of any other."""
    return internal.empty(internal.stream_for(beside.device, None), shape, dtype)


def decode_scratch(heads: int, v_dim: int, context: int) -> int:
    return heads * (v_dim + 2) * max(_SPLITS, -(-context // _SPLIT_KEYS))


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Sublayer):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    interleaved: bool = False  # RoPE pairs neighbours, and not a head's two halves.
    window: int | None = None  # the most keys that a query sees
    softmax_scale: float | None = None  # by default, 1 / sqrt(head_dim)
    query_scaling: QueryScaling | None = None
    qk_norm: RMSNorm | None = None
    qk_norm_spans_heads: bool = False  # Otherwise each head is normed alone.
    v_norm: RMSNorm | None = None  # It has no weight.
    values_are_keys: bool = False  # V is K before its norm and RoPE.
    sinks: bool = False  # attention sinks: a learned extra logit in each head's softmax
    gated: bool = False  # The query projection also gives the logits of an output gate.
    spread: bool = False  # Queries and keys go through a Hadamard matrix after RoPE.
    qkv_bias: bool = False
    output_bias: bool = False

    norm_names: tuple[str, str, str] = MIXER_NORMS

    @property
    def _rows(self) -> dict[str, int]:
        """The output size of each projection that the block has."""
        q, kv = self.heads * self.head_dim * (1 + self.gated), self.kv_heads * self.head_dim
        names = ("attn_k", "attn_v")[: 2 - self.values_are_keys] if self.kv_source is None else ()
        return {"attn_q": q, **dict.fromkeys(names, kv)}

    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        rows = self._rows
        yield Projections(rows, hidden, self.qkv_bias, fused="attn_qkv", stacked=True)
        yield Projections({"attn_output": hidden}, self.heads * self.head_dim, self.output_bias)
        for name in ("attn_q", "attn_k"):
            if self.qk_norm and name in rows:
                size = rows[name] if self.qk_norm_spans_heads else self.head_dim
                yield self.qk_norm.tensor(f"{name}_norm", size)
        if self.kv_source is not None:  # Some files still hold the unused K and V weights.
            for wanted in replace(self, kv_source=None).own_tensors(hidden):
                for name, shape in wanted.shapes().items():
                    if name.startswith(("attn_k", "attn_v")):
                        yield Converted(name, shape, lambda unused: {})
        if self.spread:
            yield Table("hadamard", _hadamard(math.gcd(self.head_dim, _SPREAD)))
        if self.sinks:
            yield Floats("attn_sinks", {"attn_sinks.weight": (self.heads,)})
        if self.query_scaling:
            yield Table("attn_q_factors", self.query_scaling.factors)

    @property
    def state(self) -> Pages | None:
        own = Pages(self.kv_heads, self.head_dim, "attn_k", self.window)
        return own if self.kv_source is None else None

    @property
    def beyond_portable(self) -> str | None:
        unusual = self.sinks or self.gated or self.v_norm
        return "a model with sinks, gates or normed values in its attention" if unusual else None

    def activations(self, hidden: int) -> int:
        return hidden + (self.heads * (1 + self.gated) + self.kv_heads) * self.head_dim

    def scratch(self, context: int) -> int:
        return decode_scratch(self.heads, self.head_dim, context)

    def within(self, context: int) -> "SelfAttention":
        return replace(self, rope=self.rope.within(context))

    def for_quantised_cache(self) -> "SelfAttention":
        """A key's few outlier channels would dominate their quantisation group's scale. An
        orthogonal matrix spreads them out, and preserves the dot products with the queries."""
        return replace(self, spread=True)

    def forward(
        self, x: Tensor, w: Weights, state: KVCache, inputs: Inputs, run: Pass, fused: Fused
    ) -> Tensor:
        invariant, projection = run.numerics == "invariant", w.matrices["attn_qkv"]
        passed = form_for(projection).passed if invariant and not self.spread else x.dtype
        qkv = _empty(x, (*x.shape[:-1], projection.shape[0]), passed)
        heads = self._heads(run.project(x, w, "attn_qkv", out=qkv, **fused.first), w, run)
        table = inputs.window_table if self.window else inputs.page_table
        wanted = w.matrices["attn_output"].input_dtype if invariant and not self.gated else x.dtype
        # Where matmuls only cast their input, attention only casts q, and RoPE can do it instead.
        q_dtype = wanted if wanted == state.dtype and not self.query_scaling else passed
        q = self._turned(heads, w, state, table, inputs, run, q_dtype)
        if (scaling := self.query_scaling) and table.shape[1] * state.page_size > scaling.period:
            by_period = w.vectors["attn_q_factors"]
            factors = run.once(scaling, lambda: scaling.at(inputs.positions, by_period, run))
            mul(q, factors[:, None], out=q)
        mixed = paged_attention(
            q,
            state,
            0,
            table,
            inputs.lengths,
            causal=self.causal,
            window=self.window,
            scale=self.softmax_scale,
            sinks=w.vectors.get("attn_sinks"),
            out_dtype=wanted,
            phase=run.phase,
            numerics=run.numerics,
        ).transpose(1, 2)
        if self.gated:
            mixed = _gate(mixed, heads["attn_q"][..., self.head_dim :])
        return run.project(mixed.reshape(*inputs.ids.shape, -1), w, "attn_output", **fused.last)

    def _heads(self, qkv: Tensor, w: Weights, run: Pass) -> dict[str, Tensor]:
        """Each projection's part, as [rows, tokens, heads, values]."""
        heads, rows = {}, self._rows
        for name, columns in zip(rows, spans(*rows.values()), strict=True):
            x = qkv[:, :, columns]
            if self.qk_norm and self.qk_norm_spans_heads and name != "attn_v":
                x = self.qk_norm(x, w, f"{name}_norm", run)
            count = self.heads if name == "attn_q" else self.kv_heads
            heads[name] = x.reshape(*x.shape[:2], count, -1)
        return heads

    def _turned(
        self,
        heads: dict[str, Tensor],
        w: Weights,
        cache: KVCache,
        table: Tensor,
        inputs: Inputs,
        run: Pass,
        dtype: DType,
    ) -> Tensor:
        """Apply RoPE, cache keys and values, and return queries [rows, heads, tokens, head_dim]."""
        norm, options = None if self.qk_norm_spans_heads else self.qk_norm, self.rope.options()
        options |= {"interleaved": self.interleaved, "numerics": run.numerics}

        def apart(x: Tensor, name: str) -> Tensor:
            x = norm(x, w, f"{name}_norm", run) if norm else x
            x = rope(x.transpose(1, 2), inputs.positions, **options).transpose(1, 2)
            if not self.spread:
                return x
            matrix = w.vectors["hadamard"]
            return gemm(x.reshape(-1, len(matrix)), matrix, phase=run.phase).reshape(x.shape)

        q = heads["attn_q"][..., : self.head_dim]
        if self.kv_source is not None:
            return apart(q, "attn_q").transpose(1, 2)
        k, v = heads["attn_k"], heads.get("attn_v", heads["attn_k"])
        if self.v_norm:
            v = rms_norm(v, eps=self.v_norm.eps)
        if self.spread:
            q, k, options = apart(q, "attn_q"), apart(k, "attn_k"), self.rope.off().options()
        elif norm:
            options |= {f"{x}_norm": w.vectors[f"attn_{x}_norm"] for x in "qk"} | {"eps": norm.eps}
        q, k, v, out = (x.transpose(1, 2) for x in (q, k, v, _empty(q, q.shape, dtype)))
        return rope_cache(q, k, v, inputs.positions, cache, 0, table, out=out, **options)
