"""What a kernel family gives the planner, and what the planner gives a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from greta.drivers.protocol import DeviceInfo
from greta.dtypes import Array, DType
from greta.intents import Intent, Numerics
from greta.intents.formats import Encoded
from greta.intents.forms import Form, Staged
from greta.kernels.tuning import Search
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor
from greta.runtime.work import Work

T = TypeVar("T")
Ask: TypeAlias = Callable[[Any, DeviceInfo], T]  # about an intent on a device
Path: TypeAlias = Literal["matrix", "vector", "fused vector", "composed"]


class Encoder(Work, ABC):
    """A recording of work, through which a kernel can also run other intents."""

    @abstractmethod
    def results(self, intent: Intent, *outs: Tensor, **operands: Any) -> tuple[Tensor, ...]:
        """Run an intent. Operands that are None are omitted. Without `outs`, the results are
        allocated."""

    @abstractmethod
    def input_for(self, product: Intent, shape: Shape, writer: Intent) -> Tensor | Staged:
        """Allocate the input of `product` in the form that it reads, for `writer` to `write`.

        If the writer's kernel cannot write that form, the buffer has the form's `passed` type, and
        the product converts it itself.
        """

    @abstractmethod
    def write(self, intent: Intent, out: Tensor | Staged, **operands: Any) -> None:
        """Run an intent into `out`, with a conversion pass only if its kernel cannot write that
        form."""

    def run(self, intent: Intent, out: Tensor | None = None, **operands: Any) -> Tensor:
        (result,) = self.results(intent, *(() if out is None else (out,)), **operands)
        return result


class Operands(NamedTuple):
    """The form of a matmul's input, and the type in which its weights are multiplied."""

    input: Form
    weight: DType


class Variant(NamedTuple):
    """One of the launches among which a kernel picks for each call. All give the same bits."""

    name: str
    when: str  # for people: the calls that it fits
    launch: Callable[[Any], None]
    fits: Callable[[Any], bool] = lambda call: True
    offered: Callable[[str, DeviceInfo], bool] = lambda format, device: True


def launch_first(variants: Sequence[Variant], format: str, device: DeviceInfo, call: Any) -> None:
    next(v for v in variants if v.offered(format, device) and v.fits(call)).launch(call)


@dataclass(frozen=True)
class Kernel:
    """One way to serve an intent.

    `encode(work, intent, out, **operands)` gets checked operands, and an `out` that is not empty,
    is contiguous in the intent's order, and overlaps only operands that the intent allows. For an
    intent with several results, `out` is a tuple.
    """

    serves: type[Intent]
    name: str
    path: Path
    method: str  # for people: how it works
    encode: Callable[..., None]
    objection: Ask[str | None] = lambda intent, device: None  # why it cannot, if it cannot
    numerics: Numerics = "invariant"  # It serves only intents that ask for these.
    # The operand types, keyed by weight format (or by dtype, for a plain tensor or KV cache). A
    # product's x may arrive already staged in that form.
    operands: Ask[Mapping[str, Operands]] = lambda intent, device: {}
    settings: Ask[Mapping[str, int]] = lambda intent, device: {}  # the numbers that decide its bits
    variants: Sequence[Variant] = ()  # The first that is offered and fits is launched.
    # whether the kernel can write `out` in a given form
    writes: Callable[[Any, Form], bool] = lambda intent, form: False
    steps: Callable[[Any], Sequence[Intent]] = lambda intent: ()  # if it is composed of others


def as_portable(*kernels: Kernel) -> list[Kernel]:
    """The same entries for portable mode, whose bits intents/portable defines."""
    return [replace(kernel, numerics="portable") for kernel in kernels]


def with_portable(*kernels: Kernel) -> list[Kernel]:
    """Entries for both invariant and portable mode."""
    return [*kernels, *as_portable(*kernels)]


@dataclass(frozen=True)
class KernelFamily:
    kernels: Sequence[Kernel]  # The first with no objection is taken.
    pack: Callable[[Encoded], Array]  # whole panels of a weight, as uint8 [panels, bytes]
    search: Search | None = None  # if its products have tiles to choose from
    panel: int = 1  # how many weight rows are packed together; a divisor of 128
    rescales: bool = True  # whether its kernels need a segment's peak, to fit float16
