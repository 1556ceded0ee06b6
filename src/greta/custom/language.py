"""What `Kernel` asks of a language."""

from typing import Any, NamedTuple, Protocol, TypeAlias

from greta.drivers.commands import Program
from greta.runtime.work import Arguments, Work

Triple: TypeAlias = tuple[int, int, int]


class Prepared(NamedTuple):
    program: Program
    arguments: Arguments
    block: Triple | None = None  # set if the code fixes the block size and the shared memory
    shared_bytes: int = 0
    scratch: int | None = None  # Triton's hidden arguments: the bytes that each thread block needs


class Language(Protocol):
    title: str
    name: str  # of the kernel

    @property
    def backends(self) -> tuple[str, ...]: ...

    def bind(
        self, positional: tuple[Any, ...], named: dict[str, Any], work: Work
    ) -> dict[str, Any]:
        """The arguments by name, which is also what a `grid` function is given."""

    def prepare(self, arguments: dict[str, Any], work: Work) -> Prepared:
        """Check the arguments, and compile if need be."""
