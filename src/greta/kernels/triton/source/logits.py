"""Steering, drawing and scoring tokens, as their intents define them.

A thread block takes a row. These kernels are compiled without alignment hints, so that the order of
tl.sum is fixed.

A `row` is the tuple (logits, vocabulary, PORTABLE). In portable mode, weights are integers.
PORTABLE is True or None, as only None stays a constant inside a tuple.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import arithmetic
from greta.kernels.triton.source.common import (
    INFINITY,
    LOG2_E,
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    nan,
    wide,
)

NO_TOKEN = tl.constexpr(2**31 - 1)
LOWEST_RANK = tl.constexpr(-(2**31))


@triton.jit
def _read(row: Several, done: Scalar, BLOCK: tl.constexpr) -> tuple[Tile, Tile]:
    """A block's tokens and their logits, which are -inf past the vocabulary."""
    tokens = done + tl.arange(0, BLOCK)
    return tokens, _seen(row, tl.load(row[0] + tokens, tokens < row[1], -INFINITY))


@triton.jit
def _seen(row: Several, x: Tile) -> Tile:
    if row[2] is not None:
        x = arithmetic.tidy_logits(x)
    return x


@triton.jit
def _rank(x: Tile) -> Tile:
    """Map floats to integers (ranks) in the same order. +0 and -0 have the same rank."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _of_rank(rank: Scalar) -> Scalar:
    return tl.where(rank < 0, -rank | LOWEST_RANK, rank).to(tl.float32, bitcast=True)


@triton.jit
def _best(
    row: Several, ceiling: Scalar, after: Scalar, BLOCK: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """The next (logit, token) after (`ceiling`, `after`), by descending logit and then ascending
    token id."""
    peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
    firsts = tl.full((BLOCK,), NO_TOKEN, tl.int32)
    for done in range(0, row[1], BLOCK):
        tokens, x = _read(row, done, BLOCK)
        x = tl.where(x == x, x, INFINITY)
        better = (x > peaks) & ((x < ceiling) | ((x == ceiling) & (tokens > after)))
        peaks, firsts = tl.where(better, x, peaks), tl.where(better, tokens, firsts)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, firsts, NO_TOKEN), 0)


@triton.jit
def _log_total(row: Several, peak: Scalar, BLOCK: tl.constexpr) -> Scalar:
    if row[2] is not None:
        mass = _above(row, (peak, LOG2_E, 0.0), LOWEST_RANK, BLOCK)
        return tl.where(tl.abs(peak) < INFINITY, arithmetic.log_of_mass(mass), nan())
    else:
        sums = tl.zeros((BLOCK,), tl.float32)
        for done in range(0, row[1], BLOCK):
            sums += tl.exp(_read(row, done, BLOCK)[1] - peak)
        return tl.log(tl.sum(sums, 0))


@triton.jit
def _kept(x: Tile, rules: Several, least: Scalar, portable: Scalar) -> Tile:
    """The weight of each logit of rank `least` or higher, or 1 for each if `rules` is None. `rules`
    is (the largest logit, the inverse temperature, min_p)."""
    if rules is None:
        return tl.where(_rank(x) >= least, 1.0, 0.0)
    elif portable is not None:
        weights = arithmetic.mass_of(x, rules[0], rules[1])
        return tl.where((_rank(x) >= least) & (weights >= arithmetic.whole(rules[2])), weights, 0)
    else:
        peak, coldness, lightest = rules
        weights = tl.where(x == peak, 1.0, tl.exp((x - peak) * coldness))
        return tl.where((_rank(x) >= least) & (weights >= lightest), weights, 0.0)


@triton.jit
def _zeros(row: Several, rules: Several, COUNT: tl.constexpr) -> Tile:
    """Zeros of the type that `_kept` returns."""
    return tl.zeros((COUNT,), tl.int64 if row[2] is not None and rules is not None else tl.float32)


@triton.jit
def _above(row: Several, rules: Several, least: Scalar, BLOCK: tl.constexpr) -> Scalar:
    sums = _zeros(row, rules, BLOCK)
    for done in range(0, row[1], BLOCK):
        sums += _kept(_read(row, done, BLOCK)[1], rules, least, row[2])
    return tl.sum(sums, 0)


@triton.jit
def _threshold(
    row: Several, rules: Several, peak: Scalar, wanted: Scalar, BLOCK: tl.constexpr
) -> Scalar:
    """The highest rank such that the logits of at least that rank have a total weight of `wanted`
    or more.

    Each pass tries eight ranks between `low` and `high`, and tightens those bounds to the logits
    between them. One trial bisects the ranks, so there are at most 32 passes. The other seven
    divide the logit values evenly, over the range in which weights are not negligible.
    """
    low, high = tl.full((), LOWEST_RANK, tl.int32), _rank(peak)
    reach = 24.0 if rules is None else 24 * arithmetic.reciprocal(rules[1])
    while low < high:
        most = _of_rank(high)
        span = tl.minimum(most - _of_rank(tl.maximum(low, _rank(most - reach))), reach)
        trials: Several = (((wide(low) + high) >> 1).to(tl.int32),)
        for part in tl.static_range(1, 8):
            trials += (_rank(most - span * (part / 8)),)
        trials = [tl.minimum(tl.maximum(trial, low + 1), high) for trial in trials]
        sums, low, high = _survey(row, rules, trials, low, high, BLOCK)
        top = high
        for i in tl.static_range(len(trials)):
            low = tl.where(sums[i] >= wanted, tl.maximum(low, tl.minimum(trials[i], top)), low)
            high = tl.where(sums[i] >= wanted, high, tl.minimum(high, trials[i] - 1))
    return low


@triton.jit
def _survey(
    row: Several, rules: Several, trials: Several, low: Scalar, high: Scalar, BLOCK: tl.constexpr
) -> Several:
    """The total weight at or above each trial, and the lowest and highest ranks that occur within
    [low, high]."""
    ABREAST: tl.constexpr = min(BLOCK // 8, 1024)
    sums = [_zeros(row, rules, ABREAST) for _ in trials]
    # As unsigned distances from `low` and `high`, ranks outside the range wrap to large values.
    over = tl.full((ABREAST,), high - low, tl.int32).to(tl.uint32)
    under = over
    for done in range(0, row[1], 8 * ABREAST):
        for part in tl.static_range(8):
            x = _read(row, done + part * ABREAST, ABREAST)[1]
            rank, weights = _rank(x), _kept(x, rules, LOWEST_RANK, row[2])
            further: Several = ()
            for i in tl.static_range(len(trials)):
                further += (tl.where(rank >= trials[i], sums[i] + weights, sums[i]),)
            sums = further
            over = tl.minimum(over, (rank - low).to(tl.uint32))
            under = tl.minimum(under, (high - rank).to(tl.uint32))
    low, high = low + tl.min(over, 0).to(tl.int32), high - tl.min(under, 0).to(tl.int32)
    return [tl.sum(each, 0) for each in sums], low, high


@triton.jit
def _draw(
    row: Several, rules: Several, least: Scalar, uniform: Scalar, BLOCK: tl.constexpr
) -> Scalar:
    """Draw a token. Any remainder from rounding goes to the last token with any weight."""
    left = _above(row, rules, least, BLOCK)
    left = arithmetic.part_of(left, uniform) if row[2] is not None else left * uniform
    chosen, within = 0, tl.zeros((), left.dtype)
    for done in range(0, row[1], BLOCK):
        share = tl.sum(_kept(_read(row, done, BLOCK)[1], rules, least, row[2]), 0)
        reached = (share > 0) & (left >= 0)
        chosen, within = tl.where(reached, done, chosen), tl.where(reached, left, within)
        left -= share
    tokens, x = _read(row, chosen, BLOCK)
    weights = _kept(x, rules, least, row[2])
    beyond = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > within), tokens, NO_TOKEN), 0)
    return tl.minimum(beyond, tl.max(tl.where(weights > 0, tokens, -1), 0))


@triton.jit
def sample(
    logits: Pointer,
    stride: Scalar,
    out: Pointer,
    logprobs: Pointer,
    settings: Several,
    vocabulary: Scalar,
    BLOCK: tl.constexpr,
    PORTABLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    r = wide(tl.program_id(0))
    row = (logits + r * stride, vocabulary, PORTABLE)
    temperature, top_k, top_p, min_p, seed, choice, position = [tl.load(x + r) for x in settings]
    if PORTABLE:
        temperature = arithmetic.tidy(temperature)

    peak, token = _best(row, INFINITY, -1, BLOCK)
    if tl.abs(peak) == INFINITY:
        token = -1
    elif temperature > 0:
        if PORTABLE:
            coldness = arithmetic.tidy(arithmetic.reciprocal(temperature) * LOG2_E)
        else:
            coldness = 1 / temperature
        least = tl.full((), LOWEST_RANK, tl.int32)
        if top_k > 0 and top_k < vocabulary:
            least = _threshold(row, None, peak, top_k.to(tl.float32), BLOCK)
        if top_p < 1:
            mass = _above(row, (peak, coldness, 0.0), least, BLOCK)
            wanted = arithmetic.part_of(mass, top_p) if PORTABLE else top_p * mass
            least = tl.maximum(least, _threshold(row, (peak, coldness, 0.0), peak, wanted, BLOCK))
        zero = tl.zeros((), tl.uint32)
        bits = tl.philox(seed, position.to(tl.uint32), choice.to(tl.uint32), zero, zero)[0]
        uniform = (bits >> 8).to(tl.float32)
        uniform = uniform * 2.0**-24 if PORTABLE else uniform / 16777216.0
        token = _draw(row, (peak, coldness, tl.minimum(min_p, 1.0)), least, uniform, BLOCK)

    tl.store(out + r, token)
    if logprobs is not None:
        logit = _seen(row, tl.load(row[0] + token, token >= 0, nan()))
        tl.store(logprobs + r, logit - peak - _log_total(row, peak, BLOCK))


@triton.jit
def score(
    logits: Pointer,
    stride: Scalar,
    tokens: Pointer,
    counts: Pointer,
    best: Pointer,
    out: Pointer,
    vocabulary: Scalar,
    alternatives: Scalar,
    BLOCK: tl.constexpr,
    PORTABLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    r = wide(tl.program_id(0))
    row = (logits + r * stride, vocabulary, PORTABLE)
    token, count = tl.load(tokens + r), tl.load(counts + r)
    best += r * alternatives
    out += r * (1 + alternatives)

    peak, first, log_total = nan(), -1, nan()
    if count >= 0:
        peak, first = _best(row, INFINITY, -1, BLOCK)
        log_total = _log_total(row, peak, BLOCK)
    known = (token >= 0) & (token < vocabulary)
    tl.store(out, _seen(row, tl.load(row[0] + token, known, nan())) - peak - log_total)

    logit = peak
    for place in range(alternatives):
        if place > 0 and place < count:
            logit, first = _best(row, logit, first, BLOCK)
        logprob = logit - peak - log_total
        possible = (place < count) & (logprob > -INFINITY)
        tl.store(best + place, tl.where(possible, first, -1))
        tl.store(out + 1 + place, tl.where(possible, logprob, nan()))


@triton.jit
def steer(
    logits: Pointer,
    stride: Scalar,
    slots: Pointer,
    tables: Several,
    out: Pointer,
    entries: Scalar,
    vocabulary: Scalar,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes BLOCK logits."""
    begin(OVERLAP)
    across = tl.cdiv(vocabulary, BLOCK)
    r = wide(tl.program_id(0) // across)
    tokens, x = _read(
        (logits + r * stride, vocabulary, None), tl.program_id(0) % across * BLOCK, BLOCK
    )
    inside = tokens < vocabulary
    slot = wide(tl.load(slots + r))
    if slot >= 0 and slot < entries:
        seen, factors, bias, allowed = tables
        word = slot * tl.cdiv(vocabulary, 32) + tokens // 32
        factor = tl.where(x > 0, tl.load(factors + 2 * slot), tl.load(factors + 2 * slot + 1))
        x = tl.where(tl.load(seen + word, inside) >> tokens % 32 & 1 != 0, x * factor, x)
        x += tl.load(bias + slot * vocabulary + tokens, inside)
        x = tl.where(tl.load(allowed + word, inside) >> tokens % 32 & 1 != 0, x, -INFINITY)
    tl.store(out + r * vocabulary + tokens, x, inside)
