"""How far each element of a result may lie from the float64 reference.

A bound follows from the case's own data and from precision.py. Roundings are taken as independent,
so within a sum their bounds add in quadrature, and a bound is six standard deviations.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from greta import dtypes, intents
from greta.diagnostics import precision
from greta.diagnostics.cases import Case, Matrices
from greta.diagnostics.precision import Precision
from greta.drivers.protocol import DeviceInfo
from greta.dtypes import Array, DType
from greta.expressions import Function, function, program
from greta.intents import blocks, delta
from greta.intents.activations import ACTIVATIONS
from greta.intents.attention import Sequence
from greta.intents.blocks import Blocks
from greta.intents.formats import FORMATS, GROUP

SUM = 2**-17  # for a sum in float32, as a share of the size of its terms and of its result
STEP = 2**-20  # for a few operations in float32, as a share of their operands
_UNIFORM = 6 / math.sqrt(3)  # six deviations of an error that is spread evenly up to 1
_BINADE = 0.735  # the typical relative half-ulp over a binade, as a share of its maximum
_finfo: Callable[[DType], Any] = ml_dtypes.finfo


class Known(NamedTuple):
    """Values, and the bound on their error."""

    value: Array
    error: Any = 0.0


def shares(case: Case, device: DeviceInfo, got: list[Array]) -> list[float]:
    """For each result, and then each operand that is written: its worst error over its bound."""
    given = case.exact()
    found = case.intent.reference(**given)
    wanted = [*(found if isinstance(found, tuple) else [found]), *(given[x] for x in case.written)]
    rule = next((_RULES[kind] for kind in type(case.intent).__mro__ if kind in _RULES), None)
    with np.errstate(all="ignore"):
        errors = [rule and rule(_Context(case, device, given), np.asarray(x)) for x in wanted]
        return [share(*each) for each in zip(got, wanted, errors, strict=True)]


def share(got: Array, want: Any, error: Any) -> float:
    """The worst difference, as a share of `error` and one rounding of the result.

    Integers, and values that are not finite, must be equal. If `error` is None, all values must be.
    """
    want = np.broadcast_to(want, got.shape)
    if got.dtype not in dtypes.FLOATS:
        return 0.0 if np.array_equal(got, want.astype(got.dtype)) else math.inf
    info, dtype, got = _finfo(got.dtype), got.dtype, got.astype(np.float64)
    with np.errstate(all="ignore"):
        rounded = want.astype(dtype).astype(np.float64)
        loose = np.isfinite(rounded) & (error is not None)
        if not np.array_equal(got[~loose], rounded[~loose], equal_nan=True):
            return math.inf
        error = 0 if error is None else error
        tiny = max(float(info.smallest_subnormal), 2.0**-126)  # GPUs flush float32's denormals.
        bound = error + float(info.eps) / 2 * (abs(want) + error) + tiny
        return float(np.nan_to_num((abs(got - want) / bound)[loose], nan=math.inf).max(initial=0))


class _Context(NamedTuple):
    case: Case
    device: DeviceInfo
    given: dict[str, Any]  # in float64

    @property
    def intent(self) -> Any:
        return self.case.intent


def _rounding(x: Array, dtype: DType, always: bool = False) -> Any:
    """The error bound of rounding to `dtype`.

    It is 0 for a value whose mantissa fits, since kernels scale operands into range.
    """
    if dtype == dtypes.float32:
        return 0.0
    unit = float(_finfo(dtype).eps) / 2
    inexact = always | (np.frexp(x)[0] / unit % 1 != 0)
    return _UNIFORM * _BINADE * unit * abs(x) * inexact


def _grouped(x: Array, size: int) -> Array:
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % GROUP)])
    return padded.reshape(*x.shape[:-1], -1, size)


def _input_rounding(x: Array, promise: Precision) -> Any:
    if not promise.levels:
        return _rounding(x, promise.input)
    steps = abs(_grouped(x, GROUP)).max(-1) / promise.levels
    return _UNIFORM * steps.repeat(GROUP, -1)[..., : x.shape[-1]] / 2


def _sums(x: Known, w: Array, x_rounding: Any = 0.0, w_rounding: Any = 0.0) -> Known:
    """`x @ w.T`"""
    w, squares = w.swapaxes(-1, -2), x.value**2
    value, w_rounding = x.value @ w, np.broadcast_to(w_rounding, w.swapaxes(-1, -2).shape)
    variance = (x.error**2 + x_rounding**2 + SUM**2 * squares) @ w**2 + (SUM * value) ** 2
    return Known(value, np.sqrt(variance + squares @ w_rounding.swapaxes(-1, -2) ** 2))


def _decoding(x: Array, matrix: Blocks, dtype: DType) -> Any:
    """The variance from rounding a sub-block's scale, and its offset about the middle level.

    All values of the sub-block share those errors.
    """
    format = FORMATS[matrix.format]
    w = _grouped(matrix.decode().astype(np.float64), format.sub_block)
    scales = blocks.split(format, matrix.data).share_scales().reshape(*w.shape[:2], -1)
    middle = np.zeros((*w.shape[:2], 1))
    if format.offsets:
        middle = scales[..., :1] * (1 << sum(format.planes) - 1) + scales[..., 1:]
    x = _grouped(x, format.sub_block)
    terms = np.einsum("...gi,ngi->...ng", x, w - middle), x.sum(-1)[..., None, :] * middle[..., 0]
    return sum((_rounding(term, dtype, always=True) ** 2).sum(-1) for term in terms)


def _cutting(x: Array, w: Array) -> Array:
    """The truncation error of FP8 tensor cores, in units of `Precision.cut`.

    Each instruction (32 products) loses a part with the running sum's sign, so those losses add up
    linearly. The products' own losses have either sign.
    """
    depth, largest = x.shape[-1], 3 * np.sqrt(x**2 @ w.T**2) + abs(x @ w.T)
    return np.asarray(largest * (depth / 32 + math.sqrt(depth)))


def _product(c: _Context, x: Known, name: str, choices: Array | None = None) -> Known:
    weight = c.case.operands[name]
    if not isinstance(weight, Matrices):
        return _sums(x, c.given[name])

    def one(matrix: Blocks) -> Known:
        promise = precision.of_product(c.device, weight.formats, matrix.format, c.intent.phase)
        w = matrix.decode().astype(np.float64)[:, : x.value.shape[-1]]
        w_rounding = _rounding(w, promise.weight, promise.decoded)
        y = _sums(x, w, _input_rounding(x.value, promise), w_rounding)
        shared = _decoding(x.value, matrix, promise.weight) if promise.decoded else 0
        cut = promise.cut * _cutting(x.value, w) if promise.cut else 0
        return Known(y.value, np.sqrt(y.error**2 + shared) + cut)

    both = zip(*map(one, weight.stored()), strict=True)
    if choices is None:
        return Known(*(np.concatenate(each, -1) for each in both))
    return Known(
        *(np.take_along_axis(np.stack(each), choices[None, ..., None], 0)[0] for each in both)
    )


def _spread(f: Function, *inputs: Known) -> Known:
    """The function's value, and how far it moves as each input goes to its bounds.

    The error of the normal distribution's series is a share of its argument, not of its value.
    """
    values = [x.value for x in inputs]
    value = program.reference(f, *values)
    error = STEP * abs(value)
    for i, x in enumerate(inputs):
        reach = x.error + STEP * abs(x.value)
        ends = (
            program.reference(f, *values[:i], x.value + by, *values[i + 1 :])
            for by in (-reach, reach)
        )
        error = error + np.nan_to_num(np.fmax(*(abs(end - value) for end in ends)))
    if any(node.primitive and node.primitive.name == "normal_cdf" for node in f.result.nodes()):
        error = error + sum(2**-22 * np.minimum(abs(x), 16) for x in values)
    return Known(value, error)


def _layer(
    c: _Context, x: Known, gate: str, up: str | None, choices: Array | None = None, **more: Any
) -> Known:
    y, scale, bias = _product(c, x, gate, choices), more.get("scale", 1), more.get("bias", 0)
    error = abs(scale) * y.error + STEP * (abs(scale * y.value) + abs(bias))
    y = Known(scale * y.value + bias, error)
    if c.intent.activation:
        y = _spread(function(ACTIVATIONS[c.intent.activation]), y)
    if up:
        z = _product(c, x, up, choices)
        error = np.hypot(y.error * z.value, y.value * z.error) + y.error * z.error / 4
        y = Known(y.value * z.value, error)
    return y


def _normed(c: _Context) -> Known:
    x, eps = c.given["x"], c.intent.norm_eps
    if eps is None:
        return Known(x)
    x = intents.Norm(dim=x.shape[-1], eps=eps).reference(x, c.given["norm"])
    packed = all(
        isinstance(c.case.operands.get(name), Matrices | None) for name in ("weight", "gate")
    )
    return Known(x, STEP * abs(x) + (0 if packed else _rounding(x, c.intent.dtype)))


def _with_residual(c: _Context, y: Known) -> Any:
    return y.error + STEP * (abs(y.value) + abs(c.given.get("residual", 0)))


def _after(c: _Context, y: Known) -> Any:
    """The error once a user's epilogue has run, if there is one."""
    if not (f := getattr(c.intent, "epilogue", None)):
        return y.error
    return _spread(
        f, y, *(Known(np.asarray(c.given[name], np.float64)) for name in f.names[1:])
    ).error


