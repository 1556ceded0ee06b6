"""Weight formats and their packing. Their kernels are in the op table."""

import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest

import greta
from greta import dtypes
from greta.diagnostics.cases.table import CLASSIC, QUANTISED, random_blocks
from greta.intents import blocks, quantisers
from greta.intents.formats import FORMATS
from greta.ops import weight
from greta.ops.experts import expert_linear
from tests.support.quantised import dequantise

IN_GGUF = [name for name in QUANTISED if name.upper() in gguf.GGMLQuantizationType.__members__]
# The bits that a weight takes on a device, where that is not about what it takes in `Blocks`.
REPACKED = dict(iq2_xxs=3.625, iq2_xs=3.625, iq2_s=3.625, iq3_xxs=4.625, iq3_s=4.5625)
REPACKED |= dict(nvfp4=5, int4_32=5, int4_128=4.25)


@pytest.mark.parametrize("format", IN_GGUF)
def test_blocks_decode_to_ggufs_values(format):
    entry = FORMATS[format]
    kind = gguf.GGMLQuantizationType[format.upper()]
    assert (entry.block, entry.block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    given = random_blocks(np.random.default_rng(0), format, 2, 9, 768)
    want = dequantise(given)
    np.testing.assert_array_equal(given.decode(), want)
    np.testing.assert_array_equal(given[1, [7, 0]].decode(), want[1, [7, 0]])
    assert 1 <= blocks.split(entry, given.data[0]).peak() / np.abs(want[0]).max() < 8


@pytest.mark.parametrize(
    ("format", "field"), [("nvfp4", "scales"), ("nvfp4_scaled", "factors"), ("fp8_64", "low")]
)
def test_every_byte_as_fp8(runtime, format, field):
    """Random blocks have few of the smallest numbers, or none of the largest."""
    entry, random = FORMATS[format], np.random.default_rng(0)
    given = random_blocks(random, format, 16, 256)
    start = 0 if field == "scales" else entry.stored["scales"]
    place = given.data.reshape(-1, entry.block_bytes)[:, start : start + entry.stored[field]]
    place[:] = np.resize(np.arange(256), place.shape)
    want = dequantise(given) if format in IN_GGUF else given.decode()
    got = greta.embedding(runtime.tensor(np.arange(16), "int32"), greta.Weight(given, runtime))
    np.testing.assert_array_equal(got.numpy(), want)


def test_picking_rows_copies_nothing(cpu):
    random = np.random.default_rng(0)
    given = random_blocks(random, "q4_k", 3, 64, 8192)
    want, order = dequantise(given), random.permutation(64)
    tracemalloc.start()
    picked = [given[1][::2], given[2][order], given[:, order][1][5::-2], given[[2, 0], 7]]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * given.data[0, 0].nbytes
    rows = np.vstack([want[1, ::2], want[2, order], want[1, order[5::-2]], want[[2, 0], 7]])
    ids = cpu.tensor(np.arange(len(rows)), "int32")
    np.testing.assert_array_equal(greta.embedding(ids, greta.Weight(picked, cpu)).numpy(), rows)
    np.testing.assert_array_equal(given[2][order][3].decode(), want[2, order[3]])


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantising_gives_ggufs_bytes(format):
    matrix = np.random.default_rng(0).standard_normal((520, 256)).astype(np.float32)
    matrix[0], matrix[1, :32] = 0, [127, *np.arange(31) - 15.5]
    matrix[2, :2], matrix[3, :2] = [9, -9], [-9, 9]
    want = gguf.quantize(matrix, gguf.GGMLQuantizationType[format.upper()])
    np.testing.assert_array_equal(quantisers.encode(FORMATS[format], matrix), want)


def test_fp8_has_the_nearest_numbers_to_each_rows_scaled_values():
    matrix = np.random.default_rng(0).standard_normal((70, 4096)).astype(np.float32)
    numbers = np.arange(127, dtype=np.uint8).view(dtypes.float8).astype(np.float32)
    ties = (numbers[1:] + numbers[:-1]) / 2
    edges = np.concatenate([ties, -np.nextafter(ties, 0), np.nextafter(ties, 999), [448]])
    matrix[0], matrix[1, : len(edges)] = 0, edges
    got = greta.Blocks("fp8", quantisers.encode(FORMATS["fp8"], matrix), matrix.shape).decode()
    scales = np.abs(matrix[1:]).max(axis=1, keepdims=True) / np.float32(448)
    want = (matrix[1:] * (1 / scales)).astype(dtypes.float8).astype(np.float32) * scales
    np.testing.assert_array_equal(got[1:], want)
    assert not got[0].any()


@pytest.mark.parametrize(("at", "byte"), [(2, 7), (4, 255)], ids=["two scales", "NaN"])
def test_a_row_of_fp8_that_matrix_units_could_not_take_is_refused(runtime, at, byte):
    given = random_blocks(np.random.default_rng(0), "fp8", 2, 128)
    given.data[1, at] = byte
    with pytest.raises(greta.InvalidArgument, match="one scale, and no NaN"):
        greta.Weight(given, runtime)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_fp8_does_not_hide_an_input_that_is_not_finite(dev, bad):
    x = np.ones((2, 128), np.float32)
    x[1, 5] = bad
    y = greta.linear(dev.tensor(x), greta.Weight(np.ones((16, 128)), dev, "fp8")).numpy()
    np.testing.assert_allclose(y[0], 128, rtol=1e-6)
    assert not np.isfinite(y[1]).any()


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_takes_about_the_files_size(runtime, format):
    size = 64 * 2048 * FORMATS[format].bits / 8
    packed = greta.Weight(greta.Blocks(format, bytes(int(size)), (64, 2048)), runtime)
    if format in REPACKED:  # Triton has a byte for a lone factor, and the others have two.
        assert 0 <= REPACKED[format] - 8 * packed.nbytes / (64 * 2048) <= 0.25
    elif FORMATS[format].by_row:  # A device need not repeat the row's scale as often.
        assert 64 * 2048 < packed.nbytes <= size
    else:
        assert size <= packed.nbytes <= 1.08 * size
    assert weight.packed_nbytes(runtime, format, packed.shape) == packed.nbytes


@pytest.mark.parametrize(
    "changes",
    [dict(planes=(3,)), dict(table=(1, 2, 3, 4)), dict(block=96), dict(sub_block=8)],
    ids=str,
)
def test_a_format_with_no_decoder_is_refused(runtime, monkeypatch, changes):
    monkeypatch.setitem(FORMATS, "new", new := replace(FORMATS["q4_0"], name="new", **changes))
    given = greta.Blocks("new", bytes(4 * new.nbytes(768)), (4, 768))
    with pytest.raises(greta.Unsupported, match="no kernel decodes new"):
        greta.Weight(given, runtime)


def test_chunks_join_across_matrices_of_any_kind(runtime, monkeypatch):
    monkeypatch.setattr(weight, "_CHUNK", 7 * 256)
    random = np.random.default_rng(0)
    floats = random.standard_normal((256, 37), np.float32).T
    parts = [random_blocks(random, f, n, 256) for f, n in (("q6_k", 45), ("q6_k", 1), ("q4_0", 90))]
    halves = floats.astype(np.float16, order="C")
    done = []
    packed = greta.Weight(
        [*parts[:2], parts[2][::-2], floats, greta.Blocks("f16", halves.tobytes(), halves.shape)],
        runtime,
        [None, "Q6_K", None, "q4_0", None],
        progress=done.append,
    )
    kind = gguf.GGMLQuantizationType.Q4_0
    first, second, third = map(dequantise, parts)
    quantised = gguf.dequantize(gguf.quantize(floats, kind), kind)
    want = np.vstack([first, second, third[::-2], quantised, halves])
    assert (packed.formats, sum(done)) == (("q6_k", "q4_0", "f16"), want.size)
    ids = runtime.tensor(np.arange(len(want)), "int32")
    np.testing.assert_array_equal(greta.embedding(ids, packed).numpy(), want)


@pytest.mark.parametrize("format", ["q4_0", "q5_k"])
def test_packing_takes_a_few_megabytes_a_thread(cpu, monkeypatch, format):
    monkeypatch.setattr(weight.os, "cpu_count", lambda: 2)
    random, shape = np.random.default_rng(0), (1 << 13, 4096)
    if format == "q4_0":
        matrix = np.broadcast_to(random.standard_normal(4096, np.float32), shape)
    else:
        row = random_blocks(random, format, 1, 4096).data
        matrix = greta.Blocks(format, np.tile(row, (shape[0], 1)), shape)
    tracemalloc.start()
    packed = greta.Weight(matrix, cpu, format)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16e6 < packed.nbytes


@pytest.mark.parametrize("depth", [77, 96])
def test_fp8_rows_may_end_within_a_block(dev, depth):
    """FP8 holds these numbers, and each row's scale is 1."""
    matrix = np.random.default_rng(0).integers(-8, 9, (2, 35, depth)).astype(np.float32)
    matrix[..., -1] = 448
    packed, stack = (greta.Weight(each, dev, "fp8") for each in (matrix[0], matrix))
    rows = greta.embedding(dev.tensor([34, 1], "int32"), packed)
    np.testing.assert_array_equal(rows.numpy(), matrix[0, [34, 1]])
    picks = dev.tensor(np.eye(depth)[[0, -1], None], "float32")
    got = expert_linear(picks, dev.tensor([[1], [0]], "int32"), stack, phase="decode").numpy()
    np.testing.assert_allclose(got[:, 0], [matrix[1, :, 0], matrix[0, :, -1]], rtol=1e-6)


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("format", [*CLASSIC, "fp8", "fp8_64"])
def test_a_rows_bits_do_not_depend_on_the_others(dev, format, phase):
    random = np.random.default_rng(0)
    packed = greta.Weight(random_blocks(random, format, 35, 768), dev)
    x = dev.tensor(random.standard_normal((99 if phase == "prefill" else 9, 768)), "float32")
    whole = greta.linear(x, packed, phase=phase).numpy().view(np.uint32)
    for rows in (slice(-1, None), slice(1, 8)):
        some = greta.linear(x[rows], packed, phase=phase).numpy()
        np.testing.assert_array_equal(some.view(np.uint32), whole[rows])


def zeros(format, *shape):
    return greta.Blocks(format, bytes(int(np.prod(shape) * FORMATS[format].bits / 8)), shape)


ONES = np.ones((2, 32))
BAD = {
    "no weight format iq1_s": lambda d: greta.Blocks("iq1_s", b"", (1, 256)),
    "multiple of 256 long": lambda d: greta.Blocks("q4_k", bytes(144), (2, 128)),
    "takes 36 bytes, but the data has 35": lambda d: greta.Blocks("q4_0", bytes(35), (2, 32)),
    "must be bytes or an array": lambda d: greta.Blocks("q4_0", "text", (2, 32)),
    "along the rows alone": lambda d: zeros("q4_0", 2, 64)[:, :32],
    "q8_0 or q4_0 or fp8, but not to q4_k": lambda d: greta.Weight(ONES, d, "q4_k"),
    "q4_0 already": lambda d: greta.Weight(zeros("q4_0", 2, 32), d, "q8_0"),
    "NaN or an infinity": lambda d: greta.Weight(ONES * np.nan, d, "q4_0"),
    "an infinity": lambda d: greta.Weight(ONES * [[1], [np.inf]], d, "q8_0"),
    "too large for q4_0": lambda d: greta.Weight(ONES * 1e6, d, "q4_0"),
    "cannot stack": lambda d: greta.Weight([ONES, ONES[:1]], d, experts=True),
    "must share a format": lambda d: greta.Weight([ONES, zeros("q4_0", 2, 32)], d, experts=True),
    r"weight has shape \(1, 2, 32\)": lambda d: greta.linear(
        d.empty(32), greta.Weight(ONES[None], d)
    ),
    r"table has shape \(1, 2, 32\)": lambda d: greta.embedding(
        d.tensor([0]), greta.Weight(ONES[None], d)
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_arguments(cpu, cause):
    with pytest.raises(greta.InvalidArgument, match=cause):
        BAD[cause](cpu)
