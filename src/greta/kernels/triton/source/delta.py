"""The gated delta net. An input is a (pointer, stride) tuple, indexed by a token's place (see
sequences.py)."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, begin, wide
from greta.kernels.triton.source.sequences import (
    chunks_of_row,
    is_padding,
    padding_of,
    rows_of,
    slot_of,
)


@triton.jit
def _at(x: Several, place: Tile) -> Tile:
    return x[0] + wide(place) * x[1]


@triton.jit
def _gather(x: Several, places: Tile, columns: Tile) -> Tile:
    """Load those columns of the tokens at `places`. Place -1 reads as zeros."""
    return tl.load(_at(x, places)[:, None] + columns[None, :], (places >= 0)[:, None], 0.0)


@triton.jit
def _sigmoid(x: Tile) -> Tile:
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def _softplus(x: Tile) -> Tile:
    """A GPU's log is inaccurate near 1, which matters for a head that decays slowly. So log(1 + y)
    is computed as the series of 2 atanh(y / (2 + y))."""
    small = tl.exp(-tl.abs(x))
    z = small / (2 + small)
    series = tl.zeros_like(x)
    for i in tl.static_range(7):
        series = series * (z * z) + 2.0 / (13 - 2 * i)
    return series * z + tl.maximum(x, 0.0)


@triton.jit
def _gates(gates: Several, head: Scalar, place: Tile) -> tuple[Tile, Tile]:
    """The log decay g, and beta. Both are 0 at place -1, which leaves the state unchanged."""
    a, b, decay, dt_bias = gates
    real = place >= 0
    x = tl.load(_at(a, place) + head, real, 0.0) + tl.load(dt_bias + head)
    beta = _sigmoid(tl.load(_at(b, place) + head, real, 0.0))
    return tl.where(real, tl.load(decay + head) * _softplus(x), 0.0), tl.where(real, beta, 0.0)


@triton.jit
def _dot(left: Tile, right: Tile, sums: Tile = None) -> Tile:
    return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def convolution_decode(
    batch: Several,
    x: Several,
    weight: Pointer,
    state: Pointer,
    out: Pointer,
    channels: Scalar,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes BLOCK channels of sequence i, and zeroes them in row i if that row is
    padding."""
    begin(OVERLAP)
    across = tl.cdiv(channels, BLOCK)
    index, c = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    held = c < channels
    tl.store(out + wide(index) * channels + c, 0.0, held & is_padding(batch, index))
    first, end = rows_of(batch, index)
    if first == end:
        return
    slot, resumes = slot_of(batch, first, 0)
    latest: Several = ()
    for i in tl.static_range(WIDTH - 1):
        latest += (tl.load(state + (slot * (WIDTH - 1) + i) * channels + c, held & resumes, 0.0),)
    for place in range(first, end):
        if not is_padding(batch, place):
            window = latest + (tl.load(_at(x, place) + c, held, 0.0),)  # noqa: RUF005
            sums = tl.zeros((BLOCK,), tl.float32)
            for i in tl.static_range(WIDTH):
                sums = tl.fma(tl.load(weight + c * WIDTH + i, held, 0.0), window[i], sums)
            tl.store(out + wide(place) * channels + c, sums * _sigmoid(sums), held)
            latest = window[1:]
        slot, kept = slot_of(batch, place, 1)
        for i in tl.static_range(WIDTH - 1):
            tl.store(state + (slot * (WIDTH - 1) + i) * channels + c, latest[i], held & kept)


@triton.jit
def _history(source: Several, nth: Tile, c: Tile, KEPT: tl.constexpr) -> Tile:
    """Rows `nth` of the concatenation of a sequence's saved state and its inputs."""
    x, order, initial, resumes, channels = source
    places = tl.load(order + nth - KEPT, nth >= KEPT, -1)
    from_state = (nth < KEPT)[:, None]
    starts = tl.where(nth < KEPT, initial + nth * channels, _at(x, places))
    found = tl.where(from_state, resumes, (places >= 0)[:, None])
    return tl.load(starts[:, None] + c, found & (c < channels), 0.0)


