"""Products, norms and attention, as intents/portable/ops.py defines them."""

import triton
import triton.language as tl

from greta.kernels.triton.source import arithmetic, formats
from greta.kernels.triton.source.arithmetic import (
    CHAINS,
    LOWEST,
    RUN,
    exp2,
    extend,
    flushed,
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
    power_of_two,
    tree_sum,
    tree_sums,
    wide,
)
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.experts import members_of
from greta.kernels.triton.source.formats import STEP

KEYS = tl.constexpr(64)
STEPS = tl.constexpr(4)  # of a quantised weight, which give each chain one group


@triton.jit
def _float_chains(
    x: Tile, weight: Pointer, stride: Scalar, n: Tile, depth: Scalar, CODEC: tl.constexpr
) -> Tile:
    """For the rows that x points to, and the weight's rows n: [rows, columns, CHAINS]."""
    chains = tl.zeros((x.shape[0], n.shape[0], CHAINS), tl.float32)
    for done in range(0, depth, CHAINS * RUN):
        k = (done + tl.arange(0, CHAINS * RUN))[None, :]
        if CODEC is None:
            values = tl.load(weight + wide(n)[:, None] * stride + k, k < depth, 0.0)
        else:  # A step gives each chain one run.
            step = formats.panels(weight, n, stride) + done // STEP * CODEC.panel_words
            values = formats.in_order(step, n, CODEC)
        inputs = shorten(tl.load(x[:, None] + k, k < depth, 0.0), values.dtype)
        chains = extend(chains, inputs[:, None, :] * flushed(values)[None, :, :])
    return chains


@triton.jit
def _inputs(x: Tile, done: Scalar, depth: Scalar, FIRST: tl.constexpr) -> Tile:
    """64 places of each step, as [rows, 1, STEPS, h, r, g, e] in the terms of ../layout.py."""
    places = done + tl.arange(0, STEPS)[:, None] * STEP + FIRST + tl.arange(0, 64)[None, :]
    k = formats.value_at(places)[None, :, :]
    inputs = flushed(tl.load(x[:, None, None] + k, k < depth, 0.0))
    return tl.reshape(inputs, (x.shape[0], 1, STEPS, 2, 2, 4, 4))


@triton.jit
def _by_chain(x: Tile) -> Tile:
    """Each group's sum of integers."""
    return tl.reshape(tl.sum(tl.sum(x, 6), 4), (x.shape[0], x.shape[1], CHAINS))


