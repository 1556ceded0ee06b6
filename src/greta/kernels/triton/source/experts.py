"""The steps of a mixture of experts, other than its products."""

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
    tree_sum,
    wide,
)


@triton.jit
def _tidy(x: Tile, PORTABLE: tl.constexpr) -> Tile:
    return arithmetic.tidy(x) if PORTABLE else x.to(tl.float32)


@triton.jit
def _best(keys: Tile, open: Tile, e: Tile, BLOCK: tl.constexpr) -> Tile:
    """A one-hot mask of the first expert with the highest key, among those where `open` is set."""
    highest = open & (keys == tl.max(tl.where(open, keys, -INFINITY), 0))
    return e == tl.min(tl.where(highest, e, BLOCK), 0)


@triton.jit
def _in_best_groups(
    keys: Tile, e: Tile, size: Scalar, groups: Scalar, top_groups: Scalar, BLOCK: tl.constexpr
) -> Tile:
    group, sums = e // size, tl.zeros((BLOCK,), tl.float32)
    for g in range(groups):
        others = (group == g) & ~_best(keys, group == g, e, BLOCK)
        best = tl.max(tl.where(group == g, keys, -INFINITY), 0)
        sums = tl.where(group == g, best + tl.max(tl.where(others, keys, -INFINITY), 0), sums)
    sums = tl.where(sums == sums, sums, INFINITY)
    open = group < groups
    for _ in range(top_groups):
        open &= group != tl.max(tl.where(_best(sums, open, e, BLOCK), group, 0), 0)
    return ~open


@triton.jit
def route(
    logits: Pointer,
    stride: Scalar,
    bias: Pointer,
    scales: Pointer,
    choices: Pointer,
    shares: Pointer,
    experts: Scalar,
    top_k: Scalar,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    LEAST_TOTAL: tl.constexpr,
    PORTABLE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    row, e = wide(tl.program_id(0)), tl.arange(0, BLOCK)
    scores = _tidy(tl.load(logits + row * stride + e, e < experts, 0.0), PORTABLE)
    if SIGMOID:
        scores = (
            arithmetic.tidy(arithmetic.sigmoid(scores)) if PORTABLE else 1 / (1 + tl.exp(-scores))
        )
    keys = scores
    if bias is not None:
        keys = _tidy(keys + _tidy(tl.load(bias + e, e < experts, 0.0), PORTABLE), PORTABLE)
    if PORTABLE:  # A NaN in any key spoils all shares.
        scores = tl.where(tl.max((keys != keys).to(tl.int32), 0) != 0, nan(), scores)
    keys = tl.where(keys == keys, keys, INFINITY)
    if TOP_GROUPS < GROUPS:
        kept = _in_best_groups(keys, e, experts // GROUPS, GROUPS, TOP_GROUPS, BLOCK)
        keys = tl.where(kept, keys, -INFINITY)
    ranks = tl.full((BLOCK,), BLOCK, tl.int32)
    for rank in range(top_k):
        ranks = tl.where(_best(keys, (ranks == BLOCK) & (e < experts), e, BLOCK), rank, ranks)

    chosen = ranks < BLOCK
    rivals = chosen if RENORMALIZE else e < experts
    if not SIGMOID:
        gaps = scores - tl.max(tl.where(rivals, scores, -INFINITY), 0)
        scores = arithmetic.exp2(gaps * LOG2_E) if PORTABLE else tl.exp(gaps)
    if RENORMALIZE or not SIGMOID:
        terms = tl.where(rivals, scores, 0.0)
        if PORTABLE:
            whole = arithmetic.total(terms) + LEAST_TOTAL
            scores = arithmetic.tidy(scores * arithmetic.reciprocal(whole))
        else:
            scores /= tree_sum(terms) + LEAST_TOTAL
    if scales is not None:
        scores = _tidy(scores * _tidy(tl.load(scales + e, chosen, 0.0), PORTABLE), PORTABLE)
    tl.store(choices + row * top_k + ranks, e, chosen)
    tl.store(shares + row * top_k + ranks, scores, chosen)


@triton.jit
def gather(
    choices: Pointer,
    owners: Pointer,
    members: Pointer,
    pairs: Scalar,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sort the (row, expert) pairs into tiles of ROWS, with one expert each.

    `owners` gets each tile's expert, and `members` its pairs, as indices into `choices`. Unused
    entries are -1. Expert e starts at tile e + (the pairs of lower experts) // ROWS, which leaves
    room for all lower experts, so no thread block needs another's count.
    """
    begin(OVERLAP)
    expert, within = tl.program_id(0), tl.arange(0, BLOCK)
    lower = tl.zeros((BLOCK,), tl.int32)
    for done in range(0, pairs, BLOCK):
        lower += tl.load(choices + done + within, done + within < pairs, expert) < expert
    before, count = tl.sum(lower, 0), 0
    first = expert + before // ROWS
    members += first * ROWS
    for done in range(0, pairs, BLOCK):
        mine = (tl.load(choices + done + within, done + within < pairs, -1) == expert).to(tl.int32)
        tl.store(members + count + tl.cumsum(mine, 0) - 1, done + within, mine != 0)
        count += tl.sum(mine, 0)

    room = (expert + 1 + (before + count) // ROWS - first) * ROWS
    for done in range(0, room, BLOCK):
        slot = done + within
        tl.store(members + slot, -1, (slot >= count) & (slot < room))
        owner = tl.where(slot < count, expert, -1)
        tl.store(owners + first + slot // ROWS, owner, (slot % ROWS == 0) & (slot < room))


@triton.jit
def members_of(routing: Several, tile: Scalar, slots: Tile, ROWS: tl.constexpr) -> Several:
    """For those slots of a tile: the row of the result, the row of x, and whether there is one.

    `routing` has the tiles' owners, the stride between experts' weights, the number of result rows
    per row of x, and optionally the members from `gather`. Without members, each pair is a tile.
    """
    if len(routing) > 3:
        m = tl.load(routing[3] + tile * ROWS + slots)
        m, inside = tl.maximum(m, 0), m >= 0
    else:
        m, inside = tile + slots * 0, slots == 0
    return m, m // routing[2], inside


@triton.jit
def mix(
    x: Pointer,
    shares: Pointer,
    residual: Pointer,
    residual_stride: Scalar,
    out: Pointer,
    dim: Scalar,
    TOP_K: tl.constexpr,
    PORTABLE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    across = tl.cdiv(dim, BLOCK)
    row = wide(tl.program_id(0) // across)
    d = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.range(TOP_K, loop_unroll_factor=8):
        at = row * TOP_K + rank
        term = _tidy(tl.load(x + at * dim + d, d < dim), PORTABLE)
        if shares is not None:
            term *= _tidy(tl.load(shares + at), PORTABLE)
        sums += term
    sums = _tidy(sums, PORTABLE)
    if residual is not None:
        stream = _tidy(tl.load(residual + row * residual_stride + d, d < dim), PORTABLE)
        sums = _tidy(sums + stream, PORTABLE)
    tl.store(out + row * dim + d, sums, d < dim)
