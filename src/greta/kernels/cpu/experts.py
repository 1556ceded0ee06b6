"""MoE routing and mixing on the CPU. The expert matmuls are in products.py."""

from greta.intents import Mix, Route
from greta.kernels import routing
from greta.kernels.cpu.launch import launch, named
from greta.kernels.table import Encoder, Kernel, with_portable
from greta.runtime.tensor import Tensor


def _route(work: Encoder, intent: Route, out: tuple[Tensor, Tensor], **given: Tensor) -> None:
    launch(work, named(intent, "route"), len(out[0]), routing.route(work, intent, out, **given))


def _mix(work: Encoder, intent: Mix, out: Tensor, **given: Tensor) -> None:
    launch(work, named(intent, "mix"), len(out), routing.mix(work, intent, out, **given))


KERNELS = with_portable(
    Kernel(Route, "route", "vector", "one task a row", _route),
    Kernel(Mix, "mix", "vector", "one task a row, in float32", _mix),
)
