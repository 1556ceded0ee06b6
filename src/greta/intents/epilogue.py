"""A matmul's epilogue: the function from its accumulators to its result."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from greta.expressions import Function, variable
from greta.expressions.language import tidy
from greta.intents.activations import ACTIVATIONS


class Epilogue(NamedTuple):
    """An elementwise function and its extra operands.

    The function's first two inputs are the accumulators of `weight` and of `up`; the second is
    unused if there is no `up`.

    Each further operand is a number, or a tensor of floats that broadcasts to the result.
    """

    function: Function
    operands: tuple[Any, ...]

    def then(self, after: Function | None, operands: Mapping[str, Any]) -> "Epilogue":
        """This epilogue followed by `after`, whose first input is this one's result."""
        if after is None:
            return self
        more = (operands[name] for name in after.names[1:])
        return Epilogue(_joined(self.function, after), (*self.operands, *more))


@cache
def _joined(first: Function, second: Function) -> Function:
    result, *others = second.inputs
    return Function((*first.inputs, *others), second.result.replace({result: first.result}))


def epilogue(
    activation: str | None, gated: bool, scale: Any = None, bias: Any = None, residual: Any = None
) -> Epilogue:
    """`activation(scale * sum + bias) * up + residual`, without what is not given."""
    scale = None if isinstance(scale, int | float) and scale == 1 else scale
    operands = {"scale": scale, "bias": bias, "residual": residual}
    given = {name: x for name, x in operands.items() if x is not None}
    return Epilogue(_function(activation, gated, *given), tuple(given.values()))


@cache
def _function(activation: str | None, gated: bool, *operands: str) -> Function:
    x = {name: variable(name) for name in ("sum", "up", *operands)}
    y = tidy(x["sum"] * tidy(x["scale"]) if "scale" in x else x["sum"])
    if "bias" in x:
        y = tidy(y + tidy(x["bias"]))
    if activation:
        y = tidy(ACTIVATIONS[activation](y))
    if gated:
        y = tidy(y * tidy(x["up"]))
    if "residual" in x:
        y = tidy(y + tidy(x["residual"]))
    return Function(tuple(x.values()), y)
