"""The kernels of real models compile for each target, and on the MI300X they are fit for it."""

import io
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from numpy.random import default_rng
from triton.tools.disasm import get_sass

import greta
from greta.compilers import triton
from greta.compilers.triton import pool
from greta.diagnostics import random_model
from greta.intents import formats
from greta.kernels.triton import tables
from tests.support import dry
from tests.support.devices import needs
from tests.targets.gfx942 import CodeObject

LLAMA_8B = random_model.SHAPES["random:8b"]
SHAPES = {
    "8b": LLAMA_8B,
    "70b": LLAMA_8B | dict(hidden_size=8192, intermediate_size=28672, num_attention_heads=64),
}
RECENT = {"qwen3.5-9b": "q4_k_m", "qwen3.6-35b-a3b": "q4_k_m", "gpt-oss-20b": "mxfp4"}
FORMATS = ["bf16", "q4_k_m"]
MATRIX_KERNELS = {"linear", "lone", "attention", "stream"}


@pytest.fixture
def started(monkeypatch):
    """The jobs that are compiled from here on."""
    jobs, start = {}, triton.start
    monkeypatch.setattr("greta.ops.weight._fill", lambda *_: 1.0)  # No weight is ever written.
    monkeypatch.setattr(triton, "start", lambda job: jobs.setdefault(job, start(job)))
    return jobs


@pytest.fixture
def kernels(monkeypatch, started):
    """The binaries of a model, with titles: for one long prompt, or for every size of batch."""

    def compiled(target, shape, format, every_batch=False):
        # Q4_K_M has two kinds of layer, and a model of two layers has both.
        whole = SHAPES.get(shape) or random_model.SHAPES[f"random:{shape}"]
        two = whole | dict(num_hidden_layers=2, full_attention_interval=2)
        monkeypatch.setitem(random_model.SHAPES, "random:two", two)
        dev, _ = dry.device(target)
        with dev, greta.LLM(random_model.random_checkpoint("random:two", format), dev) as llm:
            llm.generate([[1] * 512], max_tokens=2, ignore_eos=True)
            if every_batch:
                llm._engine.runner.warm_up()
        assert {job.function for job in started} >= {"linear", "attention", "merge", "sample"}
        return [(title(job), binary.result()) for job, binary in started.items()]

    return compiled


def title(job):
    constants = (f"{name}={slot.value}" for name, slot in job.slots if name.isupper())
    return f"{job.function}({', '.join(constants)}) with {dict(job.options)}"


@pytest.fixture
def newest_triton(monkeypatch):
    """Workers take this process's search path, so new ones find that Triton first."""
    folder = os.environ.get("GRETA_TEST_NEWEST_TRITON", "")
    if not Path(folder, "triton").is_dir():
        needs("Triton 3.9, in the folder that GRETA_TEST_NEWEST_TRITON names")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(pool, "_pool", pool._Pool())
    triton.version.cache_clear()
    assert triton.version().startswith("3.9.")
    yield
    triton.version.cache_clear()


def faults(binary):
    code = CodeObject(binary.code)
    assert code.architecture == "gfx942"
    if binary.name in MATRIX_KERNELS and not any("v_mfma" in x for x in code.listing.values()):
        yield "has no v_mfma"
    for counter in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"):
        if code.metadata[counter]:
            yield f"has a {counter} of {code.metadata[counter]}"
    if code.lds_bytes + binary.shared_bytes > 64 << 10:
        yield f"takes {code.lds_bytes + binary.shared_bytes:,} bytes of LDS"


