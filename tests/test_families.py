"""Each family against transformers, from both file formats, past its window and first context."""

import json
from functools import cache
from pathlib import Path

import gguf_files
import models
import numpy as np
import pytest
import transformers

import greta

PROSE = (Path(__file__).parent / "prose.txt").read_text("utf-8")
TOKENS = 150  # Every window here is 24 tokens, and every original context 48.


def rope(kind, **options):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=5e4, **options))


ORIGINAL = dict(original_max_position_embeddings=48)
YARN = rope("yarn", factor=4.0, **ORIGINAL) | dict(max_position_embeddings=192)
WINDOW = dict(sliding_window=24)
LONGROPE = dict(
    short_factor=np.linspace(1, 2, 9).tolist(),
    long_factor=np.linspace(1, 9, 9).tolist(),
    partial_rotary_factor=0.75,
)
PHI3 = dict(family="phi3", head_dim=None, pad_token_id=0)
EXPERTS = dict(num_experts_per_tok=2, num_local_experts=5)
QWEN3_MOE = dict(family="qwen3_moe", moe_intermediate_size=64, **EXPERTS)
GEMMA3 = dict(
    family="gemma3_text",
    num_hidden_layers=7,
    query_pre_attn_scalar=32,
    rope_parameters=dict(
        full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
        sliding_attention=dict(rope_type="default", rope_theta=2e4),
    ),
    **WINDOW,
)
LLAMAS_OWN = dict.fromkeys(["head_dim", "intermediate_size", "num_key_value_heads"])
BOTH_FORMATS = {
    "llama": {},
    "llama-tied": dict(tie_word_embeddings=True, num_key_value_heads=4, head_dim=24),
    "llama-linear-biased": rope("linear", factor=4.0) | dict(attention_bias=True),
    "llama-3": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "llama-yarn": YARN,
    "mistral": dict(family="mistral", **WINDOW),
    "mixtral": dict(family="mixtral", **EXPERTS),
    "qwen2": dict(family="qwen2", head_dim=None),
    "qwen3-yarn": dict(family="qwen3", **YARN),
    "qwen3-moe": QWEN3_MOE | dict(norm_topk_prob=True),
    "gemma3": GEMMA3,
    "phi3": PHI3 | WINDOW,
    "phi3-longrope": PHI3 | ORIGINAL | rope("longrope", **LONGROPE),
    "gpt2": dict(family="gpt2", **LLAMAS_OWN),
}
CASES = BOTH_FORMATS | {  # The rest have options that GGUF cannot express.
    "llama-gelu-sharded": dict(hidden_act="gelu", shard="100KB"),
    "llama-yarn-tuned": rope(
        "yarn", factor=4.0, beta_fast=4, truncate=False, mscale=2.0, mscale_all_dim=0.5, **ORIGINAL
    ),
    "ministral": dict(
        family="ministral", layer_types=["full_attention", "sliding_attention"], **WINDOW
    ),
    "mixtral-window": dict(family="mixtral", **EXPERTS, **WINDOW),
    "qwen2-window": dict(family="qwen2", use_sliding_window=True, max_window_layers=1, **WINDOW),
    "qwen3-window": dict(family="qwen3", use_sliding_window=True, max_window_layers=1, **WINDOW),
    "qwen3-moe-mixed": QWEN3_MOE | dict(mlp_only_layers=[0], use_sliding_window=True, **WINDOW),
    "gemma3-pattern": GEMMA3
    | dict(num_hidden_layers=2, sliding_window_pattern=2, query_pre_attn_scalar=20),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(case):
        folder = tmp_path_factory.mktemp(case)
        reference = models.save_random(folder, "float32", **CASES[case])
        if case in BOTH_FORMATS:
            gguf_files.write(folder / "model.gguf", *gguf_files.convert(folder))
        return folder, reference

    return make


def assert_matches(llm, reference, tokens=TOKENS):
    ids = models.random_ids(tokens)
    np.testing.assert_allclose(llm.logits(ids), models.logits(reference, ids), atol=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_safetensors_match_in_both_phases(cpu, made, case):
    folder, reference = made(case)
    llm = greta.LLM(folder, cpu)
    assert_matches(llm, reference)
    models.assert_decoding_matches(llm, reference, tolerance=2e-4)


@pytest.mark.parametrize("case", BOTH_FORMATS)
def test_gguf_matches(cpu, made, case):
    """With the permuted rows of "llama", and a head size that is not hidden over heads."""
    folder, reference = made(case)
    assert_matches(greta.LLM(folder / "model.gguf", cpu), reference)


@pytest.mark.parametrize("case", ["llama-yarn", "qwen3-moe", "gemma3", "phi3-longrope", "gpt2"])
def test_every_block_on_every_back_end(runtime, made, case):
    folder, reference = made(case)
    llm = greta.LLM(folder / "model.gguf", runtime)
    assert_matches(llm, reference, tokens=70)
    models.assert_decoding_matches(llm, reference, tolerance=2e-4, tokens=6)


# llama.cpp ignores the windows of these two.
@pytest.mark.parametrize("case", sorted(BOTH_FORMATS.keys() - {"mistral", "phi3"}))
def test_llama_cpp_reads_our_gguf_files_as_we_do(cpu, made, case):
    """So the conventions of these files are not a mistake that writer and reader share."""
    path = made(case)[0] / "model.gguf"
    ids, theirs = gguf_files.llama_cpp_logits(path, PROSE[:TOKENS], context=256)
    llm = greta.LLM(path, cpu)
    assert llm.tokenize(PROSE[:TOKENS]) == ids
    assert models.mean_kl(llm.logits(ids), theirs) < 1e-4


def test_longrope_takes_its_short_factors_in_a_short_context(cpu, made):
    folder, reference = made("phi3-longrope")
    for model in (folder, folder / "model.gguf"):
        assert_matches(greta.LLM(model, cpu, context=48), reference, tokens=48)


def test_dynamic_scaling_is_plain_by_default_and_grows_with_the_context(cpu, tmp_path):
    options = rope("dynamic", factor=4.0) | dict(max_position_embeddings=48)
    reference = models.save_random(tmp_path, "float32", **options)
    llm = greta.LLM(tmp_path, cpu)
    assert_matches(llm, reference, tokens=llm.context)
    assert_matches(greta.LLM(tmp_path, cpu, context=TOKENS), reference)


def test_experts_that_are_stored_fused(cpu, made, tmp_path):
    _, reference = made("mixtral")
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_matches(greta.LLM(tmp_path, cpu), reference)


def test_experts_in_the_first_gguf_files_are_a_tensor_each(cpu, made, tmp_path):
    folder, reference = made("mixtral")
    metadata, tensors = gguf_files.convert(folder)
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{e}"): x for e, x in enumerate(tensors.pop(name))}
    path = gguf_files.write(tmp_path / "old.gguf", metadata, tensors)
    assert_matches(greta.LLM(path, cpu), reference)


def test_gemma_3_inside_its_vision_model_with_the_older_config(cpu, made, tmp_path):
    folder, reference = made("gemma3")
    text = json.loads((folder / "config.json").read_text())
    for newer in ("rope_parameters", "layer_types", "hidden_activation", "tie_word_embeddings"):
        del text[newer]
    text |= dict(rope_scaling=dict(rope_type="linear", factor=8.0), rope_local_base_freq=2e4)
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type="gemma3", text_config=text)))
    tensors = models.load_file(folder / "model.safetensors")
    tensors = {f"language_model.{name}": values for name, values in tensors.items()}
    tensors["vision_tower.vision_model.embeddings.position_ids"] = np.arange(4)
    models.save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(greta.LLM(tmp_path, cpu), reference)


def test_gpt_2_with_its_real_weights(cpu):
    name = "openai-community/gpt2"
    llm, reference = greta.LLM(name, cpu), models.load(name)
    ids = llm.tokenize(PROSE[:1000])
    assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(PROSE[:1000])
    np.testing.assert_allclose(llm.logits(ids), models.logits(reference, ids), atol=2e-3)
    models.assert_decoding_matches(llm, reference, tolerance=1e-3, prompt=8, tokens=8)
