"""Elementwise work that has not been launched yet.

An eager op builds a formula and stores it at once. In a fused function, ops pass formulas to each
other, so that one launch does the work of many. Where a formula must be split into two launches
(`cut`), floats pass between them as float32, so the split changes no bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from string import ascii_lowercase
from typing import Any, NamedTuple, TypeVar

import numpy as np

from greta import dtypes
from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.expressions import Expr, Function, variable
from greta.expressions.language import column, constant
from greta.intents import Elementwise
from greta.ops.describe import check_out, shape_of
from greta.ops.planner import Plan, plan
from greta.ops.terms import Rule, Term
from greta.runtime import internal
from greta.runtime.layout import Shape
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_MOST_OPERANDS, _MOST_NODES, _MOST_REDUCTIONS = 12, 256, 8  # of one launch
_LITERAL = "="  # starts the name of a number that may be compiled into a kernel

# The ops that accept formulas as operands, and then return a formula.
FUSABLE: set[Callable[..., Any]] = set()


def fusable(function: F) -> F:
    FUSABLE.add(function)
    return function


class Stage(NamedTuple):
    """One entry of `Fused.explain`: what is fused together, and why the fusion ends there."""

    work: str
    why: str


@dataclass
class Site:
    """The context of a call's formulas: the stream, and a log of the launches."""

    stream: Stream
    fixed_numbers: bool = False  # whether Python numbers are the same in every call
    stages: list[Stage] = field(default_factory=list)


@dataclass(eq=False)
class Product:
    """A deferred matmul, which may still get an epilogue fused into it."""

    name: str
    plan: Plan
    operands: dict[str, Any]
    shape: Shape
    objection: str | None  # why it cannot take an epilogue, if it cannot
    _sums: Tensor | None = None

    def alone(self, site: Site, why: str) -> Tensor:
        if self._sums is None:
            self._sums = internal.empty(site.stream, self.shape, dtypes.float32)
            self.plan(**self.operands, out=self._sums, stream=site.stream)
            self.objection = why
            site.stages.append(Stage(self.name, why))
        return self._sums


