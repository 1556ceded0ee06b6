"""Reading from operands the sizes that an op needs to state its intent."""

from collections.abc import Collection
from typing import Any

from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.intents.formats import Packed
from greta.runtime import layout
from greta.runtime.device import Device
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor


def shape_of(op: str, name: str, x: object, axes: str = "") -> Shape:
    """x's shape, checked against `axes`, such as "..., m, k". By default any shape will do."""
    if not isinstance(x, Tensor):
        library = f"{type(x).__module__}." * (type(x).__name__ == "Tensor")  # PyTorch's, say
        raise InvalidArgument(
            f"{op}: {name} must be a greta.Tensor, not {library}{type(x).__name__}; make one with "
            "device.tensor() or greta.from_dlpack()"
        )
    names = axes.split(", ")
    if axes and not (x.ndim >= len(names) - 1 if names[0] == "..." else x.ndim == len(names)):
        raise InvalidArgument(f"{op}: {name} has shape {x.shape}, but must be [{axes}]")
    return x.shape


def axes_of(op: str, axes: Any, shape: Shape) -> list[int]:
    """One axis or several, checked and made non-negative."""
    given = layout.as_integers(axes)
    for axis in given:
        if not -len(shape) <= axis < len(shape):
            raise InvalidArgument(f"{op}: a tensor of shape {shape} has no axis {axis}")
    if len(set(found := [axis % len(shape) for axis in given])) < len(given):
        raise InvalidArgument(f"{op}: axes {given} name one axis twice")
    return found


def check_out(op: str, out: Any, shape: Shape, types: Collection[DType], device: Device) -> None:
    if out is None:
        return
    if shape_of(op, "out", out) != shape:
        raise InvalidArgument(f"{op}: out has shape {out.shape}, but must have {shape}")
    if out.dtype not in types:
        raise InvalidArgument(
            f"{op}: the type of out is {out.dtype}, but must be {' or '.join(map(str, types))}"
        )
    if out.device is not device:
        raise InvalidArgument(f"{op}: out is on another device, {out.device!r}, than {device!r}")


def weight_shape(op: str, name: str, weight: object, axes: str = "out, in") -> Shape:
    if not isinstance(weight, Packed):
        return shape_of(op, name, weight, axes)
    if len(weight.shape) != len(axes.split(", ")):
        raise InvalidArgument(f"{op}: {name} has shape {weight.shape}, but must be [{axes}]")
    return weight.shape
