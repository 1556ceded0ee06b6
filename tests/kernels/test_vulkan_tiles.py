"""No tile of a Vulkan kernel changes a bit, and `greta bench --tune` chooses among them."""

import itertools
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import greta
from greta.compilers import spirv
from greta.diagnostics import tune
from greta.diagnostics.cases.table import random_blocks
from greta.diagnostics.random_model import random_matrix, small_checkpoint
from greta.drivers.vulkan import VulkanDriver
from greta.intents.formats import FORMATS
from greta.kernels import tuning
from greta.kernels.slang import tiling
from greta.kernels.slang.tiling import SEARCH, AttentionTile, DecodeTile, MatrixTile, StreamTile
from greta.kernels.tuning import Problem
from greta.ops.planner import explanation
from tests.support import dry
from tests.support.devices import NAMES, needs, vulkan_adapter

pytestmark = [
    pytest.mark.usefixtures("no_replay"),
    pytest.mark.skipif("vulkan" not in NAMES, reason="GRETA_TEST_DEVICES leaves vulkan out"),
]
ROWS = [StreamTile(1, 2), StreamTile(1, 8, 2), StreamTile(4, 4, 1, 0, 256), StreamTile(16, 8)]
MATRICES = [MatrixTile(2, 2, 2, 2), MatrixTile(2, 2, 1, 2, 4), MatrixTile(4, 2, 2, 4, 2)]
MATRICES += [MatrixTile(2, 2, 1, 4, 1, 2)]


@cache
def as_on_a_radeon():
    """With both matrices and integer dot products."""
    return greta.Device(VulkanDriver(vulkan_adapter(integer_dots=True)))


@pytest.fixture
def dev():
    if not as_on_a_radeon()._info.matrix_size:
        needs("a Vulkan driver with cooperative matrices (conda-forge's mesa-lavapipe)")
    return as_on_a_radeon()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "phase", "chains", "tiles"),
    [
        ("bf16", "decode", 32, ROWS),
        ("bf16", "decode", 128, [*ROWS[:2], StreamTile(2, 4, 1, 0, 256)]),
        ("q4_k", "decode", 32, [*ROWS[:3], StreamTile(1, 4, 1, 1), StreamTile(1, 1, 0, 1, 512)]),
        ("q6_k", "decode", 64, [ROWS[0], StreamTile(8, 2), StreamTile(1, 2, 0, 1, 256)]),
        ("bf16", "prefill", None, MATRICES),
        ("q4_k", "prefill", None, MATRICES),
    ],
    ids=lambda value: "" if isinstance(value, list) else value,
)
def test_every_tile_gives_a_product_the_same_bits(dev, monkeypatch, format, phase, chains, tiles):
    random, depth = np.random.default_rng(0), 2304
    x, norm = (dev.tensor(random.standard_normal(s), "float32") for s in ((19, depth), depth))
    if format == "bf16":
        w = greta.Weight(random.standard_normal((70, depth)), dev, format)
    else:
        w = greta.Weight(random_blocks(random, format, 70, depth), dev)
    monkeypatch.setattr(tiling, "chains", lambda problem: chains)

    def bits(tile):
        monkeypatch.setattr(tuning, "tile", lambda *_: tile)
        return greta.linear(x, w, norm=norm, residual=x[:, :70], phase=phase).numpy().tobytes()

    want = bits(tiles[0])
    assert [tile for tile in tiles[1:] if bits(tile) != want] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "depth", "gated"),
    [
        ("q4_k", 4352, False),  # 16 parts, and the last step has groups for 8
        ("q4_k", 256, True),
        ("q6_k", 4096, False),
        ("q2_k", 1280, True),
        ("q8_0", 96, False),
        ("q5_0", 1184, True),
        ("nvfp4", 1088, False),
        ("int4_128", 1152, False),
    ],
)
def test_the_matrix_units_give_decoding_the_bits_of_dot_products(
    dev, monkeypatch, format, depth, gated
):
    if not dev._info.byte_matrix_depth:
        pytest.skip("the device has no int8 matrices")
    random, side = np.random.default_rng(0), dev._info.matrix_size
    x = random.standard_normal((2 * side + 3, depth)) * 2.0 ** random.integers(-4, 4, depth)
    x[1, 5] = np.nan
    x, norm = dev.tensor(x, "float32"), dev.tensor(random.standard_normal(depth), "float32")
    w, up = (greta.Weight(random_blocks(random, format, 71, depth), dev) for _ in range(2))
    gating = dict(up_format=format, activation="silu") if gated else {}
    sizes = dict(in_features=depth, out_features=71, format=format, norm_eps=1e-5, phase="decode")
    plan = greta.plan(greta.Linear(**sizes, **gating), dev)

    def run(tile):
        monkeypatch.setattr(tuning, "tile", lambda *_: tile)
        with greta.profile() as profile:
            y = plan(x, w, up if gated else None, norm).numpy()
        return y, {kernel.name for kernel in profile.kernels}

    want, _ = run(StreamTile(1, 2))
    got, kernels = run(StreamTile(side * (1 + gated), 2 - gated, MATRIX=1))
    assert "linear_dot_matrix" in kernels
    assert np.isfinite(want).all(axis=1).sum() == len(want) - 1
    np.testing.assert_array_equal(got, want)


