"""What, beside a request, decides the bits of a result: files, software and devices.

Locks, receipts and `system_fingerprint` all take it from here.
"""

import hashlib
import platform
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Protocol

from greta import hardware
from greta.drivers.cpu import kernels_path
from greta.errors import InvalidArgument, ModelError
from greta.hardware.software import distribution_version
from greta.version import __version__

_PACKAGE = Path(__file__).parent
_OF_THE_DEVICE = (
    *("platform", "accelerator", "cpu_kernels"),
    *("gpu_name", "gpu_architecture", "driver_version", "compiler_version"),
)
OF_UNLIKE_DEVICES = ("stages", "experts")


class Layout(Protocol):
    """Which devices have which layers of a model."""

    @property
    def split(self) -> Sequence[str]: ...
    @property
    def layers(self) -> Sequence[int] | None: ...
    @property
    def experts_device(self) -> str | None: ...


def of_software() -> dict[str, str | None]:
    """The facts that are the same on every machine with this greta installed."""
    return {
        "greta_version": __version__,
        "greta_code": _code(),
        "tokenizers_version": distribution_version("tokenizers"),
    }


def facts(device: str, numerics: str) -> dict[str, str | None]:
    """Portable numerics give the same bits on every device, so there the device has no part."""
    if numerics == "portable":
        return of_software()
    found = hardware.identity(device)
    kernels = found["cpu_kernels"]
    return {
        **{fact: found[fact] for fact in _OF_THE_DEVICE},
        "libc": kernels and " ".join(platform.libc_ver()).strip(),  # for its sines and logarithms
        "cpu_library": kernels and _digest([kernels_path(kernels).read_bytes()]),
        **of_software(),
    }


def of_layout(layout: Layout, numerics: str) -> dict[str, str | None]:
    """The identity of a model that is placed on these devices.

    Identical devices give the same bits as one of them, and so have its facts. If they differ, the
    facts also say which layers, and the experts, are on which kind of device.
    """
    each = [facts(device, numerics) for device in layout.split]
    found = dict(each[0])
    if any(other != found for other in each):
        if layout.layers is None:
            raise InvalidArgument(
                f"{', '.join(layout.split)} are unlike, so the bits depend on which layers each "
                "has; add --layers, or use --numerics portable"
            )
        runs = groupby(zip(map(_in_a_line, each), layout.layers, strict=True), key=itemgetter(0))
        found["stages"] = "; ".join(f"{sum(n for _, n in run)} layers on {on}" for on, run in runs)
    if layout.experts_device:
        experts = facts(layout.experts_device, numerics)
        if any(other != experts for other in each):
            found["experts"] = _in_a_line(experts)
    return found


def of_grammars() -> dict[str, str | None]:
    """What else decides the tokens of an answer that follows a schema."""
    return {"llguidance_version": distribution_version("llguidance")}


def unlike(one: Mapping[str, str | None], other: Mapping[str, str | None]) -> str:
    """A line for each fact in which two machines differ."""
    return "".join(
        f"\n  {fact}: {one.get(fact) or 'none'}, against {other.get(fact) or 'none'}"
        for fact in {**one, **other}
        if (one.get(fact) or None) != (other.get(fact) or None)
    )


def digests(files: Sequence[Path]) -> dict[str, str]:
    """The files' SHA-256 digests, keyed by file name."""
    with ThreadPoolExecutor(4) as pool:
        return dict(zip((file.name for file in files), pool.map(digest, files), strict=True))


def digest(file: Path) -> str:
    hasher = hashlib.sha256()
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 22):
                hasher.update(block)
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}") from None
    return f"sha256:{hasher.hexdigest()}"


def _in_a_line(found: dict[str, str | None]) -> str:
    software = of_software()
    return ", ".join(value for fact, value in found.items() if value and fact not in software)


@cache
def _code() -> str:
    """A version number stays the same between releases, so the source itself is hashed. A checkout
    on Windows may have other line ends."""
    paths = (path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".slang"))
    ordered = sorted(paths, key=lambda path: path.relative_to(_PACKAGE).as_posix())
    return _digest([path.read_bytes().replace(b"\r\n", b"\n") for path in ordered])


def _digest(contents: list[bytes]) -> str:
    return f"sha256:{hashlib.sha256(b'|'.join(contents)).hexdigest()[:16]}"
