"""The functions of intents/portable/arithmetic.py. All kernels are compiled without FMA
contraction."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import (
    INFINITY,
    LOG2_E,
    Several,
    Tile,
    nan,
    power_of_two,
    tree_sum,
)

RUN = tl.constexpr(8)
CHAINS = tl.constexpr(32)
FLOOR = tl.constexpr(2.0**-50)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def bits(x: Tile) -> Tile:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(x: Tile) -> Tile:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def flushed(x: Tile) -> Tile:
    """A cheaper `tidy` that only flushes to zero. It suffices for a factor of a sum that is tidied
    at the end. A nonzero float16 is never under FLOOR."""
    value = x.to(tl.float32)
    return value if x.dtype.is_fp16() else tl.where(tl.abs(value) < FLOOR, 0.0, value)


@triton.jit
def tidy(x: Tile) -> Tile:
    x = flushed(x.to(tl.float32))
    return tl.where(tl.abs(x) < INFINITY, x, nan())


@triton.jit
def shorten(x: Tile, OTHER: tl.constexpr) -> Tile:
    UNIT: tl.constexpr = 1 if OTHER.is_fp32() else 2 << OTHER.fp_mantissa_width
    return from_bits(bits(tidy(x)) + UNIT // 2 & -UNIT)


@triton.jit
def exp2(x: Tile) -> Tile:
    inside = tl.where(x < -50, 0.0, x)
    n = tl.where(inside <= 0, 0.5 - inside, 0.0).to(tl.int32)  # NaN must not be cast.
    f = inside + n.to(tl.float32)
    high = ((f * 1.54035304e-4 + 1.33335581e-3) * f + 9.61812911e-3) * f + 5.55041087e-2
    series = ((high * f + 0.240226507) * f + 0.693147181) * f + 1
    return tl.where(x < -50, 0.0, series * power_of_two(-n))


@triton.jit
def reciprocal(x: Tile) -> Tile:
    y = from_bits(0x7EF311C7 - bits(x))
    for _ in tl.static_range(3):
        y = y * (2 - x * y)
    return y


@triton.jit
def inverse_root(x: Tile) -> Tile:
    y = from_bits(0x5F375A86 - (bits(x) >> 1))
    for _ in tl.static_range(3):
        y = y * (1.5 - 0.5 * x * y * y)
    return y


@triton.jit
def log(x: Tile) -> Tile:
    exponent = bits(x) - 0x3F3504F3 >> 23
    mantissa = from_bits(bits(x) - (exponent << 23))
    z = (mantissa - 1) * reciprocal(mantissa + 1)
    s = z * z
    series = (((s * 0.222222222 + 0.285714286) * s + 0.4) * s + 0.666666667) * s + 2
    return exponent.to(tl.float32) * 0.693147181 + z * series


@triton.jit
def decay(x: Tile) -> Tile:
    return exp2(-tl.abs(x))


@triton.jit
def sigmoid(x: Tile) -> Tile:
    """The sigmoid of expressions/functions.py."""
    t = x * LOG2_E
    large = reciprocal(1 + decay(t))
    return tl.where(t < 0, decay(t) * large, large)


@triton.jit
def places(runs: Tile) -> Several:
    """Split runs of eight consecutive terms into eight tensors: tensor i has term i of each run."""
    even, odd = tl.split(tl.reshape(runs, (runs.numel // RUN, 2, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    a, e = tl.split(first)
    b, f = tl.split(second)
    c, g = tl.split(third)
    d, h = tl.split(fourth)
    return a, b, c, d, e, f, g, h


@triton.jit
def extend(chains: Tile, runs: Tile) -> Tile:
    """Add one run of terms to each chain (a serial partial sum), in order."""
    terms = places(runs)
    for place in tl.static_range(RUN):
        chains += tl.reshape(terms[place], chains.shape)
    return chains


@triton.jit
def merged(chains: Tile) -> Tile:
    """From [sums, chains] to [sums]: a pairwise tree sum.

    `tl.split` gathers a sum's chains in one thread. `tree_sums` would replicate the sum in every
    thread that held a chain.
    """
    for _ in tl.static_range(5):
        if chains.shape[1] > 1:
            even, odd = tl.split(tl.reshape(chains, (chains.shape[0], chains.shape[1] // 2, 2)))
            chains = even + odd
    return tl.reshape(chains, (chains.shape[0],))


@triton.jit
def total(terms: Tile) -> Tile:
    """The portable sum of a vector. Chains that get no run would add only zeros, and are left
    out."""
    ROUNDS: tl.constexpr = (terms.numel + CHAINS * RUN - 1) // (CHAINS * RUN)
    rounds = bits(tl.reshape(terms, (ROUNDS, terms.numel // ROUNDS)))
    chains = tl.zeros((terms.numel // ROUNDS // RUN,), tl.float32)
    for turn in tl.static_range(ROUNDS):
        runs = tl.sum(tl.where(tl.arange(0, ROUNDS)[:, None] == turn, rounds, 0), 0)
        chains = extend(chains, from_bits(runs))
    return tree_sum(chains)


@triton.jit
def tidy_logits(x: Tile) -> Tile:
    return tl.where(x == -INFINITY, x, tidy(x))


@triton.jit
def whole(weight: Tile) -> Tile:
    """A token's weight in fixed point, in which the likeliest token's is 2^38."""
    return (tl.where(weight > 0, weight, 0.0) * 274877906944.0).to(tl.int64)


@triton.jit
def mass_of(x: Tile, peak: Tile, inverse_temperature: Tile) -> Tile:
    weight = tl.where(x > -INFINITY, exp2(tl.maximum(x - peak, LOWEST) * inverse_temperature), 0.0)
    return whole(weight)


@triton.jit
def part_of(mass: Tile, fraction: Tile) -> Tile:
    by = (tl.maximum(fraction, 0.0) * 16777216.0).to(tl.int32)
    return (mass >> 24) * by + ((mass & 0xFFFFFF) * by >> 24)


@triton.jit
def log_of_mass(mass: Tile) -> Tile:
    high, low = (mass >> 39).to(tl.int32), (mass >> 15 & 0xFFFFFF).to(tl.int32)
    return log(high.to(tl.float32) * 2 + low.to(tl.float32) * (1 / 8388608))
