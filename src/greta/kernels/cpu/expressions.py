"""Compiles an expression to bytecode for interpreter.h, as no C++ is compiled at run time."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from greta.dtypes import Array
from greta.errors import Unsupported
from greta.expressions import Function, program
from greta.expressions.language import NATIVE
from greta.expressions.program import Sweep

REGISTERS = 32
_EITHER = ("input", "constant", *(x.name for x in NATIVE if len(x.takes) > 1))
# A sweep's last instruction is "result" or a reduction. Integer ops have their own opcodes.
OPS = (
    *("result", "row_sum", "row_max", "row_sum_int", "row_max_int"),
    *("input", "column", "reduced", "reduced_int", "constant"),
    *(primitive.name for primitive in NATIVE),
    *(f"{name}_int" for name in _EITHER),
)
# A constant's bits are in args[0] and args[1], and an input's index is in args[0].
INSTRUCTION = "struct Instruction {\n  Op op;\n  uint32_t out, args[3];\n};"


def address(function: Function, portable: bool = False) -> int:
    """The address of the function's bytecode, which stays valid for the life of the process."""
    return _instructions(function, portable).ctypes.data


@cache
def _instructions(function: Function, portable: bool) -> Array:
    sweeps = program.sweeps(function, portable)
    if len(sweeps) > REGISTERS:
        raise Unsupported(f"the CPU keeps fewer than {REGISTERS} reductions of a row")
    rows = (row for sweep in sweeps for row in _sweep(sweep, len(function.inputs)))
    return np.array([(OPS.index(op), *rest, 0, 0, 0)[:5] for op, rest in rows], np.uint32)


def _sweep(sweep: Sweep, inputs: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each op, with the register that it writes and then its arguments."""
    last_use = {arg: i for i, step in enumerate(sweep.steps) for arg in step.args}
    free, held = set(range(REGISTERS)), list[int]()
    for i, (op, kind, args, value) in enumerate(sweep.steps):
        if not free:
            raise Unsupported(f"the CPU holds at most {REGISTERS} values of an expression at once")
        held.append(min(free))
        free = (free - {held[i]}) | {held[arg] for arg in args if last_use[arg] == i}
        if op == "input" and value >= inputs:
            op, value = ("column", 0) if value == inputs else ("reduced", value - inputs - 1)
        if op in (*_EITHER, "reduced") and (sweep.steps[args[-1]].kind if args else kind) == "int":
            op += "_int"
        yield op, (held[i], *([held[arg] for arg in args] or divmod(value, 2**32)[::-1]))
    ending = sweep.reduction and sweep.reduction.name + "_int" * (sweep.steps[-1].kind == "int")
    yield ending or "result", (held[-1],)