@dataclass(frozen=True, eq=False)
class Formula:
    """A lazy tensor: an expression bound to its operands, not yet launched."""

    site: Site
    term: Term
    shape: Shape
    leaves: dict[str, Any]  # tensors, numbers and products, by the names of the term's variables
    ops: dict[object, str] = field(default_factory=dict)  # the name of each op that it holds
    width: int | None = None  # of the rows that it reduces
    dropped: bool = False  # whether the reduced axis is left out of `shape`

    @staticmethod
    def of(site: Site, x: Tensor | Product, dtype: DType) -> Formula:
        name = f"@{id(x)}"
        return Formula(site, Term.operand(name, dtype), x.shape, {name: x})

    @staticmethod
    def number(site: Site, value: float, literal: bool = True) -> Formula:
        dtype = dtypes.int64 if value < 2**63 else dtypes.uint64
        whole = isinstance(value, Integral)
        value, dtype = (int(value), dtype) if whole else (float(value), dtypes.float32)
        name = f"{_LITERAL * literal}{hex(value) if isinstance(value, int) else value}"
        return Formula(site, Term.operand(name, dtype)._replace(number=value), (), {name: value})

    @property
    def dtype(self) -> DType:
        return self.term.dtype

    def tensor(self, why: str) -> Tensor:
        """Materialise the formula, with floats as float32. A bare tensor is returned as it is."""
        (leaf, *more) = self.leaves.values()
        if not (self.ops or more):
            return leaf.alone(self.site, why) if isinstance(leaf, Product) else leaf
        if "stored" not in vars(self):
            dtype = dtypes.float32 if self.term.is_float else self.dtype
            vars(self)["stored"] = self.store(
                internal.empty(self.site.stream, self.shape, dtype), why
            )
        return vars(self)["stored"]  # type: ignore[no-any-return]

    def cut(self, why: str) -> Formula:
        return Formula.of(self.site, self.tensor(why), self.dtype)

    def store(self, out: Tensor | None = None, why: str = "") -> Tensor:
        site = self.site
        out = internal.empty(site.stream, self.shape, self.dtype) if out is None else out
        value, target = self.term.stored(out.dtype), out[..., None] if self.dropped else out
        inputs = [node for node in value.nodes() if node.name and node is not column]
        if site.fixed_numbers or len(inputs) > _MOST_OPERANDS:
            literals = [x for x in inputs if str(x.name).startswith(_LITERAL)]
            value = value.replace({x: _constant(self.leaves[str(x.name)], x) for x in literals})
            inputs = [x for x in inputs if x not in literals]

        given = {x: self.leaves[str(x.name)] for x in inputs}
        products = [x for x in inputs if isinstance(given[x], Product)]
        objections = {
            x: given[x].objection or self._objection(given[x], given, out) for x in products
        }
        host = next((x for x in reversed(products) if not objections[x]), None)
        for x in products:
            if x is not host:
                given[x] = given[x].alone(site, objections[x] or "one epilogue holds one product")

        inputs.sort(key=lambda x: x is not host)
        names = {
            x: variable(name, x.kind) for x, name in zip(inputs, ascii_lowercase, strict=False)
        }
        function = Function(tuple(names.values()), value.replace(names))
        operands, ops = [given[x] for x in inputs], ", ".join(self.ops.values()) or "copy"
        if host is None:
            intent = Elementwise(function=function, dtype=out.dtype)
            plan(intent, out.device)(*operands, out=target, stream=site.stream)
            site.stages.append(Stage(f"one launch of {ops}", why))
        else:
            _as_epilogue(operands[0], function, operands[1:], target, site.stream)
            site.stages.append(Stage(f"{operands[0].name}, with {ops} as its epilogue", why))
        return out

    def _objection(self, product: Product, given: dict[Expr, Any], out: Tensor) -> str | None:
        """Why this formula cannot run as that matmul's epilogue, or None if it can."""
        types = [x.dtype for x in (out, *given.values()) if isinstance(x, Tensor)]
        if self.width is not None:
            return "an epilogue sees no whole row, so it cannot reduce"
        if product.shape != self.shape:
            return f"its result of {product.shape} is broadcast to {self.shape}"
        if any(x.kind != "float" for x in given) or any(x not in dtypes.FLOATS for x in types):
            return "an epilogue reads and writes only floats"
        return None


def _constant(value: float, like: Expr) -> Expr:
    return constant(value - 2**64 if like.kind == "int" and value >= 2**63 else value, like.kind)


def _as_epilogue(
    product: Product, function: Function, operands: list[Any], out: Tensor, stream: Stream
) -> None:
    names = {x: variable(f"term_{x.name}") for x in function.inputs}  # to avoid name clashes
    epilogue = Function(tuple(names.values()), function.result.replace(names))
    intent = replace(product.plan.intent, epilogue=epilogue)  # type: ignore[call-arg]
    terms = dict(zip(epilogue.names[1:], operands, strict=True))
    plan(intent, out.device)(**product.operands, **terms, out=out, stream=stream)


def apply(
    op: str, rule: Rule, operands: Sequence[Any], out: Tensor | None, stream: Stream | None
) -> Tensor:
    """An elementwise op. If an operand is a formula, then so is the result."""
    return finish(op, combine(op, rule, *lift(op, operands, stream)), operands, out)


def finish(op: str, result: Formula, operands: Sequence[Any], out: Tensor | None) -> Tensor:
    if any(isinstance(x, Formula) for x in operands):
        return result  # type: ignore[return-value]  # Only `fuse` sees it.
    alike = next(x for x in (dtypes.FLOATS, dtypes.INTEGERS, [dtypes.bool_]) if result.dtype in x)
    check_out(op, out, result.shape, alike, result.site.stream.device)
    return result.store(out)


def lift(op: str, operands: Sequence[Any], stream: Stream | None) -> list[Formula]:
    for x in operands:
        if isinstance(x, bool):
            raise InvalidArgument(
                f"{op}: an operand is the Python bool {x}. If it came from == or !=, those compare "
                "identities, and greta.equal compares elements"
            )
    if (site := next((x.site for x in operands if isinstance(x, Formula)), None)) is None:
        first = next((x for x in operands if not isinstance(x, Real)), operands[0])
        shape_of(op, "an operand", first)
        site = Site(internal.stream_for(first.device, stream))

    def one(x: Any) -> Formula:
        if isinstance(x, Formula | Real):
            return x if isinstance(x, Formula) else Formula.number(site, x)  # type: ignore[arg-type]
        shape_of(op, "an operand that is no number", x)
        if x.device is not site.stream.device:
            raise InvalidArgument(
                f"{op}: an operand is on another device, {x.device!r}, than "
                f"{site.stream.device!r}; move it with device.tensor(x.numpy())"
            )
        return Formula.of(site, x, x.dtype)

    return list(map(one, operands))