@triton.jit
def convolution_prefill(
    batch: Several,
    x: Several,
    weight: Pointer,
    state: Pointer,
    out: Pointer,
    channels: Scalar,
    order: Pointer,
    owners: Pointer,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes some channels of a chunk."""
    begin(OVERLAP)
    KEPT: tl.constexpr = WIDTH - 1
    across, i = tl.cdiv(channels, BLOCK), tl.arange(0, CHUNK)
    chunk = tl.program_id(0) // across
    c = (tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    held = c < channels
    stretch, padding = padding_of(batch, chunk, CHUNK)
    tl.store(out + stretch[:, None] * channels + c, 0.0, padding[:, None] & held)
    row = chunk // chunks_of_row(batch, CHUNK)
    owner = tl.load(owners + 2 * row)
    if owner < 0:
        return
    first_row, end_row = rows_of(batch, owner)
    first = first_row * chunks_of_row(batch, CHUNK)
    slot, resumes = slot_of(batch, first_row, 0)
    source = (x, order + first * CHUNK, state + slot * KEPT * channels, resumes, channels)

    sums = tl.zeros((CHUNK, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH):
        inputs = _history(source, (chunk - first) * CHUNK + i + tap, c, KEPT)
        sums += tl.load(weight + c * WIDTH + tap, held, 0.0) * inputs
    places = tl.load(order + chunk * CHUNK + i)[:, None]
    tl.store(out + wide(places) * channels + c, sums * _sigmoid(sums), (places >= 0) & held)

    # The state is shorter than a chunk, so only the first chunk reads it and can safely update it.
    if chunk == first:
        nth = tl.load(owners + 2 * row + 1) + tl.minimum(i, KEPT - 1)
        latest = _history(source, nth, c, KEPT)
        slot, kept = slot_of(batch, end_row - 1, 1)
        tl.debug_barrier()
        final = state + (slot * KEPT + i[:, None]) * channels + c
        tl.store(final, latest, (i < KEPT)[:, None] & held & kept)


@triton.jit
def _strip(
    heads: Several,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[Scalar, Scalar, Tile, Tile]:
    """A state's columns are independent, so a thread block takes a strip of COLUMNS. Return the
    strip's sequence, its head, its columns among all heads' values, and the offsets of its first
    DEPTH rows within a slot."""
    STRIPS: tl.constexpr = VALUE_DIM // COLUMNS
    state = tl.program_id(0) // STRIPS
    head, columns = state % heads[0], tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)
    within = (head * KEY_DIM + tl.arange(0, DEPTH))[:, None] * VALUE_DIM + columns[None, :]
    return state // heads[0], head, head * VALUE_DIM + columns, within


@triton.jit
def _key_columns(heads: Several, head: Scalar, KEY_DIM: tl.constexpr, DEPTH: tl.constexpr) -> Tile:
    """The first DEPTH columns of q and k for a value head. `heads` is (value heads, key heads,
    consecutive value heads that share a key head)."""
    return head // heads[2] % heads[1] * KEY_DIM + tl.arange(0, DEPTH)


@triton.jit
def delta_decode(
    batch: Several,
    heads: Several,
    q: Several,
    k: Several,
    v: Several,
    gates: Several,
    state: Pointer,
    out: Pointer,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    index, head, columns, within = _strip(heads, KEY_DIM, VALUE_DIM, KEY_DIM, COLUMNS)
    width, d = wide(heads[0] * VALUE_DIM), _key_columns(heads, head, KEY_DIM, KEY_DIM)
    tl.store(out + index * width + columns, 0.0, is_padding(batch, index))
    first, end = rows_of(batch, index)
    if first == end:
        return
    slot, resumes = slot_of(batch, first, 0)
    strip = tl.load(state + slot * width * KEY_DIM + within, resumes, 0.0)
    for place in range(first, end):
        if not is_padding(batch, place):
            query, key = tl.load(_at(q, place) + d), tl.load(_at(k, place) + d)
            value = tl.load(_at(v, place) + columns)
            g, beta = _gates(gates, head, place)
            key_scale = tl.rsqrt(tl.sum(key * key, 0) + EPS)
            strip *= tl.exp(g)
            update = key_scale * beta * (value - key_scale * tl.sum(key[:, None] * strip, 0))
            strip += key[:, None] * update[None, :]
            result = tl.sum(query[:, None] * strip, 0) * tl.rsqrt(tl.sum(query * query, 0) + EPS)
            tl.store(out + place * width + columns, result * KEY_DIM**-0.5)
        slot, kept = slot_of(batch, place, 1)
        tl.store(state + slot * width * KEY_DIM + within, strip, kept)


@triton.jit
def _inverse(lower: Tile, CHUNK: tl.constexpr) -> Tile:
    """Invert the identity plus the strictly lower triangle of `lower`, in blocks that double in
    size.

    Every intermediate is a block of the inverse itself, which is bounded. A series in the powers
    of `lower` would cancel large terms where keys repeat.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -lower, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < CHUNK:
            corners = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0)
            inverse -= _dot(inverse, _dot(corners, inverse))
    return inverse


@triton.jit
def _coefficients(start: Pointer, index: Scalar, CHUNK: tl.constexpr) -> Several:
    """Pointers to one chunk's and head's coefficients. With S the state before the chunk:

    u = solve @ (v - recall * (k @ S))
    result = read * (q @ S) + mix @ u
    the next S = decay * S + k.T @ (write * u)
    """
    start += wide(index) * (2 * CHUNK * CHUNK + 3 * CHUNK + 1)
    i = tl.arange(0, CHUNK)
    solve, rest = start + i[:, None] * CHUNK + i[None, :], start + 2 * CHUNK * CHUNK
    mix, recall, decay = solve + CHUNK * CHUNK, rest + i, rest + 3 * CHUNK
    return solve, mix, recall, recall + CHUNK, recall + 2 * CHUNK, decay


