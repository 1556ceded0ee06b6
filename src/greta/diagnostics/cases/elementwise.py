"""Expressions, casts and fills."""

from collections.abc import Callable
from typing import Any

import numpy as np

from greta import dtypes
from greta.diagnostics.cases.table import FLOATS, Case, Draw, case, ints
from greta.dtypes import INTEGERS, Array, DType
from greta.expressions import Expr, function, functions, kind_of, language
from greta.expressions.language import cast, column, row_max, row_sum, where
from greta.intents import Elementwise, Fill, Take
from greta.intents.activations import ACTIVATIONS
from greta.intents.elementwise import copy_as

_BINARY: dict[str, Callable[..., Expr]] = {"add": lambda a, b: a + b, "mul": lambda a, b: a * b}
_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    **ACTIVATIONS,
    "exp": language.exp,
    "log": lambda x: language.log(abs(x) + 2),
    "sqrt": lambda x: language.sqrt(abs(x)),
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
    "erf": functions.erf,
    "divide": lambda x: (x - 1) / (abs(x) + 3),
    "clip": lambda x: functions.minimum(functions.maximum(x, -1), 0.5),
    "select": lambda x: where((x >= 1) & ~(x > 2) | (x <= -3), -x, 7),
    "narrow": lambda x: cast(x, dtypes.bfloat16) - cast(x, dtypes.float16),
    "whole": lambda x: (
        cast(abs(cast(x, dtypes.int64) * 3 - 4), dtypes.float32) + cast(x < 0, dtypes.float32)
    ),
}
_ROWS: dict[str, Callable[..., Expr]] = {
    "sum": lambda a, b: row_sum(a * b),
    "max": lambda a, b: row_max(a) - row_max(-b),
    "centre": lambda a, b: (a - row_sum(a) / row_sum(b * 0 + 1)) * row_max(abs(b)),
}
_EDGES = (0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, 3e-8, 6e-5)


def _of(body: Callable[..., Expr], dtype: Any = "float32", **operands: Any) -> Case:
    kind = kind_of(dtypes.resolve(dtype))
    return Case(Elementwise(function=function(body, kind), dtype=dtype), **operands)


def _whole_range(r: Draw, dtype: DType) -> Array:
    return r.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (7, 9), dtype, endpoint=True)


@case("add-float32", op=_BINARY, dtype=FLOATS)
def broadcast(r: Draw, op: str, dtype: str) -> Case:
    return _of(
        _BINARY[op], dtype, a=r.floats(3, 1, 37, dtype=dtype), b=r.floats(37, 5, dtype=dtype).T
    )


@case("gelu", name=_FUNCTIONS)
def function_of_floats(r: Draw, name: str) -> Case:
    x = np.concatenate([r.floats(300, scale=scale) for scale in (1e-3, 0.3, 2, 20)])
    return _of(lambda x: _FUNCTIONS[name](x), x=np.append(x, np.array([0, 88.5], np.float32)))


@case(name=_ROWS, width=(1, 77, 5000))
def reduction(r: Draw, name: str, width: int) -> Case:
    return _of(
        _ROWS[name], a=r.floats(3, width, 2, scale=width**-0.5).swapaxes(1, 2), b=r.floats(width)
    )


@case(width=(3, 5000))
def reduction_of_integers(r: Draw, width: int) -> Case:
    a = r.integers(-(2**50), 2**50, (3, width))
    return _of(lambda a: row_sum(a) - row_max(where(a < row_max(a), column, -1)), "int64", a=a)


@case()
def maximum_with_nan(r: Draw) -> Case:
    a = r.floats(4, 77)
    a[1, 76], a[2, 0], a[3] = np.nan, np.nan, -np.inf
    return _of(lambda a, b: row_max(a) * b, a=a, b=r.floats(4, 1))


@case(kind=("chain", "rows"))
def in_vectors(r: Draw, kind: str) -> Case:
    """Large and aligned, so that a kernel can load several neighbours at a time."""

    def body(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr) -> Expr:
        y = where(d > 0, a * b, c + e)
        return y if kind == "chain" else y - row_max(y)

    shape = (3, 7, 2064)
    given = dict(a=r.floats(*shape, dtype="float16"), b=r.floats(2064), c=r.floats(7, 1))
    return _of(body, "bfloat16", **given, d=r.random((3, 1, 2064)) < 0.5, e=1.5)


