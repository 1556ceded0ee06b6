"""Physical devices as plain records, and what greta needs of one."""

from collections.abc import Iterable
from ctypes import byref
from dataclasses import dataclass
from typing import Literal, TypeAlias

from greta.drivers.vulkan import binding as vk
from greta.drivers.vulkan import extras, float_controls
from greta.drivers.vulkan.heaps import MemoryType, candidates
from greta.drivers.vulkan.loader import enumerate_all, instance, version
from greta.errors import Error

Kind: TypeAlias = Literal["discrete", "integrated", "software"]

# Vulkan 1.2 with these features, by the structure that holds them. Mesa 22.3 has them all.
CORE_FEATURES = ("shaderInt16", "shaderInt64")
FEATURES_1_1 = ("storageBuffer16BitAccess",)
FEATURES_1_2 = (
    "bufferDeviceAddress",
    "scalarBlockLayout",
    "shaderInt8",
    "shaderSubgroupExtendedTypes",  # part of every Vulkan 1.2, but off unless it is asked for
    "storageBuffer8BitAccess",
    "timelineSemaphore",
)
# Matrix kernels also need Vulkan 1.3, the extension and these.
MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
MATRIX_FEATURES_1_2 = ("shaderFloat16", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope")
MATRIX_FEATURES_1_3 = ("computeFullSubgroups", "subgroupSizeControl")

_MATRIX_OPERATIONS = vk.SUBGROUP_FEATURE_VOTE_BIT | vk.SUBGROUP_FEATURE_SHUFFLE_BIT
_MATRIX_SUBGROUPS = 4  # in a workgroup
_MIN_THREADS = 256
_MIN_SHARED_BYTES = 32768


@dataclass(frozen=True, kw_only=True)
class Adapter:
    handle: int
    name: str
    kind: Kind
    uuid: bytes
    pci_address: str | None
    vendor_id: int
    device_id: int
    driver_id: int
    driver: str  # its name and version
    target: str
    extensions: frozenset[str]
    extras: frozenset[str] = frozenset()  # features that only some kernels need
    float_modes: tuple[float_controls.Mode, ...] = ()
    missing: tuple[str, ...]  # the requirements that it does not meet
    queue_family: int
    timestamp_bits: int
    timestamp_nanoseconds: float
    heap_sizes: tuple[int, ...]
    memory_types: tuple[MemoryType, ...]
    max_allocation: int
    max_groups: int
    max_threads: int
    shared_bytes: int = _MIN_SHARED_BYTES  # of a workgroup
    subgroup_size: int
    matrix_size: int | None
    byte_matrix_depth: int | None = None
    max_subgroups: int = _MATRIX_SUBGROUPS  # in a workgroup that pins their size
    integer_dots: bool = False  # whether packed int8 dot products are accelerated


def adapters() -> list[Adapter]:
    """Every device that the loader knows: discrete GPUs, then integrated, then software."""
    found = []
    for handle in instance().physical_devices:
        try:
            found.append(_describe(handle))
        except Error:
            continue  # One broken driver must not hide the others' devices.
    order = ("discrete", "integrated", "software")
    return sorted(distinct(found), key=lambda adapter: order.index(adapter.kind))


def distinct(found: Iterable[Adapter]) -> list[Adapter]:
    """Keep one entry for a card that several drivers list.

    Equal UUIDs under one driver stay apart, as MoltenVK has given one UUID to separate cards.
    """
    found = list(found)

    def rank(adapter: Adapter) -> tuple[bool, int]:
        preference = {vk.DRIVER_ID_MESA_RADV: 0, vk.DRIVER_ID_MESA_DOZEN: 2}
        return bool(adapter.missing), preference.get(adapter.driver_id, 1)

    def best_driver(uuid: bytes) -> int:
        return min((other for other in found if other.uuid == uuid), key=rank).driver_id

    return [a for a in found if not any(a.uuid) or a.driver_id == best_driver(a.uuid)]


def heap_budgets(adapter: Adapter) -> list[int]:
    """The bytes that this process may take from each heap, given what others hold now."""
    if (budget := _budget(adapter)) is None:
        return list(adapter.heap_sizes)
    return [min(pair) for pair in zip(adapter.heap_sizes, budget.heapBudget, strict=False)]


def device_memory(adapter: Adapter) -> tuple[int, int | None]:
    """The bytes of the heaps that hold device memory, and how many are free if the driver tells."""
    sizes, discrete = adapter.heap_sizes, adapter.kind == "discrete"
    heaps = {t.heap for t in candidates(adapter.memory_types, sizes, "device", discrete)}
    total = sum(sizes[heap] for heap in heaps)
    if (budget := _budget(adapter)) is None:
        return total, None
    left = (min(sizes[heap], budget.heapBudget[heap]) - budget.heapUsage[heap] for heap in heaps)
    return total, sum(max(size, 0) for size in left)


def _budget(adapter: Adapter) -> vk.PhysicalDeviceMemoryBudgetPropertiesEXT | None:
    if "VK_EXT_memory_budget" not in adapter.extensions:
        return None
    api = instance().api
    budget = vk.PhysicalDeviceMemoryBudgetPropertiesEXT()
    memory = vk.PhysicalDeviceMemoryProperties2(pNext=budget)
    api.vkGetPhysicalDeviceMemoryProperties2(adapter.handle, byref(memory))
    return budget


def _describe(handle: int) -> Adapter:
    api = instance().api
    basic = vk.PhysicalDeviceProperties()
    api.vkGetPhysicalDeviceProperties(handle, byref(basic))
    limits = basic.limits
    listed = enumerate_all(
        api.vkEnumerateDeviceExtensionProperties, vk.ExtensionProperties, handle, None
    )
    extensions = frozenset(extension.extensionName.decode() for extension in listed)

    # A device may only be asked about the structures of its own version.
    has_1_2, has_1_3 = (basic.apiVersion >= version(1, minor) for minor in (2, 3))
    may_multiply = has_1_3 and MATRIX_EXTENSION in extensions
    about_1_3 = vk.PhysicalDeviceVulkan13Properties()
    about_1_2 = vk.PhysicalDeviceVulkan12Properties(pNext=about_1_3 if has_1_3 else None)
    about_1_1 = vk.PhysicalDeviceVulkan11Properties(pNext=about_1_2)
    matrices = vk.PhysicalDeviceCooperativeMatrixFeaturesKHR()
    can_1_3 = vk.PhysicalDeviceVulkan13Features(pNext=matrices if may_multiply else None)
    can_1_2 = vk.PhysicalDeviceVulkan12Features(pNext=can_1_3 if has_1_3 else None)
    can_1_1 = vk.PhysicalDeviceVulkan11Features(pNext=can_1_2)
    can = vk.PhysicalDeviceFeatures2(pNext=can_1_1)
    if has_1_2:
        api.vkGetPhysicalDeviceProperties2(
            handle, byref(vk.PhysicalDeviceProperties2(pNext=about_1_1))
        )
        api.vkGetPhysicalDeviceFeatures2(handle, byref(can))

    family, timestamp_bits = _compute_family(handle)
    max_threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    needs = {
        "a compute queue": family >= 0,
        f"workgroups of {_MIN_THREADS} threads": max_threads >= _MIN_THREADS,
        "32 KiB of shared memory": limits.maxComputeSharedMemorySize >= _MIN_SHARED_BYTES,
        **{name: getattr(can.features, name) for name in CORE_FEATURES},
        **{name: getattr(can_1_1, name) for name in FEATURES_1_1},
        **{name: getattr(can_1_2, name) for name in FEATURES_1_2},
    }
    multiplies = (
        matrices.cooperativeMatrix
        and all(getattr(can_1_2, name) for name in MATRIX_FEATURES_1_2)
        and all(getattr(can_1_3, name) for name in MATRIX_FEATURES_1_3)
        and about_1_1.subgroupSupportedOperations & _MATRIX_OPERATIONS == _MATRIX_OPERATIONS
        and about_1_3.requiredSubgroupSizeStages & vk.SHADER_STAGE_COMPUTE_BIT
        and about_1_3.maxComputeWorkgroupSubgroups >= _MATRIX_SUBGROUPS
        and max_threads >= _MATRIX_SUBGROUPS * about_1_1.subgroupSize
        # With AVX-512, lavapipe 26 crashes on any shader that has a matrix, even one only stored.
        and not (basic.deviceType == vk.PHYSICAL_DEVICE_TYPE_CPU and about_1_1.subgroupSize > 8)
        # AMD's own drivers offer cooperative matrices on GPUs before RDNA 3 too. Those have neither
        # matrix units nor this accelerated dot product.
        and (
            about_1_2.driverID not in (vk.DRIVER_ID_AMD_PROPRIETARY, vk.DRIVER_ID_AMD_OPEN_SOURCE)
            or about_1_3.integerDotProduct4x8BitPackedMixedSignednessAccelerated
        )
    )
    kinds: dict[int, Kind] = {
        vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
        vk.PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "discrete",
        vk.PHYSICAL_DEVICE_TYPE_CPU: "software",
    }
    heap_sizes, memory_types = _memory(handle)
    matrix_size, byte_matrix_depth = _matrices(handle) if multiplies else (None, None)
    return Adapter(
        handle=handle,
        name=basic.deviceName.decode(errors="replace"),
        kind=kinds.get(basic.deviceType, "integrated"),
        uuid=bytes(about_1_1.deviceUUID),
        pci_address=_pci_address(handle) if "VK_EXT_pci_bus_info" in extensions else None,
        vendor_id=basic.vendorID,
        device_id=basic.deviceID,
        driver_id=about_1_2.driverID,
        driver=(about_1_2.driverName + b" " + about_1_2.driverInfo)
        .decode(errors="replace")
        .strip(),
        target=f"{basic.vendorID:x}-{basic.deviceID:x}-{basic.driverVersion:x}-"
        f"{about_1_1.subgroupSize}-{bytes(basic.pipelineCacheUUID).hex()}",
        extensions=extensions,
        extras=extras.offered(can.features, can_1_1, can_1_2, can_1_3),
        float_modes=float_controls.offered(about_1_2),
        missing=tuple(n for n, met in needs.items() if not met) if has_1_2 else ("Vulkan 1.2",),
        queue_family=family,
        timestamp_bits=timestamp_bits,
        timestamp_nanoseconds=limits.timestampPeriod,
        heap_sizes=heap_sizes,
        memory_types=memory_types,
        max_allocation=min(about_1_1.maxMemoryAllocationSize, about_1_3.maxBufferSize or 2**63),
        max_groups=limits.maxComputeWorkGroupCount[0],
        max_threads=max_threads,
        shared_bytes=limits.maxComputeSharedMemorySize,
        subgroup_size=about_1_1.subgroupSize,
        matrix_size=matrix_size,
        byte_matrix_depth=byte_matrix_depth,
        max_subgroups=about_1_3.maxComputeWorkgroupSubgroups,
        integer_dots=bool(
            can_1_3.shaderIntegerDotProduct
            and about_1_3.integerDotProduct4x8BitPackedSignedAccelerated
        ),
    )


def _pci_address(handle: int) -> str:
    api, bus = instance().api, vk.PhysicalDevicePCIBusInfoPropertiesEXT()
    api.vkGetPhysicalDeviceProperties2(handle, byref(vk.PhysicalDeviceProperties2(pNext=bus)))
    return f"{bus.pciDomain:04x}:{bus.pciBus:02x}:{bus.pciDevice:02x}.{bus.pciFunction:x}"


def _compute_family(handle: int) -> tuple[int, int]:
    """The queue family to use, or -1, and its timestamps' width.

    A family without graphics leaves the desktop responsive.
    """
    api = instance().api
    families = enumerate_all(
        api.vkGetPhysicalDeviceQueueFamilyProperties, vk.QueueFamilyProperties, handle
    )
    usable = [i for i, family in enumerate(families) if family.queueFlags & vk.QUEUE_COMPUTE_BIT]
    if not usable:
        return -1, 0
    index = min(usable, key=lambda i: families[i].queueFlags & vk.QUEUE_GRAPHICS_BIT)
    return index, families[index].timestampValidBits


def _memory(handle: int) -> tuple[tuple[int, ...], tuple[MemoryType, ...]]:
    api = instance().api
    memory = vk.PhysicalDeviceMemoryProperties()
    api.vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
    local, cached = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.MEMORY_PROPERTY_HOST_CACHED_BIT
    mapped = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
    types = tuple(
        MemoryType(
            index,
            entry.heapIndex,
            local=bool(entry.propertyFlags & local),
            mapped=entry.propertyFlags & mapped == mapped,
            cached=bool(entry.propertyFlags & cached),
        )
        for index, entry in enumerate(memory.memoryTypes[: memory.memoryTypeCount])
        # Other flags mark protected, lazy or uncached memory.
        if not entry.propertyFlags & ~(local | mapped | cached)
    )
    return tuple(heap.size for heap in memory.memoryHeaps[: memory.memoryHeapCount]), types


def _matrices(handle: int) -> tuple[int | None, int | None]:
    """The size of the largest square fp16 cooperative matrix with fp32 accumulators, and the
    smallest K of an int8 one with the same M and N."""
    api, where = instance().api, vk.PhysicalDeviceCooperativeMatrixPropertiesKHR()
    api.vkGetPhysicalDeviceProperties2(handle, byref(vk.PhysicalDeviceProperties2(pNext=where)))
    if not where.cooperativeMatrixSupportedStages & vk.SHADER_STAGE_COMPUTE_BIT:
        return None, None
    shapes = enumerate_all(
        api.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR,
        vk.CooperativeMatrixPropertiesKHR,
        handle,
    )

    def sizes(operands: int, sums: int) -> set[tuple[int, int]]:
        return {
            (shape.MSize, shape.KSize)
            for shape in shapes
            if shape.MSize == shape.NSize
            and shape.AType == shape.BType == operands
            and shape.CType == shape.ResultType == sums
            and shape.scope == vk.SCOPE_SUBGROUP_KHR
            and not shape.saturatingAccumulation
        }

    of_halves = sizes(vk.COMPONENT_TYPE_FLOAT16_KHR, vk.COMPONENT_TYPE_FLOAT32_KHR)
    of_bytes = sizes(vk.COMPONENT_TYPE_SINT8_KHR, vk.COMPONENT_TYPE_SINT32_KHR)
    side = next((n for n in (16, 8) if (n, n) in of_halves), None)
    return side, next((depth for depth in (8, 16, 32) if (side, depth) in of_bytes), None)
