"""Python's operators, for tensors and for the proxies that `greta.fuse` traces with."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


@cache
def ops() -> Any:
    """The ops behind the methods of tensors and devices.

    The import is lazy, as they are in a higher layer.
    """
    return import_module("greta.ops.methods")


def picks(key: Any) -> bool:
    """Whether `key` uses advanced indexing (a tensor, an array or a list), and so needs a copy."""
    return any(
        isinstance(item, Operators | list) or (isinstance(item, np.ndarray) and item.ndim > 0)
        for item in (key if isinstance(key, tuple) else (key,))
    )


def _operator(
    symbol: str, reflected: bool = False, in_place: bool = False
) -> Callable[[T, Any], T]:
    def method(self: T, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented  # NumPy then reads the tensor, and computes on the host.
        operands = (other, self) if reflected else (self, other)
        function = ops().OPERATORS[symbol]
        return function(*operands, out=self) if in_place else function(*operands)

    return method


def _three(
    symbol: str,
) -> tuple[Callable[[T, Any], T], Callable[[T, Any], T], Callable[[T, Any], T]]:
    return _operator(symbol), _operator(symbol, reflected=True), _operator(symbol, in_place=True)


class Operators:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _three("+")
    __sub__, __rsub__, __isub__ = _three("-")
    __mul__, __rmul__, __imul__ = _three("*")
    __truediv__, __rtruediv__, __itruediv__ = _three("/")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three("//")
    __mod__, __rmod__, __imod__ = _three("%")
    __pow__, __rpow__, __ipow__ = _three("**")
    __and__, __rand__, __iand__ = _three("&")
    __or__, __ror__, __ior__ = _three("|")
    __xor__, __rxor__, __ixor__ = _three("^")
    __lt__, __le__, __gt__, __ge__ = (
        _operator("<"),
        _operator("<="),
        _operator(">"),
        _operator(">="),
    )
    __matmul__ = _operator("@")

    def __neg__(self: T) -> T:
        return ops().OPERATORS["-x"](self)  # type: ignore[no-any-return]

    def __invert__(self: T) -> T:
        return ops().OPERATORS["~x"](self)  # type: ignore[no-any-return]

    def __abs__(self: T) -> T:
        return ops().OPERATORS["abs"](self)  # type: ignore[no-any-return]
