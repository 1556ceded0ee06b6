"""`greta devices`."""

import json
import re
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from greta import config, hardware
from greta.errors import InvalidArgument
from greta.hardware import Gpu, Hardware

_COLUMNS = ["Device", "Name", "Memory", "Free", "Target", "Driver", "Status"]


def devices(
    as_json: Annotated[bool, Option("--json", help="Print all that is known, as JSON.")] = False,
    markdown: Annotated[
        bool, Option("--markdown", help="Print Markdown, for docs and bug reports.")
    ] = False,
) -> None:
    """Show what this machine has, which device "auto" takes and why, and what to install."""
    if as_json and markdown:
        raise InvalidArgument("--json and --markdown are two formats; give one of them")
    config.settings()  # Report bad settings, which detection would ignore.
    if as_json:
        print(json.dumps(hardware.info(), indent=2))
        return
    found = hardware.detect()
    rows, notes = [_COLUMNS, *_rows(found)], list(_notes(found))
    print("\n".join(_as_markdown(rows, notes) if markdown else _as_text(rows, notes)))


def _as_text(rows: list[list[str]], notes: list[str]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), "", *notes]


def _as_markdown(rows: list[list[str]], notes: list[str]) -> list[str]:
    def escaped(text: str) -> str:
        """Commands in backticks stay as they are."""
        return re.sub(r"(`[^`]*`)|([\\*<>\[\]])", lambda m: m[1] or f"\\{m[2]}", text)

    cells = [[escaped(cell).replace("|", "\\|") for cell in row] for row in rows]
    head, *body = (f"| {' | '.join(row)} |" for row in cells)
    return [head, "|---" * len(_COLUMNS) + "|", *body, "", *(f"- {escaped(n)}" for n in notes)]


def _size(mebibytes: int | None) -> str:
    return "?" if mebibytes is None else f"{mebibytes / 1024:.1f} GiB"


def _gpus(found: Hardware) -> Iterator[tuple[Gpu, bool]]:
    """Each GPU, and whether it is hidden."""
    for backend in found.backends().values():
        yield from ((gpu, False) for gpu in backend.devices)
        yield from ((gpu, True) for gpu in backend.hidden)


def _rows(found: Hardware) -> Iterator[list[str]]:
    for gpu, hidden in _gpus(found):
        status = ["hidden" if hidden else "usable" if gpu.usable else "unusable"]
        status += ["taken by auto"] * (gpu.id == found.selected)
        status += [f"same card as {' and '.join(gpu.also[:2])}"] * bool(gpu.also)
        status += [f"part of {gpu.parent}"] * bool(gpu.parent)
        status += ["only by name"] * gpu.software
        target = gpu.compute_capability or gpu.gfx_target or "-"
        if gpu.effective_gfx_target not in (None, target):
            target += f" as {gpu.effective_gfx_target}"
        yield [
            gpu.id or gpu.backend,
            gpu.name,
            _size(gpu.memory_total_mb) + " shared" * bool(gpu.memory_shared),
            _size(gpu.memory_free_mb),
            target,
            gpu.driver_version or "?",
            ", ".join(status),
        ]
    cpu = found.cpu
    sizes = _size(cpu.memory_total_mb), _size(cpu.memory_available_mb)
    status = ["usable"] + ["taken by auto"] * (found.accelerator == "cpu")
    yield ["cpu:0", cpu.model, *sizes, cpu.architecture, "-", ", ".join(status)]


def _notes(found: Hardware) -> Iterator[str]:
    yield f"auto takes {found.selected}: {found.reason}."
    about: dict[str, list[str]] = {}  # Eight cards with one fault get one line.
    for gpu, _ in _gpus(found):
        remarks = [*filter(None, [gpu.reason]), *gpu.warnings]
        if gpu.memory_shared and gpu.vram_mb and gpu.gtt_mb:
            remarks.append(f"it has {_size(gpu.vram_mb)} of VRAM and {_size(gpu.gtt_mb)} of GTT")
        for remark in remarks:
            about.setdefault(remark, []).append(gpu.id or gpu.name)
    for kind, backend in found.backends().items():
        if backend.problem:
            about.setdefault(backend.problem, []).append(kind)
    for warning in found.cpu.warnings:
        about[warning] = ["cpu:0"]
    for why in found.passed_over.values():
        if not any(why.endswith(remark) for remark in about):
            yield f"It passes over {why}."
    for remark, names in about.items():
        yield f"{', '.join(dict.fromkeys(names))}: {remark}."

    cpu, cuda = found.cpu, found.cuda
    features = " ".join(cpu.features) or "none known"
    yield f"Machine: {found.platform}; cores {cpu.cores}, threads {cpu.threads}; {features}."
    if cuda:
        versions = cuda.version or "?", cuda.toolkit_version or "none", cuda.cudnn_version or "none"
        yield "CUDA: the driver runs up to {}; toolkit {}; cuDNN {}.".format(*versions)
    if found.rocm and found.rocm.version:
        yield f"ROCm: {found.rocm.version}."
    install = f'`pip install ".[{found.extra}]"`' if found.extra else "no extra (`pip install .`)"
    yield f"For this machine: greta with {install}, and PyTorch's {found.torch_variant} wheels."
