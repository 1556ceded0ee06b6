"""What a kernel family gives the planner, and what the planner gives a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from greta.drivers.protocol import DeviceInfo
from greta.dtypes import Array, DType
from greta.intents import Intent, Numerics
from greta.intents.formats import Encoded
from greta.runtime.tensor import Tensor
from greta.runtime.work import Work


class Encoder(Work, ABC):
    """Work to which a kernel can add other intents."""

    @abstractmethod
    def run(self, intent: Intent, out: Tensor | None = None, **operands: Any) -> Tensor: ...


def _never(intent: Any, device: DeviceInfo) -> None:
    return None


@dataclass(frozen=True)
class Kernel:
    """One way to serve an intent.

    `encode(work, intent, out, **operands)` gets checked operands, and an `out` that is not empty,
    is contiguous in the intent's order, and overlaps only operands that the intent allows.
    """

    serves: type[Intent]
    path: Literal["matrix", "vector", "fused vector", "composed"]
    method: str  # for people: how it works, and in which types
    encode: Callable[..., None]
    objection: Callable[[Any, DeviceInfo], str | None] = _never  # why it cannot, if it cannot
    parts: Callable[[Any], Sequence[Intent]] = lambda intent: ()  # worth explaining as well
    details: Callable[[Any, DeviceInfo], str | None] = _never  # what it chose for this intent
    numerics: Numerics = "invariant"  # It serves only intents that ask for these.


def as_portable(*kernels: Kernel) -> list[Kernel]:
    """As entries that give the bits of intents/portable."""
    return [replace(kernel, numerics="portable") for kernel in kernels]


def with_portable(*kernels: Kernel) -> list[Kernel]:
    """The entries of kernels that serve either numerics."""
    return [*kernels, *as_portable(*kernels)]


@dataclass(frozen=True)
class Family:
    kernels: Sequence[Kernel]  # The first with no objection is taken.
    pack: Callable[[Encoded], Array]  # whole panels of a weight, as uint8 [panels, bytes]
    panel: int = 1  # the rows that it lays out together; a divisor of 128
    rescales: bool = True  # whether its kernels need a segment's peak, to fit float16
    # For a format, the type to which its products round x, if they simply cast it.
    casts: Mapping[str, DType] = field(default_factory=dict)
