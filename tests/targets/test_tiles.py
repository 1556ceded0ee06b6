"""Every tile of a Triton table gives a product the same bits, and so does the tuner's."""

import uuid
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import greta
from greta.diagnostics import tune
from greta.diagnostics.cases.table import random_blocks
from greta.diagnostics.random_model import random_matrix, small_checkpoint
from greta.intents.formats import FORMATS
from greta.kernels import triton, tuning
from greta.kernels.triton import narrow, tables
from greta.kernels.triton.tuning import SEARCH
from greta.ops.planner import explanation
from tests.support import dry


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("format", ["f32", "f16", "bf16", "q4_k", "q5_0", "fp8"])
@pytest.mark.usefixtures("no_replay")
def test_every_tile_and_the_shared_kernels_give_the_same_bits(gpu, phase, format, monkeypatch):
    monkeypatch.setattr(narrow, "_MOST_OUTPUTS", 0)
    dev, random = gpu, np.random.default_rng(0)
    x = dev.tensor(random.standard_normal((70, 1280)), "float32")
    if FORMATS[format].dtype is None:
        w = greta.Weight(random_blocks(random, format, 80, 1280), dev)
    else:
        w = greta.Weight(random.standard_normal((80, 1280)), dev, format)

    def bits(tile):
        monkeypatch.setattr(tables, "product", lambda *arguments: tile)
        return greta.linear(x, w, residual=x[:, :80], phase=phase).numpy().tobytes()

    first, *others = tables.table(dev._info).products[tables.kind(format, dev._info)]
    want = bits(first)
    assert [tile for tile in others if bits(tile) != want] == []
    with tables.shared_only():
        assert bits(first) == bits(others[-1]) == want


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.usefixtures("no_replay")
def test_a_router_has_the_same_bits_in_every_tile_and_at_any_alignment(gpu, phase, monkeypatch):
    random = np.random.default_rng(0)
    x, gain, w = (
        random.standard_normal(shape, np.float32) for shape in ((9, 1100), 1100, (11, 1100))
    )
    rows, weight = gpu.tensor(x), greta.Weight(w, gpu, "f32")
    shifted = gpu.tensor(np.pad(x, ((0, 0), (1, 0))))[:, 1:]

    def logits(tile, rows):
        monkeypatch.setattr(narrow, "_tile", lambda *arguments: tile)
        return greta.linear(rows, weight, norm=gpu.tensor(gain), phase=phase).numpy()

    first, *others = narrow._TILES
    got, x = logits(first, rows), x.astype(np.float64)
    want = x * gain / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) @ w.T
    np.testing.assert_allclose(got, want, atol=1e-4)
    assert [tile for tile in others if logits(tile, rows).tobytes() != got.tobytes()] == []
    assert logits(others[0], shifted).tobytes() == got.tobytes()


def test_the_tuner_keeps_the_fastest_tile_that_has_the_same_bits(gpu, monkeypatch):
    entry = f"test-{uuid.uuid4()}"
    stored = {}
    monkeypatch.setattr(tuning, "_entry", lambda search, device: entry)
    monkeypatch.setattr(tuning, "disk", SimpleNamespace(read=stored.get, write=stored.__setitem__))
    slow, fast, wrong = (tables.Tile(16, 32, depth, 2, 2) for depth in (32, 64, 128))
    offered = SEARCH._replace(
        variants=lambda _, shape, usual: [fast, wrong, slow] * (shape.sides == 2)
    )
    monkeypatch.setattr(tune, "family", lambda device: replace(triton.FAMILY, search=offered))
    measure = tune._Step.measure

    def staged(step, forced):
        """Real results, but times of our choosing, and a tile whose bits differ."""
        (gated,) = (tile for shape, tile in forced.items() if shape.sides == 2)
        results = measure(step, forced)[1]
        return {wrong: 1, fast: 2, slow: 3}.get(gated, 4), results + [b""] * (gated == wrong)

    monkeypatch.setattr(tune._Step, "measure", staged)
    model = greta.LLM(small_checkpoint(), gpu, context=16)._engine.model
    gain = tune.search(model, "decode", 1, 1)
    assert (gain.tried, gain.changed, gain.before_ms, gain.after_ms) == (3, 1, 4, 2)

    tuning._kept.cache_clear()  # as in another process
    shape = tuning.Problem("bf16", "decode", 1, 2, 1024, 256)
    assert tuning.tile(SEARCH, gpu._info, shape, slow) == fast
    assert tuning.tile(SEARCH, gpu._info, shape._replace(rows=2), slow) == slow


