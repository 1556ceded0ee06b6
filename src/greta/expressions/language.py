"""Expressions, and the primitives that they are made of."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType

Kind: TypeAlias = Literal["float", "int", "bool"]  # On a device: float32, int64 and a mask.
Value: TypeAlias = "Expr | float"


def kind_of(dtype: DType) -> Kind:
    return "float" if dtype in dtypes.FLOATS else "int"


@dataclass(frozen=True, eq=False)
class Primitive:
    """An operation of the language.

    Each kernel family implements those that have no `definition`.
    """

    name: str
    exact: Callable[..., Any]  # in NumPy, on float64, int64 and bool
    takes: tuple[Kind, ...] = ("float",)  # the kinds that its arguments may share
    gives: Kind | None = None  # the result's kind; by default, the arguments'
    portable: bool = True  # whether portable mode covers it
    definition: Callable[..., Expr] | None = None  # how devices compute it from other primitives
    reduces: bool = False  # It gives one value for a whole row.

    def __call__(self, *values: Value) -> Expr:
        args = _alike(self.name, values, self.takes)
        return _node(self, args, self.gives or args[0].kind)


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A node of an expression. Nodes are interned, so comparing and hashing go by identity."""

    primitive: Primitive | None  # None for a variable or a constant
    args: tuple[Expr, ...]
    kind: Kind
    name: str | None = None  # of a variable
    constant: float | None = None
    depth: int = 0

    def __add__(self, other: Value) -> Expr:
        return add(self, other)

    def __radd__(self, other: float) -> Expr:
        return add(other, self)

    def __sub__(self, other: Value) -> Expr:
        return subtract(self, other)

    def __rsub__(self, other: float) -> Expr:
        return subtract(other, self)

    def __mul__(self, other: Value) -> Expr:
        return multiply(self, other)

    def __rmul__(self, other: float) -> Expr:
        return multiply(other, self)

    def __truediv__(self, other: Value) -> Expr:
        return divide(self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return divide(other, self)

    def __neg__(self) -> Expr:
        return self * -1

    def __abs__(self) -> Expr:
        return _absolute(self) if self.kind == "float" else where(self < 0, -self, self)

    def __lt__(self, other: Value) -> Expr:
        return less(self, other)

    def __gt__(self, other: Value) -> Expr:
        return less(other, self)

    def __le__(self, other: Value) -> Expr:
        return less(self, other) | equal(self, other)

    def __ge__(self, other: Value) -> Expr:
        return less(other, self) | equal(self, other)

    def __and__(self, other: Expr) -> Expr:
        return where(self, other, False)

    def __or__(self, other: Expr) -> Expr:
        return where(self, True, other)

    def __invert__(self) -> Expr:
        return where(self, False, True)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value until it runs, so it cannot choose a branch")

    def __repr__(self) -> str:
        if self.primitive is None:
            return self.name or repr(self.constant)
        return f"{self.primitive.name}({', '.join(map(repr, self.args))})"

    def nodes(self, into: Callable[[Expr], bool] = lambda node: True) -> Iterator[Expr]:
        """Each node once, in post-order. A node's arguments are visited only if `into(node)`.

        The deepest argument comes first, so that few values are live at a time.
        """
        seen: set[Expr] = set()

        def visit(node: Expr) -> Iterator[Expr]:
            if node not in seen:
                seen.add(node)
                for arg in sorted(node.args, key=lambda x: -x.depth) if into(node) else ():
                    yield from visit(arg)
                yield node

        return visit(self)

    def of(self, *args: Expr) -> Expr:
        """The same primitive, applied to other arguments of the same kinds."""
        return _node(self.primitive, args, self.kind)

    def replace(self, by: Mapping[Expr, Expr]) -> Expr:
        """With other expressions in the place of some variables."""
        done: dict[Expr, Expr] = {}
        for node in self.nodes():
            done[node] = (
                node.of(*map(done.__getitem__, node.args)) if node.args else by.get(node, node)
            )
        return done[self]

    @property
    def reduces(self) -> bool:
        return self.primitive is not None and self.primitive.reduces


@dataclass(frozen=True)
class Function:
    """An expression of named operands. They are broadcast to one shape before a reduction."""

    inputs: tuple[Expr, ...]
    result: Expr

    def __post_init__(self) -> None:
        if unbound := {node for node in self.result.nodes() if node.name} - {*self.inputs, column}:
            raise TypeError(f"{self.result} has variables that are not its inputs: {unbound}")

    def __str__(self) -> str:
        return str(self.result)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(str(x.name) for x in self.inputs)

    @cached_property
    def reduces(self) -> bool:
        return any(node.reduces for node in self.result.nodes())

    @cached_property
    def outside(self) -> tuple[str, ...]:
        """The operands that it reads outside its reductions. They give the result its width."""
        used = set(self.result.nodes(lambda node: not node.reduces))
        return tuple(str(x.name) for x in self.inputs if x in used)


def function(body: Callable[..., Expr], kind: Kind = "float") -> Function:
    """Trace a Python function, whose parameters all become variables of that kind."""
    inputs = tuple(variable(name, kind) for name in inspect.signature(body).parameters)
    return Function(inputs, body(*inputs))


def variable(name: str, kind: Kind = "float") -> Expr:
    """An operand of any element type, converted as by `cast` when it is read."""
    return _node(None, (), kind, name=name)


def constant(value: float, kind: Kind) -> Expr:
    convert = {"float": float, "int": int, "bool": bool}[kind]
    return _node(None, (), kind, constant=convert(value))


def where(condition: Expr, x: Value, y: Value) -> Expr:
    args = _alike("where", (x, y), ("float", "int", "bool"))
    return _node(_WHERE, (*_alike("where", (condition,), ("bool",)), *args), args[0].kind)


def cast(x: Expr, dtype: DType) -> Expr:
    """To a float type it rounds to nearest even. To an integer it drops the fraction."""
    if x.kind == "bool":
        return where(x, 1.0, 0.0) if dtype in dtypes.FLOATS else where(x, 1, 0)
    if dtype not in dtypes.FLOATS:
        return x if x.kind == "int" else to_int(x)
    x = x if x.kind == "float" else to_float(x)
    return _ROUNDINGS[dtype](x) if dtype in _ROUNDINGS else x


_nodes: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def _node(primitive: Primitive | None, args: tuple[Expr, ...], kind: Kind, **leaf: Any) -> Expr:
    key = (primitive, args, kind, repr(leaf))  # The text tells 0.0 from -0.0.
    depth = max((arg.depth + 1 for arg in args), default=0)
    return _nodes.setdefault(key, Expr(primitive, args, kind, depth=depth, **leaf))


def _alike(name: str, values: tuple[Value, ...], allowed: tuple[Kind, ...]) -> tuple[Expr, ...]:
    """A Python number takes the kind of the expressions beside it, if it can."""

    def own(x: Value) -> Kind:
        return "bool" if isinstance(x, bool) else "int" if isinstance(x, int) else "float"

    kinds = {x.kind for x in values if isinstance(x, Expr)} or {*map(own, values)}
    kinds |= {"float" for x in values if isinstance(x, float)}
    if len(kinds) != 1 or (kind := kinds.pop()) not in allowed:
        wanted = " or ".join(allowed)
        raise TypeError(f"{name} takes values of one kind, {wanted}, and not {values}")
    return tuple(x if isinstance(x, Expr) else constant(x, kind) for x in values)


def _truncated(x: Array) -> Array:
    """What fits neither int64 nor uint64 gives 0."""
    x = np.where((abs(x) <= 2.0**63) | ((x > 0) & (x < 2.0**64)), x, 0)
    return np.where(x < 2.0**63, x, x - 2.0**64).astype(np.int64)


def _quotient(x: Array, y: Array) -> Any:
    return (x - np.fmod(x, y)) // y


def _rounding(dtype: DType) -> Primitive:
    return Primitive(f"to_{dtype}", lambda x: np.asarray(x).astype(dtype).astype(np.result_type(x)))


_NUMBERS: tuple[Kind, ...] = ("float", "int")

add = Primitive("add", np.add, _NUMBERS)  # Integers wrap around.
subtract = Primitive("subtract", np.subtract, _NUMBERS)
multiply = Primitive("multiply", np.multiply, _NUMBERS)
divide = Primitive("divide", np.divide, portable=False)
quotient = Primitive("quotient", _quotient, ("int",))  # towards zero, and not by 0 or -1
less = Primitive("less", np.less, _NUMBERS, "bool")
equal = Primitive("equal", np.equal, _NUMBERS, "bool")
to_float = Primitive("to_float", lambda x: np.asarray(x, np.float64), ("int",), "float")
to_int = Primitive("to_int", _truncated, gives="int")
exp = Primitive("exp", np.exp, portable=False)
log = Primitive("log", np.log, portable=False)
sqrt = Primitive("sqrt", np.sqrt, portable=False)

# Portable mode has versions of its own of these three.
decay = Primitive("decay", lambda x: np.exp2(-abs(x)))
reciprocal = Primitive("reciprocal", np.reciprocal)  # only from 2^-50 to 2^120
tidy = Primitive("tidy", lambda x: x)  # portable mode's flush; a no-op in the default mode

row_sum, row_max = (  # A NaN is the largest.
    Primitive(name, partial(fold, axis=-1, keepdims=True), _NUMBERS, portable=False, reduces=True)
    for name, fold in (("row_sum", np.sum), ("row_max", np.max))
)
column = _node(None, (), "int", name="column")  # within a reduction: the element's place in its row

_absolute = Primitive("absolute", np.abs)
_WHERE = Primitive("where", np.where, ("float", "int", "bool"))
_ROUNDINGS = {dtype: _rounding(dtype) for dtype in (dtypes.float16, dtypes.bfloat16)}

# The primitives that a kernel family computes for each element.
NATIVE = (
    *(add, subtract, multiply, divide, quotient, less, equal, _WHERE, _absolute),
    *(to_float, to_int, *_ROUNDINGS.values(), exp, log, sqrt, decay, reciprocal, tidy),
)
