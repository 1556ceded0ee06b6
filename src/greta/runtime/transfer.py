"""Synchronous transfers between NumPy and tensors. Memory that the host can map is not staged."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from greta import telemetry
from greta.drivers.commands import Copy, Span
from greta.dtypes import Array
from greta.runtime.block import Block

if TYPE_CHECKING:
    from greta.runtime.device import Device
    from greta.runtime.tensor import Tensor

_STAGING_BYTES = 32 << 20


class Mapping:
    """The base object of a NumPy view. It keeps the block out of the pool and the driver open.

    If the host cannot map the memory, the view has the device's address and must never be read.
    """

    def __init__(self, device: Device, block: Block, span: Span) -> None:
        allocation = span.allocation
        self._alive = block, device._dispatcher.lease
        address = (allocation.host or allocation.address) + span.start - allocation.address
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (span.size,),
            "data": (address, block.read_only),
        }


def settle(tensor: Tensor) -> None:
    """Wait for the work that touches the tensor's memory."""
    device, block = tensor.device, tensor.memory._block()
    device._refuse_during_capture("reading a tensor on the host", block)
    device._dispatcher.synchronize(touching=block)


def read(tensor: Tensor) -> Array:
    device, block, span = tensor.device, tensor.memory._block(), tensor._span()
    settle(tensor)
    if span.allocation.host is None:
        data = np.empty(span.size, np.uint8)
        _stage(device, block, span, data, upload=False)
    else:
        data = np.asarray(Mapping(device, block, span))
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    array: Array = np.ndarray(tensor.shape, tensor.dtype, data, strides=strides)
    if tensor.memory.kind != "device" or (data.flags.owndata and array.flags.c_contiguous):
        return array
    return array.copy()


def initialise(tensor: Tensor, array: Array) -> None:
    """Fill a new, contiguous tensor from an array of its shape and type."""
    device, block, span = tensor.device, tensor.memory._block(), tensor._span()
    if span.allocation.host is None:
        _stage(
            device, block, span, np.ascontiguousarray(array).reshape(-1).view(np.uint8), upload=True
        )
    else:
        np.ndarray(tensor.shape, tensor.dtype, np.asarray(Mapping(device, block, span)))[...] = (
            array
        )


def _stage(device: Device, block: Block, span: Span, data: Array, *, upload: bool) -> None:
    dispatcher = device._dispatcher
    telemetry.count("memory.staged_bytes", span.size)
    for done in range(0, span.size, _STAGING_BYTES):
        piece = data[done : done + _STAGING_BYTES]
        there = Span(span.allocation, span.start + done, span.start + done + piece.size)
        staging = device.empty(piece.size, "uint8", memory="pinned")
        here, buffer = staging._span(), staging.memory._block()
        mapped = np.asarray(Mapping(device, buffer, here))
        if upload:
            mapped[:] = piece
        batch = dispatcher.record(
            [Copy(there, here) if upload else Copy(here, there)], (block, buffer)
        )
        dispatcher.wait(dispatcher.submit(device._transfers, batch))
        if not upload:
            piece[:] = mapped
