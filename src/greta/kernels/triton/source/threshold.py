"""The search for the least logit that top-k or top-p keeps."""

import triton
import triton.language as tl

from greta.kernels.triton.source import arithmetic
from greta.kernels.triton.source.common import (
    INFINITY,
    Scalar,
    Several,
    wide,
)
from greta.kernels.triton.source.logit_rows import (
    LOWEST_RANK,
    kept,
    of_rank,
    part_of,
    rank_of,
    read,
    zeros,
)


@triton.jit
def threshold(
    row: Several,
    rules: Several,
    peak: Scalar,
    least: Scalar,
    wanted: Scalar,
    shortlist: Several,
    BLOCK: tl.constexpr,
) -> Scalar:
    """The highest rank, from `least` up, that at least `wanted` logits reach. With `rules`,
    `wanted` is instead those logits' share of the weight from `least` up.

    Each pass tries eight ranks between `low` and `high`, and tightens those bounds to the logits
    between them. One trial bisects the ranks, so there are at most 33 passes. The other seven
    divide the logit values evenly, over the range in which weights are not negligible. Once the
    logits between the bounds fit in `shortlist` (a pointer and a size), the passes read only those.
    """
    low, high = tl.maximum(least, LOWEST_RANK + 1) - 1, rank_of(peak)
    reach = 24.0 if rules is None else 24 * arithmetic.reciprocal(rules[1])
    logits, count, passes = row[0], tl.cast(row[1], tl.int32), 0
    missing = tl.sum(zeros(row, rules, 1), 0)  # the weight that those logits must give
    while low < high:
        most = of_rank(high)
        span = tl.minimum(most - of_rank(tl.maximum(low, rank_of(most - reach))), reach)
        trials: Several = (tl.where(passes == 0, low, ((wide(low) + high) >> 1).to(tl.int32)),)
        for part in tl.static_range(1, 8):
            trials += (rank_of(most - span * (part / 8)),)
        trials = [tl.minimum(tl.maximum(trial, low + 1), high) for trial in trials]
        sums, low, high = _survey((logits, count, row[2]), rules, trials, low, high, BLOCK)
        if passes == 0:
            missing = wanted if rules is None else part_of(sums[0], wanted, row[2])
        top = high
        for i in tl.static_range(len(trials)):
            low = tl.where(sums[i] >= missing, tl.maximum(low, tl.minimum(trials[i], top)), low)
            high = tl.where(sums[i] >= missing, high, tl.minimum(high, trials[i] - 1))
        passes += 1
        if passes > 1 and count > shortlist[1] and low < high:
            listed, above = _list(row, rules, low, high, shortlist, BLOCK)
            if listed <= shortlist[1]:
                logits, count, missing = shortlist[0], listed, missing - above
    return low


@triton.jit
def _list(
    row: Several, rules: Several, low: Scalar, high: Scalar, shortlist: Several, BLOCK: tl.constexpr
) -> Several:
    """Copy the logits within [low, high] to `shortlist`, as far as they fit. Returns the list's
    length, and the total weight of the logits above them.

    Each thread fills a column of its own, and pads it with -inf to the length of the longest.
    """
    ABREAST: tl.constexpr = min(BLOCK // 8, 1024)
    start, size = shortlist
    at, above = tl.arange(0, ABREAST), zeros(row, rules, ABREAST)
    for done in range(0, row[1], 8 * ABREAST):
        # The compiler moves no load ahead of a store.
        parts: Several = ()
        for part in tl.static_range(8):
            parts += (read(row, done + part * ABREAST, ABREAST)[1],)
        for part in tl.static_range(8):
            within = (rank_of(parts[part]) >= low) & (rank_of(parts[part]) <= high)
            tl.store(start + at, parts[part], within & (at < size))
            at += tl.where(within, ABREAST, 0)
            above += kept(parts[part], rules, high + 1, row[2])
    length = tl.max(at, 0) // ABREAST * ABREAST
    for done in range(0, tl.minimum(length, size), ABREAST):
        tl.store(start + done + at, -INFINITY, done + at < tl.minimum(length, size))
    tl.debug_barrier()  # Another thread may read what this one stored.
    return length, tl.sum(above, 0)


@triton.jit
def _survey(
    row: Several, rules: Several, trials: Several, low: Scalar, high: Scalar, BLOCK: tl.constexpr
) -> Several:
    """The total weight at or above each trial, and the lowest and highest ranks that occur within
    [low, high]."""
    ABREAST: tl.constexpr = min(BLOCK // 8, 1024)
    sums = [zeros(row, rules, ABREAST) for _ in trials]
    # As unsigned distances from `low` and `high`, ranks outside the range wrap to large values.
    over = tl.full((ABREAST,), high - low, tl.int32).to(tl.uint32)
    under = over
    for done in range(0, row[1], 8 * ABREAST):
        for part in tl.static_range(8):
            x = read(row, done + part * ABREAST, ABREAST)[1]
            rank, weights = rank_of(x), kept(x, rules, LOWEST_RANK, row[2])
            further: Several = ()
            for i in tl.static_range(len(trials)):
                further += (tl.where(rank >= trials[i], sums[i] + weights, sums[i]),)
            sums = further
            over = tl.minimum(over, (rank - low).to(tl.uint32))
            under = tl.minimum(under, (high - rank).to(tl.uint32))
    low, high = low + tl.min(over, 0).to(tl.int32), high - tl.min(under, 0).to(tl.int32)
    return [tl.sum(each, 0) for each in sums], low, high