def combine(op: str, rule: Rule, *operands: Formula) -> Formula:
    shapes = [x.shape for x in operands if x.term.number is None]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise InvalidArgument(f"{op}: shapes {listed} do not broadcast") from None
    each, reducing = _on_one_grid(operands, shape)
    try:
        term = rule(*(x.term for x in each))
    except InvalidArgument as error:
        raise InvalidArgument(f"{op}: {error}") from None

    if _too_large(term.expr) and (largest := max(operands, key=lambda x: len(x.ops))).ops:
        cut = largest.cut("one launch holds no more operands or steps")
        return combine(op, rule, *(cut if x is largest else x for x in operands))
    leaves = {name: leaf for x in each for name, leaf in x.leaves.items()}
    ops = {key: name for x in each for key, name in x.ops.items()} | {object(): op}
    rows = (reducing.width, reducing.dropped) if reducing else (None, False)
    return Formula(operands[0].site, term._replace(number=None), shape, leaves, ops, *rows)


def _too_large(value: Expr) -> bool:
    nodes = list(value.nodes())
    return (
        len(nodes) > _MOST_NODES
        or sum(node.reduces for node in nodes) > _MOST_REDUCTIONS
        or sum(not (node.name or _LITERAL).startswith(_LITERAL) for node in nodes) > _MOST_OPERANDS
    )


def _on_one_grid(operands: Sequence[Formula], shape: Shape) -> tuple[list[Formula], Formula | None]:
    """Make the operands fit one launch, which reduces rows of one width, and each row only once.

    An operand whose reduction does not fit is materialised first. Also returns one operand that
    still reduces, if any does.
    """
    each: list[Formula] = []
    kept: Formula | None = None
    for x in operands:
        if x.width is not None:
            own, whole = (x.shape, shape) if x.dropped else (x.shape[:-1], shape[:-1])
            if math.prod(own) != math.prod(whole) or (x.dropped and own != whole):
                x = x.cut("its result is broadcast over more rows")
            elif not (x.dropped or shape[-1] in (1, x.width)) or (
                kept and (kept.width, kept.dropped) != (x.width, x.dropped)
            ):
                x = x.cut("it meets rows of another width")
            else:
                kept = x
        each.append(x)
    if kept and kept.dropped:
        each = [x if x.dropped else _with_an_axis(x) for x in each]
    return each, kept


def _with_an_axis(x: Formula) -> Formula:
    """The formula, with a trailing axis of size 1 added to each of its tensors."""
    if any(isinstance(leaf, Product) for leaf in x.leaves.values()):
        x = x.cut("it meets the result of a reduction")
    tensors = {name: leaf for name, leaf in x.leaves.items() if isinstance(leaf, Tensor)}
    nodes = (node for node in x.term.expr.nodes() if node.name in tensors)
    value = x.term.expr.replace({node: variable(f"{node.name}'", node.kind) for node in nodes})
    leaves = x.leaves | {f"{name}'": leaf[..., None] for name, leaf in tensors.items()}
    return replace(x, term=x.term._replace(expr=value), leaves=leaves)


def reduce_rows(op: str, rule: Rule, x: Formula, keep: bool) -> Formula:
    """Reduce along the last axis with `rule`. That axis stays, with size 1, if `keep`."""
    if x.width is not None and (x.dropped or x.width != x.shape[-1]):
        x = x.cut("it is reduced along rows of another width")
    if _too_large((term := rule(x.term)).expr):
        x = x.cut("one launch holds no more operands or steps")
        term = rule(x.term)
    shape, ops = (*x.shape[:-1], *[1] * keep), x.ops | {object(): op}
    return Formula(x.site, term, shape, x.leaves, ops, x.shape[-1], dropped=not keep)
