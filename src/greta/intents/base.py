"""What all intents share."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, cast, get_args

from greta import dtypes
from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor

Phase: TypeAlias = Literal["prefill", "decode"]
Numerics: TypeAlias = Literal["invariant", "portable"]


class Result(NamedTuple):
    shape: Shape | None  # None: that of `out`, which must be given
    dtype: DType  # the default
    allowed: Collection[DType] = dtypes.FLOATS  # the dtypes that `out` may have


@dataclass(frozen=True, kw_only=True)
class Intent:
    """An op descriptor: every size, type and option that affects the order of the op's sums.

    The number of rows is never part of it, so one plan serves any number of rows with the same
    bits.
    """

    dtype: Any = "float32"  # of the first operand

    operands: ClassVar[tuple[str, ...]]  # in the order in which a plan takes them
    required: ClassVar[int]  # how many leading operands must be given
    written: ClassVar[tuple[str, ...]] = ()  # operands that the op writes, besides `out`
    uniform: ClassVar[bool] = False  # All of `out` gets one value, so its elements may alias.
    in_place: ClassVar[tuple[str, ...]] = ()  # operands that `out` may alias without a copy
    out_order: ClassVar[tuple[int, ...] | None] = None  # the result's axes in memory order
    any_strides: ClassVar[bool] = False  # whether kernels can write an `out` of any strides
    element_types: ClassVar[tuple[DType, ...]] = dtypes.FLOATS

    # `result(**operands)` checks tensors. `reference(**operands)` takes float64 or integer arrays.
    # Both give a tuple if there are several results.
    result: ClassVar[Callable[..., Any]]
    reference: ClassVar[Callable[..., Any]]

    def __post_init__(self) -> None:
        self._set("dtype", dtypes.resolve(self.dtype))
        self._choice("the element type", self.dtype, self.element_types)
        self._validate()

    def _validate(self) -> None:
        """Check the fields, and settle those that have a derived default."""

    def results(self, **operands: Any) -> tuple[Result, ...]:
        found: Result | tuple[Result, ...] = self.result(**operands)
        return (found,) if isinstance(found, Result) else found

    def order_of(self, rank: int) -> list[int]:
        """The axes of a result in memory order. Axes from `rank` on are left out."""
        return [axis for axis in self.out_order or range(rank) if axis < rank]

    def reads_out(self, **operands: Any) -> bool:
        """Whether the result depends on what `out` held."""
        return False

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)

    def _fail(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{type(self).__name__}: {problem}")

    def _choice(self, name: str, value: object, choices: Collection[Any]) -> None:
        if value not in choices:
            raise self._fail(
                f"{name} is {value}, but must be one of {', '.join(map(str, choices))}"
            )

    def _counts(self, *fields: str, least: int = 1) -> None:
        for field in fields:
            value = getattr(self, field)
            if not isinstance(value, Integral) or int(value) < least:
                raise self._fail(f"{field} is {value!r}, but must be a whole number from {least}")
            self._set(field, int(value))

    def _number(
        self, name: str, value: object, least: float = -math.inf, most: float = math.inf
    ) -> None:
        if (
            not isinstance(value, Real)
            or not math.isfinite(value)
            or not least <= float(value) <= most
        ):
            bounds = (
                "" if least == -math.inf else f" from {least}" + f" to {most}" * (most < math.inf)
            )
            raise self._fail(f"{name} is {value!r}, but must be a finite number{bounds}")

    def _tensor(
        self,
        name: str,
        value: object,
        shape: tuple[Any, ...],
        types: Collection[DType] = dtypes.FLOATS,
    ) -> None:
        """In `shape`, a string names a free size, and a leading ... stands for any axes."""
        if not isinstance(value, Tensor):
            raise self._fail(f"{name} must be a greta.Tensor, not {type(value).__name__}")
        self._choice(f"the type of {name}", value.dtype, types)
        open_ended = shape[:1] == (...,)
        fixed = shape[open_ended:]
        if not (
            (value.ndim >= len(fixed) if open_ended else value.ndim == len(fixed))
            and all(
                isinstance(want, str) or want == size
                for want, size in zip(fixed[::-1], value.shape[::-1], strict=False)
            )
        ):
            wanted = ", ".join("..." if size is ... else str(size) for size in shape)
            raise self._fail(f"{name} has shape {value.shape}, but must be [{wanted}]")


@dataclass(frozen=True, kw_only=True)
class Summing(Intent):
    """An intent with a `numerics` option, as its bits depend on the kernel's algorithm."""

    numerics: Numerics = "invariant"

    def __post_init__(self) -> None:
        check_numerics(self.numerics)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class Phased(Summing):
    phase: Phase = "prefill"

    def __post_init__(self) -> None:
        self._choice("phase", self.phase, get_args(Phase))
        super().__post_init__()


def check_numerics(numerics: str) -> Numerics:
    if numerics not in get_args(Numerics):
        raise InvalidArgument(f'numerics is {numerics!r}, but must be "invariant" or "portable"')
    return cast(Numerics, numerics)
