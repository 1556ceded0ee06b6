"""A function as straight-line code, and its value in NumPy."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from greta.dtypes import Array
from greta.errors import Unsupported
from greta.expressions.language import (
    Expr,
    Function,
    Kind,
    Primitive,
    column,
    row_max,
    tidy,
    to_int,
)

_TYPES = {"float": np.float32, "int": np.int64, "bool": np.bool_}


class Operation(NamedTuple):
    """Its `op` is a native primitive's name, or else "input" or "constant"."""

    op: str
    kind: Kind
    args: tuple[int, ...] = ()  # earlier steps
    value: int = 0  # an input's index, or a constant's bits


class Sweep(NamedTuple):
    """One pass over the elements. Its last step gives its value.

    A sweep with a reduction folds those values along the row. A sweep's inputs are the function's
    own, then the element's column index, then each earlier sweep's result.
    """

    steps: tuple[Operation, ...]
    reduction: Primitive | None = None


@cache
def sweeps(function: Function, portable: bool = False) -> tuple[Sweep, ...]:
    """One sweep for each reduction, and then the sweep that gives the result."""
    result = _native(function.result, portable)
    reductions = [node for node in result.nodes() if node.reduces]
    inputs = {node: index for index, node in enumerate((*function.inputs, column, *reductions))}

    def steps(value: Expr) -> tuple[Operation, ...]:
        nodes = {node: i for i, node in enumerate(value.nodes(lambda node: not node.reduces))}
        return tuple(_step(node, nodes, inputs) for node in nodes)

    return (*(Sweep(steps(n.args[0]), n.primitive) for n in reductions), Sweep(steps(result)))


def maxima(function: Function) -> int:
    """Bit i says whether sweep i takes a row's maximum. The other reductions are sums."""
    return sum((sweep.reduction is row_max) << i for i, sweep in enumerate(sweeps(function)))


def integers(function: Function) -> int:
    """Bit i says whether sweep i gives integers."""
    return sum((sweep.steps[-1].kind == "int") << i for i, sweep in enumerate(sweeps(function)))


def bits(value: float, kind: Kind) -> int:
    """A number's bit pattern on a device. Integers wrap around, and floats overflow."""
    if kind != "float":
        return int(value) % 2**64
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


def _step(node: Expr, places: Mapping[Expr, int], inputs: Mapping[Expr, int]) -> Operation:
    if node in inputs:
        return Operation("input", node.kind, value=inputs[node])
    if node.primitive is None:
        assert node.constant is not None
        return Operation("constant", node.kind, value=bits(node.constant, node.kind))
    return Operation(node.primitive.name, node.kind, tuple(places[arg] for arg in node.args))


def _native(root: Expr, portable: bool) -> Expr:
    """The expression with every `definition` inlined, so that only native primitives remain."""
    done: dict[Expr, Expr] = {}
    for node in root.nodes():
        primitive, args = node.primitive, [done[arg] for arg in node.args]
        if primitive is None:
            done[node] = node
        elif primitive.definition:
            done[node] = _native(primitive.definition(*args), portable)
        elif portable and not primitive.portable:
            raise Unsupported(f'numerics="portable" does not cover {primitive.name}, in {root}')
        else:
            done[node] = args[0] if primitive is tidy and not portable else node.of(*args)
    return done[root]


def reference(function: Function, *operands: Any) -> Array:
    """In float64, with every primitive exact."""
    given = list(map(_read, function.inputs, operands))
    shape = np.broadcast_shapes(*(x.shape for x in given))
    values: dict[Expr, Any] = dict(zip(function.inputs, given, strict=True))
    values[column] = np.arange(shape[-1] if shape else 1)
    with np.errstate(all="ignore"):
        for node in function.result.nodes():
            if node.primitive:
                args = [values[arg] for arg in node.args]
                args = [np.broadcast_to(args[0], shape)] if node.reduces else args
                values[node] = node.primitive.exact(*args)
            elif node not in values:
                values[node] = node.constant
    return np.asarray(values[function.result])


def portable(
    function: Function, own: Mapping[Primitive, Callable[..., Any]], *operands: Any
) -> Array:
    """In float32, step by step as a device takes them. `own` has portable mode's primitives."""
    values: dict[Expr, Any] = dict(zip(function.inputs, operands, strict=True))
    root = _native(function.result, portable=True)
    for node in root.nodes():
        value = values.get(node, node.constant)
        if node.primitive:
            value = own.get(node.primitive, node.primitive.exact)(*(values[x] for x in node.args))
        values[node] = np.asarray(value, _TYPES[node.kind])
    return np.asarray(values[root])


def _read(variable: Expr, operand: Any) -> Array:
    x = np.asarray(operand)
    if variable.kind == "float":
        return x.astype(np.float64)
    return (
        x.astype(np.int64) if x.dtype.kind in "iub" else np.asarray(to_int.exact(x.astype(float)))
    )
