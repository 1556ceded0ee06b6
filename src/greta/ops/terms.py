"""Expressions that have an element type, and each op's rule for its expression and result type.

Types follow PyTorch's rules. Whatever its type, a float is computed in float32.
"""

import sys
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from greta import dtypes
from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.expressions import Expr, functions, kind_of, language, variable
from greta.expressions.functions import WRAPS, is_nan
from greta.expressions.language import where
from greta.intents.elementwise import named

LEAST = -(2**63)


class Term(NamedTuple):
    expr: Expr
    dtype: DType
    number: float | None = None  # set for a Python number, which is weakly typed

    @staticmethod
    def operand(name: str, dtype: DType) -> "Term":
        if dtype == dtypes.bool_:
            return Term(~language.equal(variable(name), 0), dtype)
        return Term(variable(name, kind_of(dtype)), dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    def as_float(self) -> Expr:
        if abs(self.number or 0) > sys.float_info.max and isinstance(self.number, int):
            raise InvalidArgument(f"{named(self.number)} is too large for a float")
        if self.expr.name:  # A kernel converts what it reads.
            return variable(self.expr.name, "float")
        x = language.cast(self.expr, dtypes.float32)
        return where(x < 0, x + 2.0**64, x) if self.dtype == dtypes.uint64 else x

    def as_int(self) -> Expr:
        if self.number is not None and not LEAST <= self.number < 2**64:
            raise InvalidArgument(f"{named(self.number)} is too large for an integer")
        if self.expr.name:
            return variable(self.expr.name, "int")
        return language.cast(self.expr, dtypes.int64)

    def as_mask(self) -> Expr:
        if self.dtype != dtypes.bool_:
            raise InvalidArgument(
                f"it takes tensors of bool, not of {self.dtype}; compare, or cast"
            )
        return self.expr

    def read(self, dtype: DType) -> Expr:
        return self.as_float() if dtype in dtypes.FLOATS else self.as_int()

    def stored(self, dtype: DType) -> Expr:
        """The expression to store as `dtype`, without a final cast that the store does anyway."""
        done_by_storing = f"to_{self.dtype if self.dtype in WRAPS else dtype}"
        if self.expr.primitive and self.expr.primitive.name == done_by_storing:
            return self.expr.args[0]
        return self.read(dtype)


Rule: TypeAlias = Callable[..., Term]


def promoted(a: DType, b: DType) -> DType:
    floats = {dtype for dtype in (a, b) if dtype in dtypes.FLOATS}
    if floats:
        return floats.pop() if len(floats) == 1 else dtypes.float32
    wider = np.promote_types(a, b)
    return wider if wider in dtypes.CODES else dtypes.int64


def common(*terms: Term) -> DType:
    """The promoted type.

    A Python number counts only if its kind (bool, integer, float) is higher than the tensors'.
    """
    dtype = reduce(promoted, (x.dtype for x in terms if x.number is None), dtypes.bool_)
    for x in terms:
        if dtype == dtypes.bool_ or (x.is_float and dtype not in dtypes.FLOATS):
            dtype = promoted(dtype, x.dtype)
    return dtype


def typed(value: Expr, dtype: DType) -> Term:
    """A term of `dtype` from a float32 or int64 value. A narrow integer wraps around."""
    if dtype == dtypes.bool_:
        return Term(~language.equal(value, 0), dtype)
    return Term(WRAPS[dtype](value) if dtype in WRAPS else value, dtype)


def cast(x: Term, dtype: DType) -> Term:
    if dtype in dtypes.FLOATS:
        return Term(language.cast(x.as_float(), dtype), dtype)
    return typed(x.read(x.dtype if dtype == dtypes.bool_ else dtype), dtype)


def arithmetic(function: Callable[..., Expr], on_masks: bool = True) -> Rule:
    def rule(*terms: Term) -> Term:
        if (dtype := common(*terms)) == dtypes.bool_ and not on_masks:
            raise InvalidArgument("it takes numbers, not bool; masks have &, |, ^ and ~")
        return typed(function(*(x.read(dtype) for x in terms)), dtype)

    return rule


def of_floats(function: Callable[..., Expr]) -> Rule:
    """The rule of a float function. Integer operands give float32."""

    def rule(*terms: Term) -> Term:
        dtype = common(*terms)
        value = function(*(x.as_float() for x in terms))
        return Term(value, dtype if dtype in dtypes.FLOATS else dtypes.float32)

    return rule


def of_integers(function: Callable[..., Expr]) -> Rule:
    def rule(*terms: Term) -> Term:
        for dtype in (common(*terms), *(x.dtype for x in terms if x.dtype != dtypes.bool_)):
            if dtype not in dtypes.INTEGERS or dtype == dtypes.uint64:
                raise InvalidArgument(f"it takes integers that fit int64, not {dtype}")
        return arithmetic(function)(*terms)

    return rule


def of_masks(function: Callable[..., Expr]) -> Rule:
    return lambda *terms: Term(function(*(x.as_mask() for x in terms)), dtypes.bool_)


def _beyond_int64(x: Term) -> Expr:
    """Where a uint64 is 2^63 or more, and so reads as a negative int64."""
    return x.as_int() < 0 if x.dtype == dtypes.uint64 else language.constant(False, "bool")


def _compared(x: Term, y: Term, compare: Callable[[Expr, Expr], Expr]) -> Expr:
    if (dtype := common(x, y)) in dtypes.FLOATS:
        # A number is first rounded to the tensor's type, so that x equals the value it was given.
        return compare(*(z.as_float() if z.number is None else cast(z, dtype).expr for z in (x, y)))
    plain = compare(x.as_int(), y.as_int())
    if dtypes.uint64 not in (x.dtype, y.dtype):
        return plain
    high = [language.cast(_beyond_int64(z), dtypes.int64) for z in (x, y)]
    return where(language.equal(*high), plain, compare(*high))


def comparison(compare: Callable[[Expr, Expr], Expr]) -> Rule:
    return lambda x, y: Term(_compared(x, y, compare), dtypes.bool_)


def choose(condition: Term, x: Term, y: Term) -> Term:
    dtype = common(x, y)
    return typed(where(condition.as_mask(), x.read(dtype), y.read(dtype)), dtype)


def extreme(compare: Callable[[Expr, Expr], Expr]) -> Rule:
    """The rule of maximum or minimum: the first operand if it wins or is NaN, else the second."""

    def rule(x: Term, y: Term) -> Term:
        wins = _compared(x, y, compare)
        return choose(Term(wins | is_nan(x.as_float()) if x.is_float else wins, dtypes.bool_), x, y)

    return rule


def power(x: Term, y: Term) -> Term:
    exponent = y.number
    if exponent == 0.5:
        return of_floats(lambda base, _: language.sqrt(base))(x, y)
    if common(x, y) not in dtypes.FLOATS:
        if exponent is None or not 0 <= exponent < 2**64:
            raise InvalidArgument("an integer's exponent must be a number from 0; cast to a float")
    elif exponent is None or abs(exponent) > 16 or exponent % 1 != 0:
        return of_floats(functions.power)(x, y)
    whole = int(exponent)

    def product(base: Expr, _: Expr) -> Expr:
        size = functions.whole_power(base, abs(whole))
        return 1 / size if whole < 0 else size

    return arithmetic(product)(x, y)


def absolute(x: Term) -> Term:
    return x if x.dtype.kind in "ub" else arithmetic(abs)(x)


def ordered(x: Term, descending: bool = False) -> Expr:
    """Sort keys whose signed order is that of x. The mapping is its own inverse."""
    if x.is_float:
        return -x.as_float() if descending else x.as_float()
    key = x.as_int() + LEAST if x.dtype == dtypes.uint64 else x.as_int()
    return -1 - key if descending else key
