"""Each family against transformers, from both file formats, past its window and first context."""

import json
from functools import cache

import numpy as np
import pytest
import transformers

import greta
from tests.support import gguf_files, models
from tests.support.families import BOTH_FORMATS, CASES, rope
from tests.support.paths import PROSE

TOKENS = 150  # Every window here is 24 tokens, and every original context 48.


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


@pytest.mark.parametrize(
    "case",
    [
        "llama-yarn",
        "qwen3-moe",
        "gemma3",
        "phi3-longrope",
        "gpt2",
        "granite",
        "olmo3",
        "ministral3",
    ],
)
@pytest.mark.slow_on_vulkan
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


def test_gemma_3_as_ollama_writes_it_has_the_scaling_that_it_was_trained_with(cpu, made, tmp_path):
    """mod-ollama-gemma3-rope"""
    metadata, tensors = gguf_files.convert(made("gemma3")[0])
    metadata |= {"gemma3.context_length": 131072, "gemma3.rope.freq_base_swa": None}
    silent = {k: v for k, v in metadata.items() if ".rope." not in k and "epsilon" not in k}
    found = [
        greta.LLM(gguf_files.write(tmp_path / name, options, tensors), cpu, context=64)
        .logits(models.random_ids(64))
        .tobytes()
        for name, options in (("stated.gguf", metadata), ("silent.gguf", silent))
    ]
    assert found[0] == found[1]


@pytest.mark.parametrize("case", ["ministral3", "mistral"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_text_part_of_mistral_3(cpu, made, tmp_path, case, tied):
    text = transformers.AutoConfig.from_pretrained(made(case)[0])
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.Mistral3Config(
        text_config=text, vision_config=vision, image_token_index=-1, tie_word_embeddings=tied
    )
    reference = transformers.Mistral3ForConditionalGeneration(config).eval()
    models.randomize_vectors(reference)
    reference.save_pretrained(tmp_path)
    assert_matches(greta.LLM(tmp_path, cpu), reference)


def test_gpt_2_with_its_real_weights(cpu):
    """A row's logits share an offset of up to 200, whose rounding depends on the CPU, in PyTorch
    too. Log probabilities are free of it."""
    name = "openai-community/gpt2"
    llm, reference = greta.LLM(name, cpu), models.load(name).double()
    ids = llm.tokenize(PROSE[:1000])
    assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(PROSE[:1000])
    both = map(models.log_softmax, (llm.logits(ids), models.logits(reference, ids)))
    np.testing.assert_allclose(*both, atol=1e-3)
    models.assert_decoding_matches(llm, reference, tolerance=1e-3, prompt=8, tokens=8)
