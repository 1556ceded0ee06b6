"""The paged cache of keys and values."""

from numbers import Integral

from numpy.typing import DTypeLike

from greta import dtypes
from greta.errors import InvalidArgument
from greta.runtime.closing import Closing
from greta.runtime.device import Device
from greta.runtime.device import device as open_device
from greta.runtime.tensor import Tensor


class KVCache(Closing):
    """For each layer, `keys[layer]` and `values[layer]`: [pages, kv_heads, page_size, head_dim].

    Which page belongs to which sequence is the caller's business, and stands in a page table.
    The pools start uninitialised; a slot is only read once a length covers it.
    """

    def __init__(
        self,
        device: Device | str,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        pages: int,
        page_size: int = 16,
        dtype: DTypeLike = "bfloat16",
    ) -> None:
        self.device, self.dtype = open_device(device), dtypes.resolve(dtype)
        sizes = dict(
            layers=layers, pages=pages, kv_heads=kv_heads, page_size=page_size, head_dim=head_dim
        )
        for name, size in sizes.items():
            if not isinstance(size, Integral) or size < 1:
                raise InvalidArgument(
                    f"KVCache: {name} is {size!r}, but must be a whole number from 1"
                )
        if self.dtype not in dtypes.FLOATS:
            raise InvalidArgument(f"KVCache: dtype is {self.dtype}, but must be a float type")
        self.pages, self.page_size = pages, page_size
        shape = (pages, kv_heads, page_size, head_dim)
        self.keys = tuple(self.device.empty(shape, self.dtype) for _ in range(layers))
        self.values = tuple(self.device.empty(shape, self.dtype) for _ in range(layers))

    @property
    def nbytes(self) -> int:
        return 2 * len(self.keys) * self.keys[0].nbytes

    def close(self) -> None:
        for pool in self.keys + self.values:
            pool.close()


def pools(cache: KVCache, layer: int) -> tuple[Tensor, Tensor]:
    if not isinstance(cache, KVCache):
        raise InvalidArgument(f"cache must be a greta.KVCache, not {type(cache).__name__}")
    if not isinstance(layer, Integral) or not 0 <= layer < len(cache.keys):
        raise InvalidArgument(
            f"the cache has {len(cache.keys)} layers, so there is no layer {layer!r}"
        )
    return cache.keys[layer], cache.values[layer]
