"""An epilogue, as source/epilogue.py takes it."""

from typing import Any, NamedTuple

from greta.expressions import Function
from greta.kernels.fields import is_by_row
from greta.kernels.triton.expressions import generated
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out


class Epilogue(NamedTuple):
    function: Function
    out: Tensor
    operands: tuple[Tensor | float, ...]
    scales: Tensor | None = None  # of the rows of x
    weight_scales: tuple[float, float] | None = None  # for the sums, and for those of `up`

    def of(self, columns: slice) -> "Epilogue":
        operands = tuple(x[..., columns] if isinstance(x, Tensor) else x for x in self.operands)
        return self._replace(out=self.out[:, columns], operands=operands)

    def arguments(self, portable: bool = False) -> dict[str, Any]:
        out = Out(self.out), self.out.strides[0]
        return dict(
            epilogue=(*out, self.scales, self.weight_scales, tuple(map(_operand, self.operands))),
            FUNCTION=generated(self.function, portable),
        )


def _operand(x: Tensor | float) -> tuple[Any, ...]:
    if not isinstance(x, Tensor):
        return (float(x),)
    return (x, *x.strides) if is_by_row(x) else (x, *x.strides[:-1])
