"""Attention, and the ops that feed it. All take [batch, heads, tokens, dim], with any strides.

A result is stored token by token, so `y.transpose(1, 2).reshape(batch, tokens, -1)` is a view.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from greta.dtypes import Array
from greta.errors import InvalidArgument
from greta.intents import Attention, Numerics, PagedAttention, Phase, RoPE, RoPECache
from greta.ops.describe import shape_of
from greta.ops.kv_cache import KVCache, pools
from greta.ops.planner import plan
from greta.ops.replay import op
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

_HEADS = "batch, heads, tokens, dim"


@op
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    phase: Phase = "prefill",
    numerics: Numerics = "invariant",
    out: Any = None,
    stream: Stream | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v`. Groups of heads may share a head of k and v.

    With `causal`, the last query sees the last key, and `window` limits how many keys each query
    sees. Sequence b has only its first `lengths[b]` keys. Scores s become
    `softcap * tanh(s / softcap)`. `mask` broadcasts to [batch, heads, tokens, keys]: bools are true
    where a key is seen, and floats are added. `sinks` has one more score for each head, whose value
    is zero. With `return_lse`, a second result [batch, heads, tokens] has the log-sum-exp of the
    scores.
    """
    _, heads, _, dim = shape_of("attention", "q", q, _HEADS)
    intent = Attention(
        heads=heads,
        kv_heads=shape_of("attention", "k", k, _HEADS)[1],
        head_dim=dim,
        v_head_dim=shape_of("attention", "v", v, _HEADS)[-1],
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        return_lse=bool(return_lse),
        dtype=q.dtype,
        phase=phase,
        numerics=numerics,
    )
    return plan(intent, q.device)(q, k, v, mask, lengths, sinks, out=out, stream=stream)


@op
def paged_attention(
    q: Tensor,
    cache: KVCache,
    layer: int,
    page_table: Tensor,
    lengths: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out_dtype: DTypeLike | None = None,
    phase: Phase = "prefill",
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`attention` over a layer of the cache, which already holds the queries' own keys.

    Sequence b has `lengths[b]` keys, in the pages that `page_table[b]` lists. The result's
    heads have the size of the cache's values. Pages that lie wholly before a query's `window` may
    hold anything.
    """
    _, heads, _, dim = shape_of("paged_attention", "q", q, _HEADS)
    keys, values, *scales = pools(cache, layer)
    intent = PagedAttention(
        heads=heads,
        kv_heads=keys.shape[1],
        head_dim=dim,
        v_head_dim=values.shape[-1],
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        dtype=q.dtype,
        kv_dtype=keys.dtype,
        out_dtype=out_dtype,
        phase=phase,
        numerics=numerics,
    )
    return plan(intent, q.device)(
        q, keys, values, page_table, lengths, sinks, *scales, out=out, stream=stream
    )


@op
def rope(
    x: Tensor,
    positions: Tensor,
    *,
    base: float = 10000.0,
    frequencies: Sequence[float] | Array | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    scale: float = 1.0,
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Rotate each pair (i, i + dim / 2) by its token's position times `frequencies[i]`.

    `positions` is [batch, tokens] or [tokens]. The default frequencies are `base ** (-2i / dim)`.
    `rotary_dim` takes the place of dim, and leaves the rest of a head as it is. `interleaved` pairs
    (2i, 2i + 1). `scale` multiplies the rotated values, as YaRN's attention factor does.
    """
    dim = shape_of("rope", "x", x, _HEADS)[-1]
    intent = RoPE(
        head_dim=dim,
        base=base,
        frequencies=frequencies,
        rotary_dim=rotary_dim,
        interleaved=interleaved,
        scale=scale,
        dtype=x.dtype,
        numerics=numerics,
    )
    return plan(intent, x.device)(x, positions, out=out, stream=stream)


@op
def rope_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    positions: Tensor,
    cache: KVCache,
    layer: int,
    page_table: Tensor,
    *,
    base: float = 10000.0,
    frequencies: Sequence[float] | Array | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    scale: float = 1.0,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `rope(q)`, and in the same pass store `rope(k)` and v in the cache at `positions`.

    With `rotary_dim=0` it only stores them. `q_norm` and `k_norm` are the weights of an RMSNorm
    that each head goes through first. A latent cache takes None for v, and a q8_0 cache quantises k
    and v.
    """
    dim = shape_of("rope_cache", "q", q, _HEADS)[-1]
    keys, values, key_scales, value_scales = pools(cache, layer)
    latent = cache.values_from is not None
    if latent != (v is None):
        raise InvalidArgument(
            "rope_cache: v must be None, as this cache's values are part of its keys"
            if latent
            else "rope_cache: v is None, which only a cache with values_from allows"
        )
    of_values = (None, None, None) if latent else (v, values, value_scales)
    intent = RoPECache(
        head_dim=dim,
        base=base,
        frequencies=frequencies,
        rotary_dim=rotary_dim,
        interleaved=interleaved,
        scale=scale,
        norm_eps=None if q_norm is None else eps,
        quantised=key_scales is not None,
        dtype=q.dtype,
        numerics=numerics,
    )
    operands = (q, k, positions, page_table, keys, key_scales, *of_values, q_norm, k_norm)
    return plan(intent, q.device)(*operands, out=out, stream=stream)
