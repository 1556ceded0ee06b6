"""Attention, as intents/portable/ops.py defines it."""

import triton
import triton.language as tl

from greta.kernels.triton.source import arithmetic
from greta.kernels.triton.source.arithmetic import (
    LOWEST,
    RUN,
    exp2,
    flushed,
    merged,
    places,
    shorten,
    tidy,
)
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    nan,
    tree_sums,
    wide,
)

KEYS = tl.constexpr(64)
RUNS = tl.constexpr(8)  # of a block of keys


@triton.jit
def _locate(keys: Tile, sequence: Several, PAGE: tl.constexpr) -> Several:
    """Where the keys lie, whether the query sees them, and whether their pages are in range."""
    table, batch, first, end, pages, page_stride, slot_stride = sequence
    wanted = (keys >= first) & (keys < end)
    page, slot = batch, keys
    if table is not None:
        page, slot = tl.load(table + keys // PAGE, wanted, 0), keys % PAGE
    at = wide(page) * page_stride + wide(slot) * slot_stride
    return at, wanted, (page >= 0) & (page < pages)


@triton.jit
def _read(pool: Pointer, slots: Several, DIM: tl.constexpr, WIDTH: tl.constexpr) -> Tile:
    """[keys, WIDTH]. Unused slots may hold anything, so they are never read."""
    at, wanted, mapped = slots
    d = tl.arange(0, WIDTH)[None, :]
    return tl.load(pool + at[:, None] + d, (wanted & mapped)[:, None] & (d < DIM), 0.0)


@triton.jit
def _by_key(x: Tile, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> Several:
    """From [HEADS, keys, WIDTH] to a [HEADS, RUNS, WIDTH] for each key of a run."""
    parts = places(tl.permute(tl.reshape(x, (HEADS, RUN, RUNS, WIDTH)), (0, 2, 3, 1)))
    shaped: Several = ()
    for place in tl.static_range(RUN):
        shaped += (tl.reshape(parts[place], (HEADS, RUNS, WIDTH)),)
    return shaped


@triton.jit
def _weigh(
    queries: Several,
    k: Pointer,
    v: Pointer,
    block: Scalar,
    sequence: Several,
    sharpness: Scalar,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> Several:
    """For each head: a block's weighted sums, the sum of its weights, and its peak score."""
    HEADS: tl.constexpr = queries[0].shape[0]
    CHAINS: tl.constexpr = queries[0].shape[3]
    WIDTH: tl.constexpr = RUN * CHAINS
    # Keys are ordered by their index within a run, so that a thread gets eight dimensions of one
    # whole run.
    order = tl.arange(0, KEYS)
    slots = _locate(block * KEYS + order % RUNS * RUN + order // RUNS, sequence, PAGE)
    keys = places(flushed(_read(k, slots, DIM, WIDTH)))
    values = _by_key(_read(v, slots, DIM, WIDTH), 1, WIDTH)

    chains = tl.reshape(keys[0], (1, RUN, RUNS, CHAINS)) * queries[0]
    for place in tl.static_range(1, RUN):
        chains += tl.reshape(keys[place], (1, RUN, RUNS, CHAINS)) * queries[place]
    dots = tl.reshape(merged(tl.reshape(chains, (HEADS * KEYS, CHAINS))), (HEADS, KEYS))
    _, wanted, mapped = slots
    scores = tl.where(wanted, tl.where(mapped, tidy(dots * sharpness), nan()), LOWEST)
    peak = tl.max(scores, 1)
    weights = tl.where(wanted, shorten(exp2(scores - peak[:, None]), v.dtype.element_ty), 0.0)

    by_key = _by_key(weights, HEADS, 1)
    sums, masses = flushed(values[0]) * by_key[0], by_key[0]
    for place in tl.static_range(1, RUN):
        sums += flushed(values[place]) * by_key[place]
        masses += by_key[place]
    sums = merged(tl.reshape(tl.permute(sums, (0, 2, 1)), (HEADS * WIDTH, RUNS)))
    mass = tree_sums(tl.reshape(masses, (HEADS, RUNS)))
    return tidy(tl.reshape(sums, (HEADS, WIDTH))), mass, peak


@triton.jit
def attention(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    out: Pointer,
    partials: Pointer,
    table: Pointer,
    lengths: Pointer,
    q_strides: Several,
    kv_strides: Several,
    sizes: Several,
    sharpness: Scalar,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes HEADS heads of one token that share their keys, and merges the blocks of
    keys in ascending order. Spare head slots repeat the last head.

    With no `out`, `splits` thread blocks share the blocks of keys, and write each block's result to
    `partials`. With no `q`, the launch merges those results.
    """
    begin(OVERLAP)
    heads, kv_heads, tokens, page_size, table_width, pages, window, splits = sizes
    sharing, index, split = heads // kv_heads, tl.program_id(0) // splits, tl.program_id(0) % splits
    bundles = tl.cdiv(sharing, HEADS)
    kv_head, query = index // bundles % kv_heads, index // bundles // kv_heads
    head = kv_head * sharing + tl.minimum(
        index % bundles * HEADS + tl.arange(0, HEADS), sharing - 1
    )
    batch, token, rows = query // tokens, query % tokens, wide(query) * heads + head
    capacity = page_size * table_width
    end = capacity
    if lengths is not None:
        end = tl.minimum(tl.maximum(tl.load(lengths + batch), 0), capacity)
        table += wide(batch) * table_width
    end = tl.where(window > 0, tl.maximum(end - tokens + token + 1, 0), end)
    first = tl.where(window > 0, tl.maximum(end - window, 0), 0)

    d = tl.arange(0, WIDTH)[None, :]
    if q is not None:
        q += wide(batch) * q_strides[0] + wide(head) * q_strides[1] + wide(token) * q_strides[2]
        shortened = shorten(tl.load(q[:, None] + d, d < DIM, 0.0), k.dtype.element_ty)
        by_place = places(tl.broadcast_to(shortened[:, None, :], (HEADS, RUNS, WIDTH)))
        queries: Several = ()
        for place in tl.static_range(RUN):
            queries += (tl.reshape(by_place[place], (HEADS, 1, RUNS, WIDTH // RUN)),)
        k, v = k + wide(kv_head) * kv_strides[1], v + wide(kv_head) * kv_strides[1]
        sequence = (table, batch, first, end, pages, kv_strides[0], kv_strides[2])

    sums = tl.zeros((HEADS, WIDTH), tl.float32)
    mass, peak = tl.zeros((HEADS,), tl.float32), tl.full((HEADS,), LOWEST, tl.float32)
    for block in range(first // KEYS + split, tl.cdiv(end, KEYS), splits):
        at = (rows * tl.cdiv(capacity, KEYS) + block) * (DIM + 2)
        if q is None:
            own = tl.load(partials + at[:, None] + d, d < DIM)
            own_mass, own_peak = tl.load(partials + at + DIM), tl.load(partials + at + DIM + 1)
        else:
            own, own_mass, own_peak = _weigh(queries, k, v, block, sequence, sharpness, DIM, PAGE)
        if out is None:
            tl.store(partials + at[:, None] + d, own, d < DIM)
            tl.store(partials + at + DIM, own_mass)
            tl.store(partials + at + DIM + 1, own_peak)
        else:
            higher = tl.maximum(peak, own_peak)
            old, fresh = exp2(peak - higher), exp2(own_peak - higher)
            sums = tidy(sums * old[:, None] + own * fresh[:, None])
            mass, peak = mass * old + own_mass * fresh, higher
    if out is not None:
        normaliser = arithmetic.reciprocal(tl.maximum(mass, 1.0))
        tl.store(out + rows[:, None] * DIM + d, tidy(sums * normaliser[:, None]), d < DIM)
