"""Validated access to the tensors that make up one quantised weight."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.errors import ModelError
from greta.intents.blocks import Blocks, LazyBlocks
from greta.intents.formats import Format
from greta.runtime.layout import Shape

BYTES, WORDS = np.dtype(np.uint8), np.dtype(np.int32)


class Parts(NamedTuple):
    """The tensors of one quantised weight, each named `stem` plus an ending."""

    tensors: dict[str, Array]  # A part is removed when it is taken.
    stem: str
    where: str

    def has(self, ending: str) -> bool:
        return self.stem + ending in self.tensors

    def take(
        self,
        ending: str,
        types: Collection[DType] = dtypes.FLOATS,
        shape: tuple[int | None, ...] | None = None,
    ) -> Array:
        """An axis that is None in `shape` may have any size."""
        name = self.stem + ending
        if (part := self.tensors.pop(name, None)) is None:
            raise ModelError(
                f"{self.where} lacks the tensor {name!r}, which is part of a quantised weight; "
                "check that its files are all there"
            )
        if part.dtype not in types:
            raise self.unsupported(f"{name!r} is {part.dtype}, not {' or '.join(map(str, types))}")
        wanted = part.shape if shape is None else shape
        alike = all(size in (None, own) for size, own in zip(wanted, part.shape, strict=False))
        if not (alike and part.ndim == len(wanted) and part.size):
            raise self.misfit(ending, part)
        return part

    def number(self, ending: str) -> np.float32:
        if (part := self.take(ending)).size != 1:
            raise self.misfit(ending, part)
        return np.float32(part.item())

    def blocks(self, format: Format, shape: Shape, read: Callable[[Array], Array]) -> Blocks:
        if shape[-1] % format.block:
            raise self.unsupported(f"its rows of {shape[-1]} are no multiple of {format.block}")
        return LazyBlocks.of(format.name, shape, read)

    def misfit(self, ending: str, part: Array) -> ModelError:
        return self.unsupported(f"the shape {part.shape} of {self.stem + ending!r} does not fit")

    def unsupported(self, cause: str) -> ModelError:
        return ModelError(
            f"{self.where} has the quantised weight {self.stem.rstrip('.')!r}, which greta cannot "
            f"read, as {cause}; use another quantisation, or a GGUF file"
        )


def nibbles(packed: Array) -> Array:
    """Unpack 4-bit codes, stored two per byte with the low nibble first, to one per byte."""
    pairs = np.ascontiguousarray(packed).view(np.uint8).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def scale_bytes(scales: Array) -> Array:
    return np.ascontiguousarray(scales, np.float32).view(np.uint8)
