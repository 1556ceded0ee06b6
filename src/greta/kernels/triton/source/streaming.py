"""Quantised products of a few rows on Hopper, with weights going straight to registers.

Every tensor here has one element for each thread. A thread block takes one panel, and each of its
warps one split of the depth of the gate or the up weight. The arithmetic is that of
`products.linear` and `finish`, bit for bit.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats
from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, tree_sums, wide
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.experts import members_of
from greta.kernels.triton.source.formats import PANEL, STEP

ROWS = tl.constexpr(8)  # of one mma


@triton.jit
def stream(
    x: Pointer,
    x_stride: Scalar,
    weights: Several,
    row_stride: Scalar,
    fits: Several,
    routing: Several,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    steps: Scalar,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    SPLITS: tl.constexpr,
    BESIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """BESIDE says that the kernel before is a product of the same rows. That one lets others start
    only after its own wait, so the rows are ready, and the two can run side by side.

    With `routing`, there are thread blocks for each tile of `experts.members_of`.
    """
    SIDES: tl.constexpr = len(weights)
    thread = tl.arange(0, 32 * SPLITS * SIDES)
    split, row, quad = thread // 32 % SPLITS, thread % 32 // 4, thread % 4
    is_up = thread >= 32 * SPLITS
    fit = tl.where(is_up, fits[SIDES - 1], fits[0])
    first = split * steps // SPLITS
    count = (split + 1) * steps // SPLITS - first
    step = tl.where(is_up, weights[SIDES - 1], weights[0])
    tile, panel = 0, tl.program_id(0)
    if routing is not None:
        tile, panel = panel // tl.cdiv(columns, PANEL), panel % tl.cdiv(columns, PANEL)
    step += wide(panel) * PANEL * row_stride + first * CODEC.panel_words

    index = tl.arange(0, 128)  # A warp's sums: four for each thread.
    m = index // 4 % 4 * 2 + index % 2
    n = panel * PANEL + index // 16 + index // 2 % 2 * 8
    if routing is None:
        # No kernel writes weights, so their loads need not wait.
        held = _fetch(step, row, quad, count > 0, CODEC)
        if not BESIDE:
            tl.extra.cuda.gdc_wait()
        x_row, source, inside = tl.minimum(row, rows - 1), m, m < rows
    else:
        tl.extra.cuda.gdc_wait()
        expert = tl.load(routing[0] + tile)
        x_row = members_of(routing, tile, row, ROWS)[1]
        m, source, inside = members_of(routing, tile, m, ROWS)
        if expert < 0:
            return
        step += wide(expert) * routing[1]
        held = _fetch(step, row, quad, count > 0, CODEC)
    tl.extra.cuda.gdc_launch_dependents()

    x = (x + x_row * wide(x_stride) + first * STEP + 4 * quad).to(tl.pointer_type(tl.int64))
    fetched = fetch(epilogue, m, source, n, inside, columns)
    zero = tl.zeros(thread.shape, tl.float32)
    c = (zero, zero, zero, zero)
    for turn in range(tl.cdiv(steps, SPLITS)):
        step += CODEC.panel_words
        coming = _fetch(step, row, quad, turn + 1 < count, CODEC)
        # Without this fence the assembler saves registers by making those loads last.
        tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, is_pure=False, pack=1)
        # A warp that is done has zeros for its scales, and reads its last step of x again.
        c = _step(c, held, fit, x + tl.minimum(turn, count - 1) * (STEP // 4), CODEC)
        held = coming

    mine = tl.join(tl.join(c[0], c[2]), tl.join(c[1], c[3])) * (1 / fit)[:, None, None]
    splits = tl.permute(tl.reshape(mine, (SIDES, SPLITS, 128)), (2, 0, 1))
    sums = tree_sums(tl.reshape(splits, (128 * SIDES, SPLITS)))
    ups = sums
    if SIDES > 1:
        sums, ups = tl.split(tl.reshape(sums, (128, 2)))
    apply(sums, ups, epilogue, fetched, m, n, inside & (n < columns), FUNCTION)
    if BESIDE:  # The next kernel waits for this one alone.
        tl.extra.cuda.gdc_wait()


@triton.jit
def _fetch(step: Tile, row: Tile, quad: Tile, wanted: Tile, CODEC: tl.constexpr) -> Several:
    """A thread's share of a step, in its two rows: four words of each chunk, and the side words."""
    shares: Several = ()
    for r in tl.static_range(0, PANEL, 8):
        chunks: Several = ()
        sides: Several = ()
        for chunk in tl.static_range(CODEC.low + CODEC.high):
            words = step.to(tl.pointer_type(tl.int64)) + (chunk * PANEL + r + row) * 4 + quad
            chunks += (tl.load(words, wanted, cache_modifier=".cg"),)
        for half in tl.static_range(2):
            sides += (formats.side(step, r + row, 4 * half + quad, wanted, CODEC),)
        shares += ((chunks, sides),)
    return shares