def test_the_tuner_offers_hoppers_own_product_no_more_groups_than_it_has():
    dev, _ = dry.device("sm_90")
    usual = tables.Tile(64, 128, 128, 4, 4, specialised=True)
    with dev:
        offered = SEARCH.variants(
            dev._info, tuning.Problem("bf16", "decode", 64, 2, 14336, 4096), usual
        )
    assert {tile.columns for tile in offered if tile.specialised} == {64, 128}


@pytest.mark.parametrize(("format", "kind"), [("q4_k", "quantised"), ("fp8", "8-bit")])
def test_the_tuner_offers_packed_products_only_tiles_that_differ_and_fit(format, kind):
    dev, _ = dry.device("sm_90")
    with dev:
        usual = tables.product(dev._info, kind, 32, 4096)
        problem = tuning.Problem(format, "decode", 32, 1, 4096, 4096)
        offered = SEARCH.variants(dev._info, problem, usual)
    assert {tile.depth for tile in offered} == {usual.depth}
    assert format != "fp8" or all(tile.columns >= 64 and tile.warps >= 4 for tile in offered)


def paged(gpu, dtype, dim, lengths):
    """A cache of random keys in shuffled pages, with NaN in the slots past each length."""
    random, width = np.random.default_rng(0), -(-max(lengths) // 16)
    table = random.permutation(len(lengths) * width).reshape(-1, width)
    cache = greta.KVCache(gpu, layers=1, kv_heads=2, head_dim=dim, pages=table.size, dtype=dtype)
    for pool in cache.pools:
        values = random.standard_normal(pool.shape, np.float32)
        for pages, length in zip(table, lengths, strict=True):
            unused = np.arange(length, 16 * width)
            values[pages[unused // 16], :, unused % 16] = np.nan
        greta.copy(pool, gpu.tensor(values, dtype))
    return cache, 0, gpu.tensor(table, "int32"), gpu.tensor(np.array(lengths), "int32")


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.usefixtures("no_replay")
def test_splits_of_the_keys_give_the_same_bits_whoever_joins_them(gpu, window, monkeypatch):
    state = paged(gpu, "bfloat16", 64, [700, 0, 129])
    q = gpu.tensor(np.random.default_rng(1).standard_normal((3, 4, 1, 64)), "float32")
    usual = tables.table(gpu._info)

    def bits(fill):
        table = replace(usual, decode=usual.decode._replace(splits=4, fill=fill))
        monkeypatch.setattr(tables, "table", lambda device: table)
        with gpu.default_stream.capture() as graph:
            y = greta.paged_attention(q, *state, window=window, phase="decode")
        graph.launch()
        assert np.isfinite(y.numpy()).all()
        return y.numpy().tobytes(), len(graph._commands)

    (alone, one), (merged, two) = bits(0), bits(8)
    assert (one, two) == (1, 2)
    assert alone == merged


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 128), ("float16", 64)])
@pytest.mark.parametrize(("tokens", "sharing"), [(75, 3), (256, 4)])
@pytest.mark.usefixtures("no_replay")
def test_hoppers_own_attention_has_the_bits_of_the_shared_one(gpu, dtype, dim, tokens, sharing):
    if gpu._info.target != "sm_90":
        pytest.skip("only Hopper has a kernel of its own")
    state = paged(gpu, dtype, dim, [1000, tokens, 20, 0, 512])
    q = gpu.tensor(
        np.random.default_rng(1).standard_normal((5, 2 * sharing, tokens, dim)), "float32"
    )
    with gpu.default_stream.capture() as graph:
        own = greta.paged_attention(q, *state)
    graph.launch()
    assert [command.program.name for command in graph._commands] == ["hopper_attention.specialised"]
    with tables.shared_only():
        shared = greta.paged_attention(q, *state).numpy()
    assert np.isfinite(shared).all()
    np.testing.assert_array_equal(own.numpy().view(np.uint32), shared.view(np.uint32))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("format", ["bf16", "q4_k", "q6_k", "fp8"])
