"""From a device's name to a back end and an index. The choice is reported; nothing is opened."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from greta import config, telemetry
from greta.config import DEVICE_NAMES, Arguments, Settings
from greta.errors import DeviceUnavailable, InvalidArgument
from greta.hardware import choice, detection
from greta.hardware.records import Backend, Gpu

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
Failed: TypeAlias = Mapping[str, str] | None  # the GPUs that would not open, and why

# Starting CUDA on eight idle cards can outlast detection's deadline, so selection waits longer.
_PATIENCE_SECONDS = 30


class Selected(NamedTuple):
    gpu: Gpu | None  # None for the CPU
    reason: str
    passed_over: dict[str, str]  # higher-ranked devices, and why each cannot be used

    @property
    def id(self) -> str:
        return str(self.gpu.id) if self.gpu else choice.CPU


def select(preference: str = "auto", **arguments: "Unpack[Arguments]") -> tuple[str, int]:
    """The (kind, index) that a name such as "auto", "cpu" or "cuda:1" means.

    Raises DeviceUnavailable with the reason, except that "auto" degrades to the CPU. Keywords
    override the settings of the same names.
    """
    return select_with_fallback(preference, **arguments)


def select_with_fallback(
    preferences: Sequence[str], **arguments: "Unpack[Arguments]"
) -> tuple[str, int]:
    """The first of several names that is available."""
    return take(preferences, config.settings(arguments), lambda kind, index: (kind, index))


def take(preference: str | Sequence[str], settings: Settings, use: Callable[[str, int], T]) -> T:
    """Select a device and use it. A GPU that turns out to be unavailable makes way for the next."""
    names = _names(preference)
    failed: dict[str, str] = {}
    while True:
        selected = _announced(names, settings, failed)
        if selected.gpu is None:
            return use("cpu", 0)
        try:
            return use(selected.gpu.backend, selected.gpu.index or 0)
        except DeviceUnavailable as error:
            failed[selected.id] = str(error)


def resolve(preference: str | Sequence[str], settings: Settings, failed: Failed = None) -> Selected:
    """Select without printing a notice. Only the back ends that the names need are probed."""
    refused: dict[str, str] = {}
    for name in _names(preference):
        try:
            if name == "auto":
                selected = _automatic(settings, failed)
            else:
                selected = _named(name, settings, failed)
        except DeviceUnavailable as error:
            refused[name] = str(error)
        else:
            return selected._replace(passed_over=refused | selected.passed_over)
    raise DeviceUnavailable("; ".join(f"cannot use {why}" for why in refused.values()))


def expand(devices: str | Sequence[str]) -> list[str]:
    """The ids that "rocm:all", "cuda:0,cuda:1" or a list of names stand for."""
    settings = config.settings()
    ids = []
    for name in devices.split(",") if isinstance(devices, str) else devices:
        kind, _, which = str(name).strip().lower().partition(":")
        first = resolve(kind if which == "all" else name, settings)
        if which == "all" and first.gpu and not first.gpu.software:
            gpus = _backend(first.gpu.backend, settings).devices
            ids += [str(gpu.id) for gpu in gpus if gpu.usable and not gpu.software]
        else:
            ids.append(first.id)
    return ids


def numa_node(name: str) -> int | None:
    """A GPU's NUMA node, if the system reports one."""
    gpu = resolve(name, config.settings()).gpu
    return gpu.numa_node if gpu else None


def _names(preference: str | Sequence[str]) -> list[str]:
    listed = preference if isinstance(preference, list | tuple) else [preference]
    if not listed:
        raise InvalidArgument(f"the list of devices is empty; use {DEVICE_NAMES}")
    names = []
    for name in listed:
        if not isinstance(name, str):
            raise InvalidArgument(
                f"a device is named by a string, not {name!r}; use {DEVICE_NAMES}"
            )
        if (spelt := config.device_name(name)) is None:
            raise InvalidArgument(f"there is no device called {name!r}; use {DEVICE_NAMES}")
        names.append(spelt)
    return names


def _backend(kind: str, settings: Settings) -> Backend:
    """The back end, probed again with a longer deadline if it had timed out or was absent."""
    backend = detection.backends([kind], settings)[kind]
    if backend.timed_out or type(backend) is Backend:
        return detection.backends([kind], settings, _PATIENCE_SECONDS)[kind]
    return backend


def _without(backend: Backend, failed: Failed) -> Backend:
    if not failed:
        return backend
    devices = (replace(gpu, reason=failed.get(str(gpu.id), gpu.reason)) for gpu in backend.devices)
    return replace(backend, devices=tuple(devices))


def _named(name: str, settings: Settings, failed: Failed) -> Selected:
    kind, reason = name.partition(":")[0], f"{name} was asked for"
    if kind == "cpu":
        return Selected(None, reason, {})
    backend = _without(_backend(kind, settings), failed)
    return Selected(choice.named(name, backend, settings.min_gpu_memory_mb), reason, {})


def _automatic(settings: Settings, failed: Failed) -> Selected:
    if settings.prefer and settings.prefer[0].startswith("cpu"):  # No driver needs starting.
        return Selected(None, choice.automatic({}, settings).reason, {})
    found = detection.survey(settings)
    if slow := [kind for kind, b in found.backends().items() if b.timed_out and b.devices]:
        # The kernel lists these cards, so their library is starting and not absent.
        _await_once(slow, settings)
        found = detection.survey(settings)
    device, reason, passed = found.selected, found.reason, found.passed_over
    if failed:
        backends = detection.backends(choice.ORDER, settings) | found.backends()
        left = {kind: _without(backend, failed) for kind, backend in backends.items()}
        device, reason, passed = choice.automatic(left, settings)
    if device == choice.CPU and not any(name.startswith("cpu") for name in settings.prefer):
        passed = passed | {"auto": reason}
    return Selected(found.find(device), reason, passed)


def _await_once(kinds: Sequence[str], settings: Settings) -> None:
    """Wait for slow driver libraries, but only once: one that times out again is stuck."""
    line = f"greta: waiting for {' and '.join(kinds)} to start"
    if line not in detection.said:
        say_once(line)
        detection.backends(kinds, settings, _PATIENCE_SECONDS)


def _announced(names: list[str], settings: Settings, failed: Failed) -> Selected:
    try:
        selected = resolve(names, settings, failed)
    except DeviceUnavailable as error:
        for name in names:
            _unavailable(name, None, str(error))
        raise
    passed = selected.passed_over
    for name, why in passed.items():
        _unavailable(name, selected.id, why)
    if unasked := [why for name, why in passed.items() if name not in (*names, "auto")]:
        say_once(f"greta: using {selected.id} instead of {unasked[0]}")
    telemetry.emit("hardware.device_selected", device=selected.id, reason=selected.reason)
    return selected


def _unavailable(requested: str, fallback: str | None, reason: str) -> None:
    telemetry.emit(
        "hardware.device_unavailable", requested=requested, fallback=fallback, reason=reason
    )


def say_once(line: str) -> None:
    """Print a notice once, so that a fallback to something slower is never silent."""
    if line not in detection.said and sys.stderr:
        detection.said.add(line)
        print(line, file=sys.stderr, flush=True)