@triton.jit
def _step(c: Several, held: Several, fit: Tile, x: Tile, CODEC: tl.constexpr) -> Several:
    for index in tl.static_range(STEP // 16):
        b = _split(tl.load(x + 4 * index))
        upper = _decode(held[0], fit, 16 * index, CODEC)
        lower = _decode(held[1], fit, 16 * index, CODEC)
        # The order of the sixteen products within one mma does not change their sum.
        c = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [upper[0], lower[0], upper[1], lower[1], b[0], b[1], c[0], c[1], c[2], c[3]],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=False,
            pack=1,
        )
    return c


@triton.jit
def _decode(share: Several, fit: Tile, FIRST: tl.constexpr, CODEC: tl.constexpr) -> Several:
    """As formats.halves, for a thread's four places of the sixteen from FIRST: two words of two."""
    chunks, sides = share
    scale, offset = formats.scales(sides[FIRST // 32 % 2], FIRST // 64 % 2, CODEC)
    times = _twice(scale * fit)
    plus = _twice(tl.fma(scale, CODEC.middle, offset) * fit) if CODEC.offsets else 0
    pairs: Several = ()
    for i in tl.static_range(2):
        levels = _levels(chunks, i, FIRST, CODEC)
        pairs += (_words("fma.rn.f16x2 $0, $1, $2, $3;", levels, times, plus),)
    return pairs


@triton.jit
def _levels(chunks: Several, WORD: tl.constexpr, FIRST: tl.constexpr, CODEC: tl.constexpr) -> Tile:
    """As formats.levels, for one of those two words."""
    UP: tl.constexpr = CODEC.raised(FIRST)
    BASE: tl.constexpr = (25 - UP << 10) * 0x10001
    low = _split(chunks[FIRST // 16 % CODEC.low])[WORD]
    if CODEC.e2m1_codes:
        bits = _field(low, 4, FIRST, 12, 8, _field(low, 4, FIRST, 9, 7, 0))
        unit = _twice(tl.full(bits.shape, formats.E2M1_UNIT, tl.float32))
        return _words("mul.rn.f16x2 $0, $1, $2;", bits, unit, 0)
    else:
        bits = _field(low, CODEC.low, FIRST, UP, (1 << CODEC.low) - 1, 0 if CODEC.tabled else BASE)
        if CODEC.high:
            high = _split(chunks[CODEC.low + FIRST // 16 % CODEC.high])[WORD]
            bits = _field(high, CODEC.high, FIRST, UP + CODEC.low, (1 << CODEC.high) - 1, bits)
        if CODEC.tabled:
            bits = _words(formats.look_up_ptx(CODEC), bits, 0, 0)
        return _words("sub.rn.f16x2 $0, $1, $2;", bits, BASE | (CODEC.bias << UP) * 0x10001, 0)


@triton.jit
def _field(
    words: Tile,
    BITS: tl.constexpr,
    FIRST: tl.constexpr,
    UP: tl.constexpr,
    MASK: tl.constexpr,
    others: Tile,
) -> Tile:
    DOWN: tl.constexpr = BITS * (FIRST // (16 * BITS)) - UP
    words = words >> DOWN if DOWN >= 0 else words << -DOWN
    return _words("lop3.b32 $0, $1, $2, $3, 0xEA;", words, (MASK << UP) * 0x10001, others)


@triton.jit
def _words(CODE: tl.constexpr, a: Tile, b: Tile, c: Tile) -> Tile:
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _twice(x: Tile) -> Tile:
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $1;", "=r,f", [x], tl.int32, True, 1)


@triton.jit
def _split(x: Tile) -> tuple[Tile, Tile]:
    return x.to(tl.int32), (x >> 32).to(tl.int32)
