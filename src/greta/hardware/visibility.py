"""The lists that hide GPUs: the vendors' *_VISIBLE_DEVICES variables, and greta's own settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from greta.config import Settings
from greta.hardware.records import Backend, Gpu

B = TypeVar("B", bound=Backend)


def variables(kind: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that are set, in the order in which they apply.

    Each renumbers the GPUs that it leaves.
    """
    if kind == "cuda":
        names = ["CUDA_VISIBLE_DEVICES"]
    else:
        hip = "HIP_VISIBLE_DEVICES"
        names = ["ROCR_VISIBLE_DEVICES", hip if hip in environment else "CUDA_VISIBLE_DEVICES"]
    return {name: environment[name] for name in names if name in environment}


def visible(gpus: Sequence[Gpu], in_force: Mapping[str, str]) -> list[int]:
    """The positions of the GPUs that the vendor's library should list, in its order."""
    left = list(range(len(gpus)))
    for value in in_force.values():
        chosen: list[int] = []
        for entry in value.split(","):
            position = _position(entry, [gpus[i] for i in left])
            if position is None:
                break  # A bad entry ends the list.
            chosen.append(left[position])
        left = list(dict.fromkeys(chosen))
    return left


def explain(in_force: Mapping[str, str]) -> str:
    text = " and then ".join(f'{name}="{value}"' for name, value in in_force.items())
    if len(in_force) > 1:
        text += ", which counts from 0 among those that the first leaves"
    return f"it is hidden by {text}"


def narrowed(backend: B, kind: str, settings: Settings) -> B:
    """Only the devices that a setting of greta's lists, in its order.

    They keep their numbers, so that "cuda:1" is the same card to greta, PyTorch and DLPack.
    """
    setting = f"{kind}_visible_devices"
    if (value := getattr(settings, setting, None)) is None:
        return backend
    positions = (_position(entry, backend.devices) for entry in value.split(","))
    kept = [position for position in dict.fromkeys(positions) if position is not None]
    reason = f'it is hidden by the setting {setting}="{value}"'
    dropped = [replace(g, reason=reason) for i, g in enumerate(backend.devices) if i not in kept]
    devices = tuple(backend.devices[position] for position in kept)
    return replace(backend, devices=devices, hidden=(*dropped, *backend.hidden))


def _position(entry: str, gpus: Sequence[Gpu]) -> int | None:
    """An index, or enough of a UUID to tell one GPU. A card's UUID means its first MIG slice."""
    entry = entry.strip().lower()
    if re.fullmatch("[0-9]{1,9}", entry):
        return int(entry) if int(entry) < len(gpus) else None
    if not entry.startswith(("gpu-", "mig-")):
        return None
    first: dict[str, int] = {}
    for position, gpu in enumerate(gpus):
        for uuid in (gpu.uuid, gpu.parent):
            if uuid and uuid.lower().startswith(entry):
                first.setdefault(uuid, position)
    return first.popitem()[1] if len(first) == 1 else None
