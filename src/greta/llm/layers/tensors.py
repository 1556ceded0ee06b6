"""Declarations of the tensors that a block needs, by GGUF's names less "blk.N." and ".weight"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from greta.ops.weight import Weight
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor

M = TypeVar("M")
V = TypeVar("V")


def spans(*sizes: int) -> list[slice]:
    """The slices of consecutive parts with those sizes."""
    return [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]


@dataclass
class Group(Generic[M, V]):
    """One block's tensors. The bias of `name` is the vector `name.bias`."""

    matrices: dict[str, M] = field(default_factory=dict)
    vectors: dict[str, V] = field(default_factory=dict)


Weights: TypeAlias = Group[Weight, Tensor]


@dataclass(frozen=True)
class Vector:
    name: str
    size: int
    bias: bool = False

    def shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.{kind}": (self.size,) for kind in ("weight", "bias")[: 1 + self.bias]}


@dataclass(frozen=True)
class Floats:
    """Tensors, named with their suffixes, that are concatenated into one of float32."""

    name: str
    members: Mapping[str, Shape]

    def shapes(self) -> dict[str, Shape]:
        return dict(self.members)


@dataclass(frozen=True)
class Projections:
    """Matrices that read the same input, each with its number of rows."""

    rows: Mapping[str, int]
    columns: int
    bias: bool = False
    fused: str | None = None  # Some files hold them all as the rows of one tensor of this name.
    stacked: bool = False  # They become one weight, which is called `fused`.
    exact: bool = False  # They are small and sensitive to rounding, so they stay in float32.

    def shapes(self) -> dict[str, Shape]:
        weights = {f"{name}.weight": (rows, self.columns) for name, rows in self.rows.items()}
        return weights | {f"{name}.bias": (rows,) for name, rows in self.rows.items() if self.bias}


@dataclass(frozen=True)
class ExpertProjections:
    """Like `Projections`, with a matrix for each expert."""

    experts: int
    rows: Mapping[str, int]
    columns: int
    fused: str | None = None
    suffix: str = "_exps"  # ends the names of the stacked tensor and of the weight

    def shapes(self) -> dict[str, Shape]:
        each = self.rows.items()
        return {f"{n}{self.suffix}.weight": (self.experts, rows, self.columns) for n, rows in each}


@dataclass(frozen=True)
class Table:
    """A constant that is computed from the config, and not read from a file."""

    name: str
    values: tuple[float, ...] | tuple[tuple[float, ...], ...]

    def shapes(self) -> dict[str, Shape]:
        return {}


class Stack(NamedTuple):
    """A matrix whose rows lie in several places of a file."""

    parts: list[Any]

    @property
    def shape(self) -> Shape:
        return sum(map(len, self.parts)), *self.parts[0].shape[1:]


@dataclass(frozen=True)
class Converted:
    """A tensor that some files store in place of the tensors that `convert` derives from it.

    Names include their suffixes. It must be declared before the tensors that it provides.
    """

    name: str
    shape: Shape
    convert: Callable[[Any], Mapping[str, Any]]

    def shapes(self) -> dict[str, Shape]:
        return {}


Wanted: TypeAlias = Vector | Floats | Projections | ExpertProjections | Table | Converted
