"""Elementwise work for any family: a copy or fill command where one will do, else its kernel."""

from collections.abc import Callable
from typing import Any

from greta.intents import Elementwise, Fill
from greta.kernels import arguments
from greta.kernels.arguments import Struct
from greta.kernels.table import Encoder, Kernel
from greta.runtime.tensor import Tensor


def kernels(launch: Callable[[Encoder, Struct], None], slow_copies: int = 0) -> list[Kernel]:
    """The table's entries, given how the family launches its elementwise kernel.

    In a graph, the kernel also takes copies of up to `slow_copies` bytes to and from the host.
    """

    def elementwise(work: Encoder, intent: Elementwise, out: Tensor, a: Tensor, **b: Any) -> None:
        plain = intent.operation == "copy" and not intent.activation and a.dtype == out.dtype
        crosses = "device" in (a.memory.kind, out.memory.kind) and a.memory.kind != out.memory.kind
        brief = crosses and work.capturing and out.nbytes <= slow_copies
        if brief or not (plain and a.is_contiguous() and out.is_contiguous()):
            for struct in arguments.elementwise(intent, out, a, **b):
                launch(work, struct)
        elif a._span() != out._span():
            work.copy(out, a)

    def fill(work: Encoder, intent: Fill, out: Tensor, value: float) -> None:
        size = out.dtype.itemsize
        pattern = intent.bits(value).to_bytes(size, "little") * (8 // size)
        if (
            out.is_contiguous()
            and out._span().start % 4 == out.nbytes % 4 == 0
            and pattern[:4] == pattern[4:]
        ):
            work.fill(out, int.from_bytes(pattern[:4], "little"))
        else:
            for struct in arguments.fill(intent, out, value):
                launch(work, struct)

    return [
        Kernel(Elementwise, "vector", "one pass over any strides", elementwise),
        Kernel(Fill, "vector", "a fill command, or one pass over any strides", fill),
    ]
