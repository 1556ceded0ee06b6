"""Everything that determines the binary of a Triton kernel."""

from typing import Any, NamedTuple, TypeAlias


class Parameter(NamedTuple):
    """A parameter that is passed at launch, of a Triton type such as "*bf16" or "i32"."""

    type: str
    by_16: bool = False  # whether the number, or the address, is known to be a multiple of 16


class Constant(NamedTuple):
    """A parameter that is compiled in."""

    value: Any


class Generated(NamedTuple):
    """A constant that is a Triton function: the source of a module that defines `generated`."""

    source: str


Slot: TypeAlias = "Parameter | Constant | tuple[Slot, ...]"


class Job(NamedTuple):
    module: str
    function: str
    digest: str  # of the sources
    architecture: str
    slots: tuple[tuple[str, Slot], ...]  # by name; the parameters in the function's order
    options: tuple[tuple[str, Any], ...]  # Triton's
    shared_memory: int  # the kernel's limit, in bytes
    overlaps: bool = False
    scratch: int = 0  # bytes of global scratch per thread block, for TMA descriptors
