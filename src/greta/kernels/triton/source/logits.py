"""Steering, drawing and scoring tokens, as their intents define them.

A thread block takes a row. These kernels are compiled without alignment hints, so that the order of
tl.sum is fixed.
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
    begin,
    nan,
    wide,
)
from greta.kernels.triton.source.logit_rows import (
    LOWEST_RANK,
    kept,
    part_of,
    read,
    seen,
    zeros,
)
from greta.kernels.triton.source.threshold import threshold

NO_TOKEN = tl.constexpr(2**31 - 1)


@triton.jit
def _best(
    row: Several, ceiling: Scalar, after: Scalar, BLOCK: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """The next (logit, token) after (`ceiling`, `after`), by descending logit and then ascending
    token id."""
    peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
    firsts = tl.full((BLOCK,), NO_TOKEN, tl.int32)
    for done in range(0, row[1], BLOCK):
        tokens, x = read(row, done, BLOCK)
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
            sums += tl.exp(read(row, done, BLOCK)[1] - peak)
        return tl.log(tl.sum(sums, 0))


@triton.jit
def _above(row: Several, rules: Several, least: Scalar, BLOCK: tl.constexpr) -> Scalar:
    sums = zeros(row, rules, BLOCK)
    for done in range(0, row[1], BLOCK):
        sums += kept(read(row, done, BLOCK)[1], rules, least, row[2])
    return tl.sum(sums, 0)


@triton.jit
def _draw(
    row: Several,
    rules: Several,
    least: Scalar,
    uniform: Scalar,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> Scalar:
    """Draw a token. Any remainder from rounding goes to the last token with any weight."""
    firsts, totals = tl.arange(0, BLOCKS) * BLOCK, zeros(row, rules, BLOCKS)
    for done in range(0, row[1], BLOCK):
        total = tl.sum(kept(read(row, done, BLOCK)[1], rules, least, row[2]), 0)
        totals = tl.where(firsts == done, total, totals)
    left = part_of(tl.sum(totals, 0), uniform, row[2]) - (tl.cumsum(totals, 0) - totals)
    chosen = tl.max(tl.where((totals > 0) & (left >= 0), firsts, 0), 0)
    within = tl.sum(tl.where(firsts == chosen, left, 0), 0)
    tokens, x = read(row, chosen, BLOCK)
    weights = kept(x, rules, least, row[2])
    beyond = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > within), tokens, NO_TOKEN), 0)
    return tl.minimum(beyond, tl.max(tl.where(weights > 0, tokens, -1), 0))


@triton.jit
def sample(
    logits: Pointer,
    stride: Scalar,
    out: Pointer,
    logprobs: Pointer,
    settings: Several,
    shortlists: Pointer,
    vocabulary: Scalar,
    SHORTLIST: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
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
            inverse_temperature = arithmetic.tidy(arithmetic.reciprocal(temperature) * LOG2_E)
        else:
            inverse_temperature = 1 / temperature
        least = tl.full((), LOWEST_RANK, tl.int32)
        shortlist = shortlists + r * SHORTLIST, SHORTLIST
        if top_k > 0 and top_k < vocabulary:
            least = threshold(row, None, peak, least, top_k.to(tl.float32), shortlist, BLOCK)
        if top_p < 1:
            least = threshold(
                row, (peak, inverse_temperature, 0.0), peak, least, top_p, shortlist, BLOCK
            )
        zero = tl.zeros((), tl.uint32)
        bits = tl.philox(seed, position.to(tl.uint32), choice.to(tl.uint32), zero, zero)[0]
        uniform = (bits >> 8).to(tl.float32)
        uniform = uniform * 2.0**-24 if PORTABLE else uniform / 16777216.0
        rules = peak, inverse_temperature, tl.minimum(min_p, 1.0)
        token = _draw(row, rules, least, uniform, BLOCK, BLOCKS)

    tl.store(out + r, token)
    if logprobs is not None:
        logit = seen(row, tl.load(row[0] + token, token >= 0, nan()))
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
    tl.store(out, seen(row, tl.load(row[0] + token, known, nan())) - peak - log_total)

    logit = peak
    count = tl.minimum(tl.maximum(count, 0), alternatives)
    for place in range(count):
        if place > 0:
            logit, first = _best(row, logit, first, BLOCK)
        logprob = logit - peak - log_total
        tl.store(best + place, tl.where(logprob > -INFINITY, first, -1))
        tl.store(out + 1 + place, tl.where(logprob > -INFINITY, logprob, nan()))
    for done in range(count, alternatives, 32):
        unwanted = done + tl.arange(0, 32)
        tl.store(best + unwanted, -1, unwanted < alternatives)
        tl.store(out + 1 + unwanted, nan(), unwanted < alternatives)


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
    tokens, x = read(
        (logits + r * stride, vocabulary, None), tl.program_id(0) % across * BLOCK, BLOCK
    )
    inside = tokens < vocabulary
    slot = wide(tl.load(slots + r))
    if slot >= 0 and slot < entries:
        penalised, factors, bias, allowed = tables
        word = slot * tl.cdiv(vocabulary, 32) + tokens // 32
        factor = tl.where(x > 0, tl.load(factors + 2 * slot), tl.load(factors + 2 * slot + 1))
        x = tl.where(tl.load(penalised + word, inside) >> tokens % 32 & 1 != 0, x * factor, x)
        x += tl.load(bias + slot * vocabulary + tokens, inside)
        x = tl.where(tl.load(allowed + word, inside) >> tokens % 32 & 1 != 0, x, -INFINITY)
    tl.store(out + r * vocabulary + tokens, x, inside)
