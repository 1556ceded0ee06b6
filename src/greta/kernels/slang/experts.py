"""Mixture-of-experts routing, grouping and mixing on Vulkan. The matmuls are in products.py."""

from typing import Any

from greta import dtypes
from greta.intents import Mix, Route
from greta.kernels import routing
from greta.kernels.operands import tiles
from greta.kernels.slang import structs
from greta.kernels.slang.launch import THREADS, launch, numerics
from greta.kernels.table import Encoder, Kernel, with_portable
from greta.runtime.tensor import Tensor


def group(work: Encoder, choices: Tensor, experts: int, tile: int) -> Tensor:
    """Group the (row, expert) pairs into tiles of one expert each; see group.slang."""
    order = work.empty(((choices.size // tile + experts) * tile,), dtypes.uint32)
    struct = structs.Group(choices=choices, order=order, pairs=choices.size, tile=tile)
    launch(work, "group", experts, struct, THREADS=THREADS)
    return order


def _route(work: Encoder, intent: Route, out: tuple[Tensor, Tensor], **given: Tensor) -> None:
    struct = routing.route(work, intent, out, **given)
    symbols: dict[str, Any] = dict(EXPERTS=intent.experts, RIVALS=struct.rivals)
    symbols |= dict(SIGMOID=intent.scoring == "sigmoid", GROUPED=intent.grouped)
    symbols |= dict(BIASED=struct.bias is not None, SCALED=struct.scales is not None)
    threads = min(4 * intent.experts, work.info.threads)
    launch(work, "route", len(out[0]), struct, THREADS=threads, **symbols, **numerics(intent))


def _mix(work: Encoder, intent: Mix, out: Tensor, **given: Tensor) -> None:
    struct = routing.mix(work, intent, out, **given)
    workgroups = len(out) * tiles(intent.dim, THREADS)
    symbols: dict[str, Any] = dict(TOP_K=intent.top_k, WEIGHTED=struct.shares is not None)
    launch(work, "mix", workgroups, struct, THREADS=THREADS, **symbols, **numerics(intent))


KERNELS = with_portable(
    Kernel(Route, "route", "vector", "one workgroup a row; ranks by counting", _route),
    Kernel(Mix, "mix", "vector", "one thread an element, in float32", _mix),
)