@case()
def divide_integers(r: Draw) -> Case:
    a, b = np.array([-(2**63), 2**62 + 5, -7, 7, 0]), np.array([-(2**35), -2, -1, 0, 1, 3])
    return _of(
        lambda a, b: (
            functions.WRAPS[dtypes.int16](functions.floor_divide(a, b)) + functions.remainder(a, b)
        ),
        "int64",
        a=a[:, None],
        b=b,
    )


@case(dtype=("bfloat16", "int64", "bool"))
def take(r: Draw, dtype: str) -> Case:
    x = (r.floats(33, 4, 5) * 2).round().astype(dtype).T
    rows, columns = ints([[0], [-5], [5], [4]]), np.array([3, -1, 2**40, 0, -5])
    return Case(Take(axes=2, dtype=dtype), x=x, ids0=rows, ids1=columns)


@case()
def many_operands(r: Draw) -> Case:
    """The arguments exceed Vulkan's push constants."""
    given = dict(
        a=r.floats(5, 33), b=r.floats(33, dtype="bfloat16"), c=-1.5, d=ints(range(5))[:, None]
    )
    return _of(lambda a, b, c, d: where(a < 0, b * c, a + d), "float16", **given)


@case()
def add_number(r: Draw) -> Case:
    return _of(_BINARY["add"], a=r.floats(40_001), b=0.1)


@case()
def add_no_axes(r: Draw) -> Case:
    return _of(_BINARY["add"], a=np.array(1.5, "float32"), b=np.array(2, "int8"))


@case()
def mul_six_axes(r: Draw) -> Case:
    return _of(_BINARY["mul"], a=r.floats(2, 3, 2, 3, 2, 3), b=r.floats(3, 2, 3, 2, 3, 2).T)


@case(dtype=INTEGERS)
def add_integers(r: Draw, dtype: DType) -> Case:
    values = _whole_range(r, dtype)
    return _of(_BINARY["add"], dtype, a=values, b=values[0])


@case()
def mul_integer_number(r: Draw) -> Case:
    return _of(_BINARY["mul"], "int32", a=ints([1, -7, 2**24 + 1]), b=-3)


@case()
def compare_integers(r: Draw) -> Case:
    a = np.array([2**40, 2**40 + 1, -(2**40), 3])
    return _of(
        lambda a, b: where(language.equal(a, b), -1, where(a < b, a, b - 2**35)),
        "int64",
        a=a,
        b=2**40,
    )


@case(source=FLOATS, target=FLOATS)
def cast_floats(r: Draw, source: str, target: str) -> Case:
    values = np.concatenate([_EDGES, [1e-6, np.inf, -np.inf, np.nan], r.floats(500, scale=100)])
    with np.errstate(over="ignore"):
        return Case(copy_as(np.dtype(target)), a=values.astype(source))


@case(dtype=INTEGERS)
def cast_to_float(r: Draw, dtype: DType) -> Case:
    return Case(copy_as(dtypes.float32), a=_whole_range(r, dtype))


@case(dtype=(dtypes.int32, dtypes.uint64))
def cast_to_integer(r: Draw, dtype: DType) -> Case:
    edges = np.array([1e19, -1e19, 2e19, np.inf, np.nan], np.float32)
    return Case(copy_as(dtype), a=np.append(r.floats(99, scale=1000), edges))


@case(dtype=INTEGERS)
def copy_strided(r: Draw, dtype: DType) -> Case:
    return Case(copy_as(dtype), np.zeros((9, 15), dtype)[:, 1::2], a=_whole_range(r, dtype).T)


@case(dtype=INTEGERS)
def fill(r: Draw, dtype: DType) -> Case:
    return Case(Fill(dtype=dtype), np.zeros(7, dtype), value=np.iinfo(dtype).max - 1)


@case()
def fill_words(r: Draw) -> Case:
    return Case(Fill(dtype="bfloat16"), r.floats(100, 4, dtype="bfloat16"), value=-1.5)


@case()
def fill_strided(r: Draw) -> Case:
    return Case(Fill(), r.floats(9, 9)[1:, ::2], value=-np.inf)
