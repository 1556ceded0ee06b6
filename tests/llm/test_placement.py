"""Where the layers of large models go, on devices of simulated sizes."""

import json
import math
import os
import re
import struct
import subprocess
import sys

import pytest

import greta
from greta.diagnostics.random_model import random_checkpoint
from greta.drivers.vulkan.heaps import MemoryType
from tests.support.machines import GIB, MIB
from tests.support.paper_vulkan import EMPTY_MODULE, PaperContext
from tests.support.paths import ROOT

TYPES = (
    MemoryType(0, 0, local=True, mapped=False, cached=False),
    MemoryType(1, 1, local=False, mapped=True, cached=True),
)
DENSE, SPARSE = "random:8b:q8_0", "random:qwen3.6-35b-a3b:q4_k_m"


@pytest.fixture
def desktop(machine, monkeypatch):
    """Gives a machine with 32 GB, and Radeons of so many GiB. No weight is ever written."""
    monkeypatch.setattr("greta.drivers.vulkan.driver.Context", PaperContext)
    monkeypatch.setattr("greta.hardware.opening.adapters", lambda: machine.adapters)
    monkeypatch.setattr("greta.compilers.slang.build", lambda *_: EMPTY_MODULE)
    monkeypatch.setattr("greta.ops.weight._fill", lambda *_: 1.0)

    def with_cards(*sizes, available=28 * GIB):
        machine.write(
            {"/proc/meminfo": f"MemTotal: 32000000 kB\nMemAvailable: {available >> 10} kB"}
        )
        for card, size in enumerate(sizes):
            memory = dict(heap_sizes=(size * GIB, 16 * GIB), memory_types=TYPES)
            machine.adapter("Radeon", card, 0, max_allocation=4 * GIB - 4, **memory)

    return with_cards


def vram(device):
    return device._dispatcher.driver._context.api.used[0]


def suggested(name, **options):
    """The options that a refusal ends with, for `greta.LLM`. Nothing may have been allocated."""
    with pytest.raises(greta.OutOfMemory) as caught:
        greta.LLM(random_checkpoint(name), **options)
    assert greta.device("cpu").memory_stats().peak == greta.device().memory_stats().peak == 0
    flags = re.findall(r"--(split|layers|experts-device) (\S+)", str(caught.value))
    return {flag.replace("-", "_"): value for flag, value in flags}


def test_the_35b_a3b_in_4_bits_is_placed_on_8_gb_with_32_gb_of_ram(desktop):
    desktop(8)
    options = suggested(SPARSE)
    assert options == {"experts_device": "cpu:0"}
    llm = greta.LLM(random_checkpoint(SPARSE), **options)
    assert llm.context >= 32768
    assert 1.2e9 < vram(llm.device) < 8 * GIB
    assert 18e9 < greta.device("cpu").memory_stats().peak < 21e9


def test_a_refusal_names_a_second_card_before_the_cpu(desktop):
    desktop(8, 8)
    options = suggested(DENSE)
    assert options == {"split": "vulkan:0,vulkan:1", "layers": "16,16"}
    llm = greta.LLM(random_checkpoint(DENSE), **options)
    assert all(4.2e9 < vram(card) < 8 * GIB for card in llm._placement.devices)


def test_the_cpu_takes_only_the_layers_that_the_card_cannot(desktop):
    desktop(6)
    options = suggested(DENSE, context=4096)
    llm = greta.LLM(random_checkpoint(DENSE), split="cpu,vulkan", context=4096)
    on_cpu, on_card = llm._placement.layers
    assert options == {"split": "vulkan:0,cpu:0", "layers": f"{on_card},{on_cpu}"}
    del llm
    with pytest.raises(greta.OutOfMemory, match=r"the share of .* on vulkan:0 needs"):
        greta.LLM(
            random_checkpoint(DENSE),
            split="cpu,vulkan",
            layers=[on_cpu - 2, on_card + 2],
            context=4096,
        )


@pytest.mark.parametrize(
    ("split", "want"),
    [
        ("vulkan:0,cpu", {"vulkan:0": 32}),
        ("vulkan:all", {"vulkan:0": 22, "vulkan:1": 10}),
        ("cpu,vulkan:1,vulkan:0", {"vulkan:1": 10, "vulkan:0": 22}),
    ],
)
def test_cards_are_filled_in_proportion_and_before_the_cpu(desktop, split, want):
    desktop(16, 8)
    ids, layers, _ = greta.LLM(random_checkpoint(DENSE), split=split)._placement.layout
    assert list(zip(ids, layers, strict=True)) == list(want.items())


