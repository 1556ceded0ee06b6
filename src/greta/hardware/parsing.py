"""Parsing the text of tools and of sysfs. What does not parse is None, and nothing raises."""

import re

_NUMBER = re.compile(r"(-?[0-9]{1,20})(\.[0-9]*)?\s*[%°A-Za-z]{0,5}")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt]?)i?(b))?", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])")
_UNKNOWN = re.compile(r"|\[.*\]|n/?a|none|unknown.*|not supported|err!", re.IGNORECASE)
_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x106B: "apple"}


def known(value: object) -> str | None:
    """The text, unless it is a placeholder such as [N/A]."""
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    return None if _UNKNOWN.fullmatch(text) else text


def number(value: object) -> int | None:
    """The whole part of "39", "39.5" or "39 %". A negative one stands for no reading."""
    match = _NUMBER.fullmatch(known(value) or "")
    return int(match[1]) if match and int(match[1]) >= 0 else None


def mebibytes(value: object, unit: str = "") -> int | None:
    """A size such as "4 GB". A bare number is in `unit`: bytes, or "k", "m" or "g"."""
    if not (match := _SIZE.fullmatch(known(value) or "")):
        return None
    power = ["", "k", "m", "g", "t"].index(match[2].casefold() if match[3] else unit)
    return int(float(match[1]) * 1024**power) >> 20


def pci_address(value: object) -> str | None:
    """In the kernel's spelling. nvidia-smi gives the domain eight digits, in capitals."""
    if not (match := _ADDRESS.fullmatch((known(value) or "").lower())):
        return None
    return f"{int(match[1] or '0', 16):04x}:{match[2]}:{match[3]}.{match[4]}"


def vendor(pci_vendor: int) -> str | None:
    return _VENDORS.get(pci_vendor)


def find(pattern: str, text: str) -> str | None:
    """The pattern's group, at its first match."""
    match = re.search(pattern, text, re.IGNORECASE | re.ASCII)
    return match[1] if match else None


def version(text: str | None) -> tuple[int, ...]:
    """The major and minor number, for comparing. Empty if unknown."""
    return tuple(int(part) for part in re.findall("[0-9]{1,9}", text or "")[:2])


def table(text: str, separator: str = ":") -> dict[str, str]:
    """Lines of a key and a value. Keys are in lower case, and the first duplicate wins."""
    entries: dict[str, str] = {}
    for line in text.splitlines():
        key, found, value = line.strip().replace("\t", " ").partition(separator)
        if found:
            entries.setdefault(key.strip().lower(), value.strip())
    return entries


def remainder(total: int | None, used: int | None) -> int | None:
    return None if total is None or used is None else max(total - used, 0)
