"""Flash attention over pages.

The query heads of a KV head are packed into a tile's rows, token by token, so each key is read once
for all of them. Keys come in blocks at absolute positions, and a fully masked block leaves a row's
accumulators unchanged, so a row's bits do not depend on the other rows.

A tile's sides are powers of two, so a wide head is held as a tuple of slices, to pad it less.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.cache_codes import GROUP, dequantised
from greta.kernels.triton.source.common import (
    INFINITY,
    LOG2_E,
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    nan,
    prefetch_lines,
    wide,
)
from greta.kernels.triton.source.flash import (
    HIDDEN,
    finish,
    hidden,
    join,
    rounded,
    seen_by,
    softmax,
    tile_of,
)

SLICE = tl.constexpr(256)


@triton.jit
def attention(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    k_scales: Pointer,
    v_scales: Pointer,
    out: Pointer,
    statistics: Pointer,
    paging: Several,
    lengths: Pointer,
    mask: Several,
    ending: Several,
    q_strides: Several,
    k_strides: Several,
    v_strides: Several,
    kv_heads: Scalar,
    tokens: Scalar,
    keys: Scalar,
    window: Scalar,
    scale: Scalar,
    cap: Scalar,
    workers: Scalar,
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ENTRIES: tl.constexpr,
    RUN: tl.constexpr,
    SPLITS: tl.constexpr,
    WINDOWED: tl.constexpr,
    SCREENED: tl.constexpr,
    EARLY: tl.constexpr,
    WGMMA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attention is causal if there is a `window`. With several SPLITS (split-KV), run i of RUN
    blocks of keys goes to split i mod SPLITS. With one worker, a thread block merges its splits
    itself. With several `workers`, `out` gets each split's sums and `statistics` its maximum and
    total, for `merge.merge`.

    Without `v_strides`, v has the strides of k. With scales, k and v hold codes, which are
    multiplied as float16. SCREENED says that keys before a row's window may be NaN, as
    `PagedAttention` allows. With EARLY, a worker prefetches its first run.
    """
    worker = tl.program_id(0) % workers
    index = (tl.num_programs(0) - 1 - tl.program_id(0)) // workers  # Later rows see more keys.
    batch, kv_head, top = tile_of(index, kv_heads, tokens * SHARING, ROWS)
    if EARLY:
        run = batch, kv_head, worker
        _prefetch_run((k, v), k_strides, paging, lengths, run, RUN * KEYS, DIM, PAGE)
    begin(OVERLAP)
    r = top + tl.arange(0, ROWS)
    token, head = r // SHARING, kv_head * SHARING + r % SHARING
    at = batch * q_strides[0] + (wide(head) * q_strides[1] + wide(token) * q_strides[2])[:, None]
    TYPE: tl.constexpr = k.dtype.element_ty if k_scales is None else tl.float16
    queries, scale = _queries(q, at, token < tokens, scale, DIM, TYPE)

    strides = (k_strides, k_strides if v_strides is None else v_strides)
    k, v = k + wide(kv_head) * strides[0][1], v + wide(kv_head) * strides[1][1]
    if k_scales is not None:
        k_scales += wide(kv_head) * (strides[0][1] // GROUP)
        v_scales += wide(kv_head) * (strides[1][1] // GROUP)
    if paging is None:
        k, v = k + batch * strides[0][0], v + batch * strides[1][0]
        pool = ((k, k_scales), (v, v_scales), strides, None, None)
    else:
        table, table_width, pages = paging
        pool = ((k, k_scales), (v, v_scales), strides, table + batch * table_width, pages)
    if lengths is not None:
        keys = tl.minimum(tl.maximum(tl.load(lengths + batch), 0), keys)

    start, low, high, stop = seen_by(
        top // SHARING, (top + ROWS - 1) // SHARING, tokens, keys, window
    )
    total = tl.zeros((ROWS,), tl.float32)
    if SCREENED:
        start = _screen(pool, start, tl.minimum(low, keys - window), V_DIM, PAGE)
        total = tl.where(tl.maximum(keys - tokens + token - window + 1, 0) < start, nan(), 0.0)
    if mask is None:
        view: Several = (queries, scale, start, stop, keys - tokens + token, window, cap, None)
    else:
        own = _mask_rows(mask, batch, head, tl.minimum(token, tokens - 1))
        view = (queries, scale, start, stop, keys - tokens + token, window, cap, (own, mask[1]))
    slots = (batch * tokens + token) * kv_heads * SHARING + head
    if SPLITS == 1:
        state = _empty(total, V_DIM, ENTRIES)
        first, low = start // KEYS * KEYS, tl.cdiv(low, KEYS) * KEYS
        high = tl.maximum(high // KEYS * KEYS, low)
        if WINDOWED and first < low:
            count = (low - first) // KEYS
            state = _blocks(state, view, pool, first, count, KEYS, DIM, V_DIM, PAGE, WGMMA, True)
        if low < high:
            count = (high - low) // KEYS
            state = _blocks(state, view, pool, low, count, KEYS, DIM, V_DIM, PAGE, WGMMA, False)
        if high < stop:
            count = tl.cdiv(stop - high, KEYS)
            state = _blocks(state, view, pool, high, count, KEYS, DIM, V_DIM, PAGE, WGMMA, True)
        joined = state[0], _total(state), state[2]
    else:
        work = worker, workers, tl.minimum(tl.cdiv(keys, RUN * KEYS), SPLITS)
        outputs = out, statistics, slots * SPLITS, token < tokens
        empty = _empty(total, V_DIM, ENTRIES)
        joined = _splits(empty, view, pool, work, outputs, KEYS, DIM, V_DIM, PAGE, RUN, SPLITS)
    if statistics is None:
        normaliser = finish(joined[0], joined[1], ending, slots, head, token < tokens)
        _store(out + slots[:, None] * V_DIM, joined[2], normaliser[:, None], token < tokens, V_DIM)


@triton.jit
def _prefetch_run(
    pools: Several,
    strides: Several,
    paging: Several,
    lengths: Pointer,
    run: Several,
    SPAN: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Bring a run of keys and values into L2 while the previous kernel ends. That kernel may yet
    change the page table or the lengths, so their loads bypass L1, and affect no result."""
    table, table_width, pages = paging
    batch, kv_head, index = run
    at = tl.arange(0, SPAN * DIM // 32) * 32
    key = index * SPAN + at // DIM
    length = tl.load(lengths + batch, cache_modifier=".cg")
    entry, listed = batch * table_width + key // PAGE, key // PAGE < table_width
    page = tl.load(table + entry, listed, -1, cache_modifier=".cg")
    at = wide(page) * strides[0] + wide(kv_head) * strides[1] + key % PAGE * strides[2] + at % DIM
    for side in tl.static_range(2):
        prefetch_lines(pools[side] + at, (key < length) & (page.to(tl.uint32) < pages))


@triton.constexpr_function
def _width(dim: int, first: int) -> int:
    """The padded width of the slice of a head that starts at dimension `first`."""
    return int(min(max(triton.next_power_of_2(dim - first), 16), SLICE.value))


@triton.jit
def _slice(source: Several, at: Tile, wanted: Tile, DIM: tl.constexpr, FIRST: tl.constexpr) -> Tile:
    """Load one slice of the rows at the offsets `at`. Unwanted rows and a head's padding read as
    zeros. `source` has the pointers to the elements and to any scales."""
    d = FIRST + tl.arange(0, _width(DIM, FIRST))[None, :]
    x = tl.load(source[0] + (at + d), wanted[:, None] & (d < DIM), 0.0)
    if source[1] is not None:
        x = dequantised(x, source[1], at, wanted[:, None], DIM, FIRST)
    return x


@triton.jit
def _store(rows: Tile, sums: Several, factor: Tile, wanted: Tile, DIM: tl.constexpr) -> None:
    for i in tl.static_range(len(sums)):
        d = i * SLICE + tl.arange(0, sums[i].shape[1])[None, :]
        tl.store(rows + d, sums[i] * factor, wanted[:, None] & (d < DIM))


@triton.jit
def _queries(
    q: Pointer, at: Tile, wanted: Tile, scale: Scalar, DIM: tl.constexpr, TYPE: tl.constexpr
) -> Several:
    slices: Several = ()
    for first in tl.static_range(0, DIM, SLICE):
        slices += (_slice((q, None), at, wanted, DIM, first),)
    return rounded(slices, tl.full(wanted.shape, scale, tl.float32), TYPE)


@triton.jit
def _screen(
    pool: Several, start: Scalar, stop: Scalar, V_DIM: tl.constexpr, PAGE: tl.constexpr
) -> Scalar:
    """The key at which a tile starts: the one after the last non-finite value in [start, stop)."""
    _, v, strides, table, pages = pool
    after = start
    for block in tl.range(start, stop, 16, num_stages=1):
        key = block + tl.arange(0, 16)
        page = tl.load(table + key // PAGE, key < stop, 0).to(tl.uint32)
        at = (wide(page) * strides[1][0] + wide(key % PAGE) * strides[1][2])[:, None]
        non_finite = page >= pages
        for first in tl.static_range(0, V_DIM, SLICE):
            values = _slice(v, at, (key < stop) & (page < pages), V_DIM, first)
            non_finite |= tl.sum(values.to(tl.float32) * 0, 1) != 0
        after = tl.maximum(after, tl.max(tl.where(non_finite, key + 1, 0), 0))
    return after


@triton.jit
def _mask_rows(mask: Several, batch: Scalar, head: Tile, token: Tile) -> Tile:
    """Where each row's part of the mask starts."""
    first = mask[0] + batch * mask[2]
    if len(mask) > 3:
        first += (wide(head) * mask[3] + wide(token) * mask[4])[:, None]
    return first


@triton.jit
def _adjusted(scores: Tile, cap: Scalar, given: Tile) -> Tile:
    """Apply the soft cap and a tile of the mask to base-2 scores."""
    if cap is not None:
        small = tl.exp2(tl.abs(scores) * (-2 / cap))
        scores = tl.where(scores < 0, -LOG2_E * cap, LOG2_E * cap) * (1 - small) / (1 + small)
    if given is not None:
        if given.dtype.is_floating():
            added = given.to(tl.float32)
            scores = tl.where(added <= HIDDEN, -INFINITY, tl.fma(added, LOG2_E, scores))
        else:
            scores = tl.where(given != 0, scores, -INFINITY)
    return scores


@triton.jit
def _empty(total: Tile, DIM: tl.constexpr, ENTRIES: tl.constexpr) -> Several:
    """The initial softmax state: each row's maximum, total and sums, and flags for invalid
    pages."""
    sums: Several = ()
    for first in tl.static_range(0, DIM, SLICE):
        sums += (tl.zeros((total.shape[0], _width(DIM, first)), tl.float32),)
    return tl.full(total.shape, -INFINITY, tl.float32), total, sums, tl.zeros((ENTRIES,), tl.int32)


@triton.jit
def _total(state: Several) -> Tile:
    return tl.where(tl.max(state[3], 0) != 0, nan(), state[1])


@triton.jit
def _blocks(
    state: Several,
    view: Several,
    pool: Several,
    first: Scalar,
    count: Scalar,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WGMMA: tl.constexpr,
    MASKED: tl.constexpr,
) -> Several:
    """Accumulate `count` blocks, from key `first` on."""
    tl.assume(count > 0)  # If the loop might be skipped, ptxas serialises the wgmmas.
    for index in range(count):
        state = _block(
            state, view, pool, first + index * KEYS, KEYS, DIM, V_DIM, PAGE, WGMMA, MASKED
        )
    return state


@triton.jit
def _splits(
    empty: Several,
    view: Several,
    pool: Several,
    work: Several,
    outputs: Several,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    RUN: tl.constexpr,
    SPLITS: tl.constexpr,
) -> Several:
    """Accumulate all of a worker's splits in one loop, so that the pipeline never drains."""
    SPAN: tl.constexpr = RUN * KEYS
    start, stop = view[2], view[3]
    split, workers, used = work
    out, statistics, slots, there = outputs
    each = split + tl.arange(0, SPLITS) * workers
    # An empty split still takes one iteration.
    left = tl.maximum(stop - _first_key(each, start, SPAN, SPLITS), 1)
    rest = tl.minimum(tl.cdiv(left % (SPLITS * SPAN), KEYS), RUN)
    count = tl.sum(tl.where(each < used, left // (SPLITS * SPAN) * RUN + rest, 0), 0)

    state, joined, block = empty, empty[:3], _first_key(split, start, SPAN, SPLITS)
    for _ in range(count):
        state = _block(state, view, pool, block, KEYS, DIM, V_DIM, PAGE, False, True)
        block += tl.where((block + KEYS) % SPAN == 0, KEYS + (SPLITS - 1) * SPAN, KEYS)
        ended = block >= stop
        if ended:
            if statistics is None:
                joined = join(joined, state[0], _total(state), state[2])
            else:
                tl.store(statistics + 2 * (slots + split), state[0], there)
                tl.store(statistics + 2 * (slots + split) + 1, _total(state), there)
                _store(out + (slots + split)[:, None] * V_DIM, state[2], 1.0, there, V_DIM)
            state = empty
        split += tl.where(ended, workers, 0)
        block = tl.where(ended, _first_key(split, start, SPAN, SPLITS), block)
    return joined


@triton.jit
def _first_key(split: Tile, start: Scalar, SPAN: tl.constexpr, SPLITS: tl.constexpr) -> Tile:
    """The first key of the split's first run that does not end before `start`."""
    return (start // SPAN + (split - start // SPAN & SPLITS - 1)) * SPAN


@triton.jit
def _block(
    state: Several,
    view: Several,
    pool: Several,
    block: Scalar,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WGMMA: tl.constexpr,
    MASKED: tl.constexpr,
) -> Several:
    """Accumulate one block of KEYS keys, from key `block` on."""
    peak, total, sums, unmapped = state
    queries, scale, start, stop, positions, window, cap, mask = view
    k, v, strides, table, pages = pool
    within = tl.arange(0, KEYS)
    key = block + within
    wanted = (key >= start) & (key < stop) if MASKED else within >= 0  # Others may be NaN.
    if table is None:
        at = wide(block) * strides[0][2] + (wide(within) * strides[0][2])[:, None]
        value_at = wide(block) * strides[1][2] + (wide(within) * strides[1][2])[:, None]
    else:
        # Load one page table entry per page if a block is whole pages, else one per key.
        firsts = block + tl.arange(0, unmapped.shape[0]) * (KEYS // unmapped.shape[0])
        listed = (firsts + KEYS // unmapped.shape[0] > start) & (firsts < stop) if MASKED else True
        page = tl.load(table + firsts // PAGE, listed, 0).to(tl.uint32)
        unmapped = tl.maximum(unmapped, (page >= pages).to(tl.int32))
        page = tl.minimum(page, pages - 1)[:, None]
        page = tl.reshape(tl.broadcast_to(page, (page.shape[0], KEYS // page.shape[0])), (KEYS,))
        slot = key % PAGE if unmapped.shape[0] == KEYS else within % PAGE
        at = (wide(page) * strides[0][0] + wide(slot) * strides[0][2])[:, None]
        value_at = (wide(page) * strides[1][0] + wide(slot) * strides[1][2])[:, None]

    # Triton takes the row sums' layout from the last load or dot before them. If that were the
    # mask's load, the order of summation would differ between the loops.
    given = None
    if mask is not None:
        given = tl.load(mask[0] + wide(key[None, :]) * mask[1], wanted[None, :], 0)
    # Values loaded after the first dot would reuse the keys' shared memory, and ptxas 12.8 can
    # miscompile the wgmma descriptors of two different tiles at one address.
    if WGMMA:
        values = _slice(v, value_at, wanted, V_DIM, 0)
    scores = tl.zeros((scale.shape[0], KEYS), tl.float32)
    for i in tl.static_range(len(queries)):
        keys = _slice(k, at, wanted, DIM, i * SLICE)
        scores = tl.dot(queries[i], keys.T, scores, input_precision="ieee")
    factor = scale
    if cap is not None or mask is not None:
        scores = _adjusted(scores * scale[:, None], cap, given)
        factor = tl.full(scale.shape, 1.0, tl.float32)
    if MASKED:
        scores = hidden(scores, key, positions, stop, window)

    weights, fade, peak, total = softmax(scores, factor, peak, total)
    mixed: Several = ()
    for i in tl.static_range(len(sums)):
        if i > 0 or not WGMMA:
            values = _slice(v, value_at, wanted, V_DIM, i * SLICE)
        faded = sums[i] * fade[:, None]
        mixed += (tl.dot(weights.to(values.dtype), values, faded, input_precision="ieee"),)
    return peak, total, mixed, unmapped
