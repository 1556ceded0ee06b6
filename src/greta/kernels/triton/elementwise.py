"""Expressions and gathers on CUDA and HIP."""

import math
from typing import Any

import numpy as np

from greta.expressions import Function, program
from greta.kernels import elementwise, structs
from greta.kernels.operands import next_power_of_two, tiles
from greta.kernels.table import Encoder
from greta.kernels.triton.expressions import generated
from greta.kernels.triton.launch import PLAIN, Options, launch, stride
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

BLOCK = 1024  # elements per thread block, for functions with no reduction
_SLOW_COPIES = 1 << 18  # bytes. Up to this size, a kernel beats switching to a copy engine.
_EACH = 16  # row elements per thread; doubled for two or more reductions


def row_block(work: Encoder, width: int, sums: int) -> tuple[int, Options]:
    block, each = next_power_of_two(width, 64, 4096), _EACH * min(sums, 2)
    return block, Options(warps=next_power_of_two(block // each // work.info.subgroup_size))


def _operands(
    struct: structs.Elementwise | structs.Gather, function: Function | None = None
) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The kernel's first two arguments, and the sizes of the axes that it walks."""
    # Axes of size 1 occur only at the front. A reduction needs at least one axis before the row.
    least = 2 if function and function.reduces else 1
    axes = max(least, 1 + sum(size > 1 for size in struct.shape[:-1]))

    def strides(x: Tensor) -> tuple[Any, ...]:
        return (*x.strides[-axes:-1], stride(x.strides[-1]))

    def operand(index: int, x: Any) -> tuple[Any, ...]:
        if isinstance(x, Tensor):
            return x, strides(x)
        is_float = function and function.inputs[index].kind == "float"
        return (x.astype("uint32").view("float32") if is_float else x,)

    operands = tuple(operand(*each) for each in enumerate(struct.operands))
    return dict(out=(Out(struct.out), strides(struct.out)), operands=operands), struct.shape[-axes:]


def _evaluate(work: Encoder, function: Function, struct: structs.Elementwise) -> None:
    (given, shape), count = _operands(struct, function), math.prod(struct.shape)
    given["FUNCTION"] = generated(function)
    if not function.reduces:
        given.update(shape=shape[1:], count=count, BLOCK=BLOCK)
        launch(work, "elementwise.elementwise", tiles(count, BLOCK), **given)
        return
    reductions = len(program.sweeps(function)) - 1
    block, options = row_block(work, shape[-1], reductions)
    launch(
        work,
        "elementwise.rowwise",
        math.prod(shape[:-1]),
        options,
        **given,
        shape=shape[1:-1],
        width=shape[-1],
        out_width=struct.out.shape[-1],
        REDUCTIONS=reductions,
        MAXIMA=program.maxima(function),
        INTEGERS=program.integers(function),
        BLOCK=block,
        HELD=shape[-1] <= block,
    )


def _gather(work: Encoder, struct: structs.Gather) -> None:
    (given, shape), count = _operands(struct), struct.out.size
    given.update(
        shape=shape[1:], count=count, missing=np.uint64(struct.missing), reach=struct.reach
    )
    blocks, nbytes = tiles(count, BLOCK), 2 * struct.out.nbytes
    launch(work, "elementwise.gather", blocks, PLAIN, 0, nbytes, **given, BLOCK=BLOCK)


KERNELS = elementwise.kernels(_evaluate, _gather, _SLOW_COPIES)
