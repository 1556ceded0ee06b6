"""Qwen3.5, Gemma 4, gpt-oss and DeepSeek, against transformers and llama.cpp's converter."""

import json
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import greta
from greta.llm.checkpoints import open_checkpoint
from tests.llm.test_families import assert_matches
from tests.llm.test_speculation import assert_head_matches
from tests.support import heads, llama_source, models
from tests.support.families import CONVERTED
from tests.support.makers import KINDS

# The converter cuts Gemma's embeddings to its tokenizer.
VOCABULARY = json.dumps({"model": {"vocab": list(range(300))}, "added_tokens": []})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(case):
        folder = tmp_path_factory.mktemp(case)
        return folder, models.save_random(folder, "float32", **CONVERTED[case])

    return make


@pytest.fixture(scope="module")
def converted(made, tmp_path_factory):
    """Each that can counts a draft layer among its own, as real files do."""
    llama_source.folder()
    folders = {}
    for case in CONVERTED:
        folders[case] = folder = tmp_path_factory.mktemp(case)
        made(case)[1].save_pretrained(folder)
        if case.startswith("qwen"):
            heads.add(folder, made(case)[1])
        (folder / "tokenizer.json").write_text(VOCABULARY)
        models.edit_json(
            folder / "config.json", mtp_num_hidden_layers=1, num_nextn_predict_layers=1
        )
    wrapper = ["Gemma4UnifiedForConditionalGeneration"]  # The converter knows no other name for it.
    models.edit_json(folders["gemma4-unified"] / "config.json", architectures=wrapper)
    llama_source.convert_random(folders.values())
    return {case: folder / "model.gguf" for case, folder in folders.items()}


@pytest.mark.parametrize("case", CONVERTED)
def test_safetensors_match_in_both_phases(cpu, made, case):
    """150 tokens are three steps and three chunks of a delta net, and six windows."""
    folder, reference = made(case)
    llm = greta.LLM(folder, cpu, prefill_chunk=64)
    assert_matches(llm, reference)
    models.assert_decoding_matches(llm, reference, tolerance=2e-4)


@pytest.mark.parametrize("case", CONVERTED)
def test_what_llama_cpp_converts_matches(cpu, made, converted, case):
    llm, reference = greta.LLM(converted[case], cpu), made(case)[1]
    assert_matches(llm, reference)
    models.assert_decoding_matches(llm, reference, tolerance=2e-4, tokens=6)


@pytest.mark.parametrize("case", [case for case in CONVERTED if case.startswith("qwen")])
def test_an_mtp_head_that_llama_cpp_converts_matches(cpu, made, converted, case, monkeypatch):
    llm, reference = greta.LLM(converted[case], cpu, speculate="mtp"), made(case)[1]
    assert_head_matches(llm, reference, heads.make(reference), monkeypatch)


@pytest.mark.parametrize(
    "case", ["qwen3.5-moe", "gemma4-small", "gemma4-experts", "gpt-oss", "deepseek-v3"]
)
@pytest.mark.slow_on_vulkan
def test_every_block_on_every_back_end(runtime, made, case):
    folder, reference = made(case)
    llm = greta.LLM(folder, runtime)
    assert_matches(llm, reference, tokens=70)
    models.assert_decoding_matches(llm, reference, tolerance=2e-4, prompt=70, tokens=6)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("case", ["qwen3.5", "qwen3.5-moe", "gemma4-small"])
def test_the_text_part_of_a_multimodal_model(cpu, made, tmp_path, case, tied):
    text = transformers.AutoConfig.from_pretrained(made(case)[0], tie_word_embeddings=tied)
    vision = dict(hidden_size=16, intermediate_size=16, depth=1, num_hidden_layers=1, num_heads=1)
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=tied,
    )
    reference = transformers.AutoModelForImageTextToText.from_config(config).eval()
    models.randomize_vectors(reference)
    reference.save_pretrained(tmp_path)
    assert_matches(greta.LLM(tmp_path, cpu), reference)


def test_a_stop_token_may_stand_only_in_the_text_config(made, tmp_path):
    made("qwen3.5")[1].save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    text = json.loads((path := tmp_path / "config.json").read_text()) | {"eos_token_id": 7}
    path.write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    assert open_checkpoint(tmp_path).stop_tokens == {7}


def test_gemma_4_as_it_was_published(cpu, made, tmp_path):
    """Its config names the full layers' sizes, and layers that share keys still have matrices."""
    _, reference = made("gemma4-small")
    reference.save_pretrained(tmp_path)
    models.edit_json(tmp_path / "config.json", per_layer_config=None, global_head_dim=64)

    def leave_behind(tensors):
        for name in [
            name for name in tensors if ".1.self_attn.k_" in name or ".1.self_attn.v_" in name
        ]:
            tensors[name.replace(".1.", ".3.")] = -tensors[name]

    models.edit_weights(tmp_path, leave_behind)
    assert_matches(greta.LLM(tmp_path, cpu), reference)


def test_latent_attention_whose_queries_come_straight_from_the_stream(cpu, made, tmp_path):
    config = transformers.AutoConfig.from_pretrained(made("deepseek-v3")[0])
    config.q_lora_rank, config.rope_interleave, config.norm_topk_prob = None, False, False
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    models.randomize_vectors(reference)
    reference.save_pretrained(tmp_path)
    assert_matches(greta.LLM(tmp_path, cpu), reference)


