"""What a case is, and the random numbers that it is made of."""

import itertools
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.intents import Intent, quantisers
from greta.intents.blocks import Blocks
from greta.intents.formats import FORMATS

FLOATS = ("float32", "float16", "bfloat16")
PHASES = ("prefill", "decode")
QUANTISED = tuple(name for name, format in FORMATS.items() if format.dtype is None)
# Every format's decoder has its own cases. The code around the decoders is tested with these,
CLASSIC = (
    *("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq4_nl", "iq4_xs", "mxfp4"),
)
# and with one format for each path that they miss: a table of 3-bit codes, FP8 factors, zero points
# and FP8 codes, with a scale for each block or row. All have float32 scales. Kernels are slow to
# compile, so each format is tested in one phase only.
NEWER = {"decode": ("iq2_xs", "int4_128"), "prefill": ("nvfp4", "fp8_64", "fp8")}


class Matrices(NamedTuple):
    """Stands for a greta.Weight: matrices that are stacked by rows, or are an expert each."""

    each: list[Array | Blocks]
    formats: tuple[str, ...]  # of each
    experts: bool = False

    def stored(self) -> Iterator[Blocks]:
        """As the weight holds them, with rows that are padded to whole blocks."""
        for x, name in zip(self.each, self.formats, strict=True):
            padded = len(x), x.shape[1] + -x.shape[1] % FORMATS[name].block
            yield (
                x
                if isinstance(x, Blocks)
                else Blocks(name, quantisers.encode(FORMATS[name], x), padded)
            )


class Case:
    """One test case: an intent and its operands.

    An array keeps its strides. `out` gives the result's type and strides, and its contents if the
    intent reads them. `written` names the operands that the op also writes.
    """

    def __init__(
        self,
        intent: Intent,
        out: Array | None = None,
        written: tuple[str, ...] = (),
        **operands: Any,
    ) -> None:
        self.intent, self.out, self.written, self.operands = intent, out, written, operands

    def exact(self) -> dict[str, Any]:
        """The operands, as the intent's reference takes them."""
        read = {"out": self.out} if self.intent.reads_out(**self.operands) else {}
        return {name: _exact(x) for name, x in (self.operands | read).items()}


def _exact(x: Any) -> Any:
    if isinstance(x, Matrices):
        each = [matrix.decode()[:, : x.each[0].shape[1]] for matrix in x.stored()]
        x = np.stack(each) if x.experts else np.vstack(each)
    if isinstance(x, np.ndarray):
        return x.astype(np.float64 if x.dtype in dtypes.FLOATS else x.dtype)
    return x


class Draw(np.random.Generator):
    """A random generator seeded by the case's name, so that no case changes another's data."""

    def __init__(self, name: str) -> None:
        super().__init__(np.random.PCG64(zlib.crc32(name.encode())))

    def floats(self, *shape: int, dtype: str = "float32", scale: float = 1) -> Array:
        return (self.standard_normal(shape) * scale).astype(dtype)

    def weight(self, format: str, rows: int, depth: int, experts: int = 0) -> Matrices:
        """Blocks where the depth allows, and otherwise floats for the Weight to convert."""
        whole = format in QUANTISED and depth % FORMATS[format].block == 0
        each: list[Array | Blocks] = [
            random_blocks(self, format, rows, depth)
            if whole
            else self.floats(rows, depth, scale=depth**-0.5)
            for _ in range(experts or 1)
        ]
        return Matrices(each, (format,) * len(each), bool(experts))


def random_blocks(random: np.random.Generator, name: str, *shape: int) -> Blocks:
    """Every code and factor is random. Scales have either sign, and keep products near 1."""
    format = FORMATS[name]
    count = int(np.prod(shape)) // format.block
    fields = {
        field: random.integers(256, size=(count, size), dtype=np.uint8)
        for field, size in format.stored.items()
    }

    def scaled(scales: Array) -> Blocks:
        fields["scales"] = format.scale_type.write(scales)
        return Blocks(name, np.hstack(list(fields.values())), shape)

    each = format.stored["scales"] // format.scale_type.write(np.ones((1, 1))).size
    scales = random.standard_normal((count, each))
    if format.by_row:
        in_row = shape[-1] // format.block
        scales = scales[::in_row].repeat(in_row, axis=0)
        fields["low"] -= fields["low"] | 128 == 255  # The format forbids NaN codes.
    if format.offsets:
        scales[:, 1:] *= 2 ** (sum(format.planes) - 1)
    return scaled(scales / scaled(scales / 16).decode().std() / 16 / shape[-1] ** 0.5)


def depth_for(format: str) -> int:
    """Two long blocks, or an odd number of short ones."""
    block = FORMATS[format].block
    return 2 * block if block == 256 else 5 * block


def ints(values: Any) -> Array:
    return np.array(values, np.int32)


_Maker: TypeAlias = Callable[..., Case]
CASES: dict[str, Callable[[], Case]] = {}
ESSENTIAL: list[str] = []  # a few cases that together cover every kernel that a model uses


def case(*essential: str, **axes: Collection[Any]) -> Callable[[_Maker], _Maker]:
    """Add a case for each combination of the axes, under the function's name and their values.

    It is essential if those values are among the listed ones, such as "decode-q4_k".
    """

    def add(make: _Maker) -> _Maker:
        for values in itertools.product(*axes.values()):
            name = "-".join((make.__name__.replace("_", "-"), *map(str, values)))
            assert name not in CASES
            chosen = dict(zip(axes, values, strict=True))
            CASES[name] = partial(lambda name, chosen: make(Draw(name), **chosen), name, chosen)
            ESSENTIAL.extend([name] * ("-".join(map(str, values)) in essential))
        return make

    return add