@triton.jit
def _quantised_chains(
    x: Tile, weight: Pointer, stride: Scalar, n: Tile, depth: Scalar, CODEC: tl.constexpr
) -> Tile:
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = n.shape[0]
    # To the decoder, each step of a row is a row.
    rows = tl.reshape(tl.broadcast_to(n[:, None], (COLUMNS, STEPS)), (COLUMNS * STEPS,))
    chains = tl.zeros((ROWS, COLUMNS, CHAINS), tl.float32)
    for done in range(0, depth, STEPS * STEP):
        steps = tl.minimum(
            done // STEP + tl.arange(0, COLUMNS * STEPS) % STEPS, (depth - 1) // STEP
        )
        step = formats.panels(weight, rows, stride) + steps * CODEC.panel_words

        sizes = arithmetic.bits(tl.full((ROWS, 1, STEPS, 2, 2, 4, 4), arithmetic.FLOOR, tl.float32))
        for first in tl.static_range(0, STEP, 64):
            sizes = tl.maximum(sizes, arithmetic.bits(_inputs(x, done, depth, first)) & 0x7FFFFFFF)
        exponent = (tl.max(tl.max(sizes, 6), 4) >> 23) - 127 - 14
        stretch = power_of_two(-exponent)[:, :, :, :, None, :, None]
        unit = tl.where(exponent < 128 - 14, power_of_two(exponent), nan())

        # A group's first sixteen values lie in the even quarters of a step.
        for share in tl.static_range(32 // CODEC.share):
            dots = tl.zeros((ROWS, COLUMNS, STEPS, 2, 2, 4, 4), tl.int32)
            totals = tl.zeros(sizes.shape, tl.int32)
            for first in tl.static_range(64 * share, STEP, 2048 // CODEC.share):
                # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
                nearest = arithmetic.bits(_inputs(x, done, depth, first) * stretch + 12582912.0)
                integers = tl.minimum(tl.maximum(nearest - 0x4B400000, -32767), 32767)
                levels = formats.levels(step, rows, CODEC, first, 64, False).to(tl.int32)
                levels = tl.reshape(levels + CODEC.middle, (1, COLUMNS, STEPS, 2, 2, 4, 4))
                dots += levels * integers
                totals += integers
            scale, offset = formats.scales_at(step, rows, 64 * share, CODEC, 64)
            term = _by_chain(dots).to(tl.float32) * tl.reshape(scale, (1, COLUMNS, CHAINS))
            if CODEC.offsets:
                term += _by_chain(totals).to(tl.float32) * tl.reshape(offset, (1, COLUMNS, CHAINS))
            chains += term * tl.reshape(unit, (ROWS, 1, CHAINS))
    return chains


@triton.jit
def _product(
    x: Tile, weight: Pointer, stride: Scalar, n: Tile, depth: Scalar, CODEC: tl.constexpr
) -> Tile:
    if CODEC is None or CODEC.e4m3_codes:
        chains = _float_chains(x, weight, stride, n, depth, CODEC)
    else:
        chains = _quantised_chains(x, weight, stride, n, depth, CODEC)
    sums = tree_sums(tl.reshape(chains, (x.shape[0] * n.shape[0], CHAINS)))
    return tl.reshape(sums, (x.shape[0], n.shape[0]))


@triton.jit
def linear(
    x: Pointer,
    weight: Pointer,
    up: Pointer,
    strides: Several,
    routing: Several,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes ROWS x COLUMNS sums. The weight's rows are padded to whole COLUMNS.

    With `routing`, the tiles down the rows are those of `experts.members_of`.
    """
    begin(OVERLAP)
    x_stride, weight_stride = strides
    down = tl.cdiv(rows, ROWS)
    tile = tl.program_id(0) % down
    m = tile * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(0) // down * COLUMNS + tl.arange(0, COLUMNS)
    source, inside = tl.minimum(m, rows - 1), m < rows
    if routing is not None:
        m, source, inside = members_of(routing, tile, tl.arange(0, ROWS), ROWS)
        expert = tl.load(routing[0] + tile)
        if expert < 0:
            return
        weight += wide(expert) * routing[1]
        if up is not None:
            up += wide(expert) * routing[1]
    inputs = x + wide(source) * x_stride

    sums = _product(inputs, weight, weight_stride, n, depth, CODEC)
    ups = sums if up is None else _product(inputs, up, weight_stride, n, depth, CODEC)
    m, n, inside = m[:, None], n[None, :], inside[:, None]
    fetched = fetch(epilogue, m, m, n, inside, columns)
    apply(sums, ups, epilogue, fetched, m, n, inside & (n < columns), FUNCTION)


@triton.jit
def _mean(x: Pointer, centre: Scalar, dim: Scalar, SQUARES: tl.constexpr) -> Scalar:
    """Of the values less `centre`, or of their squares."""
    chains = tl.zeros((CHAINS,), tl.float32)
    for done in range(0, dim, CHAINS * RUN):
        k = done + tl.arange(0, CHAINS * RUN)
        values = tl.where(k < dim, tidy(tidy(tl.load(x + k, k < dim)) - centre), 0.0)
        if SQUARES:
            values *= values
        chains = extend(chains, values)
    return tree_sum(chains) * arithmetic.reciprocal(dim.to(tl.float32))


@triton.jit
def norm(
    x: Pointer,
    stride: Scalar,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    dim: Scalar,
    eps: Scalar,
    CENTRE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    row = wide(tl.program_id(0))
    x += row * stride
    centre = 0.0
    if CENTRE:
        centre = tidy(_mean(x, 0.0, dim, False))
    shrink = arithmetic.inverse_root(_mean(x, centre, dim, True) + tidy(eps))
    tl.debug_barrier()  # `out` may be x, and each warp reads all of it.
    for done in range(0, dim, BLOCK):
        k = done + tl.arange(0, BLOCK)
        y = tidy(tidy(tidy(tl.load(x + k, k < dim)) - centre) * shrink)
        if weight is not None:
            y *= tidy(tl.load(weight + k, k < dim))
        if bias is not None:
            y += tidy(tl.load(bias + k, k < dim))
        tl.store(out + row * dim + k, tidy(y), k < dim)


@triton.jit
def _read(pool: Pointer, keys: Tile, d: Tile, sequence: Several, DIM: tl.constexpr) -> Tile:
    """Unused slots may hold anything, so they are never read. A page out of range gives NaN."""
    table, batch, first, end, page_size, pages, page_stride, slot_stride = sequence
    wanted = (keys >= first) & (keys < end)
    page = batch if table is None else tl.load(table + keys // page_size, wanted, 0)
    mapped = (page >= 0) & (page < pages)
    at = wide(page) * page_stride + wide(keys % page_size) * slot_stride + d
    values = flushed(tl.load(pool + at, wanted & mapped & (d < DIM), 0.0))
    return tl.where(wanted & ~mapped, nan(), values)


@triton.jit
def _weigh(
    query: Tile,
    k: Pointer,
    v: Pointer,
    block: Scalar,
    sequence: Several,
    sharpness: Scalar,
    DIM: tl.constexpr,
) -> Several:
    """A block's weighted sums, the sum of its weights, and its peak score."""
    WIDTH: tl.constexpr = query.shape[0]
    keys, d = block * KEYS + tl.arange(0, KEYS), tl.arange(0, WIDTH)
    terms = query[None, :] * _read(k, keys[:, None], d[None, :], sequence, DIM)
    dots = tree_sums(extend(tl.zeros((KEYS, WIDTH // RUN), tl.float32), terms))
    wanted = (keys >= sequence[2]) & (keys < sequence[3])
    scores = tl.where(wanted, tidy(dots * sharpness), LOWEST)
    peak = tl.max(scores, 0)
    weights = tl.where(wanted, shorten(exp2(scores - peak), v.dtype.element_ty), 0.0)

    by_place, runs = arithmetic.places(weights), block * KEYS + RUN * tl.arange(0, KEYS // RUN)
    sums, masses = tl.zeros((WIDTH, KEYS // RUN), tl.float32), tl.zeros((KEYS // RUN,), tl.float32)
    for place in tl.static_range(RUN):
        values = _read(v, runs[None, :] + place, d[:, None], sequence, DIM)
        sums += by_place[place][None, :] * values
        masses += by_place[place]
    return tidy(tree_sums(sums)), tree_sum(masses), peak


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
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes one query and head, and merges the blocks of keys in ascending order.

    With no `out`, `splits` thread blocks share those out and leave them in `partials`. With no q,
    they are found there.
    """
    begin(OVERLAP)
    heads, kv_heads, tokens, page_size, table_width, pages, window, splits = sizes
    row, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    batch, token, head = row // heads // tokens, row // heads % tokens, row % heads
    capacity = page_size * table_width
    end = capacity
    if lengths is not None:
        end = tl.minimum(tl.maximum(tl.load(lengths + batch), 0), capacity)
        table += wide(batch) * table_width
    end = tl.where(window > 0, tl.maximum(end - tokens + token + 1, 0), end)
    first = tl.where(window > 0, tl.maximum(end - window, 0), 0)

    d = tl.arange(0, WIDTH)
    if q is not None:
        q += wide(batch) * q_strides[0] + wide(head) * q_strides[1] + wide(token) * q_strides[2]
        query = shorten(tl.load(q + d, d < DIM, 0.0), k.dtype.element_ty)
        skip = wide(head // (heads // kv_heads)) * kv_strides[1]
        sequence = (table, batch, first, end, page_size, pages, kv_strides[0], kv_strides[2])

    sums, mass, peak = tl.zeros((WIDTH,), tl.float32), 0.0, tl.full((), LOWEST, tl.float32)
    for block in range(first // KEYS + split, tl.cdiv(end, KEYS), splits):
        at = (wide(row) * tl.cdiv(capacity, KEYS) + block) * (DIM + 2)
        if q is None:
            own = tl.load(partials + at + d, d < DIM)
            own_mass, own_peak = tl.load(partials + at + DIM), tl.load(partials + at + DIM + 1)
        else:
            own, own_mass, own_peak = _weigh(
                query, k + skip, v + skip, block, sequence, sharpness, DIM
            )
        if out is None:
            tl.store(partials + at + d, own, d < DIM)
            tl.store(partials + at + DIM, own_mass)
            tl.store(partials + at + DIM + 1, own_peak)
        else:
            higher = tl.maximum(peak, own_peak)
            old, fresh = exp2(peak - higher), exp2(own_peak - higher)
            sums, mass, peak = tidy(sums * old + own * fresh), mass * old + own_mass * fresh, higher
    if out is not None:
        share = arithmetic.reciprocal(tl.maximum(mass, 1.0))
        tl.store(out + wide(row) * DIM + d, tidy(sums * share), d < DIM)
