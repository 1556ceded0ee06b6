"""Reading, ranking and weighing a row of logits.

A `row` is the tuple (logits, vocabulary, PORTABLE). In portable mode, weights are integers.
PORTABLE is True or None, as only None stays a constant inside a tuple.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import arithmetic
from greta.kernels.triton.source.common import (
    INFINITY,
    Scalar,
    Several,
    Tile,
)

LOWEST_RANK = tl.constexpr(-(2**31))


@triton.jit
def read(row: Several, done: Scalar, BLOCK: tl.constexpr) -> tuple[Tile, Tile]:
    """A block's tokens and their logits, which are -inf past the vocabulary."""
    tokens = done + tl.arange(0, BLOCK)
    return tokens, seen(row, tl.load(row[0] + tokens, tokens < row[1], -INFINITY))


@triton.jit
def seen(row: Several, x: Tile) -> Tile:
    if row[2] is not None:
        x = arithmetic.tidy_logits(x)
    return x


@triton.jit
def rank_of(x: Tile) -> Tile:
    """Map floats to integers (ranks) in the same order. +0 and -0 have the same rank."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def of_rank(rank: Scalar) -> Scalar:
    return tl.where(rank < 0, -rank | LOWEST_RANK, rank).to(tl.float32, bitcast=True)


@triton.jit
def kept(x: Tile, rules: Several, least: Scalar, portable: Scalar) -> Tile:
    """The weight of each logit of rank `least` or higher, or 1 for each if `rules` is None. `rules`
    is (the largest logit, the inverse temperature, min_p)."""
    if rules is None:
        return tl.where(rank_of(x) >= least, 1.0, 0.0)
    elif portable is not None:
        weights = arithmetic.mass_of(x, rules[0], rules[1])
        return tl.where((rank_of(x) >= least) & (weights >= arithmetic.whole(rules[2])), weights, 0)
    else:
        peak, inverse_temperature, lightest = rules
        weights = tl.where(x == peak, 1.0, tl.exp((x - peak) * inverse_temperature))
        return tl.where((rank_of(x) >= least) & (weights >= lightest), weights, 0.0)


@triton.jit
def zeros(row: Several, rules: Several, COUNT: tl.constexpr) -> Tile:
    """Zeros of the type that `kept` returns."""
    return tl.zeros((COUNT,), tl.int64 if row[2] is not None and rules is not None else tl.float32)


@triton.jit
def part_of(weight: Scalar, fraction: Scalar, portable: Scalar) -> Scalar:
    return fraction * weight if portable is None else arithmetic.part_of(weight, fraction)
