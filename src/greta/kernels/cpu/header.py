"""generated.h, which the build writes: all that the C++ kernels and Python must agree on."""

import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from greta import dtypes
from greta.intents.elementwise import MOST_OPERANDS
from greta.intents.formats import FORMATS, Format
from greta.kernels import fields, layouts
from greta.kernels.cpu import expressions, structs
from greta.kernels.fields import Field, Struct


def write(path: str) -> None:
    signatures = (
        f"template <> constexpr uint32_t kSignature<{_name(struct)}> = {signature(struct)};"
        for struct in structs.ALL
    )
    lines = ["// Written by kernels/cpu/header.py.", "#pragma once", "#include <cstddef>"]
    lines += ["#include <cstdint>", "namespace greta {", _declarations()]
    lines += ["template <class Arguments> constexpr uint32_t kSignature = 0;", *signatures, "}", ""]
    Path(path).write_text("\n".join(lines), "utf-8")


def signature(struct: type[Struct]) -> int:
    """The hash that a kernel exports for its argument struct. It covers all the declarations."""
    return zlib.crc32(f"{struct.__module__}.{struct.__name__}{_declarations()}".encode())


@cache
def _declarations() -> str:
    lines = [
        f"enum class DType : uint32_t {{ {', '.join(map(fields.short_name, dtypes.NUMBERS))} }};",
        f"enum class Op : uint32_t {{ {', '.join(expressions.OPS)} }};",
        expressions.INSTRUCTION,
        f"constexpr int kRegisters = {expressions.REGISTERS};",
        "struct Elements;",
    ]
    for view in fields.VIEWS:
        method = "  inline Elements operator[](size_t) const;"
        lines += _struct(view.cpp, fields.laid_out(view.members), method)
    for struct in structs.ALL:
        lines += _struct(_name(struct), struct.layout())
    for format in FORMATS.values():
        layouts.require_decoder(format)
    for table in dict.fromkeys(format.table for format in FORMATS.values() if format.table):
        levels = f"static constexpr int8_t kLevels[16] = {{{', '.join(map(str, table))}}};"
        lines.append(f"struct {_table(table)} {{ {levels} }};")
    each = (f"DO({format.name}, {_decoder(format)})" for format in FORMATS.values())
    return "\n".join([*lines, " \\\n  ".join(("#define FOR_EACH_FORMAT(DO)", *each))])


def _name(struct: type[Struct]) -> str:
    return f"{struct.__name__}Arguments"


def _struct(name: str, members: Iterable[Field], *methods: str) -> Iterator[str]:
    members = list(members)
    yield f"struct {name} {{"
    for field in members:
        items = MOST_OPERANDS if field.type.listed else field.type.items
        yield f"  {field.type.cpp} {field.name}{f'[{items}]' * (items > 1)};"
    yield from (*methods, "};")
    yield from (f"static_assert(offsetof({name}, {x.name}) == {x.offset});" for x in members)


def _table(table: tuple[int, ...]) -> str:
    """A look-up table's C++ name. Formats with equal tables share it, and so share their code."""
    first = next(format for format in FORMATS.values() if format.table == table)
    return f"{first.name.upper()}_Table" if table else "void"


def _decoder(format: Format) -> str:
    """The C++ type of the format's decoder, in formats.h."""
    if format.dtype is not None:
        return format.name.upper()
    if format.e4m3_codes:
        return f"FP8<{format.block}>"
    low, high, *_ = *format.planes, 0
    sub_block = format.sub_block if format.factor_bits else 0
    scales = f"DType::{fields.short_name(format.scale_type.held)}"
    numbers = low, high, format.zero, format.offsets, format.block, sub_block, format.e4m3_factors
    return f"Quantised<{', '.join(str(int(n)) for n in numbers)}, {_table(format.table)}, {scales}>"
