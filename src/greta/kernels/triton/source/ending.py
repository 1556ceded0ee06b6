"""From a product's sums to its result."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Scalar, Several, Tile, activate, wide


@triton.jit
def fetch(
    ending: Several, m: Tile, source: Tile, n: Tile, inside: Tile, columns: Scalar
) -> Several:
    """What `end` needs for row `m` of the result, which comes from row `source` of x.

    A short kernel asks before its loop.
    """
    _, _, residual, residual_stride, factors, _, scale, bias = ending
    factor, times, plus, rest = 1.0, 1.0, 0.0, 0.0
    if factors is not None:
        factor = tl.load(factors + source, inside)
    if scale is not None:
        times = tl.load(scale + n, n < columns)
    if bias is not None:
        plus = tl.load(bias + n, n < columns)
    if residual is not None:
        rest = tl.load(residual + wide(m) * residual_stride + n, inside & (n < columns))
    return factor, times, plus, rest


@triton.jit
def end(
    sums: Tile,
    ups: Tile,
    ending: Several,
    fetched: Several,
    m: Tile,
    n: Tile,
    inside: Tile,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    out, out_stride, residual, _, _, alpha, _, bias = ending
    factor, times, plus, rest = fetched
    sums *= factor
    if alpha is not None:
        sums *= alpha
    sums *= times
    if bias is not None:
        sums += plus
    sums = activate(sums, ACTIVATION)
    if GATED:
        sums *= ups * factor
    if residual is not None:
        sums += rest.to(tl.float32)
    tl.store(out + wide(m) * out_stride + n, sums, inside)
