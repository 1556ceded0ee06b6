"""Expressions and gathers on Vulkan."""

import math
from typing import Any

from greta import dtypes
from greta.expressions import Function, program
from greta.kernels import elementwise, structs
from greta.kernels.operands import tiles
from greta.kernels.slang.launch import THREADS, aligned, launch
from greta.kernels.table import Encoder
from greta.runtime.tensor import Tensor

_MANY = 1 << 11  # elements. Fewer are not worth compiling a shader specialised on their types.
_SHORT_ROW = 512


def _along(x: object) -> bool:
    return isinstance(x, Tensor) and x.strides[-1] != 0


def _in_vectors(x: Tensor) -> bool:
    return x.strides[-1] == 1 and aligned(x)


def _addressing(function: Function, struct: structs.Elementwise) -> dict[str, Any]:
    """The symbols of operands.slang."""
    out, walked = struct.out, [x for x in struct.operands if isinstance(x, Tensor) and _along(x)]
    writes = out.dtype in dtypes.FLOATS and _in_vectors(out)
    if not (
        math.prod(struct.shape) >= _MANY
        and struct.shape[-1] % 8 == 0
        and (writes or function.reduces)
        and all(x.kind == "float" for x in function.inputs)
        and all(x.dtype in (*dtypes.FLOATS, dtypes.bool_) and _in_vectors(x) for x in walked)
    ):
        return {"AXES": 4}
    codes = (dtypes.CODES[x.dtype] if isinstance(x, Tensor) else 0 for x in (*struct.operands, out))
    return {
        "AXES": 1 + sum(size > 1 for size in struct.shape[:-1]),
        "TYPES": ",".join(map(str, codes)),
        "ALONG": sum(_along(x) << index for index, x in enumerate(struct.operands)),
        **({"WHOLE_ROWS": True} if writes and function.reduces else {}),
    }


def _evaluate(work: Encoder, function: Function, struct: structs.Elementwise) -> None:
    symbols = _addressing(function, struct)
    if function.reduces:
        name, workgroups = "rowwise", math.prod(struct.shape[:-1])
        symbols.update(
            THREADS=64 if struct.shape[-1] <= _SHORT_ROW else THREADS,
            REDUCTIONS=len(program.sweeps(function)) - 1,
            MAXIMA=program.maxima(function),
            INTEGERS=program.integers(function),
        )
    else:
        each = 8 if "TYPES" in symbols else 1
        name, workgroups = "elementwise", tiles(math.prod(struct.shape), each * THREADS)
        symbols.update(THREADS=THREADS)
    launch(work, name, workgroups, struct, function=function, steady=True, **symbols)


def _gather(work: Encoder, struct: structs.Gather) -> None:
    workgroups, nbytes = tiles(struct.out.size, THREADS), 2 * struct.out.nbytes
    launch(work, "gather", workgroups, struct, nbytes=nbytes, THREADS=THREADS, AXES=4)


KERNELS = elementwise.kernels(_evaluate, _gather)
