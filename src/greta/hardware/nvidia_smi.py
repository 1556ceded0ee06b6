"""What nvidia-smi knows: every card, in the order of the bus, whatever CUDA is allowed to see."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from greta.hardware import parsing, system
from greta.hardware.records import Gpu

FIELDS = (
    *("index", "name", "memory.total", "memory.free", "compute_cap", "driver_version"),
    *("temperature.gpu", "utilization.gpu", "uuid", "pci.bus_id"),
)
_NO_DEVICES, _CORRUPT_INFOROM = 6, 14  # exit statuses
_VALUE = re.compile(r"[0-9\[]|n/a|not supported|err!|gpu-|$", re.IGNORECASE)
_LISTED = re.compile(r"\s*(?:GPU ([0-9]{1,9}):|MIG (\S+)).*\(UUID: *([^)\s]+)\)")
_BOARD = re.compile(r"\b(GB10|Jetson|Tegra|Xavier|Orin|Thor|nvgpu)\b", re.IGNORECASE)


class Query(NamedTuple):
    cards: dict[int, Gpu]
    problem: str | None = None


def _folders() -> tuple[str, ...]:
    """Where WSL, container runtimes and Windows keep nvidia-smi, often off PATH."""
    windows = os.environ.get("PROGRAMFILES", ""), "NVIDIA Corporation", "NVSMI"
    if system.name() == "windows":
        return (os.path.join(*windows),) if windows[0] else ()
    return "/usr/lib/wsl/lib", "/usr/local/nvidia/bin", "/run/opengl-driver/bin"


def query() -> Query:
    fields = list(FIELDS)
    while True:
        arguments = f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"
        output = system.run("nvidia-smi", arguments, _folders())
        if output is None or output.status == _NO_DEVICES:
            return Query({})
        said = f"{output.text}\n{output.complaints}"
        # An old driver refuses the whole query for one field that it does not have.
        refused = parsing.find(r'field "([\w.]+)" is not a valid', said)
        if refused not in fields[2:]:
            break
        fields.remove(refused)
    cards = parse_query(output.text, fields)
    if cards and output.status == _CORRUPT_INFOROM:  # The cards still compute.
        warning = f'nvidia-smi says "{_complaint(said) or "an infoROM is corrupted"}"'
        return Query({index: replace(gpu, warnings=(warning,)) for index, gpu in cards.items()})
    return Query(cards, explain(output.status, said) if output.status or not cards else None)


def listing() -> str:
    return system.text_of("nvidia-smi", ["-L"], _folders())


def cuda_version() -> str | None:
    return parse_cuda_version(system.text_of("nvidia-smi", [], _folders()))


def parse_cuda_version(text: str) -> str | None:
    return parsing.find(r"CUDA (?:UMD )?Version *: *([0-9]+\.[0-9]+)", text)


def explain(status: int, text: str) -> str | None:
    """The message for a failure of nvidia-smi, which prints errors in place of its rows."""
    complaint = _complaint(text)
    if not status and (not complaint or "no devices" in complaint.lower()):
        return None
    cure = "a reboot is the usual cure"
    if "communicate" in complaint:
        cure = "load its kernel module, or reboot"
    elif "permission" in complaint.lower():
        cure = "check this user's access to /dev/nvidia*"
    said = f'says "{complaint}"' if complaint else f"exits with status {status}"
    return f"an NVIDIA driver is installed but unusable: nvidia-smi {said}; {cure}"


def _complaint(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return next((line for line in lines if not line[0].isdigit()), "")[:200]


def parse_query(text: str, fields: Sequence[str] = FIELDS) -> dict[int, Gpu]:
    """The cards by nvidia-smi's index. `fields` begins with the index and the name."""
    cards = {}
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) < 3 or (index := parsing.number(cells[0])) is None:
            continue
        while len(cells) > 2 and not _VALUE.match(cells[2]):  # A name's commas are not quoted.
            cells[1:3] = [f"{cells[1]}, {cells[2]}"]
        row = dict(zip(fields, cells, strict=False))
        name = parsing.known(row["name"]) or "NVIDIA GPU"
        total = parsing.mebibytes(row.get("memory.total"), "m") or None
        cards[index] = Gpu(
            backend="cuda",
            name=name,
            vendor="nvidia",
            memory_total_mb=total,
            memory_free_mb=total and parsing.mebibytes(row.get("memory.free"), "m"),
            # "[N/A]" does not imply shared memory: a card that denies access prints it too.
            memory_shared=True if _BOARD.search(name) else False if total else None,
            compute_capability=parsing.find(r"^([1-9][0-9]?\.[0-9])$", row.get("compute_cap", "")),
            driver_version=parsing.known(row.get("driver_version")),
            temperature_c=parsing.number(row.get("temperature.gpu")),
            utilization_percent=parsing.number(row.get("utilization.gpu")),
            uuid=parsing.find(r"^(GPU-[-0-9a-f]+)$", row.get("uuid", "")),
            pci_address=parsing.pci_address(row.get("pci.bus_id")),
        )
    return cards


def with_slices(cards: dict[int, Gpu], listed: str) -> list[Gpu]:
    """The cards, each replaced by its MIG slices if `nvidia-smi -L` shows any."""
    cards = dict(cards)
    slices: dict[int, list[Gpu]] = {}
    index = -1
    for match in filter(None, map(_LISTED.match, listed.splitlines())):
        number, profile, uuid = match.groups()
        index = int(number) if number else index
        if (card := cards.get(index)) is None:
            continue
        if number:
            cards[index] = replace(card, uuid=card.uuid or uuid)
            continue
        part = replace(
            card,
            name=f"{card.name} MIG {profile}",
            memory_total_mb=parsing.mebibytes(parsing.find(r"\.([0-9]+gb)", profile)) or None,
            memory_free_mb=None,
            memory_shared=False,
            utilization_percent=None,
            uuid=uuid,
            parent=card.uuid,
        )
        slices.setdefault(index, []).append(part)
    return [gpu for index in sorted(cards) for gpu in slices.get(index, [cards[index]])]