def _gemm(c: _Context, want: Array) -> Any:
    alpha, y = c.given.get("alpha", 1), _sums(Known(c.given["a"]), c.given["b"].swapaxes(-1, -2))
    old = c.given.get("beta", 0) * c.given.get("out", 0)
    return _after(c, Known(alpha * y.value + old, abs(alpha) * y.error + STEP * abs(old)))


def _linear(c: _Context, want: Array) -> Any:
    up = "up" if "up" in c.given else None
    if f := getattr(c.intent, "combine", None):
        sums = (_product(c, _normed(c), name, c.given["choices"]) for name in ("weight", "up"))
        return _spread(f, *sums, *(Known(c.given[name]) for name in f.names[2:])).error
    vectors = {x: c.given[x] for x in ("scale", "bias") if x in c.given}
    y = _layer(c, _normed(c), "weight", up, c.given.get("choices"), **vectors)
    return _after(c, Known(y.value + c.given.get("residual", 0), _with_residual(c, y)))


def _mlp(c: _Context, want: Array) -> Any:
    return _with_residual(c, _product(c, _layer(c, _normed(c), "gate", "up"), "down"))


def _mixture(c: _Context, want: Array) -> Any:
    x = Known(*(np.broadcast_to(a, want.shape).reshape(-1, want.shape[-1]) for a in _normed(c)))
    logits = _product(c, x, "router")
    choices, weights = c.intent.steps()[1].reference(logits.value)
    hidden = _layer(c, Known(x.value[:, None], x.error[:, None]), "gate", "up", choices)
    y = _product(c, hidden, "down", choices)
    drift = 2 * logits.error.max(-1)[:, None, None] + SUM  # of a share, relative to it
    error = np.sqrt(((weights[..., None] * (y.error + drift * abs(y.value))) ** 2).sum(1))
    return _with_residual(c, Known(want, error.reshape(want.shape)))