def assert_matches_when_quantised(cpu, folder, reference, quantise, config):
    """`quantise` gives a tensor's parts and their values, or None to leave it."""
    reference.save_pretrained(folder)
    stored, decoded = {}, load_file(folder / "model.safetensors")
    for name, values in decoded.items():
        parts, decoded[name] = quantise(name, values) or ({name: values}, values)
        stored |= parts
    save_file({name: x.contiguous() for name, x in decoded.items()}, folder / "model.safetensors")
    ids = models.random_ids(100)
    want = models.logits(models.load(folder), ids)
    save_file({name: x.contiguous() for name, x in stored.items()}, folder / "model.safetensors")
    models.edit_json(folder / "config.json", quantization_config=config)
    llm = greta.LLM(folder, cpu)
    assert config["quant_method"] in llm._engine.model.formats
    assert models.mean_kl(want, llm.logits(ids)) < 1e-5


def test_gpt_oss_as_it_was_published_with_experts_in_mxfp4(cpu, made, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantise(name, values):
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (len(values), values.shape[2], values.shape[1] // 32)
            codes = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, shape, dtype=torch.uint8)
            parts = {f"{name}_blocks": codes, f"{name}_scales": scales}
            return parts, convert_moe_packed_tensors(codes, scales, dtype=torch.float32)

    config = {"quant_method": "mxfp4"}
    assert_matches_when_quantised(cpu, tmp_path, made("gpt-oss")[1], quantise, config)


@pytest.mark.parametrize("case", ["qwen3-next", "deepseek-v3"])
def test_fp8_matrices_that_have_to_be_taken_apart(cpu, tmp_path, case):
    def quantise(name, values):
        if name.endswith(
            ("in_proj_qkvz.weight", "kv_b_proj.weight", "q_proj.weight", "mqa.weight")
        ):
            codes, scale = (values * 256).to(torch.float8_e4m3fn), torch.tensor(2.0**-8)
            return {name: codes, f"{name}_scale_inv": scale}, codes.float() * scale

    reference = models.save_random(tmp_path, "float32", **CONVERTED[case] | dict(hidden_size=64))
    assert_matches_when_quantised(cpu, tmp_path, reference, quantise, {"quant_method": "fp8"})


def test_gemma_4_in_nvfp4_as_llama_cpp_converts_it(cpu, tmp_path):
    """Its experts' two kinds of scale become one, and it keeps the scales of a KV cache in FP8."""
    sizes = dict(hidden_size=64, moe_intermediate_size=64)
    models.save_random(tmp_path, "float32", **CONVERTED["gemma4-experts"] | sizes)
    kind, stored = KINDS["nvfp4-modelopt"], load_file(tmp_path / "model.safetensors")
    for name in [name for name in stored if ".experts." in name]:
        layer, _, last = name.rpartition(".")
        members = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for expert, matrices in enumerate(stored.pop(name)):
            for member, matrix in zip(members, matrices.chunk(len(members)), strict=True):
                parts, _ = kind.quantise(matrix)
                parts["weight"] = parts["weight"].roll(expert, 0)
                stored |= {f"{layer}.{expert}.{member}.{key}": x for key, x in parts.items()}
    stored |= {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.5) for x in "kv"}
    save_file({name: x.clone() for name, x in stored.items()}, tmp_path / "model.safetensors")
    models.edit_json(tmp_path / "config.json", quantization_config=kind.config())
    ids = models.random_ids(40)
    want = greta.LLM(tmp_path, cpu).logits(ids)
    (tmp_path / "tokenizer.json").write_text(VOCABULARY)
    llama_source.convert_random([tmp_path])
    assert models.mean_kl(want, greta.LLM(tmp_path / "model.gguf", cpu).logits(ids)) < 1e-5


def test_a_latent_cache_holds_one_vector_a_token(cpu, made):
    llm = greta.LLM(made("deepseek-v3")[0], cpu, cache_tokens=192)
    assert sum(pool.size for pool in llm._engine.cache.pools) == 2 * 192 * (64 + 32)


@pytest.mark.parametrize("case", CONVERTED)
def test_portable_mode_refuses_them(cpu, made, case):
    with pytest.raises(greta.Unsupported, match="does not cover"):
        greta.LLM(made(case)[0], cpu, numerics="portable")


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("qwen3.5", dict(layer_types=["linear_attention"] * 3), "attention in some layer"),
        ("qwen3.5", dict(linear_num_key_heads=4), "a divisor of the 6 value heads"),
        ("qwen3.5", dict(linear_conv_kernel_dim=3), "conv1d"),
        ("gemma4-small", dict(num_kv_shared_layers=3), "num_kv_shared_layers"),
        ("gemma4-small", dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("gemma4-small", dict(per_layer_config={"1": {"sliding_window": 3}}), "sliding_window"),
        ("deepseek-v3", dict(scoring_func="softmax"), "scoring_func"),
        ("deepseek-v3", dict(n_group=5), "cannot route"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(cpu, made, tmp_path, case, changes, cause):
    made(case)[1].save_pretrained(tmp_path)
    models.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(greta.ModelError, match=cause):
        greta.LLM(tmp_path, cpu)
