"""The portable kernels' code leaves a driver no choice of how to round.

Running them cannot show that: lavapipe never fuses, and nothing here runs NVIDIA's code. Only a
product with 16-bit weights may be fused with its sum, as it is exact.
"""

import re

import numpy as np
import pytest

import greta
from greta.compilers import spirv
from greta.diagnostics.cases.table import random_blocks
from greta.diagnostics.random_model import random_matrix
from greta.intents import Linear, Norm, Route, Steer
from greta.intents.formats import FORMATS
from greta.ops.experts import mix, route
from greta.ops.planner import plan
from tests.support import dry, portable_model
from tests.targets.gfx942 import CodeObject

SINGLE_OPERATIONS = "elementwise"  # A model uses it to cast, add and multiply.
KERNELS = {"embedding", "linear", "norm", "rope", "attention", "sample", "score", "steer"}
KERNELS |= {"route", "mix", "stage"}
SPILLS = "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"


def run_everything(dev):
    """A model with experts in both phases, whose shared expert is a dense MLP. Then what it leaves
    out: GELU, a layer norm, offsets in each tile, wider weights, steering and routing by groups."""
    model = portable_model.checkpoint("experts")
    with greta.LLM(model, dev, numerics="portable", max_batch=1) as llm:
        llm.generate([portable_model.PROMPT], max_tokens=2, ignore_eos=True)
    x, words = dev.empty((1, 256)), dev.empty((1, 8), "int32")
    weight = greta.Weight(random_blocks(np.random.default_rng(0), "q2_k", 16, 256), dev)
    greta.linear(x, weight, activation="gelu", phase="decode", numerics="portable")
    for rows in 4, 64:
        greta.linear(dev.empty((rows, 256)), weight, numerics="portable")
    for format in "f32", "fp8":
        wider = random_matrix(FORMATS[format], (16, 256), np.random.default_rng(0))
        greta.linear(x, greta.Weight(wider, dev), numerics="portable")
    greta.embedding(words, weight, numerics="portable")
    greta.layer_norm(x, x[0], x[0], numerics="portable")
    steer = plan(Steer(vocabulary=256, numerics="portable"), dev)
    steer(x, words[0, :1], words, x[:, :2], x, words)
    grouped = dict(experts=256, top_k=8, groups=8, top_groups=4)
    route(Route(**grouped, scoring="sigmoid", numerics="portable"), x, x[0], x[0])
    dev.synchronize()


def run_the_default_norm(dev):
    plan(Norm(dim=256), dev)(dev.empty((1, 256)))
    dev.synchronize()


def loose_in_spirv(code):
    """The opcodes that yield a float which a driver may round as it likes."""
    type_float, type_vector, decorate, no_contraction, extended = 22, 23, 71, 42, 12
    arithmetic, add_or_multiply = range(126, 153), {127, 129, 131, 133, 142}
    exact_functions = {4, 37, 40, 43}  # FAbs, FMin, FMax, FClamp
    floats, marked, loose = set(), set(), set()
    for opcode, words in spirv.instructions(code):
        if opcode == type_float or (opcode == type_vector and words[2] in floats):
            floats.add(words[1])
        elif opcode == decorate and words[2] == no_contraction:
            marked.add(words[1])
        elif opcode in arithmetic and words[1] in floats:
            if opcode not in add_or_multiply or words[2] not in marked:
                loose.add(opcode)
        elif opcode == extended and words[1] in floats and words[4] not in exact_functions:
            loose.add(f"GLSL {words[4]}")
    return loose


def test_spirv_forbids_contraction():
    dev, binaries = dry.device("spirv")
    with dev:
        run_everything(dev)
        ours = [binary for binary in binaries if binary.name != SINGLE_OPERATIONS]
        assert {binary.name.removeprefix("portable_") for binary in ours} == KERNELS | {"group"}
        for (name, symbols, *_), program in dev._dispatcher.programs.items():
            exact = name == "portable_linear" and dict(symbols)["FORMAT"] in ("bf16", "f16")
            loose = loose_in_spirv(binaries[program.handle - 1].code)
            assert name == SINGLE_OPERATIONS or loose == ({"GLSL 50"} if exact else set()), symbols
        x = dev.empty((1, 2, 256))
        mix(x, x[:, :, 0], x[:, 0])
        dev.synchronize()
        assert loose_in_spirv(binaries[-1].code) >= {129, "GLSL 50"}  # OpFAdd, Fma


