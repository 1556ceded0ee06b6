"""Settings: from arguments, then `GRETA_*` variables, then the nearest `greta.toml`."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from greta.errors import InvalidArgument
from greta.text import read_users_file, with_its_line

DEVICE_NAMES = "auto, cpu, cuda[:N], rocm[:N], mps, vulkan[:N] or vulkan:software"
_DEVICE_NAME = re.compile(r"auto|cpu(:0)?|vulkan:software|(cuda|rocm|mps|vulkan)(:[0-9]{1,9})?")
_CARD = re.compile(r"-?[0-9]{1,9}|(gpu|mig)-[-/0-9a-z]+")
_SWITCH = re.compile(r"= *(true|false)\b", re.IGNORECASE)
_PROCESS_VARIABLES = ("cache_dir", "cpu_isa", "cpu_threads")  # read by the functions at the end


@dataclass(frozen=True)
class Settings:
    prefer: tuple[str, ...] = ()
    cuda_visible_devices: str | None = None
    rocm_visible_devices: str | None = None
    min_gpu_memory_mb: int = 2048
    detect_on_startup: bool = False
    cache_detection: bool = True
    graphs: bool | None = None  # None: on, unless the driver's graphs are known to be faulty


class Arguments(TypedDict, total=False):
    """The settings, as a function's keywords. None leaves one to the variables and the file."""

    prefer: str | Sequence[str] | None
    cuda_visible_devices: str | int | Sequence[str | int] | None
    rocm_visible_devices: str | int | Sequence[str | int] | None
    min_gpu_memory_mb: int | None
    detect_on_startup: bool | None
    cache_detection: bool | None


def settings(arguments: Arguments | None = None) -> Settings:
    return Settings(**_from_file() | _from_environment() | _from_arguments(arguments or {}))


def lenient_settings(arguments: Arguments) -> tuple[Settings, tuple[str, ...]]:
    """The settings, and what is wrong with them. Only a bad argument raises."""
    given = _from_arguments(arguments)
    try:
        return settings(arguments), ()
    except InvalidArgument as error:
        return Settings(**given), (str(error),)


def _from_arguments(arguments: Arguments) -> dict[str, Any]:
    given = dict(_parse(k, v, f"the argument {k}") for k, v in arguments.items() if v is not None)
    if "graphs" in given:  # A device is shared by the whole process, so no one call can decide.
        raise InvalidArgument(
            "graphs is no argument here; pass it to greta.LLM, or set GRETA_GRAPHS"
        )
    return given


def _from_environment() -> dict[str, Any]:
    found = {}
    for variable, text in os.environ.items():
        prefix, _, key = variable.lower().partition("_")
        if prefix != "greta" or key in _PROCESS_VARIABLES:
            continue
        if key in _PARSERS:
            # As with the vendors' variables, an empty list of devices hides them all.
            if text.strip() or key.endswith("_devices"):
                found[key] = _parse(key, text, variable)[1]
        # Other programs may share the prefix, so only a near miss counts as a mistake.
        elif near := difflib.get_close_matches(key, [*_PARSERS, *_PROCESS_VARIABLES], 1, 0.8):
            raise InvalidArgument(
                f"{variable} is no setting; did you mean GRETA_{near[0].upper()}?"
            )
    return found


def _from_file() -> dict[str, Any]:
    try:
        here = Path.cwd()
    except OSError:
        return {}
    paths = (folder / "greta.toml" for folder in (here, *here.parents))
    path = next(filter(os.path.isfile, paths), None)
    if path is None:
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    # Forgive two common slips that TOML refuses: Python's True or False, and no-break spaces.
    text = _SWITCH.sub(lambda match: match[0].lower(), read_users_file(path).replace("\xa0", " "))
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"{path} is not valid TOML: {with_its_line(error, text)}. Write one setting a line, "
            'with text in straight quotes, such as prefer = "cpu"'
        ) from None
    found: dict[str, Any] = {}
    for written, value in _entries(table):
        key, value = _parse(written, value, f"{written} in {path}")
        if found.setdefault(key, value) != value:
            raise InvalidArgument(f"{path} gives {key} two values; keep one")
    return found


def _entries(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Keys may stand at the top or under [hardware]."""
    for key, value in table.items():
        is_section = key.lower() == "hardware" and isinstance(value, dict)
        yield from value.items() if is_section else [(key, value)]


def _parse(written: str, value: object, origin: str) -> tuple[str, Any]:
    key = written.lower().replace("-", "_")
    if key not in _PARSERS:
        near = difflib.get_close_matches(key, _PARSERS, 1)
        hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(_PARSERS)}"
        raise InvalidArgument(f"{origin} is no setting; {hint}")
    parser, expected = _PARSERS[key]
    if (parsed := parser(value)) is None:
        raise InvalidArgument(f"{origin} is {value!r}; set it to {expected}")
    return key, parsed


def _words(value: object) -> list[str]:
    """The items of a list, or of a text with commas."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return [word.strip().lower() for word in text.split(",") if word.strip()]


def device_name(text: str) -> str | None:
    """The canonical spelling of a device's name, or None if it is not a valid name."""
    name = re.sub(r" *: *(0+(?=[0-9]))?", ":", text.strip().lower())
    return name if _DEVICE_NAME.fullmatch(name) else None


def _devices(value: object) -> tuple[str, ...] | None:
    names = list(map(device_name, _words(value)))
    return tuple(name for name in names if name and name != "auto") if all(names) else None


def _cards(value: object) -> str | None:
    return ",".join(_words(value)) if all(map(_CARD.fullmatch, _words(value))) else None


def _size(value: object) -> int | None:
    digits = re.fullmatch(r"([0-9]{1,12})(\.0+)?", str(value).strip())
    return int(digits[1]) if digits else None


def _switch(value: object) -> bool | None:
    word = str(value).strip().lower()
    on, off = word in ("true", "yes", "on", "1"), word in ("false", "no", "off", "0")
    return on if on or off else None


_CARDS = 'indices or UUIDs, such as "0,2", or to "" for none'
_PARSERS: dict[str, tuple[Callable[[object], Any], str]] = {
    "prefer": (_devices, f"one or more of {DEVICE_NAMES}"),
    "cuda_visible_devices": (_cards, _CARDS),
    "rocm_visible_devices": (_cards, _CARDS),
    "min_gpu_memory_mb": (_size, "a whole number of MiB, such as 2048"),
    "detect_on_startup": (_switch, "true or false"),
    "cache_detection": (_switch, "true or false"),
    "graphs": (_switch, "true or false"),
}


def cache_directory() -> Path:
    """Where compiled kernels are kept: `GRETA_CACHE_DIR`, else the user's cache folder."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "greta")
    folder = Path(os.environ.get("GRETA_CACHE_DIR") or usual)
    try:
        return folder.expanduser()
    except RuntimeError:  # A container's user may have no home. Nothing can be written here.
        return Path(os.devnull)


def cpu_threads() -> int | None:
    """The size of the CPU's thread pool, if `GRETA_CPU_THREADS` sets it."""
    text = os.environ.get("GRETA_CPU_THREADS", "").strip()
    if not text:
        return None
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise InvalidArgument(f"GRETA_CPU_THREADS is {text!r}; set it to a number from 1 to 1024")
    return int(text)


def cpu_instruction_set() -> str | None:
    """The build of the CPU kernels to use, if `GRETA_CPU_ISA` names one."""
    return os.environ.get("GRETA_CPU_ISA", "").strip().lower() or None
