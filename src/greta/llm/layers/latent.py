"""Multi-head latent attention (MLA), whose KV cache keeps one latent vector per token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from greta.intents.blocks import Blocks
from greta.llm.layers.attention import decode_scratch
from greta.llm.layers.base import MIXER_NORMS, Fused, Sublayer
from greta.llm.layers.forward import Inputs, Pass
from greta.llm.layers.norms import RMSNorm
from greta.llm.layers.state import Pages
from greta.llm.layers.tensors import (
    Converted,
    ExpertProjections,
    Projections,
    Table,
    Wanted,
    Weights,
)
from greta.llm.rope import Rope
from greta.ops.attention import paged_attention, rope_cache
from greta.ops.elementwise import cast
from greta.ops.experts import expert_linear
from greta.ops.indexing import concat
from greta.ops.kv_cache import KVCache
from greta.runtime import internal
from greta.runtime.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Sublayer):
    """MLA with weight absorption: keys and values are never expanded. Each head's key matrix is
    applied to its query, and its value matrix to its result. Both use the expert matmul, with the
    heads as experts that every token selects."""

    heads: int
    q_rank: int  # 0 if the queries have no low-rank projection
    kv_rank: int
    plain_dim: int  # the part of a query that RoPE leaves alone
    rope_dim: int
    v_dim: int
    rope: Rope
    interleaved: bool
    softmax_scale: float
    rank_norm: RMSNorm

    norm_names: tuple[str, str, str] = MIXER_NORMS

    @property
    def beyond_portable(self) -> str:
        return "a model with latent attention"

    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        heads, rank, queries = (
            self.heads,
            self.kv_rank,
            self.heads * (self.plain_dim + self.rope_dim),
        )
        rows = {"attn_q_a": self.q_rank} if self.q_rank else {"attn_q": queries}
        rows["attn_kv_a_mqa"] = rank + self.rope_dim
        yield Projections(rows, hidden, fused="attn_in", stacked=True)
        yield self.rank_norm.tensor("attn_kv_a_norm", rank)
        if self.q_rank:
            yield self.rank_norm.tensor("attn_q_a_norm", self.q_rank)
            yield Projections({"attn_q_b": queries}, self.q_rank)
        both = (heads * (self.plain_dim + self.v_dim), rank)
        yield Converted("attn_kv_b.weight", both, self._by_head)
        yield ExpertProjections(heads, {"attn_k_b": rank}, self.plain_dim, suffix="")
        yield ExpertProjections(heads, {"attn_v_b": self.v_dim}, rank, suffix="")
        yield Projections({"attn_output": hidden}, heads * self.v_dim)
        yield Table("heads", tuple(range(heads)))

    def _by_head(self, matrix: Any) -> dict[str, Any]:
        """Split kv_b by head. Quantised blocks cannot be transposed, so they become float16."""
        floats = matrix.decode().astype(np.float16) if isinstance(matrix, Blocks) else matrix
        heads = floats.reshape(self.heads, -1, self.kv_rank)
        keys, values = heads[:, : self.plain_dim], heads[:, self.plain_dim :]
        return {"attn_k_b.weight": keys.swapaxes(1, 2), "attn_v_b.weight": values}

    @property
    def state(self) -> Pages:
        return Pages(1, self.rope_dim + self.kv_rank, "attn_kv_a_mqa", values_from=self.rope_dim)

    def activations(self, hidden: int) -> int:
        return hidden + self.heads * (self.plain_dim + 2 * (self.rope_dim + self.kv_rank))

    def scratch(self, context: int) -> int:
        return decode_scratch(self.heads, self.kv_rank, context)

    def within(self, context: int) -> "LatentAttention":
        return replace(self, rope=self.rope.within(context))

    def forward(
        self, x: Tensor, w: Weights, state: KVCache, inputs: Inputs, run: Pass, fused: Fused
    ) -> Tensor:
        def by_head(y: Tensor, name: str) -> Tensor:
            """From and to [rows, tokens, heads, values]."""
            y = y.reshape(-1, *y.shape[2:])
            every = internal.broadcast(w.vectors["heads"], y.shape[:2])
            choices = run.once(("heads", self.heads), lambda: cast(every, "int32"))
            y = expert_linear(y, choices, w.matrices[name], phase=run.phase)
            return y.reshape(*x.shape[:2], *y.shape[1:])

        y, rope, rank = run.project(x, w, "attn_in", **fused.first), self.rope_dim, self.kv_rank
        q, latent, turning = y[..., : -rank - rope], y[..., -rank - rope : -rope], y[..., -rope:]
        if self.q_rank:
            q, options = self.rank_norm.before_product(q, w, "attn_q_a_norm", run)
            q = run.project(q, w, "attn_q_b", **options)
        q = q.reshape(*x.shape[:2], self.heads, -1)
        q = concat([q[..., -rope:], by_head(q[..., :-rope], "attn_k_b")], axis=-1)
        k = concat([turning, self.rank_norm(latent, w, "attn_kv_a_norm", run)], axis=-1)
        q = rope_cache(
            q.transpose(1, 2),
            k[:, None],
            None,
            inputs.positions,
            state,
            0,
            inputs.page_table,
            interleaved=self.interleaved,
            **self.rope.options(),
        )
        mixed = paged_attention(
            q,
            state,
            0,
            inputs.page_table,
            inputs.lengths,
            scale=self.softmax_scale,
            phase=run.phase,
        )
        values = by_head(mixed.transpose(1, 2), "attn_v_b")
        return run.project(values.reshape(*x.shape[:2], -1), w, "attn_output", **fused.last)