def assert_fit(binaries):
    found = [f"{name} {fault}" for name, binary in binaries for fault in faults(binary)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_on_gfx942_products_use_mfma_nothing_spills_and_lds_fits(kernels, shape, format):
    assert triton.version() == "3.6.0"
    assert_fit(kernels("gfx942", shape, format, every_batch=True))


@pytest.mark.parametrize("format", ["iq2_xs", "nvfp4", "fp8", "fp8_64", "int4_128"])
def test_on_gfx942_the_other_kinds_of_decoder_fit_the_largest_tile(started, format):
    matrix = random_model.random_matrix(formats.resolve(format), (14336, 4096), default_rng(0))
    dev, _ = dry.device("gfx942")
    with dev:
        greta.linear(dev.empty((512, 4096)), greta.Weight(matrix, dev))
    assert "linear" in {job.function for job in started}
    assert_fit((title(job), binary.result()) for job, binary in started.items())


@pytest.mark.parametrize(("cache_format", "passed"), [(None, "*bf16"), ("q8_0", "*fp32")])
def test_with_fp8_units_qkv_is_bfloat16_unless_the_cache_is_quantised(
    started, cache_format, passed
):
    dev, _ = dry.device("gfx942")
    options = dict(quantize="fp8", cache_format=cache_format)
    with dev, greta.LLM(random_model.small_checkpoint(), dev, **options) as llm:
        llm.generate([[1, 2]], max_tokens=1)
    assert {dict(job.slots)["q"].type for job in started if job.function == "rope"} == {passed}


@pytest.mark.parametrize(("shape", "format"), RECENT.items())
def test_so_it_is_with_delta_nets_shared_experts_and_sinks(kernels, shape, format):
    assert_fit(kernels("gfx942", shape, format))


@pytest.mark.parametrize("format", FORMATS)
def test_gfx942_with_the_newest_triton(kernels, newest_triton, format):
    assert_fit(kernels("gfx942", "8b", format))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_the_largest_attention_deepseeks_with_a_q8_0_cache(target, phase):
    dev, binaries = dry.device(target)
    sizes = dict(layers=1, kv_heads=1, head_dim=576, values_from=64, pages=2048)
    with dev, greta.KVCache(dev, format="q8_0", **sizes) as cache:
        q, k = (dev.empty((1, heads, 8, 576)) for heads in (128, 1))
        positions, table, lengths = (dev.empty(shape, "int32") for shape in (8, (1, 2048), 1))
        q = greta.rope_cache(q, k, None, positions, cache, 0, table, rotary_dim=64)
        greta.paged_attention(q, cache, 0, table, lengths, phase=phase).numpy()
    assert {binary.name for binary in binaries} >= {"rope", "attention"}
    if target == "gfx942":
        assert_fit((binary.name, binary) for binary in binaries)


def test_on_sm_90_keys_and_values_never_share_their_memory():
    """ptxas would miscompile this case, and only a card could show that."""
    dev, binaries = dry.device("sm_90")
    with (
        dev,
        greta.KVCache(dev, layers=1, kv_heads=1, head_dim=40, values_from=8, pages=3) as cache,
    ):
        table, lengths = dev.empty((1, 3), "int32"), dev.empty(1, "int32")
        greta.paged_attention(dev.empty((1, 4, 48, 40)), cache, 0, table, lengths).numpy()
    (binary,) = (binary for binary in binaries if binary.name == "attention")
    queries, keys, values = (64 * width * 2 for width in (64, 64, 32))
    assert binary.shared_bytes >= queries + keys + values


def product(target, format, rows, phase):
    """The binary of the 8B's gate and up weights' product."""
    matrix = random_model.random_matrix(formats.resolve(format), (14336, 4096), default_rng(0))
    sizes = dict(in_features=4096, out_features=14336, format=format, up_format=format)
    dev, binaries = dry.device(target)
    with dev:
        weight = greta.Weight(matrix, dev)
        plan = greta.plan(greta.Linear(**sizes, activation="silu", phase=phase), dev)
        plan(dev.empty((rows, 4096)), weight, weight).numpy()
    (binary,) = (each for each in binaries if each.name not in ("stage", "finish", "elementwise"))
    return binary


def loop_of(binary):
    """The instructions from the target of the last jump back over MFMAs, up to that jump."""
    listing = CodeObject(binary.code).listing
    units = [at for at, line in listing.items() if "v_mfma" in line]
    jumps = [(at, line.split()[1]) for at, line in listing.items() if "branch" in line.split()[0]]
    spans = [(at + 4 + 4 * int(np.uint16(words).view(np.int16)), at) for at, words in jumps]
    first, last = min(
        (first, -last) for first, last in spans if first <= units[-1] and first <= last >= units[0]
    )
    return [line for at, line in listing.items() if first <= at <= max(-last, units[-1])]


@pytest.mark.parametrize("newest", [False, True])
def test_on_gfx942_q4_k_decode_is_lean(started, request, newest):
    if newest:
        request.getfixturevalue("newest_triton")
    names = [line.split()[0] for line in loop_of(product("gfx942", "q4_k", 1, "decode"))]
    weights = 4 * names.count("v_mfma_f32_16x16x16_f16")  # of a lane
    assert weights == 64
    assert sum(name.startswith("v_") for name in names) <= 3 * weights
    assert not [name for name in names if name.startswith("ds_")]
    # Two loads of codes and eight of x have 16 bytes. The others are the scales' three words.
    loads = Counter(name for name in names if "_load_" in name and not name.startswith("s_"))
    assert loads == {"global_load_dwordx4": 10, "global_load_dword": 3}


@pytest.mark.parametrize("rows", [1, 512])
def test_on_gfx942_fp8_takes_its_own_units(started, rows):
    listing = CodeObject(product("gfx942", "fp8", rows, "decode").code).listing.values()
    units = {line.split()[0] for line in listing if "v_mfma" in line}
    assert units == {"v_mfma_f32_16x16x32_fp8_fp8"}


def test_hoppers_own_kernels_compile_with_the_newest_triton(started, newest_triton):
    for format in "q4_k", "fp8":
        assert product("sm_90", format, 2048, "prefill").name == "specialised"
    assert product("sm_90", "bf16", 192, "decode").name == "specialised"
    assert product("sm_90", "bf16", 2048, "prefill").name == "persistent"
    assert product("sm_90", "bf16", 1, "decode").name == "overlapped"
    dev, binaries = dry.device("sm_90")
    with dev:
        q = dev.empty((1, 8, 256, 128), "bfloat16")
        greta.attention(q, q, q, causal=True).numpy()
    assert [binary.name for binary in binaries] == ["specialised"]


@pytest.mark.parametrize("format", FORMATS)
def test_gfx1103(kernels, format):
    for _, binary in kernels("gfx1103", "8b", format):
        code = CodeObject(binary.code)
        assert code.architecture == "gfx1103"
        if binary.name in MATRIX_KERNELS:
            assert any("v_wmma" in line for line in code.listing.values())


@pytest.mark.parametrize("format", FORMATS)
def test_sm_90(kernels, format):
    for _, binary in kernels("sm_90", "8b", format):
        elf = ELFFile(io.BytesIO(binary.code))
        assert (elf["e_machine"], elf["e_flags"] & 0xFF) == ("EM_CUDA", 90)


@pytest.mark.parametrize("format", FORMATS)
def test_on_sm_90_no_kernel_makes_a_descriptor_before_the_last_has_ended(kernels, format):
    """Launches overlap there, and the last one's descriptors may lie in the same memory."""
    names = "specialised", "persistent"
    own = [each for _, each in kernels("sm_90", "8b", format) if each.name in names]
    assert len(own) >= 2
    for binary in own:
        code = get_sass(binary.code)
        assert code.index("ACQBULK") < code.index("ATOMG")  # the wait, and a descriptor's store


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_100", "sm_120", "gfx950", "gfx1100"])
@pytest.mark.parametrize("format", ["bf16", "q4_k"])
def test_derived_tiles_fit_their_card_and_keep_to_one_instruction(
    target, format, started, compiled
):
    """Two instructions might round differently, and then bits would follow the number of rows."""
    for rows in 2, 2048:
        product(target, format, rows, "decode")
    code = [asm.get("ptx") or asm["amdgcn"] for name, asm in compiled if name in MATRIX_KERNELS]
    units = [set(re.findall(r"mma\.sync\S+|tcgen05\.mma|v_[wm][mf]ma_\w+", x)) for x in code]
    assert len(units) == 2
    assert len(units[0]) == 1
    assert units[0] == units[1]
    assert not [each for each in code if re.search(r"spill_count: +[1-9]", each)]
    largest = tables.table(dry.device(target)[0]._info).products["16-bit"][0]
    assert largest.rows * largest.columns >= (64 if target == "gfx1100" else 256) * 128
