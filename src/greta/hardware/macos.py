"""What macOS says of its processor and its GPUs."""

import re
from collections.abc import Mapping

from greta.hardware import parsing, system
from greta.hardware.records import Gpu

_FOLDERS = ("/usr/sbin", "/usr/bin")


def sysctl() -> dict[str, str]:
    """A key that this Mac lacks is left out."""
    keys = "hw", "machdep.cpu", "sysctl.proc_translated"
    return parsing.table(system.text_of("sysctl", keys, _FOLDERS))


def is_apple_silicon(values: Mapping[str, str]) -> bool:
    """Python's own architecture does not tell, as it may run under Rosetta."""
    return "1" in (values.get("hw.optional.arm64"), values.get("sysctl.proc_translated"))


def processor_features(values: Mapping[str, str]) -> str:
    """The feature flags. An Intel Mac lists them in two keys; Apple silicon has a key for each."""
    lists = [values.get(f"machdep.cpu.{key}", "") for key in ("features", "leaf7_features")]
    keys = (key for key, value in values.items() if key.startswith("hw.optional.") and value == "1")
    return " ".join([*lists, *(key.rpartition(".")[2].removeprefix("feat_") for key in keys)])


def available_memory() -> int | None:
    return parse_vm_stat(system.text_of("vm_stat", [], _FOLDERS))


def parse_vm_stat(text: str) -> int | None:
    """The bytes that are free, or that hold nothing in use."""
    page, counts = parsing.number(parsing.find("page size of ([0-9]+)", text)), parsing.table(text)
    pages = [parsing.number(counts.get(f"pages {k}")) for k in ("free", "inactive", "speculative")]
    return page * sum(filter(None, pages)) if page and pages[0] is not None else None


def gpus() -> list[Gpu]:
    values = sysctl()
    if not is_apple_silicon(values):  # Only Intel Macs need system_profiler, which takes 1 s.
        return parse_displays(system.text_of("system_profiler", ["SPDisplaysDataType"], _FOLDERS))
    chip = parsing.find("^(Apple .+)", values.get("machdep.cpu.brand_string", ""))
    return [
        Gpu(
            backend="mps",
            name=chip or "Apple silicon",
            vendor="apple",
            memory_total_mb=parsing.mebibytes(values.get("hw.memsize")) or None,
            memory_shared=True,
        )
    ]


def parse_displays(text: str) -> list[Gpu]:
    found = []
    for section in re.split("Chipset Model:", text)[1:]:
        name = parsing.known(section.partition("\n")[0]) or "GPU"
        entries = parsing.table(section)
        own = parsing.mebibytes(entries.get("vram (total)") or entries.get("vram"), "m") or None
        borrowed = parsing.mebibytes(entries.get("vram (dynamic, max)"), "m") or None
        maker = f"{name} {entries.get('vendor')}".lower().replace("radeon", "amd")
        found.append(
            Gpu(
                backend="mps",
                name=name,
                vendor=parsing.find(r"\b(amd|intel|nvidia|apple)\b", maker),
                memory_total_mb=own or borrowed,
                memory_shared=False if own else True if borrowed else None,
                vram_mb=own,
            )
        )
    return found
