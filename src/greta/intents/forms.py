"""The forms in which matmuls read their input, and the op that converts to any of them."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from greta import dtypes
from greta.dtypes import DType
from greta.intents.base import Intent, Result
from greta.intents.formats import GROUP
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor


@dataclass(frozen=True)
class Form:
    """How rows of activations are stored for a product."""

    dtype: DType  # the type in which values are multiplied
    # Row scales are a separate tensor, and multiply the row's sums. Group scales are stored inline.
    scales: Literal["row", "group"] | None = None
    layout: str | None = None  # the name of a layout specific to a kernel family
    unit: int = 1  # Rows are padded with zeros to a multiple of this many values,
    spare: int = 0  # and each unit is followed by this many elements' worth of extra space.

    @property
    def plain(self) -> bool:
        """Whether it is an ordinary tensor, which any op can write."""
        return self == Form(self.dtype)

    @property
    def stored(self) -> DType:
        return self.dtype if self.dtype in dtypes.CODES else dtypes.uint8

    @property
    def passed(self) -> DType:
        """The type for activations on their way to or from a product that reads this form. FP8 is
        so coarse that bfloat16 adds little to its error, and halves their bytes."""
        coarse = self.dtype in (dtypes.float8, dtypes.float8_fnuz)
        return dtypes.bfloat16 if coarse else dtypes.float32

    def width(self, depth: int) -> int:
        """The length of a stored row, in elements of `dtype`."""
        return -(-depth // self.unit) * (self.unit + self.spare)

    def __str__(self) -> str:
        scales = {"row": " with a scale for each row", "group": f" with a scale for each {GROUP}"}
        return f"{self.dtype}{scales[self.scales] if self.scales else ''}"


class Staged(NamedTuple):
    """Activations converted to a form. They represent a float32 tensor of `shape`."""

    form: Form
    shape: Shape
    data: Tensor  # [rows, width]
    scales: Tensor | None = None  # float32 [rows], if each row has one

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.data,) if self.scales is None else (self.data, self.scales)

    def columns(self, span: slice) -> Tensor:
        """The data of those columns. `span` must start at a multiple of the form's unit."""
        return self.data[:, self.form.width(span.start) : self.form.width(span.stop)]


@dataclass(frozen=True, kw_only=True)
class Stage(Intent):
    """Convert x [..., depth] to a form, after RMSNorm if the weight `norm` is given.

    Its results are the tensors of `Staged`.
    """

    form: Form
    depth: int
    norm_eps: float | None = None

    operands = ("x", "norm")
    required = 1

    def result(self, x: Tensor, norm: Tensor | None = None) -> tuple[Result, ...]:
        self._tensor("x", x, (..., self.depth), [self.dtype])
        return results(self.form, x.shape)


def results(form: Form, shape: Shape) -> tuple[Result, ...]:
    """The tensors that hold rows of that shape."""
    rows = math.prod(shape[:-1])
    data = Result((rows, form.width(shape[-1])), form.stored, [form.stored])
    scales = Result((rows,), dtypes.float32, [dtypes.float32])
    return (data, scales) if form.scales == "row" else (data,)
