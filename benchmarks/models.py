"""Random models, as GGUF files that greta and llama.cpp both read.

Every matrix cycles through PERIOD random rows (a prime number), each from a different start. That
makes a file quick to write and its reference cheap to compute, but runs no faster on a device.
"""

import math
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from filelock import FileLock
from gguf import GGMLQuantizationType as Kind

from benchmarks.shapes import Floats, Shape
from greta.dtypes import Array

PERIOD = 1021

# The byte offset of a block's float16 scales, and their ratio that gives random codes zero mean.
_SCALES = {
    Kind.Q8_0: (0, [1]),
    Kind.Q5_0: (0, [1]),
    Kind.Q4_K: (0, [1, 7.5]),
    Kind.Q6_K: (208, [1]),
}


class Matrix(NamedTuple):
    """Row i is `distinct_rows(kind, columns)[(start + i) % PERIOD]`, counting through experts."""

    kind: Kind
    shape: tuple[int, ...]
    start: int

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // values * size


@dataclass(frozen=True)
class Model:
    shape: Shape
    format: str  # "bf16", "f16", "q8_0", "q4_k_m" or "mxfp4"
    quantize: str | None = None  # "fp8" or "q8_0", to quantise a 16-bit file at load time

    @property
    def name(self) -> str:
        return f"{self.shape.name}-{self.quantize or self.format}"

    @property
    def stored(self) -> "Model":
        """The model in the file, which is the one that `matrices` and `nbytes` describe."""
        return replace(self, quantize=None)

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {
            name: Matrix(self._kind(name, shape[-1]), shape, _seed(name))
            for name, shape in self.shape.tensors().items()
            if not isinstance(shape, Floats)
        }

    @property
    def floats(self) -> dict[str, Array]:
        """The values of all the other tensors."""
        return {
            name: np.random.default_rng(_seed(name)).uniform(t.low, t.high, t.shape).astype("f4")
            for name, t in self.shape.tensors().items()
            if isinstance(t, Floats)
        }

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices.values())

    @property
    def loaded_bytes(self) -> int:
        """An estimate. Nine bits per weight allow for scales, and for an unquantised matrix."""
        return self.nbytes * 9 // 16 if self.quantize else self.nbytes

    @property
    def step_bytes(self) -> int:
        """The weights that a decode step reads."""
        s = self.shape
        return sum(
            m.nbytes // m.shape[0] * s.feed_forward.top_k if len(m.shape) == 3 else m.nbytes
            for name, m in self.matrices.items()
            if s.tied or name != "token_embd.weight"
        )

    def tiny(self) -> "Model":
        return replace(self, shape=self.shape.tiny())

    def file(self, folder: Path) -> Path:
        """The GGUF file's path. The first process to ask writes the file, and the others wait."""
        path = folder / f"{self.name}.gguf"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                if shutil.disk_usage(folder).free < self.nbytes:
                    raise OSError(f"{folder} has no room for {path.name}; choose another --scratch")
                self._write(partial := path.with_suffix(".partial"))
                partial.rename(path)
        return path

    def _kind(self, name: str, columns: int) -> Kind:
        """The type that llama-quantize picks, with its fallbacks if 256 does not divide a row."""
        part = name.split(".")[-2]
        if part == "ffn_gate_inp":
            return Kind.F32
        if self.format == "mxfp4":
            return Kind.MXFP4 if part.endswith("_exps") else Kind.Q8_0
        if self.format != "q4_k_m":
            return Kind[self.format.upper()]
        finer = name == self.shape.head
        if part.startswith(("attn_v", "attn_qkv", "ffn_down")):
            layer, layers = int(name.split(".")[1]), self.shape.layers
            finer = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        return ((Kind.Q5_0, Kind.Q8_0) if columns % 256 else (Kind.Q4_K, Kind.Q6_K))[finer]

    def _write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self.shape.family.architecture)
        writer.add_tokenizer_model("none")
        for key, value in self.shape.options().items():
            if isinstance(value, int):  # llama.cpp refuses a signed count.
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

        contents = []  # for each tensor: its size, the rows that it repeats, and its first row
        for name, values in self.floats.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
            contents.append((values.nbytes, values.view(np.uint8).reshape(1, -1), 0))
        for name, m in self.matrices.items():
            rows = distinct_rows(m.kind, m.columns)
            size = (*m.shape[:-1], rows.shape[1])
            writer.add_tensor_info(name, size, rows.dtype, m.nbytes, m.kind)
            contents.append((m.nbytes, rows, m.start))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()

        # The gguf package writes with one thread, which would take longer than all the timed runs.
        sizes = [path.stat().st_size, *(nbytes for nbytes, _, _ in contents)]
        offsets = np.cumsum([writer.ggml_pad(size, writer.data_alignment) for size in sizes])
        data = np.memmap(path, np.uint8, "r+", shape=int(offsets[-1]))

        def fill(offset: int, content: tuple[int, Array, int]) -> None:
            nbytes, rows, start = content
            target = data[offset : offset + nbytes].reshape(-1, rows.shape[1])
            np.take(rows, (start + np.arange(len(target))) % len(rows), 0, target, mode="clip")

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(fill, offsets, contents))


def _seed(name: str) -> int:
    return zlib.crc32(name.removesuffix(".weight").encode())


@cache
def distinct_rows(kind: Kind, columns: int) -> Array:
    """The bytes of PERIOD random rows, scaled so that a matmul preserves its input's variance."""
    random, deviation = np.random.default_rng([kind, columns]), columns**-0.5
    if kind not in _SCALES:
        values = deviation * random.standard_normal((PERIOD, columns), np.float32)
        return gguf.quantize(values, kind).view(np.uint8)
    (count, size), (at, ratios) = gguf.GGML_QUANT_SIZES[kind], _SCALES[kind]
    blocks = random.integers(256, size=(PERIOD * columns // count, size), dtype=np.uint8)
    scales = blocks[:, at : at + 2 * len(ratios)].view(np.float16)
    scales[:] = ratios
    scales *= deviation / gguf.dequantize(blocks[:PERIOD], kind).std()
    return blocks.reshape(PERIOD, -1)
