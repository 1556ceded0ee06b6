"""Optional features, mostly for users' kernels. Each is enabled if the device has it."""

from collections.abc import Collection
from typing import Any

from greta.drivers.protocol import Binary
from greta.errors import Unsupported

# Keyed by SPIR-V capability. The extensions are never enabled.
_FEATURES = {
    9: "shaderFloat16",
    10: "shaderFloat64",
    12: "shaderBufferInt64Atomics",
    4434: "uniformAndStorageBuffer16BitAccess",
    4435: "storagePushConstant16",
    4449: "uniformAndStorageBuffer8BitAccess",
    4450: "storagePushConstant8",
    5116: "VK_KHR_shader_bfloat16",
    6019: "shaderIntegerDotProduct",
    **dict.fromkeys((6033, 6034), "VK_EXT_shader_atomic_float"),
    **dict.fromkeys((5612, 5613, 5616, 6095), "VK_EXT_shader_atomic_float2"),
}
_OP_CAPABILITY, _HEADER_WORDS = 2 << 16 | 17, 5


def offered(*structures: Any) -> frozenset[str]:
    names = _FEATURES.values()
    return frozenset(n for n in names if any(getattr(each, n, False) for each in structures))


def within(structure: type, enabled: Collection[str]) -> dict[str, bool]:
    return {name: True for name in enabled if hasattr(structure, name)}


def check(binary: Binary, enabled: Collection[str]) -> None:
    """Refuse a shader that needs a disabled feature, as a driver may crash on it."""
    words = memoryview(binary.code).cast("I")[_HEADER_WORDS:]
    for opcode, capability in zip(words[::2], words[1::2], strict=False):
        if opcode != _OP_CAPABILITY:
            return
        if (feature := _FEATURES.get(capability)) and feature not in enabled:
            raise Unsupported(
                f"{binary.name} needs {feature}, which greta does not have on this device; "
                "use 32-bit types, and atomics only on integers"
            )
