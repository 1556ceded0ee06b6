"""Norms, and the forms in which the portable products read their rows.

A staged row is padded with zeros to a multiple of SPAN values.

For float weights, a row is float32, rounded by `shorten`. Each 256 values are stored as the first
halves of their 32 runs and then the second halves, so that neighbouring threads read neighbouring
bytes.

For quantised weights each integer is `256 * high + low + 128`, in two signed bytes, which could not
reach 32,767 without the 128. A row is all its high digits and then all its low ones. In a group,
the two halves are interleaved every four digits, as they are in the words of 4-bit weights. A
row's `groups` are four float32 planes: each group's power of two, the sum of its integers, and the
sums of its two halves.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import arithmetic
from greta.kernels.triton.source.arithmetic import CHAINS, bits, extend, places, shorten, tidy
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    nan,
    power_of_two,
    tree_sum,
    wide,
)

ROUND = tl.constexpr(256)  # floats, which give each chain one run
SPAN = tl.constexpr(1024)  # quantised values, which give each chain one group
AT_ONCE = tl.constexpr(8)  # rounds of a norm whose loads are in flight together


@triton.jit
def _mean(x: Pointer, centre: Scalar, dim: Scalar, SQUARES: tl.constexpr) -> Scalar:
    """The mean of x - `centre` (or of x, if that is None), or of its squares."""
    chains = tl.zeros((CHAINS,), tl.float32)
    for done in range(0, dim, AT_ONCE * ROUND):
        # All threads share the loads. Then each chain's terms go to one thread, round by round.
        k = done + tl.arange(0, AT_ONCE * ROUND)
        values = tidy(tl.load(x + k, k < dim, 0.0))
        if centre is not None:
            values = tl.where(k < dim, tidy(values - centre), 0.0)
        terms = tl.reshape(values * values if SQUARES else values, (AT_ONCE, ROUND))
        rounds = places(tl.trans(terms))
        for turn in tl.static_range(AT_ONCE):
            chains = extend(chains, rounds[turn])
    return tree_sum(chains) * arithmetic.reciprocal(dim.to(tl.float32))


@triton.jit
def _inverse_rms(x: Pointer, centre: Scalar, dim: Scalar, eps: Scalar) -> Scalar:
    return arithmetic.inverse_root(_mean(x, centre, dim, True) + tidy(eps))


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
    centre = tidy(_mean(x, None, dim, False)) if CENTRE else None
    inverse_rms = _inverse_rms(x, centre, dim, eps)
    tl.debug_barrier()  # `out` may be x, and each warp reads all of it.
    for done in range(0, dim, BLOCK):
        k = done + tl.arange(0, BLOCK)
        y = tidy(tl.load(x + k, k < dim))
        y = tidy((tidy(y - centre) if CENTRE else y) * inverse_rms)
        if weight is not None:
            y *= tidy(tl.load(weight + k, k < dim))
        if bias is not None:
            y += tidy(tl.load(bias + k, k < dim))
        tl.store(out + row * dim + k, tidy(y), k < dim)


@triton.jit
def _store_digits(values: Tile, digits: Pointer, groups: Pointer, width: Scalar) -> None:
    values = tl.reshape(values, (CHAINS, 32))
    sizes = tl.where(values == 0, arithmetic.FLOOR, values)
    peak = tl.max(bits(sizes) & 0x7FFFFFFF, 1)
    exponent = (peak >> 23) - 127 - 14
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    nearest = bits(values * power_of_two(-exponent)[:, None] + 12582912.0) - 0x4B400000
    integers = tl.minimum(tl.maximum(nearest, -32767), 32767)
    flat = tl.reshape(tl.permute(tl.reshape(integers, (CHAINS, 2, 4, 4)), (0, 2, 1, 3)), (SPAN,))
    tl.store(digits + tl.arange(0, SPAN), (flat >> 8).to(tl.int8))
    tl.store(digits + width + tl.arange(0, SPAN), ((flat & 255) - 128).to(tl.int8))

    first, second = tl.split(tl.sum(tl.reshape(integers, (CHAINS, 2, 16)), 2).to(tl.float32))
    unit = tl.where(exponent < 128 - 14, power_of_two(exponent), nan())
    planes = unit, first + second, first, second
    for plane in tl.static_range(4):
        tl.store(groups + plane * (width // 32) + tl.arange(0, CHAINS), planes[plane])


@triton.jit
def stage(
    x: Pointer,
    stride: Scalar,
    rms: Several,
    out: Pointer,
    groups: Pointer,
    depth: Scalar,
    WEIGHTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes SPAN values of a row. `rms` is a norm's weight and its epsilon.

    WEIGHTS names the weights' float format. For quantised weights there are `groups` instead.
    """
    begin(OVERLAP)
    spans = tl.cdiv(depth, SPAN)
    row, first, width = (
        wide(tl.program_id(0) // spans),
        tl.program_id(0) % spans * SPAN,
        spans * SPAN,
    )
    x += row * stride
    k = first + tl.arange(0, SPAN)
    values = tidy(tl.load(x + k, k < depth, 0.0))
    if rms is not None:
        gains = tidy(tl.load(rms[0] + k, k < depth, 0.0))
        values = tidy(tidy(values * _inverse_rms(x, None, depth, rms[1])) * gains)
    if groups is None:
        halves = tl.reshape(shorten(values, _float_type(WEIGHTS)), (SPAN // ROUND, CHAINS, 2, 4))
        tl.store(out + row * width + k, tl.reshape(tl.permute(halves, (0, 2, 1, 3)), (SPAN,)))
    else:
        groups += row * (width // 8) + first // 32
        _store_digits(values, out + 2 * row * width + first, groups, width)


@triton.constexpr_function
def _float_type(name: str) -> tl.dtype:
    return {"bf16": tl.bfloat16, "f16": tl.float16, "f32": tl.float32}[name]
