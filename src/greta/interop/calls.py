"""The ops offered to PyTorch and JAX, as intents with their operands."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from greta import dtypes, intents
from greta.intents import Intent, formats
from greta.intents.formats import Packed, Segment
from greta.intents.products import UNPACKED
from greta.ops.describe import shape_of
from greta.ops.planner import family, plan
from greta.runtime import internal
from greta.runtime.device import Device
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

_HEADS = "batch, heads, tokens, dim"


class Call(NamedTuple):
    intent: Intent
    operands: dict[str, Any]

    def check(self) -> None:
        """Only shapes and types are looked at, so the tensors need no memory."""
        self.intent.result(**{name: x for name, x in self.operands.items() if x is not None})

    def run(self, out: Tensor, stream: Stream) -> None:
        intent, operands = self
        if isinstance(intent, intents.Linear) and _InPlace.suits(operands["weight"], intent):
            weight = _InPlace(operands["weight"])
            intent, operands = replace(intent, format=weight.formats), operands | {"weight": weight}
        plan(intent, out.device)(**operands, out=out, stream=stream)

    def finish(self, out: Tensor) -> None:
        """Run on the CPU, where a library expects its result when the call returns."""
        self.run(out, _host_stream(out.device))
        out.device._dispatcher.synchronize(touching=out.memory._block())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Call:
    shape_of("linear", "x", x, "..., in")
    outputs, inputs = shape_of("linear", "weight", weight, "out, in")
    intent = intents.Linear(
        in_features=inputs, out_features=outputs, format=UNPACKED, dtype=x.dtype, **settings
    )
    return Call(intent, dict(x=x, weight=weight, bias=bias))


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, **settings: Any) -> Call:
    dim = shape_of("norm", "x", x, "..., dim")[-1]
    return Call(
        intents.Norm(dim=dim, dtype=x.dtype, **settings), dict(x=x, weight=weight, bias=bias)
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor | None,
    counts: Tensor | None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    **settings: Any,
) -> Call:
    """With `keys` and `counts` as `masks.attend` makes them, k and v must be contiguous."""
    _, heads, _, dim = shape_of("attention", "q", q, _HEADS)
    kv_heads, v_dim = (
        shape_of("attention", "k", k, _HEADS)[1],
        shape_of("attention", "v", v, _HEADS)[3],
    )
    settings |= dict(heads=heads, kv_heads=kv_heads, head_dim=dim, v_head_dim=v_dim, dtype=q.dtype)
    if keys is None:
        return Call(intents.Attention(**settings), dict(q=q, k=k, v=v, mask=mask, sinks=sinks))
    intent = intents.PagedAttention(**settings)
    intent._tensor("v", v, (*k.shape[:3], v_dim))
    pools = dict(k=_pages(k), v=_pages(v), page_table=keys, lengths=counts)
    return Call(intent, dict(q=q, **pools, sinks=sinks))


def _pages(x: Tensor) -> Tensor:
    """View dense k or v as overlapping pages of one key each.

    Key i of sequence b is page b * heads * keys + i.
    """
    batch, heads, keys, dim = x.shape
    pages = max(0, (batch - 1) * heads * keys + keys)
    return internal.restrided(x, (pages, heads, 1, dim), (dim, keys * dim, dim, 1))


class _InPlace(Packed):
    """A plain matrix viewed as a packed weight: on CUDA and HIP, float weights are row-major."""

    def __init__(self, matrix: Tensor) -> None:
        self.device, self.shape = matrix.device, matrix.shape
        self.formats = (formats.resolve(matrix.dtype).name,)
        data = matrix.memory.view((1, matrix.nbytes), dtypes.uint8, matrix.offset)
        self._segments = (Segment(self.formats[0], len(matrix), data, peak=0),)

    @staticmethod
    def suits(matrix: Tensor, intent: Intent) -> bool:
        return (
            matrix.device.kind in ("cuda", "rocm")
            and matrix.dtype == intent.dtype
            and matrix.is_contiguous()
            and internal.is_aligned(matrix, 16)
            and len(matrix) % family(matrix.device).panel == 0
            and matrix.shape[1] % formats.GROUP == 0  # as a packed weight's rows are padded
        )


@lru_cache(maxsize=1)
def _host_stream(device: Device) -> Stream:
    return device.stream()
