"""The JSON of amd-smi and of rocm-smi, for machines where KFD's sysfs is not visible."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from greta.hardware import kfd, parsing, system
from greta.hardware.probes import Probe
from greta.hardware.records import Gpu

_ROCM_SMI = (
    *("--showproductname", "--showmeminfo", "vram", "gtt", "--showbus", "--showuniqueid"),
    *("--showtemp", "--showuse", "--showdriverversion", "--json"),
)


def cards() -> tuple[list[Gpu], str | None]:
    """The cards, and why there are none if a tool is stuck."""
    folders = tuple(f"{root}/bin" for root in (os.environ.get("ROCM_PATH"), "/opt/rocm") if root)
    asked = [
        Probe(tool, system.text_of, tool, arguments, folders)
        for tool, arguments in (
            ("amd-smi", ("static", "--json")),
            ("amd-smi", ("metric", "--json")),
            ("rocm-smi", _ROCM_SMI),
        )
    ]
    static, metric, older = asked
    found = parse_amd_smi(static.answer(""), metric.answer("")) or parse_rocm_smi(older.answer(""))
    return found, None if found else next((p.failure for p in asked if p.timed_out), None)


def parse_amd_smi(static: str, metric: str = "") -> list[Gpu]:
    readings = dict(_entries(metric))
    found = []
    for index, entry in dict(_entries(static)).items():
        entry = readings.get(index, {}) | entry
        total = _pick(entry, "vram.size", "vram.vram_size_mb", "mem_usage.total_vram")
        found.append(
            _gpu(
                name=_pick(entry, "asic.market_name", "board.product_name"),
                target=_pick(entry, "asic.target_graphics_version"),
                vram=parsing.mebibytes(total, "m"),
                used=parsing.mebibytes(_pick(entry, "mem_usage.used_vram"), "m"),
                gtt_mb=parsing.mebibytes(_pick(entry, "mem_usage.total_gtt"), "m") or None,
                driver_version=_pick(entry, "driver.version", "driver.driver_version"),
                temperature_c=parsing.number(
                    _pick(entry, "temperature.edge", "temperature.hotspot")
                ),
                utilization_percent=parsing.number(
                    _pick(entry, "usage.gfx_activity", "usage.gfx_usage")
                ),
                numa_node=parsing.number(_pick(entry, "numa.node")),
                pci_address=parsing.pci_address(_pick(entry, "bus.bdf")),
            )
        )
    return found


def parse_rocm_smi(text: str) -> list[Gpu]:
    document = next((d for d in _documents(text) if isinstance(d, dict)), {})
    sensors = [f"temperature (sensor {sensor}) (c)" for sensor in ("edge", "junction")]
    return [
        _gpu(
            name=_pick(entry, "card series", "device name"),
            target=_pick(entry, "gfx version"),
            vram=parsing.mebibytes(_pick(entry, "vram total memory (b)")),
            used=parsing.mebibytes(_pick(entry, "vram total used memory (b)")),
            gtt_mb=parsing.mebibytes(_pick(entry, "gtt total memory (b)")) or None,
            driver_version=_pick(document, "system.driver version"),
            temperature_c=parsing.number(_pick(entry, *sensors)),
            utilization_percent=parsing.number(_pick(entry, "gpu use (%)")),
            uuid=kfd.uuid(parsing.find("^0x([0-9a-f]+)$", _pick(entry, "unique id") or "")),
            pci_address=parsing.pci_address(_pick(entry, "pci bus")),
        )
        for key, entry in document.items()
        if re.fullmatch("card[0-9]+", key)
    ]


def _gpu(
    name: str | None, target: str | None, vram: int | None, used: int | None, **more: Any
) -> Gpu:
    target = parsing.find("^(gfx[1-9][0-9a-f]{2,4})", (target or "").lower())
    if target and re.fullmatch("gfx901[0-5]", target):  # Some versions print gfx90a as gfx9010.
        target = f"gfx90{int(target[5:]):x}"
    return Gpu(
        backend="rocm",
        name=name if name and not name.startswith("0x") else kfd.plain_name(target),
        vendor="amd",
        gfx_target=target,
        vram_mb=vram or None,
        memory_total_mb=vram or None,
        memory_free_mb=parsing.remainder(vram or None, used),
        **more,
    )


def _documents(text: str) -> Iterator[Any]:
    """Warnings may come before the JSON, on the same stream."""
    end = 0
    for start in re.finditer(r"^\s*?([\[{])", text, re.MULTILINE):
        if start.start(1) >= end:
            try:
                document, end = json.JSONDecoder().raw_decode(text, start.start(1))
            except (ValueError, RecursionError):
                continue
            yield document


def _entries(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each card's index and entry.

    The JSON is a list of cards, one card alone, or from version 26 a list under "gpu_data".
    """
    for document in _documents(text):
        if isinstance(document, dict):
            document = document.get("gpu_data", [document])
        for entry in document if isinstance(document, list) else ():
            if (index := parsing.number(_pick(entry, "gpu"))) is not None:
                yield index, entry


def _pick(entry: Any, *paths: str) -> str | None:
    """The first known value among dotted paths, in any letter case, with its unit if it has one."""
    for path in paths:
        value = entry
        for key in path.split("."):
            items = value.items() if isinstance(value, dict) else ()
            value = next((inner for name, inner in items if name.lower() == key), None)
        if isinstance(value, dict) and (amount := parsing.known(value.get("value"))):
            value = f"{amount} {parsing.known(value.get('unit')) or ''}"
        if text := parsing.known(value):
            return text
    return None
