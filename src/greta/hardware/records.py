"""What detection reports. Sizes are in MiB, and an unknown value is None."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

_INSTINCT = re.compile(r"instinct|\bmi[0-9]{2,3}|\bgfx(908|90a|9[45].|125.)\b", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU, or a partition of one, as one back end reaches it."""

    id: str | None = field(init=False)  # such as "cuda:0"; None if the back end does not see it
    backend: str
    index: int | None = None
    name: str
    vendor: str | None = None  # "nvidia", "amd", "intel" or "apple"
    usable: bool = field(init=False)
    reason: str | None = None  # why greta cannot use it, and the cure
    warnings: tuple[str, ...] = ()
    offered: bool = False  # whether the back end's own library lists it
    memory_total_mb: int | None = None
    memory_free_mb: int | None = None
    memory_shared: bool | None = None  # with the CPU
    vram_mb: int | None = None  # its own memory, or the RAM that the firmware sets aside for it
    gtt_mb: int | None = None  # the further RAM that the kernel lets it map
    compute_capability: str | None = None
    gfx_target: str | None = None
    effective_gfx_target: str | None = None  # after HSA_OVERRIDE_GFX_VERSION
    driver_version: str | None = None
    temperature_c: int | None = None
    utilization_percent: int | None = None
    numa_node: int | None = None
    software: bool = False
    uuid: str | None = None
    pci_address: str | None = None
    pci_id: str | None = None  # vendor and model, such as "1002:15bf"
    drm_card: str | None = None
    parent: str | None = None  # of a partition or a MIG slice: its card's address or UUID
    also: tuple[str, ...] = ()  # the same card's ids under other back ends

    def __post_init__(self) -> None:
        number = "software" if self.software else self.index
        object.__setattr__(self, "id", None if number is None else f"{self.backend}:{number}")
        object.__setattr__(self, "usable", self.reason is None)

    @property
    def is_instinct(self) -> bool:
        return self.vendor == "amd" and bool(_INSTINCT.search(f"{self.name} {self.gfx_target}"))

    def is_on_card_of(self, other: "Gpu") -> bool:
        """Whether both are on one physical card.

        Names are compared only if addresses and UUIDs cannot decide. Only NVIDIA reports the same
        UUID in every API.
        """
        if self._marks() & other._marks():
            return True
        told_apart = (self.pci_address and other.pci_address) or (
            self.vendor == "nvidia" and self.uuid and other.uuid
        )
        return self.name == other.name and not told_apart

    def completed_by(self, other: "Gpu", facts: Iterable[str]) -> "Gpu":
        """A copy in which each of these fields, if None, takes its value from `other`."""
        return replace(self, **{f: getattr(other, f) for f in facts if getattr(self, f) is None})

    def _marks(self) -> set[str]:
        marks = self.uuid, self.pci_address, self.parent
        return {mark.lower().removeprefix("gpu-") for mark in marks if mark}


@dataclass(frozen=True, kw_only=True)
class Backend:
    """One back end's GPUs.

    A back end that is present is an instance of a subclass; a plain `Backend` only says why it is
    absent.
    """

    available: bool = field(init=False)  # whether greta can use one of its GPUs
    devices: tuple[Gpu, ...] = ()
    hidden: tuple[Gpu, ...] = ()  # in the machine, but kept from this process
    problem: str | None = None  # a fault that no one device explains
    timed_out: bool = False  # whether the driver's library was still starting at the deadline

    def __post_init__(self) -> None:
        available = any(gpu.usable and not gpu.software for gpu in self.devices)
        object.__setattr__(self, "available", available)


@dataclass(frozen=True, kw_only=True)
class Cuda(Backend):
    version: str | None = None  # the newest CUDA that the driver runs
    driver_version: str | None = None
    toolkit_version: str | None = None  # nvcc's, which greta never uses
    cudnn_version: str | None = None


@dataclass(frozen=True, kw_only=True)
class Rocm(Backend):
    version: str | None = None


@dataclass(frozen=True, kw_only=True)
class Vulkan(Backend):
    pass


@dataclass(frozen=True, kw_only=True)
class Mps(Backend):
    device_name: str | None = None
    memory_total_mb: int | None = None


@dataclass(frozen=True, kw_only=True)
class Cpu:
    """Counts and sizes are what this process may use."""

    model: str
    architecture: str
    cores: int
    threads: int
    features: tuple[str, ...] = ()
    memory_total_mb: int | None = None
    memory_available_mb: int | None = None
    translated: bool = False  # Python runs under Rosetta.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Hardware:
    accelerator: str  # the back end of `selected`
    platform: str
    selected: str  # the device that "auto" takes
    reason: str
    passed_over: dict[str, str]  # higher-ranked devices, and why each cannot be used
    devices: tuple[Gpu, ...]  # of every back end, less software drivers
    gpu_count: int  # A card counts once, however many back ends reach it.
    gpu_memory_mb: int | None
    total_memory_mb: int | None  # of the CPU and the GPUs; what they share counts once
    cuda: Cuda | None
    rocm: Rocm | None
    vulkan: Vulkan | None
    mps: Mps | None
    cpu: Cpu
    extra: str | None  # greta's pip extra that suits this machine
    torch_variant: str  # the build of PyTorch that suits it
    warnings: tuple[str, ...]

    def backends(self) -> dict[str, Backend]:
        """The back ends that are present, in the default order."""
        records = {"cuda": self.cuda, "mps": self.mps, "rocm": self.rocm, "vulkan": self.vulkan}
        return {kind: record for kind, record in records.items() if record}

    def find(self, id: str) -> Gpu | None:
        gpus = (gpu for backend in self.backends().values() for gpu in backend.devices)
        return next((gpu for gpu in gpus if gpu.id == id), None)
