"""The Slang that is appended to a kernel's source: its arguments `a`, and any expression."""

import re
from collections.abc import Iterable, Iterator

from greta import dtypes
from greta.drivers.vulkan.spill import KEPT, PUSHED
from greta.expressions import Function, program
from greta.expressions.program import Operation, Sweep
from greta.kernels import fields
from greta.kernels.fields import Field, Struct

_TYPES = {"float": "float", "int": "int64_t", "bool": "bool"}


def arguments(struct: type[Struct], listed: int) -> str:
    """Declare `a`. Fields beyond the push constants are spilled to a buffer, behind properties."""
    lines = [f"enum DType : uint {{ {', '.join(map(fields.short_name, dtypes.NUMBERS))} }};"]
    for view in fields.VIEWS:
        lines += [f"struct {view.slang} {{", *_members(fields.laid_out(view.members), 0), "};"]

    members = [field for field in struct.layout() if listed or not field.type.listed]
    if members[-1].end(listed) <= PUSHED:
        lines += ["struct Arguments {", *_members(members, listed)]
    else:
        pushed = [field for field in members if field.end(listed) <= KEPT]
        lines += ["struct Spilled {", *_members(members, listed), "};"]
        lines += ["struct Arguments {", *_members(pushed, listed)]
        lines.append(f"    [[vk::offset({KEPT})]] Spilled* spilled;")
        for field in members[len(pushed) :]:
            name, type_ = _camel(field.name), _type(field, listed)
            lines.append(f"    property {name} : {type_} {{ get {{ return spilled.{name}; }} }}")
    # The driver may cut a launch into several dispatches.
    lines += [f"    [[vk::offset({PUSHED})]] uint firstWorkgroup;", "};"]
    return "\n".join(["", *lines, "[[vk::push_constant]] ConstantBuffer<Arguments> a;", ""])


def expression(function: Function, portable: bool) -> str:
    """Define `result(x)`, the function's value, and `term(i, x)`, reduction i's input as bits."""
    *reductions, last = program.sweeps(function, portable)
    lines = [f"{_TYPES[function.result.kind]} result<X : IOperands>(X x) {{", *_body(last), "}"]
    lines.append("uint64_t term<X : IOperands>(uint reduction, X x) {")
    for index, sweep in enumerate(reductions):
        lines += [f"if (reduction == {index}) {{", *_body(sweep, "bitsOf"), "}"]
    return "\n".join([*lines, "return 0;", "}", ""])


def _members(members: Iterable[Field], listed: int) -> Iterator[str]:
    return (f"    {_type(field, listed)} {_camel(field.name)};" for field in members)


def _type(field: Field, listed: int) -> str:
    return field.type.slang + f"[{listed}]" * field.type.listed


def _camel(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def _body(sweep: Sweep, wrapper: str = "") -> Iterator[str]:
    for index, step in enumerate(sweep.steps):
        yield f"    {_TYPES[step.kind]} v{index} = {_value(step)};"
    yield f"    return {wrapper}(v{len(sweep.steps) - 1});"


def _value(step: Operation) -> str:
    if step.op == "input":
        return f"x.{_camel(f'read_{step.kind}')}({step.value})"
    if step.op == "constant":
        if step.kind == "float":
            return f"asfloat({step.value:#x}u)"
        return f"{_TYPES[step.kind]}({step.value:#x}ull)"
    return f"{_camel(f'op_{step.op}')}({', '.join(f'v{arg}' for arg in step.args)})"
