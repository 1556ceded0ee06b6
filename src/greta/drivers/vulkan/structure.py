"""The base of the generated Vulkan structures."""

import ctypes
from collections.abc import Iterable
from typing import Any, ClassVar


class Structure(ctypes.Structure):
    """Fills in `sType`. A pointer field takes any ctypes object, and keeps it alive."""

    structure_type: ClassVar[int | None] = None
    _pointers: ClassVar[frozenset[str]]

    def __init_subclass__(cls) -> None:
        cls._pointers = frozenset(field[0] for field in cls._fields_ if field[1] is ctypes.c_void_p)

    def __init__(self, **fields: Any) -> None:
        if self.structure_type is not None:
            self.sType = self.structure_type
        self._alive = fields
        for name, value in fields.items():
            if name in self._pointers and value is not None:
                value = ctypes.addressof(value)
            setattr(self, name, value)


def array(element: Any, values: Iterable[Any]) -> Any:
    values = tuple(values)
    return (element * len(values))(*values)


def strings(values: Iterable[str]) -> Any:
    return array(ctypes.c_char_p, (value.encode() for value in values))