def test_a_refusal_names_no_split_if_none_would_fit(desktop):
    desktop(4, available=4 * GIB)
    assert suggested(DENSE) == {}


def test_an_integrated_gpu_and_the_cpu_do_not_count_the_same_ram_twice(desktop, machine):
    desktop(available=9 * GIB)
    machine.adapter("APU", 0, 16 * GIB // MIB, kind="integrated")
    with pytest.raises(greta.OutOfMemory, match="on vulkan:0 and cpu:0 needs"):
        greta.LLM(random_checkpoint(DENSE), split="vulkan,cpu", layers=[16, 16])


def hollow_deepseek_v3(folder):
    """Its published tensors, as zeros in a sparse file. Returns all bytes, and the largest's."""
    config = dict(model_type="deepseek_v3", vocab_size=129280, hidden_size=7168)
    config |= dict(num_hidden_layers=61, intermediate_size=18432, moe_intermediate_size=2048)
    config |= dict(num_attention_heads=128, n_routed_experts=256, num_experts_per_tok=8)
    config |= dict(qk_rope_head_dim=64, max_position_embeddings=163840, tie_word_embeddings=False)
    config["quantization_config"] = dict(quant_method="fp8", weight_block_size=[128, 128])
    (folder / "config.json").write_text(json.dumps(config))
    entries, end = {}, 0

    def tensor(name, dtype, *shape):
        nonlocal end
        start, end = end, end + math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
        entries[name] = dict(dtype=dtype, shape=shape, data_offsets=[start, end])

    def fp8(name, *shape):
        tensor(f"{name}.weight", "F8_E4M3", *shape)
        tensor(f"{name}.weight_scale_inv", "F32", *(-(-size // 128) for size in shape))

    def mlp(name, width):
        fp8(f"{name}.gate_proj", width, 7168)
        fp8(f"{name}.up_proj", width, 7168)
        fp8(f"{name}.down_proj", 7168, width)

    tensor("model.embed_tokens.weight", "BF16", 129280, 7168)
    tensor("lm_head.weight", "BF16", 129280, 7168)
    tensor("model.norm.weight", "BF16", 7168)
    for layer in range(61):
        at = f"model.layers.{layer}"
        norms = {
            "input": 7168,
            "post_attention": 7168,
            "self_attn.q_a": 1536,
            "self_attn.kv_a": 512,
        }
        for name, size in norms.items():
            tensor(f"{at}.{name}_layernorm.weight", "BF16", size)
        fp8(f"{at}.self_attn.q_a_proj", 1536, 7168)
        fp8(f"{at}.self_attn.q_b_proj", 128 * 192, 1536)
        fp8(f"{at}.self_attn.kv_a_proj_with_mqa", 576, 7168)
        fp8(f"{at}.self_attn.kv_b_proj", 128 * 256, 512)
        fp8(f"{at}.self_attn.o_proj", 7168, 128 * 128)
        if layer < 3:
            mlp(f"{at}.mlp", 18432)
            continue
        tensor(f"{at}.mlp.gate.weight", "BF16", 256, 7168)
        tensor(f"{at}.mlp.gate.e_score_correction_bias", "F32", 256)
        for expert in ("shared_experts", *(f"experts.{e}" for e in range(256))):
            mlp(f"{at}.mlp.{expert}", 2048)
    header, path = json.dumps(entries).encode(), folder / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(path, 8 + len(header) + end)
    return end, 2 * 129280 * 7168


ON_EIGHT_CARDS = """
import json, re, sys, greta, greta.ops.weight
from tests.support import dry
greta.ops.weight._fill = lambda *_: 1.0
cards = [dry.device("gfx942")[0] for _ in range(8)]
llm = greta.LLM(sys.argv[1], split=cards)
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
held = [card.memory_stats().allocated for card in cards]
print(json.dumps([llm._placement.layers, llm.context, held, peak]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_deepseek_v3_in_fp8_is_placed_on_eight_mi300x_within_the_loading_bound(tmp_path):
    """Every tensor is found and converted. Only the packing, a chunk at a time, is left out."""
    size, largest = hollow_deepseek_v3(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", ON_EIGHT_CARDS, tmp_path], cwd=ROOT)
    layers, context, held, peak = json.loads(output)
    assert (len(layers), sum(layers), context) == (8, 61, 163840)
    assert 670e9 < size < sum(held)
    assert max(held) < 1.3 * min(held) < 192 * GIB
    assert peak < largest + 500 * 10**6