@pytest.mark.usefixtures("no_replay")
def test_hoppers_own_product_has_the_bits_of_the_shared_one(gpu, format, phase, monkeypatch):
    """There are more tiles than thread blocks, and the last of each kind is partly empty."""
    if gpu._info.target != "sm_90":
        pytest.skip("only Hopper has a kernel of its own")
    random = np.random.default_rng(0)
    x, gain = (gpu.tensor(random.standard_normal(s), "float32") for s in ((700, 768), 768))
    shapes = (2560, 768), (2560, 768), (768, 2560)
    weights = [greta.Weight(random_matrix(FORMATS[format], s, random), gpu) for s in shapes]
    tile = tables.Tile(192, 128, 64, 8, 3, specialised=True)
    monkeypatch.setattr(tables, "product", lambda *arguments: tile)
    with gpu.default_stream.capture() as graph:
        own = greta.gated_mlp(x, *weights, norm=gain, residual=x, phase=phase)
    graph.launch()
    names = [command.program.name for command in graph._commands]
    assert names.count("hopper_products.specialised") == 2
    with tables.shared_only():
        shared = greta.gated_mlp(x, *weights, norm=gain, residual=x, phase=phase).numpy()
    assert np.isfinite(shared).all()
    np.testing.assert_array_equal(own.numpy().view(np.uint32), shared.view(np.uint32))


@pytest.mark.parametrize(("depth", "hidden"), [(2048, 8192), (1024, 5024), (4096, 14336)])
@pytest.mark.usefixtures("no_replay")
def test_hoppers_own_product_of_one_row_has_the_bits_of_the_shared_one(gpu, depth, hidden):
    """It starts before the previous kernel has ended, so a long chain of them is compared."""
    if gpu._info.target != "sm_90":
        pytest.skip("only Hopper has a kernel of its own")
    random = np.random.default_rng(0)
    x, gain = (gpu.tensor(random.standard_normal(s), "float32") for s in ((1, depth), depth))
    shapes = (hidden, depth), (hidden, depth), (depth, hidden), (depth, depth)
    *mlp, square = (greta.Weight(random_matrix(FORMATS["bf16"], s, random), gpu) for s in shapes)

    def chain():
        y = x
        for _ in range(200):
            y = greta.gated_mlp(y, *mlp, norm=gain, residual=y, phase="decode")
            y = greta.linear(y, square, norm=gain, residual=y, phase="decode")
        return y

    with gpu.default_stream.capture() as graph:
        own = chain()
    graph.launch()
    assert graph._commands[0].program.name == "hopper_lone.overlapped"
    with tables.shared_only():
        shared = chain().numpy()
    assert np.isfinite(shared).all()
    np.testing.assert_array_equal(own.numpy().view(np.uint32), shared.view(np.uint32))


@pytest.mark.parametrize("depth", [1280, 3072, 3584, 5120, 7168])
def test_hoppers_own_product_norms_one_row_as_it_is_normed_among_others(gpu, depth):
    """These depths have no exact reciprocal."""
    if gpu._info.target != "sm_90":
        pytest.skip("only Hopper has a kernel of its own")
    random = np.random.default_rng(0)
    x, gain = (gpu.tensor(random.standard_normal(s), "float32") for s in ((32, depth), depth))
    weight = greta.Weight(random.standard_normal((64, depth)), gpu, "bf16")
    with gpu.default_stream.capture() as graph:
        alone = [greta.linear(x[row : row + 1], weight, norm=gain) for row in range(32)]
    graph.launch()
    assert {command.program.name for command in graph._commands} == {"hopper_lone.overlapped"}
    together = greta.linear(x, weight, norm=gain).numpy()
    assert np.concatenate([y.numpy() for y in alone]).tobytes() == together.tobytes()


@pytest.mark.parametrize("depth", [2048, 2600])
@pytest.mark.parametrize("normed", [False, True])
def test_one_row_takes_one_launch_and_has_its_bits_among_others(gpu, depth, normed):
    """K is split, with 2,600 into parts of unequal length."""
    random = np.random.default_rng(0)
    x, gain = (gpu.tensor(random.standard_normal(s), "float32") for s in ((3, depth), depth))
    gate, up = (greta.Weight(random.standard_normal((37, depth)), gpu, "bf16") for _ in range(2))
    sizes = dict(in_features=depth, out_features=37, up_format="bf16", phase="decode")
    intent = greta.Linear(**sizes, activation="silu", norm_eps=1e-5 if normed else None)
    assert explanation(intent, gpu).settings["split_k"] > 1
    product, norm = greta.plan(intent, gpu), gain if normed else None
    with gpu.default_stream.capture() as graph:
        alone = product(x[1:2], gate, up, norm)
    graph.launch()
    assert len(graph._commands) == 1
    assert alone.numpy().tobytes() == product(x, gate, up, norm).numpy()[1].tobytes()
