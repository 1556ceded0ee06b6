"""Patches to the SPIR-V that Slang emits."""

from array import array
from collections.abc import Iterator

_HEADER_WORDS = 5
_MEMORY_MODEL, _TYPE_POINTER, _CONTROL_BARRIER = 14, 32, 224
_MODEL_VULKAN, _STORAGE_WORKGROUP = 3, 4
_MAKE_AVAILABLE, _MAKE_VISIBLE, _NON_PRIVATE = 0x8, 0x10, 0x20
_DECORATE, _NO_CONTRACTION = 71, 42
_TYPES = range(19, 40)  # Decorations come before the first of these.
# OpFNegate, OpFAdd, OpFSub, OpFMul and OpVectorTimesScalar
_FLOAT_OPERATIONS = frozenset({127, 129, 131, 133, 142})
# Without NoContraction, a driver may fuse GLSL's Fma in one place and split it in another.
_EXTENDED, _FMA = 12, 50

# Opcodes that yield a pointer: OpFunctionParameter, OpVariable, the access chains, OpCopyObject.
_POINTER_SOURCES = frozenset({55, 59, 65, 66, 67, 83})
# For OpLoad, OpStore and the cooperative matrix load and store: the word that holds the pointer,
# the one that holds the optional memory operands, and the flag to set there.
_ACCESSES = {
    61: (3, 4, _MAKE_VISIBLE),
    62: (1, 3, _MAKE_AVAILABLE),
    4457: (3, 6, _MAKE_VISIBLE),
    4458: (1, 5, _MAKE_AVAILABLE),
}


def instructions(code: bytes) -> Iterator[tuple[int, list[int]]]:
    """Each instruction's opcode and words."""
    words, at = array("I", code), _HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        yield words[at] & 0xFFFF, words[at : at + length].tolist()
        at += length


def forbid_contraction(code: bytes) -> bytes:
    """Mark every float operation NoContraction, which Slang has no way to ask for."""
    module = list(instructions(code))
    marks = [
        (_DECORATE, [3 << 16 | _DECORATE, words[2], _NO_CONTRACTION])
        for opcode, words in module
        if opcode in _FLOAT_OPERATIONS or (opcode == _EXTENDED and words[4] == _FMA)
    ]
    at = next(index for index, (opcode, _) in enumerate(module) if opcode in _TYPES)
    marked = array("I", code)[:_HEADER_WORDS]
    for _, words in (*module[:at], *marks, *module[at:]):
        marked.extend(words)
    return marked.tobytes()


def share_workgroup_memory(code: bytes) -> bytes:
    """Under the Vulkan memory model, mark every access to shared memory as workgroup-coherent.

    Cooperative matrices require that model. Under it, a barrier orders only the accesses that are
    so marked, and Slang marks none.
    """
    module = list(instructions(code))
    scopes = [words[2] for opcode, words in module if opcode == _CONTROL_BARRIER]
    model = next(words[2] for opcode, words in module if opcode == _MEMORY_MODEL)
    if model != _MODEL_VULKAN or not scopes:
        return code
    repaired = array("I", code)[:_HEADER_WORDS]
    pointer_types, pointers = set(), set()
    for opcode, words in module:
        if opcode == _TYPE_POINTER and words[2] == _STORAGE_WORKGROUP:
            pointer_types.add(words[1])
        elif opcode in _POINTER_SOURCES and words[1] in pointer_types:
            pointers.add(words[2])
        elif opcode in _ACCESSES and words[_ACCESSES[opcode][0]] in pointers:
            _, operands, flag = _ACCESSES[opcode]
            words += [0] * (operands + 1 - len(words))
            words[operands] |= _NON_PRIVATE | flag
            words.append(scopes[0])  # Workgroup, the only memory scope of our barriers
            words[0] = len(words) << 16 | opcode
        repaired.extend(words)
    return repaired.tobytes()
