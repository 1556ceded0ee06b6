"""The intents that have portable kernels. Arrays come in their own types, and leave as float32."""

from typing import Any

import numpy as np

from greta.dtypes import Array
from greta.expressions import program
from greta.intents import Attention, Linear, Norm, RoPE
from greta.intents.epilogue import epilogue
from greta.intents.formats import GROUP, Encoded
from greta.intents.portable import arithmetic
from greta.intents.portable.arithmetic import dot, exp2, padded, reciprocal, tidy, total
from greta.intents.sample import uniform

KEYS = 64  # keys in a block of the online softmax
_LOWEST = np.finfo(np.float32).min
_WHOLE = 2**38  # the weight of the likeliest token


def norm(intent: Norm, x: Array, weight: Any = 1, bias: Any = 0) -> Array:
    x, inverse_dim = tidy(x), reciprocal(tidy(intent.dim))
    if intent.kind == "layer":
        x = tidy(x - tidy(total(x) * inverse_dim)[..., None])
    inverse_rms = arithmetic.inverse_root(total(x * x) * inverse_dim + tidy(intent.eps))
    return tidy(tidy(x * inverse_rms[..., None]) * tidy(weight) + tidy(bias))


def product(x: Array, weight: Encoded) -> Array:
    format, x = weight.format, padded(tidy(x), GROUP)
    if format.dtype is not None:
        return dot(x, weight.planes[0].reshape(len(weight.planes[0]), -1))
    if not format.integral:
        return dot(x, weight.decode())

    # Each group of x becomes 16-bit integers, times a power of two.
    groups = x.reshape(*x.shape[:-1], 1, -1, GROUP)
    peak = abs(groups).max(-1)
    exponent = np.frexp(np.maximum(peak, arithmetic.FLOOR))[1] - 15
    step = np.where(np.isnan(peak), np.nan, np.ldexp(np.float32(1), exponent))
    integers = np.rint(np.ldexp(groups, -exponent[..., None])).clip(-32767, 32767).astype(np.int64)

    sub_blocks = (groups.shape[-2], GROUP // format.sub_block, format.sub_block)
    integers = integers.reshape(*integers.shape[:-2], *sub_blocks)
    levels = format.levels[weight.codes()].reshape(-1, *sub_blocks)
    scales = weight.share_scales().reshape(*levels.shape[:3], -1)
    terms = (integers * levels).sum(-1).astype(np.float32) * scales[..., 0]
    if format.offsets:
        terms = terms + integers.sum(-1).astype(np.float32) * scales[..., 1]
    return total((terms * step[..., None]).reshape(*terms.shape[:-2], -1), run=sub_blocks[1])


def linear(
    intent: Linear,
    x: Array,
    weight: Encoded,
    up: Encoded | None = None,
    gains: Array | None = None,
    **operands: Any,
) -> Array:
    if intent.norm_eps is not None:
        x = norm(Norm(dim=intent.in_features, eps=intent.norm_eps), x, gains)
    function, given = epilogue(intent.activation, up is not None, **operands)
    sums = product(x, weight), 0 if up is None else product(x, up)
    return program.portable(function, arithmetic.PRIMITIVES, *sums, *given)


def rope(intent: RoPE, x: Array, positions: Array) -> Array:
    """For x [..., tokens, head_dim]. Values that go to the cache are flushed by `tidy` too."""
    turn = positions.astype(np.uint64)[..., None] * intent.turns() >> 32
    cos, sin = (tidy(y * tidy(intent.scale)) for y in arithmetic.unit_circle(turn.astype("u4")))
    (low, high), x = intent.pairs(), tidy(x)
    a, b = x[..., low], x[..., high]
    x[..., low], x[..., high] = a * cos - b * sin, b * cos + a * sin
    return tidy(x)


def sharpness(intent: Attention) -> np.float32:
    """The factor from `q @ k` to a base-2 score: the softmax scale times log2(e)."""
    return np.float32(tidy(intent.scale * arithmetic.LOG2_E))


def attention(intent: Attention, q: Array, k: Array, v: Array) -> Array:
    """For one sequence: each is [heads, tokens, head_dim]."""
    out, keys = np.zeros(q.shape, np.float32), k.shape[1]
    for head, token in np.ndindex(q.shape[:2]):
        end = keys - q.shape[1] + token + 1 if intent.causal else keys
        begin = max(0, end - (intent.window or keys))
        shared = head // (intent.heads // intent.kv_heads)
        sums, mass, peak = out[head, token], tidy(0), tidy(_LOWEST)
        for first in range(begin // KEYS * KEYS, end, KEYS):
            block, hidden = slice(first, min(first + KEYS, end)), max(0, begin - first)
            scores = tidy(dot(q[head, token], k[shared, block]) * sharpness(intent))[hidden:]
            values = v[shared, block].copy()
            values[:hidden] = 0
            weights = arithmetic.shorten(np.pad(exp2(scores - scores.max()), (hidden, 0)), v.dtype)

            higher = np.maximum(peak, scores.max())
            old, fresh, peak = exp2(peak - higher), exp2(scores.max() - higher), higher
            sums = tidy(sums * old + tidy(dot(weights, values.T)) * fresh)
            mass = mass * old + total(weights) * fresh
        out[head, token] = tidy(sums * reciprocal(np.maximum(mass, 1)))
    return out


def _flushed(logits: Array) -> Array:
    return np.where(logits == -np.inf, -np.inf, tidy(logits))


def _weights(logits: Array, inverse_temperature: Any) -> Array:
    """Softmax weights as integers, so that sums are exact in any order.

    `inverse_temperature` is log2(e) / temperature.
    """
    gaps = np.maximum(logits - logits.max(), _LOWEST)
    weights = exp2(gaps * inverse_temperature) * _WHOLE
    return np.where(logits == -np.inf, 0, weights).astype(np.int64)


def _part(mass: Any, fraction: Any) -> int:
    return int(mass) * int(fraction * 2**24) >> 24


def log_probabilities(logits: Array) -> Array:
    logits = _flushed(logits)
    mass = _weights(logits, arithmetic.LOG2_E).sum()
    whole = tidy(mass >> 39) * 2 + tidy(mass >> 15 & 0xFFFFFF) * 2**-23
    result: Array = logits - logits.max() - arithmetic.log(whole)
    return result


def sample(
    logits: Array,
    temperature: float = 1,
    top_k: int = 0,
    top_p: float = 1,
    min_p: float = 0,
    seed: int = 0,
    choice: int = 0,
    position: int = 0,
) -> int:
    logits = _flushed(logits)
    if not np.isfinite(logits.max()):
        return -1
    if tidy(temperature) == 0:
        return int(logits.argmax())
    weights = _weights(logits, tidy(reciprocal(tidy(temperature)) * arithmetic.LOG2_E))
    order = np.argsort(-logits, kind="stable")
    if 0 < top_k < len(logits):
        weights[logits < logits[order[top_k - 1]]] = 0
    if np.float32(top_p) < 1:
        mass = weights[order].cumsum()
        last = order[np.searchsorted(mass, _part(mass[-1], np.float32(top_p)))]
        weights[logits < logits[last]] = 0
    weights[weights < int(np.float32(min_p) * _WHOLE)] = 0
    target = _part(weights.sum(), uniform(seed, choice, position))
    return int(np.searchsorted(weights.cumsum(), target, side="right"))
