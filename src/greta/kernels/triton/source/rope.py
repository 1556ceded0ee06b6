"""RoPE of q and k, and the write of k and v to the cache."""

import triton
import triton.language as tl

from greta.kernels.triton.source.arithmetic import tidy
from greta.kernels.triton.source.cache_codes import quantised
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    tree_sums,
    wide,
)


@triton.jit
def rope(
    q: Pointer,
    q_stride: Scalar,
    out: Pointer,
    positions: Pointer,
    turns: Pointer,
    k: Several,
    v: Several,
    key_scales: Pointer,
    value_scales: Pointer,
    paging: Several,
    norms: Several,
    heads: Scalar,
    kv_heads: Scalar,
    scale: Scalar,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PORTABLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes HEADS heads of one token's q, or of its k and v. `k` and `v` are each
    (pointer, stride, cache pool). `norms` is (q's norm weight, k's norm weight, epsilon).

    `turns` holds each pair's frequency in 2^-64 of a turn, so an integer product reduces the angle.
    """
    of_q = tl.cdiv(heads, HEADS)
    across = of_q + tl.cdiv(kv_heads, HEADS)
    token, part = wide(tl.program_id(0) // across), tl.program_id(0) % across

    d = tl.arange(0, WIDTH)[None, :]
    if INTERLEAVED:
        pair, second, partner = d // 2, d % 2 == 1, d ^ 1
    else:
        second = d >= ROTARY // 2
        pair = tl.where(second, d - ROTARY // 2, d)
        partner = tl.where(second, pair, d + ROTARY // 2)
    frequency = tl.load(turns + pair, d < ROTARY, 0)
    begin(OVERLAP)  # `turns` never changes.
    position = tl.load(positions + token)
    cos, sin = _unit_circle((frequency * wide(position).to(tl.uint64) >> 32).to(tl.int32))
    scale = _kept(scale, PORTABLE)
    cos, sin = cos * scale, tl.where(second, sin, -sin) * scale
    by = (partner, _kept(cos, PORTABLE), _kept(sin, PORTABLE))

    h = tl.arange(0, HEADS)[:, None]
    if part < of_q:
        h += part * HEADS
        inside = (h < heads) & (d < DIM)
        turned = _turn(
            q + token * q_stride + h * DIM, d, inside, by, norms, 0, DIM, ROTARY, PORTABLE
        )
        tl.store(out + (token * heads + h) * DIM + d, turned, inside)
    elif k is not None:
        h += (part - of_q) * HEADS
        inside = (h < kv_heads) & (d < DIM)
        turned = _turn(
            k[0] + token * k[1] + h * DIM, d, inside, by, norms, 1, DIM, ROTARY, PORTABLE
        )
        if v is not None:
            plain = _kept(tl.load(v[0] + token * v[1] + h * DIM + d, inside), PORTABLE)

        table, table_width, tokens, pages, page_size = paging
        entry = position // page_size
        listed = (position >= 0) & (entry < table_width)
        page = tl.load(table + token // tokens * table_width + entry, listed, -1)
        stored = (h < kv_heads) & (page >= 0) & (page < pages)
        at = ((wide(page) * kv_heads + h) * page_size + position % page_size) * DIM
        _store(k[2], key_scales, at, turned, stored, DIM)
        if v is not None:
            _store(v[2], value_scales, at, plain, stored, DIM)


@triton.jit
def _store(
    pool: Pointer, scales: Pointer, at: Tile, x: Tile, stored: Tile, DIM: tl.constexpr
) -> None:
    if scales is not None:
        x = quantised(x, scales, at, stored, DIM)
    d = tl.arange(0, x.shape[1])[None, :]
    tl.store(pool + (at + d), x, stored & (d < DIM))


@triton.jit
def _turn(
    head: Tile,
    d: Tile,
    inside: Tile,
    by: Several,
    norms: Several,
    WHICH: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    PORTABLE: tl.constexpr,
) -> Tile:
    partner, cos, sin = by
    x = _kept(tl.load(head + d, inside, 0.0), PORTABLE)
    other = _kept(tl.load(head + partner, inside & (d < ROTARY)), PORTABLE)
    if norms is not None:
        gains = tl.load(norms[WHICH] + d, d < DIM), tl.load(norms[WHICH] + partner, d < ROTARY)
        factor = tl.rsqrt(tree_sums(x * x) / DIM + norms[2])[:, None]
        x, other = x * factor * gains[0], other * factor * gains[1]
    return _kept(tl.where(d < ROTARY, x * cos + other * sin, x), PORTABLE)


@triton.jit
def _kept(x: Tile, PORTABLE: tl.constexpr) -> Tile:
    if PORTABLE:
        x = tidy(x)
    return x.to(tl.float32)


@triton.jit
def _unit_circle(turn: Tile) -> tuple[Tile, Tile]:
    """The cosine and sine of an angle in units of 2^-32 turns, by Taylor series within pi / 4 of an
    axis."""
    quarter = ((turn >> 29) + 1) >> 1 & 3
    x = (turn << 2 >> 2).to(tl.float32) * (6.283185307179586 / 4294967296.0)
    s = x * x
    cos = 1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * (1 / 40320))))
    sin = x + x * s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880))))
    cos, sin = tl.where(quarter % 2 == 0, cos, -sin), tl.where(quarter % 2 == 0, sin, cos)
    return tl.where(quarter < 2, cos, -cos), tl.where(quarter < 2, sin, -sin)
