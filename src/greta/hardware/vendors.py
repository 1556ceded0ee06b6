"""CUDA and ROCm: what the tools and the kernel list, joined to what the driver's library offers.

The library decides which devices there are and how they are numbered. The other sources add what
it does not tell, and show the cards that it cannot reach.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from greta.drivers import vendor
from greta.errors import DeviceUnavailable
from greta.hardware import amd_smi, drm, kfd, nvidia_smi, parsing, software, system, visibility
from greta.hardware.probes import Probe
from greta.hardware.records import Backend, Cuda, Gpu, Rocm

Library = Probe[tuple[vendor.Card, ...]]


def cuda(patience: float = 0) -> Backend:
    library = Probe("CUDA's library", vendor.cards, "cuda", extra=patience)
    query = Probe("nvidia-smi", nvidia_smi.query)
    listing = Probe("nvidia-smi", nvidia_smi.listing)
    ceiling = Probe("CUDA's library", _cuda_version, extra=patience)

    cards, problem = query.answer(nvidia_smi.Query({}))
    problem = problem or query.failure
    listed = nvidia_smi.with_slices(cards, listing.answer(""))
    devices, hidden = _join("cuda", listed, library)
    if not (devices or hidden or problem or library.timed_out):
        return Backend(problem=f"no NVIDIA GPU was found, and {library.failure or 'CUDA has none'}")

    # These probes matter only if there is a card, and get the time that is left.
    toolkit = Probe("nvcc", software.toolkit_version, extra=patience - query.elapsed)
    assembler = Probe("ptxas", software.assembler_version, extra=patience - query.elapsed)
    version, release = ceiling.answer("") or None, assembler.answer("")
    # Kernels go to the driver as machine code, never as PTX, so only the major versions matter.
    if version and parsing.version(release)[:1] > parsing.version(version)[:1]:
        reason = (
            f"its driver runs CUDA {version} at most, but Triton assembles with CUDA {release}; "
            "update the driver, or install an older Triton, from 3.6 on"
        )
        devices = tuple(replace(gpu, reason=gpu.reason or reason) for gpu in devices)
    driver = next((gpu.driver_version for gpu in listed if gpu.driver_version), None)
    driver = driver or system.read("/sys/module/nvidia/version") or None
    return Cuda(
        devices=tuple(replace(gpu, driver_version=driver) for gpu in devices),
        hidden=hidden,
        problem=problem or (None if devices or hidden else library.failure),
        timed_out=library.timed_out,
        version=version,
        driver_version=driver,
        toolkit_version=toolkit.answer("") or None,
        cudnn_version=software.cudnn_version(),
    )


def _cuda_version() -> str | None:
    try:
        return vendor.driver_version("cuda")
    except DeviceUnavailable:
        return nvidia_smi.cuda_version()


def rocm(patience: float = 0) -> Backend:
    library = Probe("HIP's library", vendor.cards, "rocm", extra=patience)
    loaded = Probe("HIP's library", vendor.driver_version, "rocm", extra=patience)
    graphics = [card for card in drm.cards() if card.gpu.vendor == "amd"]
    nodes = kfd.nodes(graphics)
    listed, problem = ([node.gpu for node in nodes], None) if nodes else _from_tools(graphics)
    numbers = [node.number for node in nodes] or [""] * len(listed)
    listed = [
        kfd.overridden(drm.with_shared_memory(gpu), number, os.environ)
        for gpu, number in zip(listed, numbers, strict=True)
    ]

    def obstacle(position: int) -> str | None:
        files = ["/dev/kfd", nodes[position].render_node] if nodes else []
        return next(filter(None, map(system.refusal, filter(None, files))), None)

    devices, hidden = _join("rocm", listed, library, obstacle)
    if not (devices or hidden or problem or library.timed_out):
        return Backend(problem=f"no AMD GPU was found, and {library.failure or 'HIP has none'}")
    # The in-tree amdgpu module has no version of its own, so the kernel's is used.
    driver = system.read("/sys/module/amdgpu/version") or system.read("/proc/sys/kernel/osrelease")
    installed = system.read(f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/.info/version")
    return Rocm(
        devices=tuple(
            replace(gpu, driver_version=gpu.driver_version or driver or None) for gpu in devices
        ),
        hidden=hidden,
        problem=problem or (None if devices or hidden else library.failure),
        timed_out=library.timed_out,
        version=loaded.answer(None) or parsing.find(r"^([0-9]+\.[0-9]+)", installed),
    )


def _from_tools(graphics: Sequence[drm.Card]) -> tuple[list[Gpu], str | None]:
    listed, problem = amd_smi.cards()

    def card_of(gpu: Gpu) -> drm.Card | None:
        if gpu.pci_address is None and len(listed) == len(graphics) == 1:
            return graphics[0]
        return next((card for card in graphics if card.gpu.is_on_card_of(gpu)), None)

    return [kfd.joined(gpu, card_of(gpu)) for gpu in listed], problem


def _join(
    kind: str,
    listed: Sequence[Gpu],
    library: Library,
    obstacle: Callable[[int], str | None] = lambda position: None,
) -> tuple[tuple[Gpu, ...], tuple[Gpu, ...]]:
    """The devices, and the hidden cards. `obstacle` knows why a listed card is out of reach."""
    in_force = visibility.variables(kind, os.environ)
    expected = visibility.visible(listed, in_force)
    unclaimed = {position: listed[position] for position in [*expected, *range(len(listed))]}
    cards = library.answer(())
    devices = []
    for card in cards:
        offered = _from_library(card)
        position = _match(offered, unclaimed)
        devices.append(offered if position is None else _merged(offered, unclaimed.pop(position)))
    hidden = []
    for position, gpu in unclaimed.items():
        # *_VISIBLE_DEVICES indices follow the library's order. If the library lists no card,
        # `expected` is the best guess at that order.
        if in_force and (cards or position not in expected):
            hidden.append(replace(gpu, reason=visibility.explain(in_force)))
            continue
        reason = obstacle(position) or library.failure or "the driver's library does not list it"
        if gpu.parent and cards and kind == "cuda":
            reason = f"CUDA offers a process one MIG slice; set CUDA_VISIBLE_DEVICES={gpu.uuid}"
        devices.append(replace(gpu, index=len(devices), reason=reason))
    for i, gpu in enumerate(devices):
        if gpu.numa_node is None:
            devices[i] = replace(gpu, numa_node=drm.numa_node(gpu.pci_address))
    return tuple(devices), tuple(hidden)


def _from_library(card: vendor.Card) -> Gpu:
    nvidia = card.kind == "cuda"
    digits = card.architecture.removeprefix("sm_")
    return Gpu(
        backend=card.kind,
        index=card.index,
        offered=True,
        name=card.name or ("NVIDIA GPU" if nvidia else kfd.plain_name(card.architecture)),
        vendor="nvidia" if nvidia else "amd",
        reason=card.missing or software.missing_compiler(card.kind),
        memory_total_mb=card.memory_bytes >> 20 or None,
        memory_shared=card.integrated,
        compute_capability=f"{digits[:-1]}.{digits[-1:]}" if nvidia else None,
        gfx_target=None if nvidia else card.architecture,
        effective_gfx_target=None if nvidia else card.architecture,
        uuid=f"GPU-{card.uuid}" if card.uuid.strip("0-X") else None,
        pci_address=parsing.pci_address(card.pci_bus_id),
    )


def _match(offered: Gpu, listed: dict[int, Gpu]) -> int | None:
    """The position of the listed GPU that is the same device as `offered`.

    The two orders are never compared: CUDA puts the fastest card first, and nvidia-smi does not.
    """

    def same_uuid(gpu: Gpu) -> bool:
        return bool(gpu.uuid and offered.uuid and gpu.uuid[4:].lower() == offered.uuid[4:].lower())

    def same_address(gpu: Gpu) -> bool:
        return offered.pci_address is not None and offered.pci_address == gpu.pci_address

    def alike(gpu: Gpu) -> bool:
        if gpu.pci_address or (gpu.uuid and offered.uuid):
            return offered.pci_address is not None and offered.pci_address == gpu.parent
        same_target = gpu.backend == "rocm" and gpu.effective_gfx_target == offered.gfx_target
        return gpu.name == offered.name or same_target

    tests = same_uuid, same_address, alike
    return next((i for test in tests for i, gpu in listed.items() if test(gpu)), None)


def _merged(offered: Gpu, listed: Gpu) -> Gpu:
    shared = offered.memory_shared or listed.memory_shared
    # For a whole discrete card, take the size that the vendor's tool prints. For a partition or an
    # integrated GPU, the library knows how much it can address.
    exact = listed.memory_total_mb and not shared and not listed.parent
    total = listed.memory_total_mb if exact else offered.memory_total_mb or listed.memory_total_mb
    free = listed.memory_free_mb
    return replace(
        listed.completed_by(offered, ("compute_capability", "gfx_target", "uuid", "pci_address")),
        index=offered.index,
        offered=True,
        name=listed.name if listed.backend == "cuda" else offered.name,
        reason=offered.reason,
        memory_total_mb=total,
        memory_free_mb=min(free, total) if free and total else free,
        memory_shared=shared or False,
        effective_gfx_target=offered.effective_gfx_target,
    )
