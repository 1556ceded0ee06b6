"""Powers and logarithms in decimal arithmetic. Those of maths libraries differ in the last bit."""

from decimal import ROUND_HALF_EVEN, Context
from functools import lru_cache

_DECIMAL = Context(prec=25, rounding=ROUND_HALF_EVEN, Emin=-999, Emax=999, traps=[])


def log(x: float) -> float:
    return float(_DECIMAL.ln(_DECIMAL.create_decimal(float(x))))


@lru_cache(64)
def falling(base: float, count: int, period: int) -> tuple[float, ...]:
    """`base ** (-i / period)` for each i below `count`."""
    step = _DECIMAL.divide(_DECIMAL.ln(_DECIMAL.create_decimal(float(base))), -max(period, 1))
    return tuple(float(_DECIMAL.exp(_DECIMAL.multiply(step, i))) for i in range(count))
