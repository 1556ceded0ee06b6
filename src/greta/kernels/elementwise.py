"""Elementwise ops for all kernel families: a copy or fill command if possible, else a kernel."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from greta.expressions import Function, program, variable
from greta.expressions.language import constant, where
from greta.intents import Elementwise, Fill, Take
from greta.intents.elementwise import copy_as
from greta.kernels import structs
from greta.kernels.table import Encoder, Kernel
from greta.runtime import internal, layout
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor

Launch = Callable[[Encoder, Function, structs.Elementwise], None]

_AXES = 4  # of one launch


def kernels(
    launch: Launch, gather: Callable[[Encoder, structs.Gather], None], slow_copies: int = 0
) -> list[Kernel]:
    """The table's entries, given how the family launches a function and a gather.

    In a graph, copies of up to `slow_copies` bytes between host and device also use the kernel,
    instead of a copy command.
    """

    def evaluate(work: Encoder, function: Function, out: Tensor, operands: Sequence[Any]) -> None:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        for shape, (target, *views) in _walks([out, *tensors], function.reduces):
            given = tuple(
                views.pop(0) if isinstance(x, Tensor) else np.uint64(program.bits(x, own.kind))
                for x, own in zip(operands, function.inputs, strict=True)
            )
            launch(work, function, structs.Elementwise(shape=shape, out=target, operands=given))

    def move_bits(work: Encoder, out: Tensor, source: Tensor | int) -> None:
        """Copy as integers, so that NaNs and denormals keep their bits."""
        out, source = _bits(out), _bits(source) if isinstance(source, Tensor) else source
        evaluate(work, copy_as(out.dtype).function, out, [source])

    def elementwise(work: Encoder, intent: Elementwise, out: Tensor, **given: Any) -> None:
        a, *_ = operands = [given[name] for name in intent.operands]
        if not (intent.is_copy and isinstance(a, Tensor) and a.dtype == out.dtype):
            return evaluate(work, intent.function, out, operands)
        crosses = "device" in (a.memory.kind, out.memory.kind) and a.memory.kind != out.memory.kind
        brief = crosses and work.capturing and out.nbytes <= slow_copies
        if brief or not (a.is_contiguous() and out.is_contiguous()):
            move_bits(work, out, a)
        elif internal.span(a) != internal.span(out):
            work.copy(out, a)

    def fill(work: Encoder, intent: Fill, out: Tensor, value: float) -> None:
        size = out.dtype.itemsize
        pattern = intent.bits(value).to_bytes(size, "little") * (8 // size)
        in_words = out.is_contiguous() and internal.is_aligned(out, 4) and out.nbytes % 4 == 0
        if in_words and pattern[:4] == pattern[4:]:
            work.fill(out, int.from_bytes(pattern[:4], "little"))
        else:
            move_bits(work, out, intent.bits(value))

    def take(work: Encoder, intent: Take, out: Tensor, x: Tensor, **indices: Tensor) -> None:
        each = [indices[name] for name in intent.operands[1:]]
        locate = _locating(*(ids.dtype.kind == "i" for ids in each))
        values = itertools.chain(*zip(each, x.shape, x.strides, strict=False))
        named: dict[str, Any] = dict(zip(locate.operands, values, strict=True))
        rest = slice(intent.axes, None)
        offsets = work.run(locate, **named)[(..., *[None] * len(x.shape[rest]))]
        first = internal.restrided(x, x.shape[rest], x.strides[rest])
        missing = Fill(dtype=x.dtype).bits(intent.missing)
        for shape, (target, *views) in _walks([_bits(out), _bits(first), offsets]):
            struct = structs.Gather(
                shape=shape, out=target, reach=x, missing=missing, operands=tuple(views)
            )
            gather(work, struct)

    method = "one pass over any strides, and one more for each reduction"
    return [
        Kernel(Elementwise, "elementwise", "vector", method, elementwise),
        Kernel(Fill, "fill", "vector", "a fill command, or one pass over any strides", fill),
        Kernel(Take, "gather", "vector", "offsets from the indices, then one pass", take),
    ]


def _bits(x: Tensor) -> Tensor:
    return internal.retyped(x, np.dtype(f"u{x.dtype.itemsize}"))


@cache
def _locating(*signed: bool) -> Elementwise:
    """An element's offset, from each axis's index, size and stride. It is -1 outside the tensor."""
    names = ("ids", "size", "stride")
    axes = [[variable(f"{name}{axis}", "int") for name in names] for axis in range(len(signed))]
    offset, known = constant(0, "int"), constant(True, "bool")
    for (ids, size, stride), from_end in zip(axes, signed, strict=True):
        index = where(ids < 0, ids + size, ids) if from_end else ids
        offset, known = offset + index * stride, known & (index >= 0) & (index < size)
    function = Function(tuple(itertools.chain(*axes)), where(known, offset, -1))
    return Elementwise(function=function, dtype="int64")


def _walks(tensors: list[Tensor], by_row: bool = False) -> Iterator[tuple[Shape, list[Tensor]]]:
    """Four-axis views of the broadcast tensors, one set per launch. If more than four axes remain
    after coalescing, there is a launch for each index of the outer ones.

    If `by_row`, the last axis is not coalesced, and the first tensor is not broadcast along it.
    """
    whole = np.broadcast_shapes(*(x.shape for x in tensors))
    strides = [layout.broadcast_strides(x.shape, x.strides, whole) for x in tensors]
    joined = len(whole) - by_row
    axes = layout.coalesce(whole[:joined], *(steps[:joined] for steps in strides))
    axes += [(whole[-1], tuple(steps[-1] for steps in strides))] if by_row else []
    axes = [(1, (0,) * len(tensors))] * (_AXES - len(axes)) + axes
    outer, (shape, inner) = axes[:-_AXES], zip(*axes[-_AXES:], strict=True)

    def view(i: int, index: tuple[int, ...]) -> Tensor:
        skip = sum(at * steps[i] for at, (_, steps) in zip(index, outer, strict=True))
        sizes = (*shape[:-1], tensors[0].shape[-1]) if i == 0 and by_row else shape
        return internal.restrided(tensors[i], sizes, tuple(steps[i] for steps in inner), skip)

    for index in itertools.product(*(range(size) for size, _ in outer)):
        yield shape, [view(i, index) for i in range(len(tensors))]
