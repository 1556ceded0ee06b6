"""What a block keeps of a sequence from one step to the next."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from greta.intents.formats import Format
from greta.ops.kv_cache import KVCache
from greta.runtime.device import Device
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor

PAGE_SIZE = 16
GRID = 64  # Cutting a recurrent layer's prefill at multiples of this changes no bit.
DECODE_ROWS = 16  # A decode step may have this many rows, however few sequences run.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Capacity(NamedTuple):
    """How much each layer's state holds, for all sequences together."""

    pages: int
    window_pages: int  # in a layer with a window
    slots: int  # in a recurrent layer


@dataclass(frozen=True)
class Pages:
    """Keys and values, in pools of pages that all sequences share."""

    kv_heads: int
    head_dim: int
    keys_from: str  # the projection whose dtype the cache takes, unless it is quantised
    window: int | None = None  # It keeps only this many tokens.
    values_from: int | None = None  # The values are the keys from this index on.

    def unit_bytes(self, format: Format) -> list[int]:
        """The bytes of a page: for the keys, and for the values if they are stored."""
        count = 2 if self.values_from is None else 1
        return [PAGE_SIZE * KVCache.token_bytes(**self._heads(format)) // count] * count

    def units(self, capacity: Capacity) -> int:
        return capacity.window_pages if self.window else capacity.pages

    def allocate(self, device: Device, format: Format, capacity: Capacity) -> KVCache:
        pages = self.units(capacity)
        return KVCache(device, layers=1, pages=pages, page_size=PAGE_SIZE, **self._heads(format))

    def _heads(self, format: Format) -> dict[str, Any]:
        sizes = dict(kv_heads=self.kv_heads, head_dim=self.head_dim, values_from=self.values_from)
        return {**sizes, "format": format.name}


class Recurrent(NamedTuple):
    pools: tuple[Tensor, ...]  # each [slots, ...]


@dataclass(frozen=True)
class Slots:
    """A recurrent state: float32 tensors of fixed size that summarise a sequence so far."""

    shapes: tuple[Shape, ...]

    def unit_bytes(self, format: Format) -> list[int]:
        return [4 * math.prod(shape) for shape in self.shapes]

    def units(self, capacity: Capacity) -> int:
        return capacity.slots

    def allocate(self, device: Device, format: Format, capacity: Capacity) -> Recurrent:
        return Recurrent(tuple(device.empty((capacity.slots, *shape)) for shape in self.shapes))


State: TypeAlias = Pages | Slots
