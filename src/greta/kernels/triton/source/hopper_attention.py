"""Prefill attention on Hopper, with the bits of `attention.attention`.

One producer warp fills a ring buffer with keys and values. Two consumer warpgroups take 64 rows
each and run independently, so one's softmax overlaps the other's matmuls.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from greta.kernels.triton.source import ring
from greta.kernels.triton.source.common import (
    INFINITY,
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    wide,
)
from greta.kernels.triton.source.flash import finish, hidden, rounded, seen_by, softmax, tile_of

ROWS = gl.constexpr(64)  # of one warpgroup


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
    tiles: Scalar,
    pool_rows: Scalar,
    SHARING: gl.constexpr,
    DIM: gl.constexpr,
    PAGE: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Causal attention with no sliding window. k and v have the same strides, and TMA views each as
    a matrix of `pool_rows` rows, whose row stride is the key stride.

    The kernel is persistent, so the producer can prefetch the next tile's keys.
    """
    TYPE: gl.constexpr = k.dtype.element_ty
    held = (
        ring.stages(TYPE, STAGES, KEYS, DIM),
        ring.stages(TYPE, STAGES, KEYS, DIM),
        ring.barriers(STAGES, 2),
    )

    begin(OVERLAP)
    RUN: gl.constexpr = KEYS if PAGE is None else min(PAGE, KEYS)
    sources = [ring.source(x, pool_rows, k_strides[2], k_strides[2], RUN) for x in (k, v)]
    sizes = tiles, kv_heads, tokens, keys, window
    pool, given = (sources, k_strides), (q, q_strides, scale, out)
    sinks, lse = ending
    first, second = tiles * 0, tiles * 0 + ROWS
    gl.warp_specialize(
        [
            (_attend, (held, sizes, lengths, paging, given, sinks, lse, first, SHARING, PAGE)),
            (_attend, (held, sizes, lengths, paging, given, sinks, lse, second, SHARING, PAGE)),
            (_fetch, (held, sizes, lengths, paging, pool, SHARING, PAGE)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _rounds(tiles: Scalar) -> Scalar:
    whole, rest = tiles // gl.num_programs(0), tiles % gl.num_programs(0)
    return whole + (_place(whole) < rest).to(gl.int32)


@gluon.jit
def _place(round: Scalar) -> Scalar:
    """This thread block's position in a round of tiles. The longest tiles come first, and the
    direction alternates, which balances the work."""
    return gl.where(round % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))


@gluon.jit
def _tile(round: Scalar, sizes: Several, lengths: Pointer, SHARING: gl.constexpr) -> Several:
    """The results of `tile_of`, then the sequence's length, and `high` and `stop` of `seen_by`."""
    tiles, kv_heads, tokens, keys, window = sizes
    index = tiles - 1 - round * gl.num_programs(0) - _place(round)
    batch, kv_head, top = tile_of(index, kv_heads, tokens * SHARING, 2 * ROWS)
    if lengths is not None:
        keys = gl.minimum(gl.maximum(gl.load(lengths + batch), 0), keys)
    seen = seen_by(top // SHARING, (top + 2 * ROWS - 1) // SHARING, tokens, keys, window)
    return batch, kv_head, top, keys, seen[2], seen[3]


@gluon.jit
def _fetch(
    held: Several,
    sizes: Several,
    lengths: Pointer,
    paging: Several,
    pool: Several,
    SHARING: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    sources, strides = pool
    KEYS: gl.constexpr = held[0].shape[1]
    DIM: gl.constexpr = held[0].shape[2]
    RUN: gl.constexpr = KEYS if PAGE is None else min(PAGE, KEYS)
    page_rows = (strides[0] // strides[2]).to(gl.int32)
    done = 0  # blocks, of all tiles
    for round in range(_rounds(sizes[0])):
        batch, kv_head, _, _, _, stop = _tile(round, sizes, lengths, SHARING)
        start = wide(kv_head) * strides[1]
        top, left = (start // strides[2]).to(gl.int32), (start % strides[2]).to(gl.int32)
        for first in range(0, gl.maximum(stop, 1), KEYS):
            rows: Several = ()
            for run in gl.static_range(0, KEYS, RUN):
                key = first + run
                if PAGE is None:
                    rows += (top + batch.to(gl.int32) * page_rows + key,)
                else:
                    page = gl.load(paging[0] + batch * paging[1] + key // PAGE, key < stop, 0)
                    rows += (top + page * page_rows + key % PAGE,)
            full = ring.claim(held[2], done, 4 * KEYS * DIM)
            for side in gl.static_range(2):
                for i in gl.static_range(len(rows)):
                    for d in gl.static_range(0, DIM, 64):
                        room = ring.at(held[side], done).slice(d, 64, 1).slice(i * RUN, RUN)
                        ring.load(sources[side], [rows[i], left + d], full, room)
            done += 1


@gluon.jit
def _attend(
    held: Several,
    sizes: Several,
    lengths: Pointer,
    paging: Several,
    given: Several,
    sinks: Pointer,
    lse: Pointer,
    offset: Scalar,
    SHARING: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """A consumer warpgroup, which takes ROWS rows of each tile, from row `offset` on."""
    _, kv_heads, tokens, _, window = sizes
    q, strides, scale, out = given
    KEYS: gl.constexpr = held[0].shape[1]
    DIM: gl.constexpr = held[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    d = gl.arange(0, DIM, gl.SliceLayout(0, SCORES))[None, :]
    done = 0  # blocks, of all tiles
    for round in range(_rounds(sizes[0])):
        batch, kv_head, top, keys, high, stop = _tile(round, sizes, lengths, SHARING)
        r = top + offset + gl.arange(0, ROWS, BY_ROW)
        token, head = r // SHARING, kv_head * SHARING + r % SHARING
        rows = q + batch * strides[0] + wide(head) * strides[1] + wide(token) * strides[2]
        queries = gl.load(rows[:, None] + d, (token < tokens)[:, None], 0.0)
        total = gl.zeros([ROWS], gl.float32, BY_ROW)
        if PAGE is not None:
            table = paging[0] + batch * paging[1]
            total = gl.where(_unmapped(table, gl.cdiv(stop, PAGE), paging[2]), float("nan"), total)
        slices, factor = rounded(
            (queries,), gl.full([ROWS], scale, gl.float32, BY_ROW), held[0].dtype
        )
        queries = gl.convert_layout(slices[0], gl.DotOperandLayout(0, SCORES, 2))
        # Block indices run on across tiles, so positions are offset to match.
        view = queries, factor, done * KEYS + keys - tokens + token
        end, whole = done + gl.cdiv(gl.maximum(stop, 1), KEYS), done + gl.maximum(high // KEYS, 1)

        ring.wait(held[2], done)
        scores = hopper.warpgroup_mma_wait(0, (_scores(held, queries, done),))
        peak = gl.full([ROWS], -INFINITY, gl.float32, BY_ROW)
        weights, fade, peak, total = softmax(
            _hidden(scores, view, done, window), factor, peak, total
        )
        state = weights, fade, peak, total, gl.zeros([ROWS, DIM], gl.float32, SUMS)
        ring.wait(held[2], done + 1, done + 1 < end)
        for block in range(done + 1, whole):
            state = _block(state, held, view, block, end, None)
        for block in range(whole, end):
            state = _block(state, held, view, block, end, window)
        if stop % KEYS != 0 or stop <= 0:
            _clear(ring.at(held[1], end - 1), stop % KEYS)
        sums = hopper.warpgroup_mma_wait(0, _mixed(held, state, end - 1))[0]
        ring.release(held[2], end - 1)
        done = end

        slots = (batch * tokens + token) * kv_heads * SHARING + head
        normaliser = finish(state[2], state[3], (sinks, lse), slots, head, token < tokens)
        result = (gl.convert_layout(sums, SCORES) * normaliser[:, None]).to(out.dtype.element_ty)
        WHOLE_ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [256 // DIM, DIM // 8], [4, 1], [1, 0])
        r = top + offset + gl.arange(0, ROWS, gl.SliceLayout(1, WHOLE_ROWS))
        slots = ((batch * tokens + r // SHARING) * kv_heads + kv_head) * SHARING + r % SHARING
        at = slots[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, WHOLE_ROWS))[None, :]
        gl.store(out + at, gl.convert_layout(result, WHOLE_ROWS), (r // SHARING < tokens)[:, None])


@gluon.jit
def _clear(values: Tile, count: Scalar) -> None:
    """Zero the values after the first `count`: they may be NaN, which a zero weight would not
    cancel. Both warpgroups write the same data, so they need no barrier."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    key = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    values.store(gl.where(key < count, values.load(LAYOUT), 0.0))
    hopper.fence_async_shared()


@gluon.jit
def _unmapped(table: Pointer, entries: Scalar, pages: Scalar) -> Scalar:
    within = gl.arange(0, 1024, gl.BlockedLayout([1], [32], [4], [0]))
    highest = (within * 0).to(gl.uint32)
    for first in range(0, entries, 1024):
        page = gl.load(table + first + within, first + within < entries, 0)
        highest = gl.maximum(highest, page.to(gl.uint32))
    return gl.max(highest, 0) >= pages


@gluon.jit
def _scores(held: Several, queries: Tile, block: Scalar) -> Tile:
    """Start the asynchronous wgmma of a block's scores."""
    KEYS: gl.constexpr = held[0].shape[1]
    SCORES: gl.constexpr = queries.type.layout.parent
    room = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    keys = ring.at(held[0], block).permute((1, 0))
    return hopper.warpgroup_mma(queries, keys, room, use_acc=False, is_async=True)


@gluon.jit
def _hidden(scores: Tile, view: Several, block: Scalar, window: Scalar) -> Tile:
    KEYS: gl.constexpr = scores.shape[1]
    key = block * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
    return hidden(scores, key, view[2], None, window)


@gluon.jit
def _mixed(held: Several, state: Several, block: Scalar) -> Several:
    """Start the asynchronous wgmma of a block's weights and values. The weights are returned too,
    as their registers stay in use until it ends."""
    weights, fade, _, _, sums = state
    weights = gl.convert_layout(
        weights.to(held[1].dtype), gl.DotOperandLayout(0, sums.type.layout, 2)
    )
    fade = gl.convert_layout(fade, gl.SliceLayout(1, sums.type.layout))[:, None]
    OWN: gl.constexpr = sums.shape[1] // 2  # the sums of one thread
    sums = gl.inline_asm_elementwise(
        _rescaling(OWN), _constraints(OWN), [sums, fade], gl.float32, True, OWN
    )
    return hopper.warpgroup_mma(weights, ring.at(held[1], block), sums, is_async=True), weights


@gluon.constexpr_function
def _rescaling(count: int) -> str:
    """PTX that multiplies `count` sums by their factors, unless all of the warp's factors are 1.
    Deep in a sequence, few blocks raise a row's maximum. Gluon has no branch for a single warp."""
    factors = [f"${2 * count + i}" for i in range(count)]
    # A thread's first and third sums are in its two rows.
    tests = f"setp.neu.f32 p, {factors[0]}, 1.0; setp.neu.or.f32 p, {factors[2]}, 1.0, p;"
    products = "".join(f"mul.rn.f32 ${i}, ${i}, {factor};" for i, factor in enumerate(factors))
    vote = "vote.sync.any.pred p, p, -1; @!p bra.uni DONE;"
    return f"{{ .reg .pred p; {tests} {vote} {products} DONE: }}"


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=&f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def _block(
    state: Several, held: Several, view: Several, block: Scalar, end: Scalar, window: Scalar
) -> Several:
    """The sums are rescaled during this block's matmul with the keys, and its softmax overlaps the
    previous block's matmul with the values."""
    coming = _scores(held, view[0], block)
    summing = _mixed(held, state, block - 1)
    scores = hopper.warpgroup_mma_wait(1, (coming,))
    if window is not None:
        scores = _hidden(scores, view, block, window)
    weights, fade, peak, total = softmax(scores, view[1], state[2], state[3])
    # This wait's spin loop also stops ptxas from hoisting the wgmma wait below.
    ring.wait(held[2], block + 1, block + 1 < end)
    sums, _ = hopper.warpgroup_mma_wait(0, summing)
    ring.release(held[2], block - 1)
    return weights, fade, peak, total, sums
