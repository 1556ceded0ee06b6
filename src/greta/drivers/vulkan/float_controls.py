"""Asking for the IEEE behaviour that kernels count on, which Vulkan does not promise by default.

Logits are masked with infinities, many scales of quantised weights are subnormal in float16, and
sums are meant to round to nearest. MoltenVK, for one, compiles with fast math unless it is asked.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from greta.drivers.vulkan import binding as vk

_HEADER_WORDS, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 5, 15, 16, 17
_CONTROLS = frozenset({4464, 4465, 4466, 4467, 4468, 6029})  # SPIR-V's capabilities


class Mode(NamedTuple):
    """A SPIR-V execution mode: its capability, its number, and the float width that it sets."""

    capability: int
    number: int
    width: int


def offered(about: vk.PhysicalDeviceVulkan12Properties) -> tuple[Mode, ...]:
    if about.driverID == vk.DRIVER_ID_NVIDIA_PROPRIETARY:
        return ()  # It passes the op tests without these modes, and was benchmarked without them.
    alone = vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL
    # Float widths that a device cannot control independently get a mode together, or not at all.
    tied = {
        alone: [{16}, {32}, {64}],
        vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: [{16, 64}, {32}],
        vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: [{16, 32, 64}],
    }
    wanted = (
        ("DenormPreserve", 4464, 4459, {16}, about.denormBehaviorIndependence),
        ("SignedZeroInfNanPreserve", 4466, 4461, {32}, alone),
        ("RoundingModeRTE", 4467, 4462, {16, 32}, about.roundingModeIndependence),
    )
    return tuple(
        Mode(capability, number, width)
        for name, capability, number, widths, independence in wanted
        for together in tied[independence]
        if together & widths and all(getattr(about, f"shader{name}Float{w}") for w in together)
        for width in sorted(together)
    )


def apply(code: bytes, modes: Sequence[Mode]) -> bytes:
    """Add the modes to a SPIR-V module, unless it has float controls of its own."""
    words, at, entry = array("I", code), _HEADER_WORDS, None
    while modes and at < len(words) and entry is None:
        opcode = words[at] & 0xFFFF
        if opcode == _CAPABILITY and words[at + 1] in _CONTROLS:
            break
        entry = words[at + 2] if opcode == _ENTRY_POINT else None
        at += words[at] >> 16
    if entry is None:
        return code
    for mode in modes:
        words[at:at] = array("I", (4 << 16 | _EXECUTION_MODE, entry, mode.number, mode.width))
    for capability in sorted({mode.capability for mode in modes}):
        words[_HEADER_WORDS:_HEADER_WORDS] = array("I", (2 << 16 | _CAPABILITY, capability))
    return words.tobytes()
