"""Probing all back ends in parallel, and merging the results."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from greta import config, telemetry
from greta.config import Arguments, Settings
from greta.hardware import advice, choice, cpu, mps, system, vendors, visibility, vulkan
from greta.hardware.probes import Probe
from greta.hardware.records import Backend, Cpu, Cuda, Gpu, Hardware, Mps, Rocm, Vulkan

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SOURCES: dict[str, tuple[Callable[[float], Backend], type[Backend]]] = {
    "cuda": (vendors.cuda, Cuda),
    "mps": (mps.detect, Mps),
    "rocm": (vendors.rocm, Rocm),
    "vulkan": (vulkan.detect, Vulkan),
}
_GRACE_SECONDS = 0.5  # for a back end to report after its own probes have timed out
_FROM_TWIN = (
    *("compute_capability", "gfx_target", "vram_mb", "gtt_mb"),
    *("temperature_c", "utilization_percent", "numa_node"),
)

_backends: dict[str, Backend] = {}
_machines: dict[tuple[Settings, tuple[str, ...]], Hardware] = {}
said: set[str] = set()  # the notices that have been printed about what was found


def detect(**arguments: "Unpack[Arguments]") -> Hardware:
    """What this machine has, within 5 s. A fault, even in the settings, is reported, not raised.

    The result is cached until `clear_cache()`. Keywords override the settings of the same names.
    """
    return survey(*config.lenient_settings(arguments))


def info(**arguments: "Unpack[Arguments]") -> dict[str, Any]:
    """`detect()` as the dicts, lists and scalars of JSON."""

    def with_lists(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in pairs}

    return asdict(detect(**arguments), dict_factory=with_lists)


def capabilities(**arguments: "Unpack[Arguments]") -> dict[str, bool | str | None]:
    """Which back ends greta can use here, CUDA's versions, and the CPU's vector extensions."""
    found = detect(**arguments)
    cudnn = found.cuda.cudnn_version if found.cuda else None
    return {
        **{kind: bool((b := getattr(found, kind)) and b.available) for kind in choice.ORDER},
        "cuda_version": found.cuda.version if found.cuda else None,
        "cudnn": cudnn is not None,
        "cudnn_version": cudnn,
        **{name: name in found.cpu.features for name in ("avx", "avx2", "neon")},
        "avx512": "avx512f" in found.cpu.features,
    }


def clear_cache() -> None:
    """Make the next detection probe the machine again."""
    _backends.clear()
    _machines.clear()
    said.clear()


def backends(kinds: Sequence[str], settings: Settings, patience: float = 0) -> dict[str, Backend]:
    """Probe only these back ends.

    `patience` bypasses the cache, and adds that many seconds to the deadline.
    """
    known = dict(_backends) if settings.cache_detection else {}
    asked = {
        kind: Probe(kind, _SOURCES[kind][0], patience, extra=patience + _GRACE_SECONDS)
        for kind in kinds
        if patience or kind not in known
    }
    for kind, probe in asked.items():
        answer = probe.answer(None)
        known[kind] = answer or _SOURCES[kind][1](problem=probe.failure)
        if settings.cache_detection and _backends.setdefault(kind, known[kind]) != known[kind]:
            _backends[kind] = known[kind]
            _machines.clear()
    return {kind: visibility.narrowed(known[kind], kind, settings) for kind in kinds}


def survey(settings: Settings, warnings: tuple[str, ...] = ()) -> Hardware:
    if settings.cache_detection and (known := _machines.get((settings, warnings))):
        return known
    hardware = _assemble(settings, warnings)
    if settings.cache_detection:
        hardware = _machines.setdefault((settings, warnings), hardware)
    telemetry.emit(
        "hardware.detected",
        gpu_count=hardware.gpu_count,
        gpu_memory_mb=hardware.gpu_memory_mb,
        total_memory_mb=hardware.total_memory_mb,
        accelerator=hardware.accelerator,
        platform=hardware.platform,
    )
    return hardware


def _assemble(settings: Settings, warnings: tuple[str, ...]) -> Hardware:
    processor = Probe("the processor's description", cpu.describe)
    found = backends(choice.ORDER, settings)
    host = processor.answer(None) or _bare_cpu(str(processor.failure))
    found = _linked(found, host)
    gpus = [gpu for backend in found.values() for gpu in backend.devices if not gpu.software]
    cards = _distinct(gpus)
    chosen = choice.automatic(found, settings)
    records: dict[str, Any] = {k: None if type(b) is Backend else b for k, b in found.items()}
    platform = f"{system.name()}-{host.architecture}"
    own = (gpu.vram_mb if gpu.memory_shared else gpu.memory_total_mb for gpu in cards)
    return Hardware(
        accelerator=chosen.device.partition(":")[0],
        platform=platform,
        selected=chosen.device,
        reason=chosen.reason,
        passed_over=chosen.passed_over,
        devices=tuple(gpus),
        gpu_count=len(cards),
        gpu_memory_mb=sum(gpu.memory_total_mb or 0 for gpu in cards) or None,
        total_memory_mb=host.memory_total_mb and host.memory_total_mb + sum(filter(None, own)),
        **records,
        cpu=host,
        extra=advice.extra([*gpus, *(gpu for b in found.values() for gpu in b.hidden)]),
        torch_variant=advice.torch_variant(platform, records["cuda"], records["rocm"]),
        warnings=warnings,
    )


def _bare_cpu(failure: str) -> Cpu:
    machine, count = cpu.architecture(), os.cpu_count() or 1
    model = f"{machine} processor"
    return Cpu(model=model, architecture=machine, cores=count, threads=count, warnings=(failure,))


def _linked(found: Mapping[str, Backend], host: Cpu) -> dict[str, Backend]:
    """Give each GPU its ids under other back ends, and fill in Vulkan's records from theirs."""
    native = [gpu for k, b in found.items() if k != "vulkan" for gpu in (*b.devices, *b.hidden)]
    served = [gpu for gpu in native if gpu.usable or gpu not in found[gpu.backend].devices]

    def matters(gpu: Gpu) -> bool:
        """Leave out a card with no Vulkan driver if another back end serves it, or hides it."""
        return gpu.offered or not any(map(gpu.is_on_card_of, served))

    graphics = found["vulkan"]
    kept = [tuple(filter(matters, gpus)) for gpus in (graphics.devices, graphics.hidden)]
    found = {**found, "vulkan": replace(graphics, devices=kept[0], hidden=kept[1])}
    everything = [gpu for backend in found.values() for gpu in backend.devices]

    def link(gpu: Gpu) -> Gpu:
        twins = [g for g in everything if g.backend != gpu.backend and g.is_on_card_of(gpu)]
        for twin in twins if gpu.backend == "vulkan" else ():
            gpu = gpu.completed_by(twin, (*_FROM_TWIN, "memory_shared"))
        return _within_ram(replace(gpu, also=tuple(str(twin.id) for twin in twins)), host)

    return {kind: replace(b, devices=tuple(map(link, b.devices))) for kind, b in found.items()}


def _within_ram(gpu: Gpu, host: Cpu) -> Gpu:
    """Cap an integrated GPU's memory at the host's RAM, as drivers overstate or omit it."""
    if not gpu.memory_shared or host.memory_total_mb is None:
        return gpu
    own = gpu.vram_mb or 0
    total = min(gpu.memory_total_mb or host.memory_total_mb, own + host.memory_total_mb)
    available = None if host.memory_available_mb is None else own + host.memory_available_mb
    limits = [size for size in (gpu.memory_free_mb, available) if size is not None]
    free = min(total, *limits) if limits else None
    return replace(gpu, memory_total_mb=total, memory_free_mb=free)


def _distinct(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Each card or partition, under the first back end that reaches it."""
    cards: list[Gpu] = []
    for gpu in gpus:
        if not any(card.id in gpu.also for card in cards):
            cards.append(gpu)
    return cards
