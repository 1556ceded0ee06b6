"""Compiling and launching a Triton kernel. Its signature follows from the values given."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from greta import dtypes
from greta.compilers import cache as disk
from greta.compilers import triton
from greta.compilers.programs import promised
from greta.compilers.triton.job import Constant, Job, Parameter, Slot
from greta.drivers.protocol import DeviceInfo
from greta.kernels.triton import tables
from greta.runtime import internal
from greta.runtime.tensor import Tensor
from greta.runtime.work import Argument, Out, Work

_DESCRIPTOR_BYTES = 128
_POINTERS = {
    dtypes.float32: "*fp32",
    dtypes.float16: "*fp16",
    dtypes.bfloat16: "*bf16",
    dtypes.bool_: "*u8",
    **{dtype: f"*{dtype.kind}{8 * dtype.itemsize}" for dtype in dtypes.INTEGERS},
}


class Varying(int):
    """A count that changes from call to call, so no kernel is specialised on it."""


class Options(NamedTuple):
    warps: int = 4
    stages: int = 1  # of a loop's software pipeline
    mfma: int = 0  # the side of AMD's matrix instruction
    aligned: bool = True  # whether to tell the compiler what is a multiple of 16
    descriptors: int = 0  # the number of TMA descriptors that the kernel creates
    registers: int = 0  # a limit for each thread, on NVIDIA


PLAIN = Options()


def stride(step: int) -> int | Constant:
    """Specialise on a stride of 1, which lets the compiler vectorise loads."""
    return Constant(1) if step == 1 else step


def launch(
    work: Work,
    kernel: str,
    blocks: int,
    options: Options = PLAIN,
    flops: int = 0,
    nbytes: int = 0,
    /,
    **arguments: Any,
) -> None:
    """Run the kernel "module.function" of source/. Upper-case arguments are compile-time constants;
    the others must come in the order of the function's parameters."""
    passed: dict[str, list[Argument]] = {name: [] for name in arguments}
    slots = tuple(
        (name, Constant(value) if name.isupper() else _slot(value, passed[name], options.aligned))
        for name, value in arguments.items()
    )
    slots += (("OVERLAP", Constant(tables.hopper_features(work.info))),)
    program = promised(
        work.device,
        (kernel, slots, options),
        kernel,
        lambda: triton.start(_job(work.info, kernel, slots, options)),
    )
    struct = {name: tuple(values) for name, values in passed.items() if values}
    size = blocks * options.descriptors * _DESCRIPTOR_BYTES
    struct["scratch"] = (Out(work.empty((size,), dtypes.uint8)) if size else None, None)
    work.launch(program, blocks, struct, flops, nbytes)


def _slot(value: Any, passed: list[Argument], aligned: bool) -> Slot:
    match value:
        case Tensor() | Out():
            passed.append(value)
            x = value.tensor if isinstance(value, Out) else value
            return Parameter(_POINTERS[x.dtype], aligned and internal.is_aligned(x, 16))
        case int():
            passed.append(value if value < 2**31 else np.uint64(value))
            by_16 = aligned and value % 16 == 0 and not isinstance(value, Varying)
            return Parameter("i32" if value < 2**31 else "i64", by_16)
        case None:
            return Constant(None)
        case Constant():
            return value
        case tuple():
            return tuple(_slot(item, passed, aligned) for item in value)
        case np.unsignedinteger():
            passed.append(value)
            return Parameter("i64")
        case _:
            passed.append(np.float32(value))
            return Parameter("fp32")


def _job(
    device: DeviceInfo, kernel: str, slots: tuple[tuple[str, Slot], ...], options: Options
) -> Job:
    module, function = kernel.split(".")
    # With FMA contraction on, the compiler's choice of what to fuse would vary with the tile.
    settings = dict(num_warps=options.warps, num_stages=options.stages, enable_fp_fusion=False)
    if options.mfma:
        settings["matrix_instr_nonkdim"] = options.mfma
    if options.registers and device.backend == "cuda":
        settings["maxnreg"] = options.registers
    return Job(
        module=f"{__package__}.source.{module}",
        function=function,
        digest=sources(),
        architecture=device.target,
        slots=slots,
        options=tuple(settings.items()),
        shared_memory=device.shared_memory,
        overlaps=tables.hopper_features(device),
        scratch=options.descriptors * _DESCRIPTOR_BYTES,
    )


@cache
def sources() -> str:
    here = Path(__file__).parent
    paths = [here / "layout.py", *sorted(here.glob("source/*.py"))]
    return disk.key(*(path.read_bytes() for path in paths))
