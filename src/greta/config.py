"""Settings that come from the environment."""

import os
from pathlib import Path

from greta.errors import InvalidArgument


def cache_directory() -> Path:
    """Where compiled kernels are kept: `GRETA_CACHE_DIR`, else the user's cache folder."""
    if folder := os.environ.get("GRETA_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "greta"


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