def loose_in_ptx(ptx):
    """Without `.rn`, the assembler may fuse a product and a sum."""
    names = set(re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z]\w*(?:\.\w+)+)\s", ptx, re.MULTILINE))
    loose = r"\.(approx|ftz)|^(fma|mad|div|rcp|sqrt|w?g?mma)\..*f\d\d|^(add|sub|mul)\.b?f\d\d"
    return {name for name in names if re.search(loose, name)}


def test_ptx_fuses_only_exact_products_and_approximates_nothing(compiled):
    dev, _ = dry.device("sm_90")
    with dev:
        run_everything(dev)
        assert {name for name, _ in compiled} - {SINGLE_OPERATIONS} == KERNELS | {"gather"}
        for name, asm in compiled:
            exact = name == "linear" and re.search(r"%weight: !tt.ptr<b?f16>", asm["ttir"])
            assert loose_in_ptx(asm["ptx"]) == ({"fma.rn.f32"} if exact else set()), name
        run_the_default_norm(dev)
        assert {name.split(".")[0] for name in loose_in_ptx(compiled[-1][1]["ptx"])} >= {
            "fma",
            "rsqrt",
        }


@pytest.mark.parametrize("format", ["bf16", "f32", "fp8", "q4_k", "q6_k", "q8_0", "iq4_nl"])
def test_on_gfx942_nothing_spills_and_only_integers_use_mfma(format):
    dev, binaries = dry.device("gfx942")
    matrix = random_matrix(FORMATS[format], (32, 4096), np.random.default_rng(0))
    sizes = dict(in_features=4096, out_features=32, format=format, up_format=format)
    intent = Linear(**sizes, activation="silu", norm_eps=1e-5, numerics="portable")
    with dev, greta.KVCache(dev, layers=1, kv_heads=8, head_dim=128, pages=8) as cache:
        weight, x = greta.Weight(matrix, dev), dev.empty((512, 4096))
        for rows in 1, 4, 512:
            plan(intent, dev)(x[:rows], weight, weight, x[0])
        sequence = cache, 0, dev.empty((1, 8), "int32"), dev.empty(1, "int32")
        for phase in "prefill", "decode":
            q = dev.empty((1, 32, 8, 128))
            greta.paged_attention(q, *sequence, phase=phase, numerics="portable")
        dev.synchronize()
    assert {binary.name for binary in binaries} >= {"stage", "linear", "attention"}
    for binary in binaries:
        code = CodeObject(binary.code)
        assert not any(code.metadata[counter] for counter in SPILLS), binary.name
        assert code.lds_bytes + binary.shared_bytes <= 64 << 10
    units = [
        set(re.findall(r"v_mfma\w+|v_dot4", "\n".join(CodeObject(binary.code).listing.values())))
        for binary in binaries
    ]
    in_integers = [{"v_dot4"}, {"v_dot4"}, {"v_mfma_i32_16x16x32_i8"}]
    assert [each for each in units if each] == in_integers * FORMATS[format].integral


@pytest.mark.parametrize("target", ["gfx1103", "gfx950", "sm_80", "sm_100"])
def test_other_cards_multiply_bytes_in_both_ways_too(compiled, target):
    dev, _ = dry.device(target)
    with dev:
        weight = greta.Weight(random_blocks(np.random.default_rng(0), "q4_k", 64, 1024), dev)
        for rows in 1, 64:
            greta.linear(dev.empty((rows, 1024)), weight, numerics="portable").numpy()
    few, many = (asm.get("ptx") or asm["amdgcn"] for name, asm in compiled if name == "linear")
    assert re.search("dp4a|v_dot4", few)
    assert re.search(r"mma\.sync\S*s8|v_(wmma|mfma)_i32", many)


@pytest.mark.parametrize("rows", [1, 512])
def test_on_sm_90_no_byte_of_a_quantised_weight_moves_alone(compiled, rows):
    """Triton lays an operand out in shared memory by single bytes if one thread has a whole row."""
    dev, _ = dry.device("sm_90")
    with dev:
        weight = greta.Weight(random_blocks(np.random.default_rng(0), "q4_k", 64, 1024), dev)
        greta.linear(dev.empty((rows, 1024)), weight, numerics="portable").numpy()
    (ptx,) = (asm["ptx"] for name, asm in compiled if name == "linear")
    assert ("dp4a" if rows == 1 else "mma.sync") in ptx
    assert not re.search(r"(ld|st)\.shared\S*\.[bsu]8\b", ptx)
