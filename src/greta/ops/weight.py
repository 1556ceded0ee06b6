"""A matrix, packed once for a device's kernels."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, product, starmap
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.errors import InvalidArgument
from greta.intents import Linear, blocks, formats, quantisers
from greta.intents.blocks import Blocks
from greta.intents.formats import Format, Packed, Segment
from greta.intents.forms import Form
from greta.intents.quantisers import QUANTISERS
from greta.kernels import layouts
from greta.kernels.operands import tiles
from greta.kernels.table import KernelFamily
from greta.ops.planner import family, input_form
from greta.runtime import internal, transfer
from greta.runtime.closing import Closing
from greta.runtime.device import Device
from greta.runtime.device import device as open_device
from greta.runtime.tensor import Tensor

Matrix: TypeAlias = Array | Tensor | Blocks
Progress: TypeAlias = Callable[[int], object] | None

_ROWS = 128  # Segments are cut at multiples of this.
_SERIAL_CHUNKS = 4  # Fewer than this do not pay for their threads.
_CHUNK = 1 << 20  # values that are packed at a time, which bounds the host memory that it takes


class _Source(NamedTuple):
    matrix: Array | Blocks  # floats, or blocks that are quantised already
    format: Format

    def read(self, rows: slice) -> Array:
        part = self.matrix[rows]
        return part.data if isinstance(part, Blocks) else quantisers.encode(self.format, part)


class Transposed(NamedTuple):
    """What `weight.T` gives. It can only be the right operand of `@`."""

    weight: "Weight"


class Weight(Packed, Closing):
    """A matrix [out, in] for `linear`, `gated_mlp` and `embedding`, from floats or `Blocks`.

    `format` is by default the matrix's own. Floats can become "f32", "f16", "bf16", "q8_0", "q4_0"
    or "fp8". A list of matrices is stacked by rows, as for a fused QKV, and may have a list of
    formats. For `mixture_of_experts`, give [experts, out, in], or a list and `experts=True`.
    `progress` is called, from any thread, with the number of values in each chunk that is packed.
    """

    def __init__(
        self,
        matrix: Matrix | Sequence[Matrix],
        device: Device | str | None = None,
        format: str | Sequence[str | None] | None = None,
        *,
        experts: bool = False,
        progress: Progress = None,
    ) -> None:
        listed = isinstance(matrix, list | tuple) and all(
            isinstance(m, np.ndarray | Tensor | Blocks) and m.ndim >= 2 for m in matrix
        )
        given: list[Any] = list(matrix) if listed else [matrix]  # type: ignore[arg-type]
        on_device = (m.device for m in given if isinstance(m, Tensor))
        self.device = open_device(device or next(on_device, "auto"))
        given = [_checked(m) for m in given]
        if not listed and given[0].ndim == 3:
            given, experts = [given[0][i] for i in range(len(given[0]))], True
        shapes = [m.shape for m in given]
        if len({s if experts else s[1:] for s in shapes}) != 1 or len(shapes[0]) != 2:
            raise InvalidArgument(f"Weight: cannot stack matrices of shapes {shapes}")
        names = list(format) if isinstance(format, list | tuple) else [format] * len(given)
        if len(names) != len(given):
            raise InvalidArgument(f"Weight: got {len(names)} formats for {len(given)} matrices")
        sources = list(map(_source, given, names))

        runs = [list(run) for _, run in groupby(sources, key=lambda source: source.format)]
        self.formats = tuple(run[0].format.name for run in runs)
        if not experts:
            self.shape = (sum(map(len, given)), shapes[0][1])
            parts = [[run] for run in runs]
        elif len(runs) == 1:
            self.shape = (len(given), *shapes[0])
            parts = [[[source] for source in sources]]
        else:
            raise InvalidArgument(
                f"Weight: experts must share a format, but have {', '.join(self.formats)}"
            )
        self._segments = tuple(s for part in parts for s in _pack(self.device, part, progress))

    @property
    def T(self) -> Transposed:
        """`x @ weight.T` is `linear(x, weight)`."""
        return Transposed(self)

    @property
    def nbytes(self) -> int:
        return sum(segment.data.nbytes for segment in self._segments)

    @property
    def input_dtype(self) -> DType:
        """A dtype for x that gives the same bits as float32, and can save a conversion pass."""
        form = form_for(self)
        return form.dtype if form.plain else dtypes.float32

    def close(self) -> None:
        for segment in self._segments:
            segment.data.close()

    def __repr__(self) -> str:
        return f"Weight({self.shape}, {'+'.join(self.formats)}, {self.device.id})"


def form_for(weight: Weight) -> Form:
    """The form in which a plain matmul with that weight reads x."""
    product = Linear(in_features=weight.shape[-1], out_features=1, format=weight.formats)
    return input_form(product, weight.device)


def packed_nbytes(device: Device, format: str, shape: Sequence[int]) -> int:
    """The device bytes that a Weight of that format and shape would take."""
    *experts, rows, depth = shape
    panels = math.prod(experts) * tiles(rows, family(device).panel)
    return panels * _panel_bytes(family(device), formats.resolve(format), depth)


def _checked(given: Any) -> Array | Blocks:
    try:
        matrix = given if isinstance(given, Blocks) else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(
            f"Weight: this {type(given).__name__} is not a matrix: {error}"
        ) from None
    if isinstance(matrix, Blocks) and (dtype := formats.resolve(matrix.format).dtype) is not None:
        matrix = matrix.data.view(dtype)
    kind = matrix.format if isinstance(matrix, Blocks) else matrix.dtype
    known = isinstance(matrix, Blocks) or matrix.dtype in (*dtypes.FLOATS, np.float64)
    if not known or matrix.ndim not in (2, 3) or 0 in matrix.shape:
        raise InvalidArgument(
            "Weight: needs a matrix of floats or greta.Blocks, [out, in] or [experts, out, in], "
            f"but got {kind} of shape {matrix.shape}"
        )
    return matrix


def _source(matrix: Array | Blocks, name: Any) -> _Source:
    if isinstance(matrix, Blocks):
        format = formats.resolve(name or matrix.format)
        if format.name != matrix.format:
            raise InvalidArgument(
                f"Weight: the matrix is {matrix.format} already, and cannot become {format.name}; "
                "leave the format out"
            )
    else:
        format = formats.resolve(name or (matrix.dtype if matrix.dtype in dtypes.FLOATS else "f32"))
        if format.dtype is None and format.name not in QUANTISERS:
            raise InvalidArgument(
                f"Weight: floats can be quantised to {' or '.join(QUANTISERS)}, but not to "
                f"{format.name}; make that with llama-quantize, and pass it as greta.Blocks"
            )
    return _Source(matrix, format)


def _pack(device: Device, experts: list[list[_Source]], progress: Progress) -> Iterator[Segment]:
    """Pack into as many segments as the driver's limit on one allocation demands.

    Each expert is a list of matrices of one format, stacked by rows.
    """
    (matrix, format), kernels = experts[0][0], family(device)
    total = sum(len(source.matrix) for source in experts[0])
    panel_bytes = _panel_bytes(kernels, format, matrix.shape[1])
    fitting = internal.info(device).max_allocation // (len(experts) * panel_bytes) * kernels.panel
    step = max(1, fitting // _ROWS) * _ROWS
    for first in range(0, total, step):
        rows = range(first, min(first + step, total))
        data = device.empty((len(experts), tiles(len(rows), kernels.panel), panel_bytes), np.uint8)
        peak = _fill(data, experts, rows, progress)
        yield Segment(format.name, len(rows), data.reshape(len(experts), -1), peak)


def _fill(data: Tensor, experts: list[list[_Source]], rows: range, progress: Progress) -> float:
    """Write those rows to [experts, panels, bytes], and return a bound on their magnitudes."""
    (matrix, format), kernels = experts[0][0], family(data.device)
    depth, panel = matrix.shape[1], kernels.panel
    step = tiles(
        _CHUNK if internal.info(data.device).shares_host_memory else 4 * _CHUNK, panel * depth
    )

    # Each chunk is a transfer, so small experts share one.
    together = max(1, step // data.shape[1])

    def chunk(first: int, start: int) -> float:
        target = data[first : first + together, start : start + step]
        own, count = rows[start * panel :][: step * panel], target.shape[1] * panel
        parts = [x for e in experts[first : first + together] for x in _read(e, own.start, count)]
        encoded = blocks.split(format, parts[0] if len(parts) == 1 else np.concatenate(parts))
        transfer.initialise(target, kernels.pack(encoded).reshape(target.shape))
        peak = encoded.peak() if kernels.rescales else math.inf
        if progress:
            progress(len(target) * len(own) * depth)
        return peak

    chunks = list(product(range(0, len(data), together), range(0, data.shape[1], step)))
    if len(chunks) <= _SERIAL_CHUNKS:
        return max(starmap(chunk, chunks))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        return max(threads.map(chunk, *zip(*chunks, strict=True)))


def _read(sources: list[_Source], start: int, count: int) -> list[Array]:
    """The bytes of `count` rows of the stacked matrices, in parts. Those past the end are zero."""
    parts = []
    for source in sources:
        if -count < start < len(source.matrix):
            parts.append(source.read(slice(max(start, 0), start + count)))
        start -= len(source.matrix)
    if spare := count - sum(map(len, parts)):
        parts.append(np.zeros((spare, parts[0].shape[1]), np.uint8))
    return parts


def _panel_bytes(kernels: KernelFamily, format: Format, depth: int) -> int:
    layouts.require_decoder(format)
    blank = np.zeros((kernels.panel, tiles(depth, format.block) * format.block_bytes), np.uint8)
    return kernels.pack(blocks.split(format, blank)).nbytes
