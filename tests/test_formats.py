"""Weight formats on the host, against the `gguf` package. Their kernels are in the op table."""

import gguf
import numpy as np
import pytest
from quantised import QUANTISED, dequantise, random_blocks

from greta.intents import blocks
from greta.intents.formats import FORMATS


@pytest.mark.parametrize("format", QUANTISED)
def test_blocks_decode_to_ggufs_values(format):
    entry = FORMATS[format]
    kind = gguf.GGMLQuantizationType[format.upper()]
    assert (entry.block, entry.block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    given = random_blocks(np.random.default_rng(0), format, 2, 9, 768)
    want = dequantise(given)
    np.testing.assert_array_equal(given.decode(), want)
    np.testing.assert_array_equal(given[1, [7, 0]].decode(), want[1, [7, 0]])
    assert 1 <= blocks.split(entry, given.data[0]).peak() / np.abs(want[0]).max() < 8


@pytest.mark.parametrize("format", blocks.QUANTISERS)
def test_quantising_gives_ggufs_bytes(format):
    matrix = np.random.default_rng(0).standard_normal((50, 256)).astype(np.float32)
    matrix[0], matrix[1, :32] = 0, [127, *np.arange(31) - 15.5]
    matrix[2, :2], matrix[3, :2] = [9, -9], [-9, 9]
    want = gguf.quantize(matrix, gguf.GGMLQuantizationType[format.upper()])
    np.testing.assert_array_equal(blocks.encode(FORMATS[format], matrix), want)
