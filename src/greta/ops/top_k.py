"""Top-k by selection: one row reduction for each of the k results."""

from typing import Any, Literal

import numpy as np

from greta import dtypes
from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.expressions import Expr, function, language
from greta.expressions.language import column, row_max, row_sum, where
from greta.intents import Elementwise
from greta.ops import terms
from greta.ops.describe import axes_of, check_out, shape_of
from greta.ops.elementwise import cast
from greta.ops.planner import plan
from greta.ops.reductions import first_index
from greta.ops.replay import op
from greta.ops.terms import LEAST, Term
from greta.runtime import internal
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

# The number of exponent bits and of mantissa bits.
_FLOAT_BITS = {dtypes.float32: (8, 23), dtypes.float16: (5, 10), dtypes.bfloat16: (8, 7)}


@op
def top_k(
    x: Tensor,
    k: int,
    /,
    *,
    axis: int = -1,
    mode: Literal["largest", "smallest"] = "largest",
    out: tuple[Tensor, Tensor] | None = None,
    stream: Stream | None = None,
) -> tuple[Tensor, Tensor]:
    """The k best values along an axis, the best first, and their int64 indices.

    NaN counts as the largest, and a tie goes to the lower index. Each of the k results takes one
    launch.
    """
    (along,) = axes_of("top_k", [axis], shape_of("top_k", "x", x))
    if not isinstance(k, int | np.integer) or not 0 <= k <= x.shape[along]:
        raise InvalidArgument(
            f"top_k: k is {k!r}, but axis {axis} of {x.shape} allows 0 to its size"
        )
    if mode not in ("largest", "smallest"):
        raise InvalidArgument(f'top_k: mode is {mode!r}, but must be "largest" or "smallest"')
    if out is not None and not (isinstance(out, tuple) and len(out) == 2):
        raise InvalidArgument("top_k: out must be a tuple of two tensors, for values and indices")
    stream = internal.stream_for(x.device, stream)
    shape = (*x.shape[:along], int(k), *x.shape[along + 1 :])
    for given, dtype in zip(out or (), (x.dtype, dtypes.int64), strict=False):
        check_out("top_k", given, shape, [dtype], x.device)
    values, indices = (internal.empty(stream, shape, dtype) for dtype in (x.dtype, dtypes.int64))

    def run(body: Any, target: Tensor, *operands: Any) -> None:
        intent = Elementwise(function=function(body, "int"), dtype=target.dtype)
        plan(intent, x.device)(*operands, out=target, stream=stream)

    def bits(y: Tensor) -> Tensor:
        as_integers = np.dtype(f"i{y.dtype.itemsize}") if y.dtype in dtypes.FLOATS else y.dtype
        return internal.retyped(y, as_integers).transpose(along, -1)

    source, found = bits(x), indices.transpose(along, -1)
    keys = internal.empty(stream, source.shape, dtypes.int64)
    run(lambda a: _sort_key(a, x.dtype, mode == "smallest"), keys, source)
    for rank in range(k):
        before = found[..., rank - 1 : rank] if rank else -1
        run(_next_best, found[..., rank : rank + 1], keys, before)
    run(_element, bits(values)[..., None], source[..., None, :], found[..., None])
    if out is None:
        return values, indices
    values = cast(values, x.dtype, out=out[0], stream=stream)
    return values, cast(indices, "int64", out=out[1], stream=stream)


def _sort_key(bits: Expr, dtype: DType, descending: bool) -> Expr:
    if dtype in dtypes.FLOATS:  # from sign and magnitude
        exponent, fraction = _FLOAT_BITS[dtype]
        size = where(bits < 0, bits + 2 ** (exponent + fraction), bits)
        infinity = 2**exponent - 1 << fraction
        bits = where(size > infinity, infinity + 1, where(bits < 0, -size, size))
        dtype = dtypes.int64
    return terms.ordered(Term(bits, dtype), descending)


def _element(row: Expr, index: Expr) -> Expr:
    return row_sum(where(language.equal(column, index), row, 0))


def _next_best(key: Expr, before: Expr) -> Expr:
    """The index of the element that ranks after the one at `before`. After -1 comes the best."""
    last = _element(key, before)
    left = (before < 0) | (key < last) | (language.equal(key, last) & (column > before))
    return first_index(left & language.equal(key, row_max(where(left, key, LEAST))))
