"""Sums, extremes and running sums. A row's result depends on neither its strides nor other rows."""

import builtins
import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from numpy.typing import DTypeLike

from greta import dtypes
from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.expressions import Expr, language
from greta.expressions.functions import is_nan
from greta.expressions.language import column, row_max, row_sum, where
from greta.ops import terms
from greta.ops.describe import axes_of, check_out, shape_of
from greta.ops.elementwise import cast, fill
from greta.ops.formula import Formula, combine, finish, fusable, lift, reduce_rows
from greta.ops.replay import op
from greta.ops.terms import LEAST, Rule, Term
from greta.runtime import internal
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

Axes: TypeAlias = int | Sequence[int] | None

_LONGEST_ROW, _PIECE = 1 << 18, 1 << 13  # A longer row is shared out among workgroups, in pieces.
_RADIX = 8  # the terms that a pass of a running sum adds


def _sum_type(dtype: DType) -> DType:
    return dtype if dtype in dtypes.FLOATS else dtypes.uint64 if dtype.kind == "u" else dtypes.int64


def _sum(x: Term) -> Term:
    return Term(row_sum(x.read(x.dtype)), _sum_type(x.dtype))


def _extreme(x: Term, least: bool) -> Term:
    key = row_max(terms.ordered(x, least))
    return terms.typed(terms.ordered(Term(key, x.dtype), least), x.dtype)


def first_index(found: Expr) -> Expr:
    return -row_max(where(found, -column, LEAST))


def _argmax(x: Term) -> Term:
    key = terms.ordered(x)
    return Term(first_index(language.equal(key, row_max(key)) | is_nan(key)), dtypes.int64)


def _reduced(
    name: str, rule: Rule, x: Formula, axis: Axes, keepdims: bool, in_pieces: bool = True
) -> tuple[Formula, int]:
    """The reduction's formula, and the number of elements that go into each result."""
    rank, stream = len(x.shape), x.site.stream
    axes = sorted(axes_of(name, range(rank) if axis is None else axis, x.shape))
    kept = [i for i in range(rank) if i not in axes]
    rows = (*(x.shape[i] for i in kept), count := math.prod(x.shape[i] for i in axes))
    shape = tuple(1 if i in axes else n for i, n in enumerate(x.shape)) if keepdims else rows[:-1]

    if not count:
        if rule is not _sum:
            raise InvalidArgument(f"{name}: axes {axes} of shape {x.shape} hold no element")
        zeros = internal.empty(stream, (*rows[:-1], 1), x.dtype)
        x = Formula.of(x.site, fill(zeros, 0, stream=stream), x.dtype)
    elif axes != [rank - 1]:
        moved = x.tensor("it is reduced along another axis than the last").permute(kept + axes)
        if (view := internal.reshaped(moved, rows)) is None:
            view = cast(moved, moved.dtype, stream=stream).reshape(rows)
        x = Formula.of(x.site, view, x.dtype)
    if in_pieces and count > _LONGEST_ROW:
        x = _pieces(name, rule, x)

    result = reduce_rows(name, rule, x, keep=shape == (*rows[:-1], 1))
    if result.shape != shape:
        stored = result.tensor("its axes are put back in their places")
        result = Formula.of(x.site, stored.reshape(shape), result.dtype)
    return result, count


def _pieces(name: str, rule: Rule, x: Formula) -> Formula:
    """The first pass over long rows: one partial result for each piece of a row."""
    why, dtype = "its rows are too long for one workgroup", rule(x.term).dtype
    (*rows, width), whole = x.shape, x.tensor(why)
    count, rest = divmod(width, _PIECE)
    held = dtypes.float32 if x.term.is_float else dtype
    parts = internal.empty(x.site.stream, (*rows, count + bool(rest)), held)
    pairs = [(whole[..., : width - rest].reshape(*rows, count, _PIECE), parts[..., :count])]
    for source, target in pairs + [(whole[..., width - rest :], parts[..., -1])] * bool(rest):
        reduce_rows(name, rule, Formula.of(x.site, source, x.dtype), keep=False).store(target, why)
    return Formula.of(x.site, parts, dtype)


