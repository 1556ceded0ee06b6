"""Which device has which layers, from the options `split`, `layers` and `experts_device`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from greta import config
from greta.errors import InvalidArgument
from greta.hardware import selection
from greta.runtime.device import Device
from greta.runtime.device import device as open_device

DeviceName: TypeAlias = Device | str | Sequence[str]
Split: TypeAlias = str | Sequence[Device | str]
Layers: TypeAlias = str | Sequence[int]


class Layout(NamedTuple):
    """A `Placement` with device ids in place of devices, for files and other processes."""

    split: tuple[str, ...]
    layers: tuple[int, ...] | None = None
    experts_device: str | None = None

    @classmethod
    def named(
        cls,
        device: str | Sequence[str] = "auto",
        split: str | Sequence[str] | None = None,
        layers: Layers | None = None,
        experts_device: str | None = None,
    ) -> "Layout":
        """Build from the options of `greta.LLM`, without opening a device."""
        names = _members(device, split)
        ids = [id for name in names for id in _ids(name)] if names else [_id(device)]
        experts = None if experts_device is None else _id(experts_device)
        return cls(tuple(ids), _counts(layers, len(ids) if names else 0), experts)

    @property
    def is_whole(self) -> bool:
        """Whether one device has all of the model."""
        return len(self.split) == 1 and self.experts_device is None

    def options(self) -> dict[str, Any]:
        """The equivalent options of `greta.LLM`."""
        return self._asdict()

    def flags(self) -> str:
        """The equivalent command-line flags."""
        words = []
        if len(self.split) > 1:
            words += ["--split", ",".join(self.split)]
            words += ["--layers", ",".join(map(str, self.layers))] if self.layers else []
        words += ["--experts-device", self.experts_device] if self.experts_device else []
        return " ".join(words)


@dataclass(frozen=True)
class Placement:
    """The device of each stage. A stage is consecutive layers, and an unsplit model has one."""

    devices: tuple[Device, ...]  # in the order of the stages; a device may occur twice
    layers: tuple[int, ...] | None = None  # how many each stage has, once that is decided
    experts: Device | None = None  # where all experts are, if not with their layers

    @classmethod
    def open(
        cls,
        device: DeviceName = "auto",
        split: Split | None = None,
        layers: Layers | None = None,
        experts_device: DeviceName | None = None,
    ) -> "Placement":
        """Build from the options of `greta.LLM`, and open the devices."""
        listed = [
            each
            for member in _members(device, split)
            for each in ([member] if isinstance(member, Device) else _ids(member))
        ]
        counts = _counts(layers, len(listed))
        experts = None if experts_device is None else open_device(experts_device)
        return cls(tuple(map(open_device, listed)) or (open_device(device),), counts, experts)

    @property
    def all_devices(self) -> list[Device]:
        """The devices of the stages and of the experts, without duplicates."""
        return list(dict.fromkeys(filter(None, (*self.devices, self.experts))))

    @property
    def layout(self) -> Layout:
        ids = tuple(device.id for device in self.devices)
        return Layout(ids, self.layers, self.experts.id if self.experts else None)

    @property
    def stages(self) -> list[range]:
        """The layers of each stage."""
        assert self.layers
        return ranges(self.layers)

    def options(self) -> dict[str, Any]:
        """The equivalent options of `greta.LLM`."""
        return dict(split=self.devices, layers=self.layers, experts_device=self.experts)

    def __str__(self) -> str:
        """For people, such as "cuda:0 (NVIDIA H100), experts on cpu:0 (AMD EPYC)"."""
        parts = [f"{device.id} ({device.name})" for device in self.devices]
        if self.layers and len(parts) > 1:
            pairs = zip(parts, self.layers, strict=True)
            parts = [f"{part} with {n} layer{'s' * (n > 1)}" for part, n in pairs]
        if self.experts:
            parts.append(f"experts on {self.experts.id} ({self.experts.name})")
        return ", ".join(parts)


def ranges(counts: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in pairwise([0, *accumulate(counts)])]


def _members(device: DeviceName, split: Split | None) -> list[Device | str]:
    if split is None:
        return []
    if device != "auto":
        raise InvalidArgument("split names the devices already; leave out device")
    listed = split.split(",") if isinstance(split, str) else split
    if not isinstance(listed, list | tuple) or not listed:
        raise InvalidArgument(
            f'split is {split!r:.80}, but must name devices, as in "rocm:all" or ["cuda:0", "cpu"]'
        )
    return list(listed)


def _ids(name: Device | str) -> list[str]:
    return selection.expand([name.id if isinstance(name, Device) else name])


def _id(name: str | Sequence[str]) -> str:
    return selection.resolve(name, config.settings()).id


def _counts(layers: Layers | None, devices: int) -> tuple[int, ...] | None:
    if layers is None:
        return None
    if not devices:
        raise InvalidArgument("layers counts those of each device of a split; add split")
    counts: object = layers
    if isinstance(layers, str):
        words = [word.strip() for word in layers.split(",")]
        counts = [int(word) if word.isdecimal() and len(word) < 10 else word for word in words]
    if not isinstance(counts, list | tuple) or not all(
        isinstance(count, Integral) and not isinstance(count, bool) and int(count) >= 1
        for count in counts
    ):
        raise InvalidArgument(
            f"layers is {layers!r:.80}, but must list whole numbers from 1, one for each device"
        )
    if len(counts) != devices:
        raise InvalidArgument(
            f"layers has {len(counts)} number(s), but the split has {devices} device(s); give one "
            "for each"
        )
    return tuple(map(int, counts))
