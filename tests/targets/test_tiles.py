"""Every tile of a Triton table gives a product the same bits."""

import numpy as np
import pytest
from conftest import shared_device
from devices import NAMES
from quantised import random_blocks

import greta
from greta.intents.formats import FORMATS
from greta.kernels.triton import tables


@pytest.mark.parametrize("name", [name for name in NAMES if name in ("cuda", "rocm")])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("format", ["f32", "f16", "bf16", "q4_k", "q5_0"])
def test_every_tile_and_the_shared_kernels_give_the_same_bits(name, phase, format, monkeypatch):
    dev, random = shared_device(name), np.random.default_rng(0)
    x = dev.tensor(random.standard_normal((70, 1280)), "float32")
    if FORMATS[format].dtype is None:
        weights, w = "quantised", greta.Weight(random_blocks(random, format, 80, 1280), dev)
    else:
        weights = "float32" if format == "f32" else "16-bit"
        w = greta.Weight(random.standard_normal((80, 1280)), dev, format)

    def bits(tile):
        monkeypatch.setattr(tables, "product", lambda *arguments: tile)
        return greta.linear(x, w, residual=x[:, :80], phase=phase).numpy().tobytes()

    first, *others = tables.table(dev._info).products[weights]
    want = bits(first)
    assert [tile for tile in others if bits(tile) != want] == []
    with tables.shared_only():
        assert bits(first) == bits(others[-1]) == want
