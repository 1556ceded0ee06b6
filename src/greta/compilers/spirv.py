"""A repair of Slang's SPIR-V."""

from array import array
from collections.abc import Iterator

_HEADER_WORDS = 5
_MEMORY_MODEL, _TYPE_POINTER = 14, 32
_MODEL_VULKAN, _STORAGE_WORKGROUP, _NON_PRIVATE = 3, 4, 0x20

# Opcodes that yield a pointer: OpFunctionParameter, OpVariable, the access chains, OpCopyObject.
_POINTER_SOURCES = frozenset({55, 59, 65, 66, 67, 83})
# For OpLoad, OpStore and the cooperative matrix load and store: the word that holds the pointer,
# and the one that holds the optional memory operands.
_ACCESSES = {61: (3, 4), 62: (1, 3), 4457: (3, 6), 4458: (1, 5)}


def instructions(code: bytes) -> Iterator[tuple[int, list[int]]]:
    """Each instruction's opcode and words."""
    words, at = array("I", code), _HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        yield words[at] & 0xFFFF, words[at : at + length].tolist()
        at += length


def share_workgroup_memory(code: bytes) -> bytes:
    """Mark every access to shared memory as NonPrivatePointer, under the Vulkan memory model.

    Cooperative matrices bring that model in. In it a barrier orders only accesses so marked,
    and Slang marks none.
    """
    repaired = array("I", code)[:_HEADER_WORDS]
    pointer_types, pointers = set(), set()
    for opcode, words in instructions(code):
        if opcode == _MEMORY_MODEL and words[2] != _MODEL_VULKAN:
            return code
        if opcode == _TYPE_POINTER and words[2] == _STORAGE_WORKGROUP:
            pointer_types.add(words[1])
        elif opcode in _POINTER_SOURCES and words[1] in pointer_types:
            pointers.add(words[2])
        elif opcode in _ACCESSES and words[_ACCESSES[opcode][0]] in pointers:
            operands = _ACCESSES[opcode][1]
            words += [0] * (operands + 1 - len(words))
            words[operands] |= _NON_PRIVATE
            words[0] = len(words) << 16 | opcode
        repaired.extend(words)
    return repaired.tobytes()