def shared_bytes(code):
    """The size of a SPIR-V module's Workgroup variables."""
    sizes, constants, total = {}, {}, 0
    for opcode, (_, first, *rest) in (i for i in spirv.instructions(code) if len(i[1]) > 2):
        match opcode:
            case 21 | 22:  # OpTypeInt, OpTypeFloat
                sizes[first] = rest[0] // 8
            case 23:  # OpTypeVector
                sizes[first] = sizes.get(rest[0], 0) * rest[1]
            case 28:  # OpTypeArray
                sizes[first] = sizes.get(rest[0], 0) * constants[rest[1]]
            case 32 if rest[0] == 4:  # OpTypePointer
                sizes[first] = sizes[rest[1]]
            case 43:  # OpConstant
                constants[rest[0]] = rest[1]
            case 59 if rest[1] == 4:  # OpVariable
                total += sizes[first]
    return total


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "phase", "tile"),
    [
        ("q4_k", "decode", StreamTile(16, 2, MATRIX=1)),
        ("q6_k", "decode", StreamTile(16, 1, MATRIX=1)),
        ("q4_k", "decode", StreamTile(8, 4)),
        ("q4_k", "decode", StreamTile(1, 2, INLINE=1)),
        ("bf16", "decode", StreamTile(4, 8)),
        ("q4_k", "prefill", MatrixTile(2, 2, 2, 4, BUFFERS=2)),
    ],
)
def test_no_tile_is_said_to_fit_in_less_shared_memory_than_it_takes(
    monkeypatch, format, phase, tile
):
    facts = dict(subgroups=32, byte_matrix_depth=32, integer_dots=True, shared_memory=64 << 10)
    (dev, binaries), problems = dry.device("spirv", **facts), []
    monkeypatch.setattr(
        tuning, "tile", lambda _, info, problem, usual: problems.append(problem) or tile
    )
    with dev:
        weight = greta.Weight(
            random_matrix(FORMATS[format], (64, 4096), np.random.default_rng(0)), dev
        )
        greta.linear(dev.empty((getattr(tile, "ROWS", 64), 4096)), weight, phase=phase)
    taken = max(shared_bytes(binary.code) for binary in binaries if "linear" in binary.name)
    assert tile.fits(dev._info, problems[-1])
    assert not tile.fits(replace(dev._info, shared_memory=taken - 1), problems[-1])


def test_only_a_search_gives_a_radeon_the_matrix_units_for_decoding():
    facts = dict(subgroup_size=32, subgroups=32, byte_matrix_depth=16, shared_memory=64 << 10)
    radeon, hopper = (dry.device("spirv", name=name, **facts)[0]._info for name in ("780M", "H200"))
    many, few = (Problem("q4_k", "decode", rows, 1, 4096, 4096, "dots") for rows in (16, 8))
    usual = tiling.stream_tile(radeon, many)
    assert (usual.MATRIX, tiling.stream_tile(hopper, many).MATRIX) == (0, 1)
    assert any(tile.MATRIX for tile in SEARCH.variants(radeon, many, usual))
    assert not tiling.stream_tile(hopper, few).MATRIX
    without = replace(radeon, byte_matrix_depth=None)
    assert not any(tile.MATRIX for tile in SEARCH.variants(without, many, usual))


