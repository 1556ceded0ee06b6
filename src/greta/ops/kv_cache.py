"""The paged cache of keys and values."""

from numbers import Integral
from typing import NamedTuple

from numpy.typing import DTypeLike

from greta import dtypes
from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.intents.cache_codes import CODE, SCALE
from greta.intents.formats import FORMATS, GROUP, PLAIN, Format
from greta.runtime.closing import Closing
from greta.runtime.device import Device
from greta.runtime.device import device as open_device
from greta.runtime.tensor import Tensor

_FORMATS = (*(entry.name for entry in PLAIN.values()), "q8_0")


class KVCache(Closing):
    """For each layer, `keys[layer]` and `values[layer]`: [pages, kv_heads, page_size, head_dim].

    They are of a float `dtype`, by default bfloat16, or else of a `format`. With "q8_0" they hold
    int8 codes, and `key_scales[layer]` and `value_scales[layer]` have a float16 scale for each 32
    codes.

    A latent cache stores no values: a token's values are its keys from index `values_from` on, and
    `values[layer]` is that view. `pools` lists the allocations, whose first axis is the page.

    The caller assigns pages to sequences, in a page table. The pools start uninitialised; an entry
    is read only once a sequence's length includes it.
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
        dtype: DTypeLike | None = None,
        format: str | None = None,
        values_from: int | None = None,
    ) -> None:
        _check_counts(
            layers=layers, pages=pages, kv_heads=kv_heads, page_size=page_size, head_dim=head_dim
        )
        chosen = _format(dtype, format)
        _check_head(chosen, head_dim, values_from)
        self.device, self.format = open_device(device), chosen.name
        self.dtype = CODE if chosen.dtype is None else chosen.dtype
        self.pages, self.page_size, self.values_from = pages, page_size, values_from
        self.pools: tuple[Tensor, ...] = ()

        def allocate(dtype: DType, group: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
            """The key pools and the value pools, with one element for each `group` values."""
            shape = (pages, kv_heads, page_size, head_dim // group)
            count = layers * _stored_heads(values_from)
            made = tuple(self.device.empty(shape, dtype) for _ in range(count))
            self.pools += made
            if values_from is None:
                return made[:layers], made[layers:]
            return made, tuple(pool[..., values_from // group :] for pool in made)

        self.keys, self.values = allocate(self.dtype, 1)
        self.key_scales, self.value_scales = (
            allocate(SCALE, GROUP) if self.dtype == CODE else ((), ())
        )

    @staticmethod
    def token_bytes(
        *,
        kv_heads: int,
        head_dim: int,
        layers: int = 1,
        dtype: DTypeLike | None = None,
        format: str | None = None,
        values_from: int | None = None,
    ) -> int:
        """The bytes per token of such a cache. It refuses what the constructor would."""
        _check_counts(layers=layers, kv_heads=kv_heads, head_dim=head_dim)
        chosen = _format(dtype, format)
        _check_head(chosen, head_dim, values_from)
        return layers * kv_heads * _stored_heads(values_from) * chosen.nbytes(head_dim)

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools)

    def close(self) -> None:
        for pool in self.pools:
            pool.close()


def _stored_heads(values_from: int | None) -> int:
    """The vectors stored per KV head and token: a key and a value, or the key alone."""
    return 2 if values_from is None else 1


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise InvalidArgument(
                f"KVCache: {name} is {count!r}, but must be a whole number from 1"
            )


def _format(dtype: DTypeLike | None, format: str | None) -> Format:
    if format is None:
        resolved = dtypes.bfloat16 if dtype is None else dtypes.resolve(dtype)
        if resolved not in PLAIN:
            raise InvalidArgument(f"KVCache: dtype is {resolved}, but must be a float type")
        return PLAIN[resolved]
    if dtype is not None:
        raise InvalidArgument("KVCache: give a dtype or a format, but not both")
    if (name := str(format).lower()) not in _FORMATS:
        raise InvalidArgument(
            f"KVCache: format is {format!r}, but must be one of {', '.join(_FORMATS)}"
        )
    return FORMATS[name]


def _check_head(format: Format, head_dim: int, values_from: int | None) -> None:
    if values_from is not None and not (
        isinstance(values_from, Integral) and 0 <= values_from < head_dim
    ):
        raise InvalidArgument(
            f"KVCache: values_from is {values_from!r}, but must be a whole number "
            f"from 0 to {head_dim - 1}"
        )
    for name, size in (("head_dim", head_dim), ("values_from", values_from or 0)):
        if format.dtype is None and size % GROUP:
            raise InvalidArgument(
                f"KVCache: {name} is {size}, but {format.name} needs a multiple of {GROUP}; "
                "use a float type"
            )


class LayerPools(NamedTuple):
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


def pools(cache: KVCache, layer: int) -> LayerPools:
    if not isinstance(cache, KVCache):
        raise InvalidArgument(f"cache must be a greta.KVCache, not {type(cache).__name__}")
    if not isinstance(layer, Integral) or not 0 <= layer < len(cache.keys):
        raise InvalidArgument(
            f"the cache has {len(cache.keys)} layers, so there is no layer {layer!r}"
        )
    kinds = (cache.keys, cache.values, cache.key_scales, cache.value_scales)
    return LayerPools(*(each[layer] for each in kinds if each))
