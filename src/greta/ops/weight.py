"""A matrix, packed once for a device's kernels."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.errors import InvalidArgument
from greta.intents import formats
from greta.intents.formats import GROUP, Encoded, Format, Packed, Segment
from greta.ops.planner import family
from greta.runtime.closing import Closing
from greta.runtime.device import Device
from greta.runtime.device import device as open_device
from greta.runtime.tensor import Tensor

_ROWS = 128  # Segments are cut at multiples of this.
_ENCODE_ELEMENTS = 1 << 22


class Weight(Packed, Closing):
    """A matrix [out, in] for `linear`, `gated_mlp` and `embedding`.

    `format` is "f32", "f16", "bf16" or "q8_0", and by default the matrix's own type. A list of
    matrices is stacked by rows, as for a fused QKV, and may have a list of formats.
    """

    def __init__(
        self,
        matrix: Array | Tensor | Sequence[Array | Tensor],
        device: Device | str | None = None,
        format: str | Sequence[str] | None = None,
    ) -> None:
        stacked = isinstance(matrix, list | tuple) and all(
            isinstance(m, np.ndarray | Tensor) and m.ndim == 2 for m in matrix
        )
        given: list[Any] = list(matrix) if stacked else [matrix]
        on_device = (m.device for m in given if isinstance(m, Tensor))
        self.device = open_device(device or next(on_device, "auto"))
        matrices = [_as_matrix(m) for m in given]
        if len({m.shape[1] for m in matrices}) != 1:
            raise InvalidArgument(
                f"Weight: cannot stack matrices of shapes {[m.shape for m in matrices]}"
            )
        names = list(format) if isinstance(format, list | tuple) else [format] * len(matrices)
        if len(names) != len(matrices):
            raise InvalidArgument(f"Weight: got {len(names)} formats for {len(matrices)} matrices")
        chosen = [
            formats.resolve(name or (m.dtype if m.dtype in dtypes.FLOATS else "f32"))
            for name, m in zip(names, matrices, strict=True)
        ]

        self.shape = (sum(map(len, matrices)), matrices[0].shape[1])
        self.formats = tuple(entry.name for entry, _ in groupby(chosen))
        self._segments = tuple(
            segment
            for entry, run in groupby(zip(chosen, matrices, strict=True), key=lambda pair: pair[0])
            for segment in self._pack(entry, _joined([_encode(entry, m) for _, m in run]))
        )

    @property
    def nbytes(self) -> int:
        return sum(segment.data.nbytes for segment in self._segments)

    def close(self) -> None:
        for segment in self._segments:
            segment.data.close()

    def __repr__(self) -> str:
        return f"Weight({self.shape}, {'+'.join(self.formats)}, {self.device.id})"

    def _pack(self, entry: Format, encoded: Encoded) -> Iterator[Segment]:
        """As many segments as the driver's limit on one allocation demands."""
        rows, depth = encoded.values.shape
        row_bytes = int(depth * entry.bits / 8) + 16  # at most, with a family's padding
        step = max(1, self.device._info.max_allocation // row_bytes // _ROWS) * _ROWS
        for first in range(0, rows, step):
            part = Encoded(*(x if x is None else x[first : first + step] for x in encoded))  # type: ignore[arg-type]
            data = self.device.tensor(family(self.device).pack(part).reshape(-1))
            yield Segment(entry.name, len(part.values), data, part.peak())


def _as_matrix(given: Any) -> Array:
    try:
        matrix = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(
            f"Weight: this {type(given).__name__} is not a matrix: {error}"
        ) from None
    if matrix.ndim != 2 or not matrix.size or matrix.dtype not in (*dtypes.FLOATS, np.float64):
        raise InvalidArgument(
            f"Weight: needs a matrix of floats, [out, in], but got {matrix.dtype} of shape "
            f"{matrix.shape}"
        )
    return matrix


def _encode(entry: Format, matrix: Array) -> Encoded:
    if spare := -matrix.shape[1] % GROUP:
        matrix = np.pad(matrix, ((0, 0), (0, spare)))
    if matrix.dtype == entry.dtype and entry.dtype is not None:
        return Encoded(matrix)
    step = max(1, _ENCODE_ELEMENTS // matrix.shape[1])  # Conversion needs several wide copies.
    return _joined(
        [entry.encode(matrix[first : first + step]) for first in range(0, len(matrix), step)]
    )


def _joined(parts: list[Encoded]) -> Encoded:
    if len(parts) == 1:
        return parts[0]
    scales = [part.scales for part in parts if part.scales is not None]
    return Encoded(
        np.concatenate([part.values for part in parts]), np.concatenate(scales) if scales else None
    )
