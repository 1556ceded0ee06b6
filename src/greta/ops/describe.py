"""Reading from operands the sizes that an op needs to state its intent."""

from greta.errors import InvalidArgument
from greta.intents.formats import Packed
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor


def shape_of(op: str, name: str, x: object, axes: str = "") -> Shape:
    """`axes` is such as "..., m, k". By default any shape will do."""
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


def weight_shape(op: str, name: str, weight: object, axes: str = "out, in") -> Shape:
    if not isinstance(weight, Packed):
        return shape_of(op, name, weight, axes)
    if len(weight.shape) != len(axes.split(", ")):
        raise InvalidArgument(f"{op}: {name} has shape {weight.shape}, but must be [{axes}]")
    return weight.shape
