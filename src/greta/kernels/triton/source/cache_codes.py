"""The pools of a q8_0 cache, as intents/cache_codes.py describes them."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Pointer, Tile

GROUP = tl.constexpr(32)
LARGEST = tl.constexpr(127.0)
ROUND = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in the low bits.


@triton.jit
def dequantised(
    codes: Tile, scales: Pointer, at: Tile, wanted: Tile, DIM: tl.constexpr, FIRST: tl.constexpr
) -> Tile:
    """The codes as float16 values. They are columns FIRST onwards of the rows at offsets `at`."""
    GROUPS: tl.constexpr = codes.shape[1] // GROUP
    group = FIRST // GROUP + tl.arange(0, GROUPS)[None, :]
    scale = tl.load(scales + (at // GROUP + group), wanted & (group < DIM // GROUP), 0.0)
    levels = tl.reshape(codes.to(tl.float16), (codes.shape[0], GROUPS, GROUP))
    return tl.reshape(levels * scale[:, :, None], codes.shape)


@triton.jit
def quantised(x: Tile, scales: Pointer, at: Tile, wanted: Tile, DIM: tl.constexpr) -> Tile:
    """Quantise the rows that belong at offsets `at`: store their scales and return their codes."""
    GROUPS: tl.constexpr = x.shape[1] // GROUP
    groups = tl.reshape(x, (x.shape[0], GROUPS, GROUP))
    peak = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2)  # As bits, NaN is largest.
    scale = (peak.to(tl.float32, bitcast=True) / LARGEST).to(tl.float16)
    group = tl.arange(0, GROUPS)[None, :]
    tl.store(scales + (at // GROUP + group), scale, wanted & (group < DIM // GROUP))
    step = scale.to(tl.float32)[:, :, None]
    levels = tl.where(step > 0, tl.minimum(tl.maximum(groups / step, -LARGEST), LARGEST), 0.0)
    return tl.reshape((levels + ROUND).to(tl.int32, bitcast=True).to(tl.int8), x.shape)
