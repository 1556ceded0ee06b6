"""A function as Triton source, which a kernel takes as a parameter."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from greta.compilers.triton.job import Generated
from greta.expressions import Function, program
from greta.expressions.program import Operation
from greta.intents.portable.arithmetic import PRIMITIVES

_HEAD = f"""import triton
import triton.language as tl

from {__package__}.source import arithmetic, primitives


@triton.jit
def generated(x, SWEEP: tl.constexpr):
"""
_PORTABLE = {primitive.name for primitive in PRIMITIVES}
_CONSTANTS = {
    "float": "tl.uint32, tl.float32",
    "int": "tl.uint64, tl.int64",
    "bool": "tl.int1, tl.int1",
}


@cache
def generated(function: Function, portable: bool = False) -> Generated:
    """The generated function takes a tuple of inputs, and SWEEP, which selects a reduction's input
    or, last, the result."""

    def lines() -> Iterator[str]:
        for number, sweep in enumerate(program.sweeps(function, portable)):
            yield f"if SWEEP == {number}:"
            steps = sweep.steps if portable else _contracted(sweep.steps)
            yield from (f"    v{i} = {_value(step, portable)}" for i, step in enumerate(steps))
            yield f"    result = v{len(sweep.steps) - 1}"
        yield "return result"

    return Generated(_HEAD + "".join(f"    {line}\n" for line in lines()))


def _contracted(steps: Sequence[Operation]) -> Iterator[Operation]:
    """Fuse an add with a single-use multiply into an FMA. The compiler's own contraction would vary
    with the tile."""
    readers = Counter(arg for step in steps for arg in step.args)
    products = {i for i, step in enumerate(steps) if step.op == "multiply" and readers[i] == 1}
    for step in steps:
        if step.op == "add" and step.kind == "float" and products.intersection(step.args):
            product, other = step.args if step.args[0] in products else step.args[::-1]
            yield Operation("multiply_add", "float", (*steps[product].args, other))
        else:
            yield step


def _value(step: Operation, portable: bool) -> str:
    if step.op == "input":
        return f"primitives.to_{step.kind}(x[{step.value}])"
    if step.op == "constant":
        return f"primitives.constant({step.value:#x}, {_CONSTANTS[step.kind]})"
    module = "arithmetic" if portable and step.op in _PORTABLE else "primitives"
    return f"{module}.{step.op}({', '.join(f'v{arg}' for arg in step.args)})"
