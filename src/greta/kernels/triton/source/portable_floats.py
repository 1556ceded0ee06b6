"""The portable sums of float weights, on the vector units."""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats
from greta.kernels.triton.source.arithmetic import CHAINS, RUN, flushed, merged, places
from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, repeated, wide
from greta.kernels.triton.source.formats import PANEL, STEP
from greta.kernels.triton.source.portable_rows import ROUND, SPAN

# `flushed` for two bfloat16 at a time, on Hopper. The constant is FLOOR in both halves.
_FLUSHED_PAIR = tl.constexpr("""{
    .reg .b32 pair, kept, floor;
    mov.b32 floor, 0x26802680;
    abs.bf16x2 pair, $2;
    set.geu.u32.bf16x2 kept, pair, floor;
    and.b32 pair, $2, kept;
    shl.b32 $0, pair, 16;
    and.b32 $1, pair, 0xffff0000;
}""")


@triton.jit
def _factors(runs: Tile, HOPPER: tl.constexpr) -> Tile:
    if HOPPER and runs.dtype.is_bf16():
        return tl.inline_asm_elementwise(_FLUSHED_PAIR, "=r,=r,r", [runs], tl.float32, True, 2)
    else:
        return flushed(runs)


@triton.jit
def _round(
    weight: Pointer,
    stride: Scalar,
    n: Tile,
    done: Scalar,
    CODEC: tl.constexpr,
    depth: Scalar,
    PTX: tl.constexpr,
) -> Tile:
    """Load one run of eight weights for each chain of each weight row in `n`."""
    if CODEC is None:
        runs = done // RUN + tl.arange(0, n.shape[0] * CHAINS) % CHAINS
        at = wide(repeated(n, CHAINS)) * stride + tl.minimum(runs, (depth - 1) // RUN) * RUN
        return tl.load(weight + tl.multiple_of(at, RUN)[:, None] + tl.arange(0, RUN)[None, :])
    else:
        step = tl.minimum(done, depth - 1) // STEP * CODEC.panel_words
        rows = repeated(n, STEP // 32)
        groups = tl.arange(0, rows.shape[0]) % (STEP // 32)
        values = formats.values(
            formats.panels(weight, rows, stride) + step, rows % PANEL, groups, CODEC, PTX
        )
        return tl.reshape(values, (n.shape[0] * CHAINS, RUN))


@triton.jit
def float_sums(
    staged: Several,
    source: Tile,
    weight: Pointer,
    stride: Scalar,
    n: Tile,
    depth: Scalar,
    CODEC: tl.constexpr,
    ROUNDS: tl.constexpr,
    THREADS: tl.constexpr,
    PTX: tl.constexpr,
    HOPPER: tl.constexpr,
) -> Tile:
    """Each set of 32 threads has its own columns, with one chain per thread. Every thread loads its
    own runs of all rows of x, so threads exchange nothing until the final reduction."""
    ROWS: tl.constexpr = source.shape[0]
    EACH: tl.constexpr = n.shape[0] * CHAINS // THREADS
    # x is shortened so that its product with a 16-bit weight is exact, so an FMA gives the same
    # bits.
    EXACT: tl.constexpr = CODEC is None and weight.dtype.element_ty.primitive_bitwidth == 16
    # Flat indices leave the compiler only one way to assign the loads to threads.
    at = wide(repeated(source, THREADS)) * (tl.cdiv(depth, SPAN) * SPAN)
    at += tl.arange(0, ROWS * THREADS) % CHAINS * 4
    x = staged[0] + tl.multiple_of(at, 4)[:, None] + tl.arange(0, 4)[None, :]
    chains = tl.zeros((ROWS, EACH, THREADS), tl.float32)
    for done in range(0, depth, ROUNDS * ROUND):
        loaded: Several = ()
        for turn in tl.static_range(ROUNDS):
            loaded += (_round(weight, stride, n, done + turn * ROUND, CODEC, depth, PTX),)
        for turn in tl.static_range(ROUNDS):
            values = places(_factors(loaded[turn], HOPPER))
            for half in tl.static_range(2):
                inputs = tl.load(x + (done + turn * ROUND + half * ROUND // 2))
                even, odd = tl.split(tl.reshape(inputs, (ROWS, 1, THREADS, 2, 2)))
                first, third = tl.split(even)
                second, fourth = tl.split(odd)
                four = first, second, third, fourth
                for i in tl.static_range(4):
                    value = tl.reshape(values[4 * half + i], (1, EACH, THREADS))
                    chains = tl.fma(four[i], value, chains) if EXACT else chains + four[i] * value
    sums = merged(tl.reshape(chains, (ROWS * n.shape[0], CHAINS)))
    return tl.reshape(sums, (ROWS, n.shape[0]))
