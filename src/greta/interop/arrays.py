"""Tensors over the arrays of other libraries."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from greta import dtypes
from greta.drivers.vendor import card_of
from greta.errors import DeviceUnavailable, InvalidArgument, Unsupported
from greta.ops.elementwise import cast
from greta.runtime import dlpack, foreign, layout
from greta.runtime.device import Device
from greta.runtime.device import device as open_device
from greta.runtime.dlpack import Description
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

_KINDS = {
    dlpack.CPU: "cpu",
    dlpack.CUDA_HOST: "cpu",
    dlpack.ROCM_HOST: "cpu",
    dlpack.CUDA: "cuda",
    dlpack.CUDA_MANAGED: "cuda",
    dlpack.ROCM: "rocm",
}

_devices: dict[tuple[str, int], Device] = {}


def from_dlpack(
    array: Any,
    *,
    device: Device | str | None = None,
    copy: bool | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """A tensor that shares the memory of anything with `__dlpack__` or `__cuda_array_interface__`.

    `stream` waits for the producer's pending work on the array. If `device` is not the array's
    device, the array is copied through the host. `copy=True` always copies, and `copy=False` never
    does.
    """
    if device is None and isinstance(stream, Stream):
        device = stream.device
    wanted = None if device is None else open_device(device)
    if isinstance(array, Tensor) and wanted in (None, array.device):
        return cast(array, array.dtype, stream=stream) if copy else array[...]

    kind, index = locate(array)
    home = wanted if wanted and (wanted.kind, wanted._index) == (kind, index) else None
    home = home or device_at(kind, index)
    moves = wanted not in (None, home)
    if moves and copy is False:
        raise InvalidArgument(f"the array is on {home.id}, so {wanted} needs a copy; copy=False")
    queue = home._stream(None if moves else stream)
    description, owner = _receive(array, queue, copy)
    if 0 in description.shape:
        return (wanted or home).empty(description.shape, description.dtype)
    if problem := _unaddressable(description):
        if kind != "cpu" or copy is False:
            raise InvalidArgument(f"greta cannot share an array {problem}; pass a contiguous copy")
        return (wanted or home).tensor(_on_host(description))

    tensor = foreign.adopt(home, description, owner)
    # An empty submission, so that waits on this memory cover the producer's work.
    if kind != "cpu":
        queue._submit(home._dispatcher.record((), [tensor.memory._block()]))
    if moves:
        return (wanted or home).tensor(tensor)
    if copy:
        tensor = cast(tensor, tensor.dtype, stream=queue)
        queue.synchronize()  # The array's library is free to overwrite it from now on.
    return tensor


def device_at(kind: str, index: int) -> Device:
    """As `greta.device`, but quick enough to ask for every operand."""
    known = _devices.get((kind, index))
    if not (known and known.healthy):
        known = _devices[kind, index] = open_device("cpu" if kind == "cpu" else f"{kind}:{index}")
    return known


def locate(array: Any) -> tuple[str, int]:
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        code, index = array.__dlpack_device__()
        if code not in _KINDS:
            raise Unsupported(
                f"the array is on DLPack's device type {code}; greta takes arrays of the CPU, "
                "CUDA and ROCm"
            )
        return _KINDS[code], 0 if _KINDS[code] == "cpu" else index
    if interface := getattr(array, "__cuda_array_interface__", None):
        address = interface["data"][0]
        try:
            return "cuda", address and card_of("cuda", address)
        except DeviceUnavailable:
            return "rocm", address and card_of("rocm", address)
    raise InvalidArgument(
        f"from_dlpack needs an array with __dlpack__ or __cuda_array_interface__, not "
        f"{type(array).__name__}; device.tensor() copies other data"
    )


def _receive(array: Any, stream: Stream, copy: bool | None) -> tuple[Description, object]:
    """The array's description, and the owner of its memory. `stream` waits for the producer."""
    if isinstance(array, np.ndarray) and array.dtype == dtypes.bfloat16:  # NumPy cannot export it.
        description, owner = _receive(array.view(np.uint16), stream, copy)
        return description._replace(dtype=dtypes.bfloat16), owner
    if not hasattr(array, "__dlpack__"):
        return _by_interface(array.__cuda_array_interface__, stream), array

    handle = None
    if stream.device.kind != "cpu":
        handle = stream.__cuda_stream__()[1] or dlpack.DEFAULT_STREAMS[stream.device.kind]
    options = dict(max_version=dlpack.VERSION) | ({"copy": False} if copy is False else {})
    try:
        try:
            capsule = array.__dlpack__(stream=handle, **options)
        except TypeError:  # It predates DLPack 1.0.
            capsule = array.__dlpack__(stream=handle)
    except BufferError as error:
        raise InvalidArgument(f"this {type(array).__name__} cannot be shared: {error}") from None
    return dlpack.describe(capsule), capsule


def _by_interface(interface: dict[str, Any], stream: Stream) -> Description:
    if interface.get("mask") is not None:
        raise Unsupported("greta has no masked arrays; fill the masked elements first")
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    name = interface["typestr"]
    dtype = dtypes.bfloat16 if name[1:] == "V2" else dtypes.resolve(name)
    strides = layout.dense_strides(shape)
    if steps := interface.get("strides"):
        if any(step % dtype.itemsize for step in steps):
            raise InvalidArgument(f"strides of {steps} bytes do not fit {dtype}; pass a copy")
        strides = tuple(step // dtype.itemsize for step in steps)
    if (producer := interface.get("stream")) is not None:
        stream.wait(stream.device.stream(producer))
    return Description(address, shape, strides, dtype, read_only)


def _unaddressable(array: Description) -> str | None:
    if min(array.strides, default=0) < 0:
        return f"with the negative strides {array.strides}"
    if array.address % array.dtype.itemsize:
        return f"that is not aligned to its {array.dtype} elements"
    return None


def _on_host(array: Description) -> dtypes.Array:
    """A view that is good while the array's owner lives."""

    interface = dict(
        version=3,
        typestr=f"|V{array.dtype.itemsize}",
        shape=array.shape,
        strides=tuple(stride * array.dtype.itemsize for stride in array.strides),
        data=(array.address, True),
    )
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(array.dtype)
