"""Which device a name means, and which one "auto" takes, among those that were found."""

from collections.abc import Mapping
from typing import NamedTuple

from greta.config import Settings
from greta.errors import DeviceUnavailable
from greta.hardware.records import Backend, Gpu

CPU = "cpu:0"
ORDER = ("cuda", "mps", "rocm", "vulkan")


class Choice(NamedTuple):
    device: str
    reason: str
    passed_over: dict[str, str]


def named(name: str, backend: Backend, minimum_mb: int) -> Gpu:
    """A bare "cuda" is the best of its kind. Only "auto" refuses a GPU for being small."""
    exact = ":" in name
    wanted = [gpu for gpu in backend.devices if (gpu.id == name if exact else not gpu.software)]
    wanted.sort(key=lambda g: (not g.usable, _too_small(g, minimum_mb), bool(g.memory_shared)))
    if wanted and wanted[0].usable:
        return wanted[0]
    if refused := wanted or [gpu for gpu in backend.hidden if gpu.id == name]:
        raise DeviceUnavailable(f"{refused[0].id} ({refused[0].name}): {refused[0].reason}")
    facts = [backend.problem]
    if backend.devices:
        listed = ", ".join(f"{gpu.name} as {gpu.id}" for gpu in backend.devices)
        facts.append(f"there is no such GPU, only {listed}")
    facts += dict.fromkeys(f"{gpu.name}: {gpu.reason}" for gpu in backend.hidden)
    raise DeviceUnavailable(f"{name}: {'; '.join(filter(None, facts)) or 'there is no such GPU'}")


def automatic(backends: Mapping[str, Backend], settings: Settings) -> Choice:
    passed: dict[str, str] = {}
    minimum = settings.min_gpu_memory_mb

    def objection(gpu: Gpu) -> str | None:
        if gpu.usable and not _too_small(gpu, minimum):
            return None
        small = f"it has {gpu.memory_total_mb} MiB, under min_gpu_memory_mb={minimum}"
        return f"{gpu.id} ({gpu.name}): {gpu.reason or small}"

    for name in settings.prefer:
        kind = name.partition(":")[0]
        try:
            gpu = None if kind == "cpu" else named(name, backends[kind], minimum)
        except DeviceUnavailable as error:
            passed[name] = str(error)
            continue
        if gpu is None or not (why := objection(gpu)):
            return Choice(str(gpu.id) if gpu else CPU, f"the setting prefer names {name}", passed)
        passed[name] = why

    gpus = [gpu for kind in ORDER for gpu in backends[kind].devices if not gpu.software]
    faults = {
        kind: f"{kind}: {backend.problem}"
        for kind, backend in backends.items()
        if type(backend) is not Backend and backend.problem and not backend.devices
    }
    for gpu in sorted(gpus, key=_rank):
        if _is_withheld(gpu, backends):
            continue
        if why := objection(gpu):
            passed[str(gpu.id)] = why
            continue
        earlier = {k: why for k, why in faults.items() if ORDER.index(k) < ORDER.index(gpu.backend)}
        return Choice(str(gpu.id), _merit(gpu, gpus), passed | earlier)
    if passed or faults:
        return Choice(CPU, "no GPU can be used", passed | faults)
    hidden = [gpu for backend in backends.values() for gpu in backend.hidden]
    reason = f"{hidden[0].name}: {hidden[0].reason}" if hidden else "no GPU was found"
    return Choice(CPU, reason, passed)


def _too_small(gpu: Gpu, minimum_mb: int) -> bool:
    return not gpu.software and (gpu.memory_total_mb or minimum_mb) < minimum_mb


def _is_radeon(gpu: Gpu) -> bool:
    return gpu.vendor == "amd" and not gpu.is_instinct


def _rank(gpu: Gpu) -> tuple[bool, float]:
    """Discrete before integrated, and then by back end. A Radeon follows any Instinct."""
    place: float = ORDER.index(gpu.backend)
    if _is_radeon(gpu) and gpu.backend in ("vulkan", "rocm"):
        place = ORDER.index("rocm") + (0.1 if gpu.backend == "vulkan" else 0.2)
    return bool(gpu.memory_shared), place


def _is_withheld(gpu: Gpu, backends: Mapping[str, Backend]) -> bool:
    """Whether a Vulkan GPU is hidden from CUDA or HIP, in which case "auto" skips it too."""
    return gpu.backend == "vulkan" and any(
        any(map(gpu.is_on_card_of, backends[kind].hidden))
        and not any(map(gpu.is_on_card_of, backends[kind].devices))
        for kind in ("cuda", "rocm")
    )


def _merit(chosen: Gpu, gpus: list[Gpu]) -> str:
    others = [gpu for gpu in gpus if gpu.usable and gpu is not chosen]
    if not others:
        return "it is the only usable GPU"
    facts = []
    if not chosen.memory_shared and any(gpu.memory_shared for gpu in others):
        facts.append("a discrete GPU comes before an integrated one")
    if chosen.backend == "vulkan" and _is_radeon(chosen):
        facts.append("a Radeon goes to Vulkan first")
    return " and ".join(facts) or f"it is the first suitable GPU in the order {', '.join(ORDER)}"