def _converted(name: str, x: Formula, dtype: DType) -> Formula:
    return x if x.dtype == dtype else combine(name, partial(terms.cast, dtype=dtype), x)


@op
@fusable
def sum(
    x: Tensor,
    /,
    *,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Along some axes, or all. Floats are summed in float32, and integers and bools in 64 bits."""
    (given,) = lift("sum", (x,), stream)
    wanted = _sum_type(given.dtype) if dtype is None else dtypes.resolve(dtype)
    given = given if dtype is None else _converted("cast", given, wanted)
    total, _ = _reduced("sum", _sum, given, axis, keepdims)
    return finish("sum", _converted("cast", total, wanted), (x,), out)


@op
@fusable
def mean(
    x: Tensor,
    /,
    *,
    axis: Axes = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Along some axes, or all. Integers and bools give float32."""
    (given,) = lift("mean", (x,), stream)
    given = given if given.term.is_float else _converted("cast", given, dtypes.float32)
    total, count = _reduced("sum", _sum, given, axis, keepdims)
    size = Formula.number(given.site, count, literal=False)
    return finish(
        "mean", combine("divide", terms.of_floats(language.divide), total, size), (x,), out
    )


@op
@fusable
def max(
    x: Tensor,
    /,
    *,
    axis: Axes = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """The largest element along some axes, or all. It is NaN if any is."""
    rule = partial(_extreme, least=False)
    result, _ = _reduced("max", rule, lift("max", (x,), stream)[0], axis, keepdims)
    return finish("max", result, (x,), out)


@op
@fusable
def min(
    x: Tensor,
    /,
    *,
    axis: Axes = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """The smallest element along some axes, or all. It is NaN if any is."""
    rule = partial(_extreme, least=True)
    result, _ = _reduced("min", rule, lift("min", (x,), stream)[0], axis, keepdims)
    return finish("min", result, (x,), out)


@op
@fusable
def argmax(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """The int64 index of the first NaN, or else of the first largest element."""
    (given,), axes = lift("argmax", (x,), stream), None if axis is None else [axis]
    result, _ = _reduced("argmax", _argmax, given, axes, keepdims, in_pieces=False)
    return finish("argmax", result, (x,), out)


@op
def cumulative_sum(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """The running sum along an axis, in the types of `sum`. `include_initial` puts a 0 first."""
    name = "cumulative_sum"
    if len(shape_of(name, "x", x)) > 1 and axis is None:
        raise InvalidArgument(f"{name}: x has shape {x.shape}, so it needs an axis")
    (along,), stream = axes_of(name, [axis or 0], x.shape), internal.stream_for(x.device, stream)
    wanted = _sum_type(x.dtype) if dtype is None else dtypes.resolve(dtype)
    *rows, width = (x := x.transpose(along, -1)).shape

    # A Hillis-Steele scan: each pass adds shifted copies of the previous pass's sums, which are
    # padded with zeros on the left.
    held, start = dtypes.float32 if wanted in dtypes.FLOATS else dtypes.int64, width + 1
    both = internal.empty(stream, (2, *rows, start + width), held)
    fill(both[..., :start], 0, stream=stream)
    sums, spare = both
    cast(
        x if dtype is None else cast(x, wanted, stream=stream),
        held,
        out=sums[..., start:],
        stream=stream,
    )
    span = 1
    while span < width:
        shifts = range(0, builtins.min(_RADIX * span, width), span)
        copies = lift(name, [sums[..., start - by : start + width - by] for by in shifts], stream)
        combine(name, terms.arithmetic(_total), *copies).store(spare[..., start:])
        sums, spare, span = spare, sums, span * _RADIX
    result = sums[..., start - bool(include_initial) :].transpose(along, -1)
    check_out(name, out, result.shape, [wanted], x.device)
    return cast(result, wanted, out=out, stream=stream)


def _total(*values: Expr) -> Expr:
    return builtins.sum(values[1:], values[0])
