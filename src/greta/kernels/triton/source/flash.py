"""The steps of flash attention that do not depend on how a kernel gets its keys."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import (
    INFINITY,
    LOG2_E,
    Scalar,
    Several,
    Tile,
    excess,
    power_of_two,
    wide,
)

HIDDEN = tl.constexpr(-1e30)  # as in intents/attention.py


@triton.jit
def tile_of(index: Scalar, kv_heads: Scalar, rows: Scalar, ROWS: tl.constexpr) -> Several:
    """A tile's sequence, KV head and first row."""
    down = tl.cdiv(rows, ROWS)
    return wide(index // kv_heads // down), index % kv_heads, index // kv_heads % down * ROWS


@triton.jit
def seen_by(first: Scalar, last: Scalar, tokens: Scalar, keys: Scalar, window: Scalar) -> Several:
    """The key ranges of the tokens `first` to `last`: at least one of them sees each key in [start,
    stop), and all of them see [low, high)."""
    start, low, high, stop = 0, 0, keys, keys
    if window is not None:
        start = tl.maximum(keys - tokens + first - window + 1, 0)
        low = tl.maximum(keys - tokens + last - window + 1, 0)
        high = tl.maximum(keys - tokens + first + 1, 0)
        stop = tl.minimum(keys - tokens + last + 1, keys)
    return start, low, high, stop


@triton.jit
def rounded(slices: Several, scale: Tile, TYPE: tl.constexpr) -> tuple[Several, Tile]:
    """The query slices cast to TYPE, and each row's factor from a q.k sum to a base-2 score."""
    # With a positive scale, the largest score is that of the largest product.
    slices = [tl.where(scale[:, None] < 0, -each, each) for each in slices]
    scale = tl.maximum(tl.abs(scale) * LOG2_E, 1e-30)
    if tl.float16 == TYPE and slices[0].dtype != tl.float16:
        exponent = -20
        for i in tl.static_range(len(slices)):
            exponent = tl.maximum(excess(tl.max(tl.abs(slices[i].to(tl.float32)), 1)), exponent)
        slices = [each * power_of_two(-exponent)[:, None] for each in slices]
        scale *= power_of_two(exponent)
    return [each.to(TYPE) for each in slices], scale


@triton.jit
def hidden(scores: Tile, key: Tile, positions: Tile, stop: Scalar, window: Scalar) -> Tile:
    """The scores, with -inf for the keys that a row does not see."""
    if window is None:
        visible = key[None, :] < stop
    else:
        visible = (positions[:, None] - key[None, :]).to(tl.uint32) < window
    return tl.where(visible, scores, -INFINITY)


@triton.jit
def softmax(scores: Tile, factor: Tile, peak: Tile, total: Tile) -> Several:
    """One step of online softmax: the block's weights, the factor that rescales the earlier sums,
    and the new maximum and total."""
    higher = tl.maximum(peak, tl.max(scores, 1) * factor)
    base = tl.where(higher == -INFINITY, 0.0, higher)
    weights = tl.exp2(tl.fma(scores, factor[:, None], -base[:, None]))
    fade = tl.exp2(peak - base)
    return weights, fade, higher, total * fade + tl.sum(weights, 1)


@triton.jit
def factors(earlier: Tile, peak: Tile) -> Several:
    """The higher of two maxima, and the factors that rescale the sums under each to it."""
    higher = tl.maximum(earlier, peak)
    base = tl.where(higher == -INFINITY, 0.0, higher)
    return higher, tl.exp2(earlier - base), tl.exp2(peak - base)


@triton.jit
def joined_sum(earlier: Tile, old: Tile, sums: Tile, new: Tile) -> Tile:
    # Merging an empty split would turn -0 into +0, so always do that.
    return tl.fma(earlier, old, sums * new) + 0.0


@triton.jit
def join(joined: Several, peak: Tile, total: Tile, sums: Several) -> Several:
    """Merge the next split's maximum, total and sums into those of the earlier splits."""
    higher, old, new = factors(joined[0], peak)
    both: Several = ()
    for i in tl.static_range(len(sums)):
        both += (joined_sum(joined[2][i], old[:, None], sums[i], new[:, None]),)
    return higher, tl.fma(joined[1], old, total * new), both


@triton.jit
def finish(peak: Tile, total: Tile, ending: Several, place: Tile, head: Tile, there: Tile) -> Tile:
    """Return the softmax normaliser, and store any log-sum-exp. `ending` is (sinks, lse), of which
    either may be None."""
    sinks, lse = ending
    rescale = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        top = tl.maximum(tl.maximum(peak, sink), HIDDEN)
        rescale = tl.exp2(peak - top)
        peak, total = top, total * rescale + tl.exp2(sink - top)
    if lse is not None:
        tl.store(lse + place, (peak + tl.log2(total)) * (1 / LOG2_E), there)
    return tl.where(total == 0, 0.0, rescale / total)
