"""The GGUF container: metadata, then a table of tensors, then their data.

The `gguf` package takes seconds over a vocabulary, and trusts the sizes in a header.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from greta.dtypes import Array
from greta.errors import ModelError
from greta.intents.blocks import Blocks
from greta.intents.formats import FORMATS
from greta.llm.checkpoints.quantised import with_gguf_scales
from greta.llm.files import cut_short, wrong_file

# fmt: off
TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 31: "Q4_0_4_4",
    32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}
# fmt: on
_READ = [name.upper() for name in FORMATS if name.upper() in TYPES.values()]
_SCALARS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", start=10))  # as `struct` calls them
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Limits far beyond any real model, yet small enough to hold as Python objects.
_MOST_HEADER_BYTES, _MOST_ITEMS, _MOST_ENTRIES = 128 << 20, 1 << 22, 1 << 17


class Contents(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Array | Blocks]


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    type: str
    offset: int


def read(path: Path, data: mmap.mmap | bytes) -> Contents:
    if data[:4] != b"GGUF":
        raise wrong_file(path, data[:512], "GGUF")
    header = _Header(path, data)
    if (version := header.scalar("I")) not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version} of"
        raise ModelError(
            f"{path} is {found} GGUF, but greta reads little-endian versions 2 and 3; get a "
            "current conversion of the model"
        )
    tensors, options = header.count(24, _MOST_ENTRIES), header.count(13, _MOST_ENTRIES)
    metadata = {header.string(): header.value(header.scalar("I")) for _ in range(options)}
    entries = {header.string(): header.entry() for _ in range(tensors)}
    if (len(entries), len(metadata)) != (tensors, options):
        raise header.damaged("a name occurs twice")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise header.damaged(f"general.alignment is {alignment!r:.40}")
    return Contents(metadata, with_gguf_scales(header.locate(entries, alignment), path))


class _Header:
    """A cursor that checks each size against the file before it is used."""

    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self._path, self._data, self._at = path, data, 4
        self._end = min(len(data), _MOST_HEADER_BYTES)
        self._items = 0

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}; download it again")

    def scalar(self, code: str) -> Any:
        return self._scalars(code, 1)[0]

    def count(self, least_bytes: int, most: int) -> int:
        """Read a count of items, each of which takes at least `least_bytes`."""
        count: int = self.scalar("Q")
        if count > most:
            raise self.damaged(f"its header announces {count:,} items at byte {self._at - 8}")
        self._need(self._at + count * least_bytes)
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        kind, count = self.scalar("I"), self.count(1, _MOST_ITEMS - self._items)
        self._items += count
        return self._values(kind, count)

    def entry(self) -> _Entry:
        if not 1 <= (axes := self.scalar("I")) <= 4:
            raise self.damaged(f"a tensor has {axes} axes")
        shape, code = tuple(self._scalars("Q", axes)[::-1]), self.scalar("I")
        return _Entry(shape, TYPES.get(code, f"number {code}"), self.scalar("Q"))

    def locate(self, entries: dict[str, _Entry], alignment: int) -> dict[str, Array | Blocks]:
        """Views of the data, which follows the header."""
        self._refuse_strange_types(entries)
        extents = {}
        for name, (shape, kind, offset) in entries.items():
            format = FORMATS[kind.lower()]
            if (
                0 in shape
                or offset % alignment
                or (format.dtype is None and shape[-1] % format.block)
            ):
                raise self.damaged(f"{name!r} is {kind} of shape {shape}, at offset {offset}")
            start = self._at + -self._at % alignment + offset
            extents[name] = start, start + math.prod(shape) * format.block_bytes // format.block
        reached = 0
        for name in sorted(extents, key=extents.__getitem__):
            if extents[name][0] < reached:
                raise self.damaged(f"{name!r} overlaps another tensor")
            reached = extents[name][1]
        if reached > len(self._data):
            raise cut_short(self._path, len(self._data), reached)

        tensors: dict[str, Array | Blocks] = {}
        whole = np.frombuffer(self._data, np.uint8)
        for name, (shape, kind, _) in entries.items():
            raw, dtype = whole[slice(*extents[name])], FORMATS[kind.lower()].dtype
            tensors[name] = (
                Blocks(kind, raw, shape) if dtype is None else raw.view(dtype).reshape(shape)
            )
        return tensors

    def _refuse_strange_types(self, entries: dict[str, _Entry]) -> None:
        if strange := {e.type: n for n, e in entries.items() if e.type not in _READ}:
            found = ", ".join(f"{kind} (such as {name!r})" for kind, name in strange.items())
            raise ModelError(
                f"{self._path} has tensors of type {found:.1000}, but greta reads "
                f"{', '.join(_READ)}; use another quantisation, such as Q4_K_M"
            )

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise self.damaged(f"its header has a value of type {kind} before byte {self._at}")
        return self._scalars(_SCALARS[kind], count)

    def _scalars(self, code: str, count: int) -> list[Any]:
        start, layout = self._at, struct.Struct(f"<{count}{code}")
        self._need(start + layout.size)
        self._at += layout.size
        return list(layout.unpack_from(self._data, start))

    def _strings(self, count: int) -> list[str]:
        """This loop runs for every token and merge, so its checks are inlined."""
        data, at, end, strings = self._data, self._at, self._end, []
        for _ in range(count):
            start = at + 8
            at = start + (_LENGTH.unpack_from(data, at)[0] if start <= end else 0)
            if at > end:
                self._need(at)
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _need(self, end: int) -> None:
        if end > _MOST_HEADER_BYTES:
            raise self.damaged(f"its header claims to reach byte {end:,}")
        if end > len(self._data):
            raise cut_short(self._path, len(self._data), end, at_least=True)
