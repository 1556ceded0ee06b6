"""Exporting a tensor to another library, by DLPack or by an array interface.

Every export (a loan) is a NumPy view, whose base object keeps the memory out of the pool and the
driver open.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from greta import dtypes
from greta.drivers.commands import Copy
from greta.dtypes import Array
from greta.errors import CaptureError, InvalidArgument
from greta.runtime import dlpack, transfer

if TYPE_CHECKING:
    from greta.runtime.tensor import Tensor

_DEVICE_TYPES = {"cuda": dlpack.CUDA, "rocm": dlpack.ROCM}


class _CannotLend(InvalidArgument, BufferError):
    """NumPy expects a ValueError, and DLPack a BufferError."""


def place(tensor: Tensor) -> tuple[int, int]:
    """The tensor's DLPack device.

    No library imports Vulkan memory, so such a tensor is reported as being on the host.
    """
    device = tensor.device
    if device.kind not in _DEVICE_TYPES or _on_host(tensor):
        return dlpack.HOST
    return _DEVICE_TYPES[device.kind], device._index


def array(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    if _on_host(tensor):
        transfer.settle(tensor)
        return np.array(_lend(tensor), dtype, copy=copy)
    if copy is False:
        raise _CannotLend(f"{tensor!r} reaches the host only as a copy, but copy=False")
    return np.asarray(tensor.numpy(), dtype)


def array_interface(tensor: Tensor) -> dict[str, Any]:
    if not _on_host(tensor) or tensor.dtype == dtypes.bfloat16:  # bfloat16 has no typestr.
        raise AttributeError(f"{tensor!r} has no __array_interface__; use numpy.asarray")
    transfer.settle(tensor)
    view = _lend(tensor)
    return {**view.__array_interface__, "data": view.base}  # A consumer holds on to this buffer.


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    """The host waits, because some consumers ignore the stream that this protocol can name."""
    if tensor.device.kind not in _DEVICE_TYPES:
        raise AttributeError(f"{tensor!r} is not in the memory of a CUDA or HIP device")
    transfer.settle(tensor)
    tensor.memory._loan = view = _lend(tensor)
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": "<V2" if tensor.dtype == dtypes.bfloat16 else tensor.dtype.str,
        "strides": None if tensor.is_contiguous() else view.strides,
        "data": (tensor._span().start if tensor.size else 0, not view.flags.writeable),
        "stream": None,
    }


def capsule(
    tensor: Tensor,
    stream: int | None,
    max_version: tuple[int, int] | None,
    wanted: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    here = place(tensor)
    wanted = here if wanted is None else (int(wanted[0]), wanted[1])
    if wanted == dlpack.HOST:
        if stream not in (None, dlpack.UNORDERED):
            raise _CannotLend(f"the host has no streams, but DLPack's stream is {stream!r}")
        return dlpack.make(
            array(tensor, copy=copy), wanted, max_version, copy or not _on_host(tensor)
        )
    if wanted != here:
        raise _CannotLend(
            f"{tensor!r} is on DLPack's device {here}, and can go to the host but not to {wanted}"
        )

    device = tensor.device
    default, forbidden = dlpack.DEFAULT_STREAMS[device.kind], dlpack.FORBIDDEN_STREAMS[device.kind]
    stream = default if stream is None else stream
    if not isinstance(stream, int) or stream in forbidden or stream < dlpack.UNORDERED:
        raise _CannotLend(
            f"DLPack has no stream {stream!r} on {device.kind}; pass a stream's handle, "
            f"{default} for the default stream, or {dlpack.UNORDERED} for no ordering"
        )
    if any(tensor.memory._block() in capture.blocks for capture in list(device._captures)):
        raise CaptureError("cannot export a tensor of a graph that is still being captured")
    tensor = _duplicate(tensor) if copy else tensor
    dispatcher, block = device._dispatcher, tensor.memory._block()
    if stream != dlpack.UNORDERED:
        with dispatcher.lock:
            points = dispatcher.pending(block)
            dispatcher.sharing.hold(stream, [(at.timeline.queue, at.ticket) for at in points])
    elif copy:
        dispatcher.synchronize(block)  # The consumer cannot wait for the copy's stream.
    return dlpack.make(_lend(tensor), here, max_version, bool(copy))


def _on_host(tensor: Tensor) -> bool:
    return tensor.device.kind == "cpu" or tensor.memory.kind != "device"


def _lend(tensor: Tensor) -> Array:
    device, block = tensor.device, tensor.memory._block()
    loan = transfer.Mapping(device, block, tensor._span())
    if device._dispatcher.shares:
        device._pool.lend(block)
    device._dispatcher.loans.add(loan)
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype, np.asarray(loan), strides=strides)


def _duplicate(tensor: Tensor) -> Tensor:
    device, block, span = tensor.device, tensor.memory._block(), tensor._span()
    flat = device.empty(span.size // tensor.dtype.itemsize, tensor.dtype)
    dispatcher, blocks = device._dispatcher, (block, flat.memory._block())
    batch = dispatcher.record([Copy(flat._span(), span)] * bool(span.size), blocks)
    device.default_stream._submit(batch, dispatcher.pending(block))
    return flat._view(tensor.shape, tensor.strides)