@triton.jit
def delta_coefficients(
    batch: Several,
    heads: Several,
    q: Several,
    k: Several,
    gates: Several,
    out: Pointer,
    order: Pointer,
    coefficients: Pointer,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH: tl.constexpr,
    EPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The part of the chunked rule that does not depend on the state, for one chunk and head."""
    begin(OVERLAP)
    chunk, head, t = tl.program_id(0) // heads[0], tl.program_id(0) % heads[0], tl.arange(0, CHUNK)
    stretch, padding = padding_of(batch, chunk, CHUNK)
    results = out + (stretch[:, None] * heads[0] + head) * VALUE_DIM + tl.arange(0, VALUE_DIM)
    tl.store(results, 0.0, padding[:, None])
    if tl.load(order + chunk * CHUNK) < 0:
        return
    places, d = tl.load(order + chunk * CHUNK + t), _key_columns(heads, head, KEY_DIM, DEPTH)
    recalls, reads = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    squares = tl.zeros((CHUNK, DEPTH), tl.float32)
    for done in range(0, KEY_DIM, DEPTH):
        queries, keys = _gather(q, places, done + d), _gather(k, places, done + d)
        recalls, reads = _dot(keys, keys.T, recalls), _dot(queries, keys.T, reads)
        squares += queries * queries
    i, j = t[:, None], t[None, :]
    key_scales = tl.rsqrt(tl.sum(tl.where(i == j, recalls, 0.0), 1) + EPS)
    query_scales = tl.rsqrt(tl.sum(squares, 1) + EPS) * KEY_DIM**-0.5
    g, beta = _gates(gates, head, places)

    # Each pair's log decay is summed separately. A difference of running sums would lose small
    # steps that follow a large one.
    steps = tl.where(i > j, g[:, None], 0.0)
    between = tl.where(i >= j, tl.exp(tl.cumsum(steps, 0)), 0.0) * key_scales[None, :]
    so_far = tl.exp(tl.sum(tl.where(i >= j, g[None, :], 0.0), 1))
    inverse = _inverse(recalls * between * (beta * key_scales)[:, None], CHUNK)

    solve, mix, recall, read, write, decay = _coefficients(coefficients, tl.program_id(0), CHUNK)
    tl.store(solve, inverse * beta[None, :])
    tl.store(mix, reads * between * query_scales[:, None])
    tl.store(recall, so_far * key_scales)
    tl.store(read, so_far * query_scales)
    tl.store(write, tl.exp(tl.sum(steps, 0)) * key_scales)
    tl.store(decay, tl.exp(tl.sum(g, 0)))


@triton.jit
def delta_prefill(
    batch: Several,
    heads: Several,
    q: Several,
    k: Several,
    v: Several,
    state: Pointer,
    out: Pointer,
    order: Pointer,
    owners: Pointer,
    coefficients: Pointer,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The strip is kept as slabs of DEPTH rows. Without matrix units a product holds all of its
    operands in registers, and a deeper one would spill."""
    SLABS: tl.constexpr = KEY_DIM // DEPTH
    begin(OVERLAP)
    index, head, columns, within = _strip(heads, KEY_DIM, VALUE_DIM, DEPTH, COLUMNS)
    width, d = wide(heads[0] * VALUE_DIM), _key_columns(heads, head, KEY_DIM, DEPTH)
    row, end = rows_of(batch, index)
    if tl.load(owners + 2 * row, row < end, -1) != index:
        return
    first = row * chunks_of_row(batch, CHUNK)
    slot, resumes = slot_of(batch, row, 0)
    initial = state + slot * width * KEY_DIM + within
    strip: Several = ()
    for slab in tl.static_range(SLABS):
        strip += (tl.load(initial + slab * DEPTH * VALUE_DIM, resumes, 0.0),)

    for chunk in range(first, first + tl.cdiv(tl.load(owners + 2 * row + 1), CHUNK)):
        places = tl.load(order + chunk * CHUNK + tl.arange(0, CHUNK))
        solve, mix, recall, read, write, decay = _coefficients(
            coefficients, chunk * heads[0] + head, CHUNK
        )
        keys: Several = ()
        queries: Several = ()
        for slab in tl.static_range(SLABS):
            keys += (_gather(k, places, slab * DEPTH + d),)
            queries += (_gather(q, places, slab * DEPTH + d),)
        values = _gather(v, places, columns)

        recalled = tl.zeros((CHUNK, COLUMNS), tl.float32)
        results = tl.zeros_like(recalled)
        for slab in tl.static_range(SLABS):
            recalled = _dot(keys[slab], strip[slab], recalled)
            results = _dot(queries[slab], strip[slab], results)
        updates = _dot(tl.load(solve), values - tl.load(recall)[:, None] * recalled)
        results = _dot(tl.load(mix), updates, tl.load(read)[:, None] * results)
        tl.store(out + places[:, None] * width + columns[None, :], results, (places >= 0)[:, None])
        updates *= tl.load(write)[:, None]
        after: Several = ()
        for slab in tl.static_range(SLABS):
            after += (_dot(keys[slab].T, updates, tl.load(decay) * strip[slab]),)
        strip = after

    slot, kept = slot_of(batch, end - 1, 1)
    final = state + slot * width * KEY_DIM + within
    for slab in tl.static_range(SLABS):
        tl.store(final + slab * DEPTH * VALUE_DIM, strip[slab], kept)