@pytest.mark.slow
def test_every_tile_gives_attention_the_same_bits(dev, monkeypatch):
    random = np.random.default_rng(0)
    q, k, v = (dev.tensor(random.standard_normal((1, h, 70, 80)), "bfloat16") for h in (4, 2, 2))
    found = set()
    for tile in (AttentionTile(4, HELD=False), AttentionTile(128 // dev._info.matrix_size, True)):
        monkeypatch.setattr(tiling, "attention_tile", lambda device, tile=tile: tile)
        found.add(greta.attention(q, k, v, causal=True).numpy().tobytes())
    assert len(found) == 1


@pytest.mark.parametrize(("name", "lanes", "kib"), [("NVIDIA H200", 32, 48), ("Radeon", 64, 32)])
def test_the_widest_attention_on_matrices_fits_shared_memory(name, lanes, kib):
    dev, binaries = dry.device("spirv", name=name, subgroup_size=lanes, shared_memory=kib << 10)
    with dev:
        greta.attention(*[dev.empty((1, 1, 64, 128), "bfloat16")] * 3)
    (code,) = (binary.code for binary in binaries if binary.name == "attention_matrix")
    by_id = {}
    for opcode, words in spirv.instructions(code):
        if opcode in (28, 32, 43):  # OpTypeArray, OpTypePointer and OpConstant
            by_id[words[2 if opcode == 43 else 1]] = words[3]
    shared = [w[1] for opcode, w in spirv.instructions(code) if opcode == 59 and w[3] == 4]
    vectors = sum(by_id[by_id[by_id[pointer]]] for pointer in shared)
    assert 16 * vectors <= kib << 10


def test_every_tile_gives_decode_attention_the_same_bits(dev, monkeypatch):
    random = np.random.default_rng(0)
    shapes = (1, 6, 1, 128), *[(1, 1, 2100, 128)] * 2  # Every split has keys, and some have more.
    q, k, v = (dev.tensor(random.standard_normal(shape), "bfloat16") for shape in shapes)
    found = set()
    for tile in (DecodeTile(2, False, 8), DecodeTile(4, True, 16)):
        monkeypatch.setattr(tiling, "decode_tile", lambda *_, tile=tile: tile)
        found.add(greta.attention(q, k, v, phase="decode").numpy().tobytes())
    assert len(found) == 1


def test_a_kernel_with_tiles_holds_the_driver_to_one_rounding_of_fma():
    """Where Fma lacks NoContraction, a driver may split it in one tile's shader alone."""
    dev, binaries = dry.device("spirv")
    with dev:
        weight = greta.Weight(np.ones((64, 256)), dev, "bf16")
        greta.linear(dev.empty((1, 256)), weight, phase="decode")
    (code,) = (binary.code for binary in binaries if binary.name == "linear_stream")
    module, extended, fma, decorate, no_contraction = list(spirv.instructions(code)), 12, 50, 71, 42
    fused = {w[2] for opcode, w in module if opcode == extended and w[4] == fma}
    marked = {w[1] for opcode, w in module if opcode == decorate and w[2] == no_contraction}
    assert fused
    assert fused <= marked


def test_quantised_decoding_keeps_its_integer_dots_beside_matrices(dev):
    def kernel(phase):
        intent = greta.Linear(in_features=256, out_features=8, format="q4_k", phase=phase)
        return explanation(intent, dev).kernel.name

    assert (kernel("decode"), kernel("prefill")) == ("linear_dots", "linear_matrix")


@pytest.fixture
def empty_cache(monkeypatch):
    stored = {}
    disk = SimpleNamespace(key=tuning.disk.key, read=stored.get, write=stored.__setitem__)
    monkeypatch.setattr(tuning, "disk", disk)
    yield
    tuning._kept.cache_clear()


def test_a_search_keeps_its_winners_and_stops_in_time(dev, monkeypatch, empty_cache):
    """The results are real. By this clock a try takes 20 seconds, and beats the last."""
    measure, clock = tune._Step.measure, itertools.count(step=20)
    times = itertools.count(9, -1)
    monkeypatch.setattr(tune._Step, "measure", lambda *given: (next(times), measure(*given)[1]))
    monkeypatch.setattr(tune, "monotonic", lambda: next(clock))
    monkeypatch.setattr(tune, "_AHEAD", 1)
    model = greta.LLM(small_checkpoint(), dev, context=16)._engine.model
    gain = tune.search(model, "decode", 1, 1)
    assert (gain.tried, gain.changed, gain.before_ms, gain.after_ms) == (2, 2, 9, 7)

    tuning._kept.cache_clear()  # as in another process
    kept = tuning._kept(tuning._entry(SEARCH, dev._info))
    assert {problem: tiling.stream_tile(dev._info, problem) for problem in kept} == kept
    with tuning.trying({}):
        assert sum(tiling.stream_tile(dev._info, p) != tile for p, tile in kept.items()) == 2


def test_a_search_is_suggested_once_for_a_card_that_we_have_not_timed(dev, empty_cache):
    def suggested(name, software=False):
        return tuning.should_suggest(SEARCH, replace(dev._info, name=name, software=software))

    assert (suggested("NVIDIA H200"), suggested("llvmpipe", software=True)) == (False, False)
    assert (suggested("AMD Radeon 780M"), suggested("AMD Radeon 780M")) == (True, False)