def _mix(c: _Context, want: Array) -> Any:
    shares = np.asarray(c.given.get("shares", 1))
    return _with_residual(c, Known((abs(shares)[..., None] * abs(c.given["x"])).sum(1)))


def _attention(c: _Context, want: Array) -> Any:
    """The bound for the result, or for the log-sum-exp, which has one axis fewer."""
    intent, dtype = c.intent, precision.of_attention(c.device, c.intent.kv_dtype, c.intent.phase)

    def one(x: Sequence, out: Array) -> Any:
        v = x.v.swapaxes(1, 2)
        of_k, of_v = (_rounding(each, dtype) if intent.quantised else 0.0 for each in (x.k, v))
        p, scores = intent.weights(x)[0], _sums(Known(x.q), x.k, _rounding(x.q, dtype), of_k)
        adjusting = STEP * ((intent.softcap or 0) + np.where(p > 0, abs(x.mask), 0))
        moved = (p * (intent.scale * scores.error + adjusting)) ** 2
        if out.ndim == 2:
            return np.sqrt(moved.sum(-1)) + SUM * np.maximum(abs(out), 1)
        # A score's error pulls the result towards that key's value.
        pulled = moved @ x.v**2 - 2 * out * (moved @ x.v) + out**2 * moved.sum(-1, keepdims=True)
        mixed = _sums(Known(p), v, _rounding(p, dtype), of_v)
        return np.sqrt(np.maximum(pulled, 0) + mixed.error**2)

    return np.stack(list(map(one, intent.sequences(**c.given), want)))


