"""Prefill attention on Hopper, with the bits of `attention.attention`.

Four warps only fetch keys and values, into a ring in shared memory. Two groups of four take 64 rows
each, at their own pace, so one's softmax runs while the tensor cores work for the other. Triton
cannot schedule that by itself, so this is written in its lower-level dialect, Gluon.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from greta.kernels.triton.source.attention import finish, hidden, rounded, seen_by, softmax, tile_of
from greta.kernels.triton.source.common import (
    INFINITY,
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    wide,
)

ROWS = gl.constexpr(64)  # of one group


@gluon.jit
def specialised(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    out: Pointer,
    paging: Several,
    lengths: Pointer,
    ending: Several,
    q_strides: Several,
    k_strides: Several,
    kv_heads: Scalar,
    tokens: Scalar,
    keys: Scalar,
    window: Scalar,
    scale: Scalar,
    SHARING: gl.constexpr,
    DIM: gl.constexpr,
    PAGE: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Causal attention with no sliding window. k and v have the same strides."""
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    held_keys = gl.allocate_shared_memory(k.dtype.element_ty, [STAGES, KEYS, DIM], SWIZZLED)
    held_values = gl.allocate_shared_memory(k.dtype.element_ty, [STAGES, KEYS, DIM], SWIZZLED)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 128)  # Each thread that fetches arrives,
        mbarrier.init(free.index(stage), 2)  # and each group that reads.
    ring = held_keys, held_values, full, free

    begin(OVERLAP)
    batch, kv_head, top = tile_of(1, kv_heads, tokens * SHARING, 2 * ROWS)
    if lengths is not None:
        keys = gl.minimum(gl.maximum(gl.load(lengths + batch), 0), keys)
    _, _, high, stop = seen_by(top // SHARING, (top + 2 * ROWS - 1) // SHARING, tokens, keys, window)
    count = gl.maximum(gl.cdiv(stop, KEYS), 1)
    start = wide(kv_head) * k_strides[1]
    if paging is None:
        start += batch * k_strides[0]
        pool = k + start, v + start, k_strides, stop
    else:
        pool = k + start, v + start, k_strides, stop, paging[0] + batch * paging[1], paging[2]

    place = batch, kv_head, kv_heads, tokens, keys, window, scale
    blocks, given = (count, high // KEYS), (q, q_strides)
    sinks, lse = ending
    gl.warp_specialize(
        [
            (_attend, (ring, pool, blocks, given, out, place, sinks, lse, top, SHARING, PAGE)),
            (_attend, (ring, pool, blocks, given, out, place, sinks, lse, top + ROWS, SHARING, PAGE)),
            (_fetch, (ring, pool, count, PAGE)),
        ],
        [4, 4],
        [216, 72],
    )


@gluon.jit
def _fetch(ring: Several, pool: Several, count: Scalar, PAGE: gl.constexpr) -> None:
    held_keys, held_values, full, free = ring
    k, v, strides, stop = pool[:4]
    STAGES: gl.constexpr = held_keys.shape[0]
    KEYS: gl.constexpr = held_keys.shape[1]
    DIM: gl.constexpr = held_keys.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // DIM, DIM // 8], [4, 1], [1, 0])
    within = gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT))
    d = gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))[None, :]
    for block in range(count):
        key, stage = block * KEYS + within, block % STAGES
        if PAGE is None:
            at = wide(key) * strides[2]
        else:
            page = gl.load(pool[4] + key.to(gl.uint32) // PAGE, key < stop, 0).to(gl.uint32)
            slot = (within if KEYS % PAGE == 0 else key) % PAGE
            at = wide(gl.minimum(page, pool[5] - 1)) * strides[0] + wide(slot) * strides[2]
        at, wanted = at[:, None] + d, (key < stop)[:, None]  # The others may be NaN.
        mbarrier.wait(free.index(stage), block // STAGES % 2 ^ 1)
        async_copy.async_copy_global_to_shared(held_keys.index(stage), k + at, wanted)
        async_copy.async_copy_global_to_shared(held_values.index(stage), v + at, wanted)
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _attend(
    ring: Several,
    pool: Several,
    blocks: Several,
    queries: Several,
    out: Pointer,
    place: Several,
    sinks: Pointer,
    lse: Pointer,
    top: Scalar,
    SHARING: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """The rows from `top` on, through `count` blocks, of which the first `whole` hide no key."""
    count, whole = blocks
    batch, kv_head, kv_heads, tokens, keys, window, scale = place
    KEYS: gl.constexpr = ring[0].shape[1]
    DIM: gl.constexpr = ring[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)

    r = top + gl.arange(0, ROWS, BY_ROW)
    token, head = r // SHARING, kv_head * SHARING + r % SHARING
    q, strides = queries
    q += batch * strides[0] + wide(head) * strides[1] + wide(token) * strides[2]
    d = gl.arange(0, DIM, gl.SliceLayout(0, SCORES))[None, :]
    given = gl.load(q[:, None] + d, (token < tokens)[:, None], 0.0)
    slices, factor = rounded((given,), gl.full([ROWS], scale, gl.float32, BY_ROW), ring[0].dtype)
    view = gl.convert_layout(slices[0], gl.DotOperandLayout(0, SCORES, 2)), factor, keys - tokens + token

    total = gl.zeros([ROWS], gl.float32, BY_ROW)
    if PAGE is not None:
        total = gl.where(_unmapped(pool[4], gl.cdiv(pool[3], PAGE), pool[5]), float("nan"), total)
    _await(ring, count * 0, count)
    scores = hopper.warpgroup_mma_wait(0, (_scores(ring, view[0], 0),))
    peak = gl.full([ROWS], -INFINITY, gl.float32, BY_ROW)
    weights, _, peak, total = softmax(_hidden(scores, view, 0, window), factor, peak, total)
    sums = gl.zeros([ROWS, DIM], gl.float32, SUMS)
    state = _operand(weights, sums, ring[1].dtype), sums, peak, total
    _await(ring, count * 0 + 1, count)
    for block in range(1, whole):
        state = _block(state, ring, view, block, count, None)
    for block in range(gl.maximum(whole, 1), count):
        state = _block(state, ring, view, block, count, window)
    sums = hopper.warpgroup_mma(state[0], ring[1].index((count - 1) % ring[1].shape[0]), state[1])

    slots = (batch * tokens + token) * kv_heads * SHARING + head
    share = finish(state[2], state[3], (sinks, lse), slots, head, token < tokens)
    result = gl.convert_layout(sums, SCORES) * share[:, None]
    gl.store(out + slots[:, None] * DIM + d, result, (token < tokens)[:, None])


@gluon.jit
def _unmapped(table: Pointer, entries: Scalar, pages: Scalar) -> Scalar:
    within = gl.arange(0, 1024, gl.BlockedLayout([1], [32], [4], [0]))
    highest = (within * 0).to(gl.uint32)
    for first in range(0, entries, 1024):
        page = gl.load(table + first + within, first + within < entries, 0)
        highest = gl.maximum(highest, page.to(gl.uint32))
    return gl.max(highest, 0) >= pages


@gluon.jit
def _await(ring: Several, block: Scalar, count: Scalar) -> None:
    STAGES: gl.constexpr = ring[2].shape[0]
    mbarrier.wait(ring[2].index(block % STAGES), block // STAGES % 2, block < count)


@gluon.jit
def _scores(ring: Several, queries: Tile, block: Scalar) -> Tile:
    """They are under way when this returns."""
    STAGES: gl.constexpr = ring[0].shape[0]
    KEYS: gl.constexpr = ring[0].shape[1]
    SCORES: gl.constexpr = queries.type.layout.parent
    room = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    keys = ring[0].index(block % STAGES).permute((1, 0))
    return hopper.warpgroup_mma(queries, keys, room, use_acc=False, is_async=True)


@gluon.jit
def _hidden(scores: Tile, view: Several, block: Scalar, window: Scalar) -> Tile:
    KEYS: gl.constexpr = scores.shape[1]
    key = block * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
    return hidden(scores, key, view[2], None, window)


@gluon.jit
def _operand(weights: Tile, sums: Tile, TYPE: gl.constexpr) -> Tile:
    return gl.convert_layout(weights.to(TYPE), gl.DotOperandLayout(0, sums.type.layout, 2))


@gluon.jit
def _block(state: Several, ring: Several, view: Several, block: Scalar, count: Scalar, window: Scalar) -> Several:
    """This block's softmax runs while the values of the one before are summed."""
    before, sums, peak, total = state
    stage = (block - 1) % ring[1].shape[0]
    coming = _scores(ring, view[0], block)
    summing = hopper.warpgroup_mma(before, ring[1].index(stage), sums, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, (coming,))
    if window is not None:
        scores = _hidden(scores, view, block, window)
    weights, fade, peak, total = softmax(scores, view[1], peak, total)
    _await(ring, block + 1, count)  # Its loop keeps ptxas from moving the next wait up.
    sums, _ = hopper.warpgroup_mma_wait(0, (summing, before))
    mbarrier.arrive(ring[3].index(stage))
    sums *= gl.convert_layout(fade, gl.SliceLayout(1, sums.type.layout))[:, None]
    return _operand(weights, sums, before.dtype), sums, peak, total
