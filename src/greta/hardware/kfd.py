"""AMD's compute devices, from the topology that the kernel's KFD driver publishes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from greta.hardware import drm, parsing, system
from greta.hardware.records import Gpu

_NODES = "/sys/class/kfd/kfd/topology/nodes"
_VIDEO_HEAPS = (1, 2)  # host-visible VRAM, and the rest of VRAM
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


class Node(NamedTuple):
    number: str
    gpu: Gpu
    render_node: str | None


def gfx_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def plain_name(target: str | None) -> str:
    return f"AMD GPU ({target})" if target else "AMD GPU"


def uuid(hexadecimal: str | None) -> str | None:
    """As ROCR_VISIBLE_DEVICES spells a card's unique id."""
    return f"GPU-{hexadecimal.lower():0>16}" if hexadecimal and hexadecimal.strip("0") else None


def nodes(cards: Sequence[drm.Card]) -> list[Node]:
    """The GPUs in ROCm's order. A container cannot read those that it was not given."""
    found: list[Node] = []
    whole = None  # the partitioned card of the node before
    for folder in system.glob(_NODES, "*"):
        banks = map(system.read, system.glob(folder, "mem_banks/*/properties"))
        properties = parse_properties(system.read(f"{folder}/properties"))
        if (gpu := describe(properties, [parse_properties(bank) for bank in banks])) is None:
            continue
        minor = properties.get("drm_render_minor")
        render_node = f"/dev/dri/renderD{minor}" if minor else None
        card = next((c for c in cards if render_node and c.render_node == render_node), None)
        card = card or next((c for c in cards if _same_slot(c.gpu, gpu)), None)
        # Only a card's first partition is a device on the bus, and the others follow it.
        card = card or (None if gpu.pci_address else whole)
        whole = card if card and card.partitioned else None
        found.append(Node(os.path.basename(folder), joined(gpu, card), render_node))
    for i, node in enumerate(found):  # Partitions of a card whose DRM files are not visible.
        siblings = [other.gpu for other in found if _same_slot(other.gpu, node.gpu)]
        if len(siblings) > 1 and not node.gpu.parent:
            found[i] = node._replace(gpu=replace(node.gpu, parent=siblings[0].pci_address))
    return found


def parse_properties(text: str) -> dict[str, int]:
    numbers = {key: parsing.number(value) for key, value in parsing.table(text, " ").items()}
    return {key: value for key, value in numbers.items() if value is not None}


def describe(properties: Mapping[str, int], banks: Sequence[Mapping[str, int]]) -> Gpu | None:
    """None for a CPU's node. Old kernels give a GPU no target."""
    packed = properties.get("gfx_target_version")
    if not packed and not properties.get("simd_count"):
        return None
    target = gfx_name(packed // 10000, packed // 100 % 100, packed % 100) if packed else None
    size = sum(b.get("size_in_bytes", 0) for b in banks if b.get("heap_type") in _VIDEO_HEAPS)
    slot, domain = properties.get("location_id"), properties.get("domain", 0)
    address = slot and f"{domain:04x}:{slot >> 8:02x}:{slot >> 3 & 31:02x}.{slot & 7}"
    model = properties.get("device_id")
    return Gpu(
        backend="rocm",
        name=plain_name(target),
        vendor="amd",
        memory_total_mb=size >> 20 or None,
        gfx_target=target,
        uuid=uuid(f"{properties.get('unique_id', 0):x}"),
        pci_address=parsing.pci_address(address),
        pci_id=f"1002:{model:04x}" if model else None,
    )


def joined(gpu: Gpu, card: drm.Card | None) -> Gpu:
    """The GPU, completed from its DRM card. A partition does not take the card's memory sizes."""
    if card is None:
        return gpu
    facts = ["temperature_c", "utilization_percent", "numa_node", "pci_id", "drm_card"]
    if not card.partitioned:
        facts += ["memory_total_mb", "memory_free_mb", "vram_mb", "gtt_mb", "pci_address"]
    named = not card.gpu.name.startswith(plain_name(None))
    return replace(
        gpu.completed_by(card.gpu, facts),
        name=card.gpu.name if named else gpu.name,
        parent=(card.gpu.pci_address or card.gpu.drm_card) if card.partitioned else None,
    )


def _same_slot(a: Gpu, b: Gpu) -> bool:
    """Partitions differ in the last digit of their address, or not at all."""
    return bool(a.pci_address and b.pci_address and a.pci_address[:-1] == b.pci_address[:-1])


def overridden(gpu: Gpu, node: str, environment: Mapping[str, str]) -> Gpu:
    """Apply HSA_OVERRIDE_GFX_VERSION. The variable for this node takes precedence."""
    gpu = replace(gpu, effective_gfx_target=gpu.gfx_target)
    variable = next((v for v in (f"{_OVERRIDE}_{node}", _OVERRIDE) if v in environment), None)
    if variable is None:
        return gpu
    value = environment[variable]
    parts = re.fullmatch(r"([1-9][0-9]?)\.(1[0-5]|[0-9])\.(1[0-5]|[0-9])", value.strip())
    if parts is None:
        warning = f"{variable} is {value!r}, which is no target such as 11.0.0; unset it"
        return replace(gpu, warnings=(*gpu.warnings, warning))
    target = gfx_name(*map(int, parts.groups()))
    gpu = replace(gpu, effective_gfx_target=target)
    if gpu.gfx_target and gpu.gfx_target[:-1] != target[:-1]:
        warning = (
            f"{variable}={value} forces this {gpu.gfx_target} to run {target} code, of another "
            f"generation, which may crash it; name one card with {_OVERRIDE}_<its KFD node>"
        )
        return replace(gpu, warnings=(*gpu.warnings, warning))
    return gpu