def _convolution(c: _Context, want: Array) -> Any:
    """The state holds copies, which are exact."""
    if want is c.given["state"]:
        return None
    sizes = {x: abs(c.case.exact()[x]) for x in ("x", "weight", "state")}
    sums = Known(c.intent.sums(**c.case.exact()), STEP * c.intent.sums(**c.given | sizes))
    return _spread(function(ACTIVATIONS["silu"]), sums).error


def _delta(c: _Context, want: Array) -> Any:
    """Each token adds to a state column's error a fraction of the column's norm and of the update.

    The older error decays with the state, as the rule itself never increases a column's norm.
    """
    given = c.case.exact()
    state, *batch = (given.pop(x) for x in ("state", "positions", "offsets", "slots"))
    of_results, of_state = np.zeros(given["v"].shape), np.zeros(state.shape)
    exact, errors = (delta.sequences(c.intent.phase, x, *batch) for x in (state, of_state))
    for (current, _), (_, rows) in zip(exact, errors, strict=True):
        error = np.zeros(current[:, 0].shape)
        for tokens, slot in rows:
            for token in tokens:
                step = c.intent.step(token, **given)
                kept = np.exp(step.g) * (1 + abs(step.g)) * np.linalg.norm(current, axis=1)
                error = np.hypot(np.exp(step.g) * error, STEP * (kept + abs(step.v) * step.beta))
                of_results[token], current = error * c.intent.key_dim**-0.5, step.after(current)
            slot[:] = error[:, None]
    return of_state if want is c.given["state"] else of_results


def _norm(c: _Context, want: Array) -> Any:
    x, weight, bias = c.given["x"], c.given.get("weight", 1), c.given.get("bias", 0)
    error = SUM * abs(want - bias) + STEP * abs(bias)
    if c.intent.kind == "layer":  # The mean's own error moves every element.
        size = np.sqrt((x * x).mean(-1, keepdims=True) / (x.var(-1, keepdims=True) + c.intent.eps))
        error = error + STEP * size * abs(weight)
    return error


def _rope(c: _Context, want: Array) -> Any:
    """A fraction of each pair's norm. A cache's scales, like its codes, are exact."""
    if want.shape[-1] != c.intent.head_dim:
        return None
    error, (low, high) = np.zeros(want.shape), c.intent.pairs()
    error[..., low] = error[..., high] = STEP * np.hypot(want[..., low], want[..., high])
    return error + 2 * STEP * abs(want) * ("q_norm" in c.given)


def _elementwise(c: _Context, want: Array) -> Any:
    f = c.intent.function
    if c.intent.is_copy or f.result.kind == "int":
        return None
    inputs = (Known(np.asarray(c.given[name], np.float64)) for name in f.names)
    return _spread(f, *inputs).error + f.reduces * SUM * np.maximum(abs(want), 1)


def _steer(c: _Context, want: Array) -> Any:
    return STEP * (abs(want) + abs(c.given["bias"]).max(0))


def _log_probabilities(c: _Context, want: Array) -> Any:
    return SUM * np.maximum(abs(want), 1)


# Intents that are not listed must be exact.
_RULES: dict[type, Callable[[_Context, Array], Any]] = {
    intents.GEMM: _gemm,
    intents.Linear: _linear,
    intents.ExpertLinear: _linear,
    intents.GatedMLP: _mlp,
    intents.MixtureOfExperts: _mixture,
    intents.Mix: _mix,
    intents.Attention: _attention,
    intents.ShortConvolution: _convolution,
    intents.GatedDelta: _delta,
    intents.Norm: _norm,
    intents.RoPE: _rope,
    intents.Elementwise: _elementwise,
    intents.Softmax: lambda c, want: SUM * want,
    intents.Route: lambda c, want: SUM * want,
    intents.Steer: _steer,
    intents.Sample: _log_probabilities,
    intents.Score: _log_probabilities,
}
