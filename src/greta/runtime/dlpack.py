"""DLPack's structs, and the capsules that hold them.

A capsule's deleter may run on any thread, even during interpreter shutdown, when a callback into
Python would crash. So NumPy creates the capsules that greta exports, and an imported capsule is
never consumed: it is kept alive for as long as its memory is needed.
"""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from greta import dtypes
from greta.dtypes import Array, DType
from greta.errors import InvalidArgument, Unsupported
from greta.runtime.layout import Shape, dense_strides

VERSION = (1, 0)
CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
HOST = (CPU, 0)
UNORDERED = -1  # the `stream` value of a consumer that synchronises by itself
DEFAULT_STREAMS = {"cuda": 1, "rocm": 0}
FORBIDDEN_STREAMS = {"cuda": (0,), "rocm": (1, 2)}
_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(NamedTuple):
    """An array in memory. Strides count elements."""

    address: int
    shape: Shape
    strides: Shape
    dtype: DType
    read_only: bool = False


def make(
    array: Array, place: tuple[int, int], max_version: tuple[int, int] | None, copied: bool = False
) -> Any:
    """A capsule that keeps the array alive, labelled with the DLPack device `place`."""
    plain = array.view("uint16") if array.dtype == dtypes.bfloat16 else array
    capsule = plain.__dlpack__(max_version=max_version)
    tensor, managed = _open(capsule)
    if managed and copied:
        managed.flags |= _COPIED
    tensor.device_type, tensor.device_id = place
    if plain is not array:
        tensor.code = next(code for code, kind in _KINDS.items() if kind == "bfloat")
    return capsule


def describe(capsule: Any) -> Description:
    tensor, managed = _open(capsule)
    kind = _KINDS.get(tensor.code, f"DLPack type {tensor.code} of bits ")
    name = "bool" if tensor.code == _BOOL else f"{kind}{tensor.bits}"
    dtype = dtypes.resolve(name if tensor.lanes == 1 else f"{name}x{tensor.lanes}")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    return Description(address, shape, strides, dtype, bool(managed and managed.flags & _READ_ONLY))


def _open(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    name = _name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Tensor.from_address(_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise InvalidArgument(f"__dlpack__ gave {capsule!r}, which is no unused DLPack capsule")
    managed = _Versioned.from_address(_pointer(capsule, name))
    if managed.major != VERSION[0]:
        raise Unsupported(f"the array is in DLPack {managed.major}, and greta reads {VERSION[0]}")
    return managed.tensor, managed
