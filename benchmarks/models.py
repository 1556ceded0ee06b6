"""Random Llama models, as GGUF files that greta and llama.cpp both read.

A matrix repeats a prime number of random rows, each matrix from another start. That makes a file
quick to write and its reference cheap to compute, and a device gains nothing by it.
"""

import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from filelock import FileLock
from gguf import GGMLQuantizationType as Kind

from greta.dtypes import Array

PERIOD = 1021
EPS, ROPE_BASE = 1e-5, 5e5

# Where a block has its half-precision scales, and the ratio of them that makes its mean zero.
_SCALES = {
    Kind.Q8_0: (0, [1]),
    Kind.Q5_0: (0, [1]),
    Kind.Q4_K: (0, [1, 7.5]),
    Kind.Q6_K: (208, [1]),
}


class Shape(NamedTuple):
    name: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def token_bytes(self) -> int:
        """In a 16-bit cache."""
        return 4 * self.layers * self.kv_heads * self.head_dim


LLAMA_8B = Shape("8b", 4096, 14336, 32, 32, 8, 128256, tied=False)
LLAMA_1B = Shape("1b", 2048, 8192, 16, 32, 8, 128256, tied=True)
SMOL_360M = Shape("360m", 960, 2560, 32, 15, 5, 49152, tied=True)
TINY = Shape("tiny", 256, 512, 2, 4, 2, 1280, tied=False)


class Matrix(NamedTuple):
    """Row i is `distinct_rows(kind, columns)[(start + i) % PERIOD]`."""

    kind: Kind
    rows: int
    columns: int
    start: int

    @property
    def nbytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return self.rows * self.columns // values * size


@dataclass(frozen=True)
class Model:
    shape: Shape
    format: str  # "bf16", "f16", "q8_0" or "q4_k_m"

    @property
    def name(self) -> str:
        return f"{self.shape.name}-{self.format}"

    @property
    def head(self) -> str:
        return "token_embd" if self.shape.tied else "output"

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {
            name: Matrix(self._kind(name, columns), rows, columns, zlib.crc32(name.encode()))
            for name, rows, columns in self._sizes()
        }

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices.values())

    @property
    def step_bytes(self) -> int:
        """The weights that a decode step reads."""
        return self.nbytes - (0 if self.shape.tied else self.matrices["token_embd"].nbytes)

    def file(self, folder: Path) -> Path:
        """The first process to ask writes it, and the others wait."""
        path = folder / f"{self.name}.gguf"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                if shutil.disk_usage(folder).free < self.nbytes:
                    raise OSError(f"{folder} has no room for {path.name}; choose another --scratch")
                self._write(partial := path.with_suffix(".partial"))
                partial.rename(path)
        return path

    def _sizes(self) -> Iterator[tuple[str, int, int]]:
        s = self.shape
        for table in dict.fromkeys(("token_embd", self.head)):
            yield table, s.vocabulary, s.hidden
        kv = s.kv_heads * s.head_dim
        for layer in range(s.layers):
            outputs = dict(attn_q=s.hidden, attn_k=kv, attn_v=kv, attn_output=s.hidden)
            for name, rows in dict(outputs, ffn_gate=s.intermediate, ffn_up=s.intermediate).items():
                yield f"blk.{layer}.{name}", rows, s.hidden
            yield f"blk.{layer}.ffn_down", s.hidden, s.intermediate

    def _kind(self, name: str, columns: int) -> Kind:
        """Q4_K_M is llama-quantize's mix, with its stand-ins where 256 does not divide a row."""
        if self.format != "q4_k_m":
            return Kind[self.format.upper()]
        finer = name == self.head
        if name.endswith(("attn_v", "ffn_down")):
            layer, layers = int(name.split(".")[1]), self.shape.layers
            finer = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        return ((Kind.Q5_0, Kind.Q8_0) if columns % 256 else (Kind.Q4_K, Kind.Q6_K))[finer]

    def _write(self, path: Path) -> None:
        s, writer = self.shape, gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(s.vocabulary)
        writer.add_context_length(131072)
        writer.add_embedding_length(s.hidden)
        writer.add_feed_forward_length(s.intermediate)
        writer.add_block_count(s.layers)
        writer.add_head_count(s.heads)
        writer.add_head_count_kv(s.kv_heads)
        writer.add_rope_dimension_count(s.head_dim)
        writer.add_rope_freq_base(ROPE_BASE)
        writer.add_layer_norm_rms_eps(EPS)

        norms = [f"blk.{i}.{part}_norm" for i in range(s.layers) for part in ("attn", "ffn")]
        ones = np.ones(s.hidden, np.float32)
        contents = []  # of each tensor: its bytes, the rows that it repeats, and the first of them
        for name in ("output_norm", *norms):
            writer.add_tensor_info(f"{name}.weight", ones.shape, ones.dtype, ones.nbytes)
            contents.append((ones.nbytes, ones.view(np.uint8)[None], 0))
        for name, m in self.matrices.items():
            rows = distinct_rows(m.kind, m.columns)
            size = (m.rows, rows.shape[1])
            writer.add_tensor_info(f"{name}.weight", size, rows.dtype, m.nbytes, m.kind)
            contents.append((m.nbytes, rows, m.start))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()

        # The package would write with one thread, which takes longer than all the timing.
        sizes = [path.stat().st_size, *(nbytes for nbytes, _, _ in contents)]
        offsets = np.cumsum([writer.ggml_pad(size, writer.data_alignment) for size in sizes])
        data = np.memmap(path, np.uint8, "r+", shape=int(offsets[-1]))

        def fill(offset: int, content: tuple[int, Array, int]) -> None:
            nbytes, rows, start = content
            target = data[offset : offset + nbytes].reshape(-1, rows.shape[1])
            np.take(rows, (start + np.arange(len(target))) % len(rows), 0, target, mode="clip")

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(fill, offsets, contents))


@cache
def distinct_rows(kind: Kind, columns: int) -> Array:
    """The bytes of PERIOD rows, whose values keep a product's inputs and outputs of one size."""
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
