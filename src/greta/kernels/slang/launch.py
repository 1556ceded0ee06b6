"""Compiling and launching a Slang kernel."""

from pathlib import Path
from typing import Any

from greta.compilers import slang
from greta.compilers.programs import program
from greta.drivers.protocol import Binary
from greta.expressions import Function
from greta.intents.base import Summing
from greta.kernels.fields import Struct
from greta.kernels.slang import generated
from greta.kernels.table import Encoder
from greta.runtime.tensor import Tensor

THREADS = 256  # of the kernels that can take any multiple of 32


def launch(
    work: Encoder,
    name: str,
    workgroups: int,
    struct: Struct,
    flops: int = 0,
    nbytes: int = 0,
    function: Function | None = None,
    steady: bool = False,
    **defines: Any,
) -> None:
    """Run `name`.slang with `defines` as its preprocessor symbols.

    SUBGROUP also pins the subgroup size, and PORTABLE forbids fusing or reordering float
    operations. A kernel that has variants must be `steady`, or the driver might contract a multiply
    and an add into an FMA in one variant and not in another.
    """
    portable, listed = "PORTABLE" in defines, struct.listed

    def binary() -> Binary:
        symbols = {key: str(value).lower() for key, value in defines.items()}
        text = generated.arguments(type(struct), listed)
        if function:
            symbols["OPERANDS"] = str(listed)
            text += generated.expression(function, portable)
        source = Path(__file__).with_name(f"{name}.slang")
        code = slang.build(source, symbols, portable, text, steady)
        return Binary(name, code, work.info.subgroup_size if "SUBGROUP" in defines else None)

    identity: tuple[object, ...] = (name, tuple(defines.items()), type(struct), listed, function)
    work.launch(program(work.device, identity, binary), workgroups, struct.packed(), flops, nbytes)


def numerics(intent: Summing) -> dict[str, Any]:
    """The PORTABLE symbol, for kernels that serve both invariant and portable mode."""
    return {"PORTABLE": True} if intent.numerics == "portable" else {}


def aligned(*tensors: Tensor | None) -> bool:
    """Whether every row can be read eight elements at a time, with 16-byte loads."""
    return all(
        x.shape[-1] % 8 == 0
        and x.offset % 16 == 0
        and all(
            size == 1 or stride * x.dtype.itemsize % 16 == 0
            for size, stride in zip(x.shape[:-1], x.strides, strict=False)
        )
        for x in tensors
        if x is not None
    )
