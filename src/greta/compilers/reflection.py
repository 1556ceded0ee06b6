"""Reflection of SPIR-V: a compute shader's workgroup size, push constants and bindings."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from greta import dtypes
from greta.compilers.spirv import instructions
from greta.dtypes import DType

_NAME, _MEMBER_NAME, _EXECUTION_MODE, _VARIABLE, _DECORATE, _MEMBER_DECORATE = 5, 6, 16, 59, 71, 72
_INT, _FLOAT, _VECTOR, _STRUCT, _POINTER = 21, 22, 23, 30, 32
_LOCAL_SIZE, _BINDING, _OFFSET, _PUSH_CONSTANT = 17, 33, 35, 9


class Type(NamedTuple):
    name: str
    dtype: DType | None = None  # the element type, or for a pointer that of its target
    lanes: int = 1
    pointer: bool = False


class Member(NamedTuple):
    name: str
    offset: int
    type: Type


class Shader(NamedTuple):
    block: tuple[int, int, int]
    constants: list[Member]
    resources: list[str]  # the names of its descriptor-bound variables


def reflect(code: bytes) -> Shader:
    names: dict[object, str] = {}
    offsets: dict[tuple[int, int], int] = {}
    types: dict[int, list[int]] = {}  # the opcode, then the operands
    block, bound, pushed = (1, 1, 1), [], None
    for opcode, (_, *words) in instructions(code):
        if opcode == _NAME:
            names[words[0]] = _text(words[1:])
        elif opcode == _MEMBER_NAME:
            names[words[0], words[1]] = _text(words[2:])
        elif opcode == _EXECUTION_MODE and words[1] == _LOCAL_SIZE:
            block = (words[2], words[3], words[4])
        elif opcode == _DECORATE and words[1] == _BINDING:
            bound.append(words[0])
        elif opcode == _MEMBER_DECORATE and words[2] == _OFFSET:
            offsets[words[0], words[1]] = words[3]
        elif opcode in (_INT, _FLOAT, _VECTOR, _STRUCT, _POINTER):
            types[words[0]] = [opcode, *words[1:]]
        elif opcode == _VARIABLE and words[2] == _PUSH_CONSTANT:
            pushed = types[words[0]][2]

    def describe(identifier: int) -> Type:
        opcode, *operands = types.get(identifier, [0])
        if opcode == _POINTER:
            target = describe(operands[1])
            return Type(f"{target.name}*", None if target.pointer else target.dtype, pointer=True)
        if opcode == _VECTOR:
            name, dtype, *_ = describe(operands[0])
            return Type(f"{name}x{operands[1]}", dtype, operands[1])
        if opcode not in (_INT, _FLOAT):
            return Type(names.get(identifier, "composite"))
        bits, *more = operands
        if opcode == _FLOAT:
            dtype = dtypes.bfloat16 if more else np.dtype(f"float{bits}")
        else:
            dtype = np.dtype(f"{'int' if more[0] else 'uint'}{bits}")
        return Type(dtype.name, dtype)

    def members(struct: int, base: int) -> list[Member]:
        """A struct's members, with those of nested structs flattened."""
        found = []
        for index, kind in enumerate(types[struct][1:]):
            offset = base + offsets[struct, index]
            if types.get(kind, [0])[0] == _STRUCT:
                found += members(kind, offset)
            else:
                found.append(
                    Member(names.get((struct, index), f"_{offset}"), offset, describe(kind))
                )
        return found

    constants = [] if pushed is None else members(pushed, 0)
    return Shader(block, constants, [names.get(variable, "a resource") for variable in bound])


def _text(words: Sequence[int]) -> str:
    return array("I", words).tobytes().partition(b"\0")[0].decode(errors="replace")
