"""Quantised models: every tensor by its own type, and real files against llama.cpp.

`-s` prints the figures. GRETA_TEST_MODEL names the SmolLM2. `make test-slow` compares every recipe
over 2,048 tokens.
"""

import os
from functools import cache

import gguf
import numpy as np
import pytest
import tokenizers

import greta
from greta.diagnostics import precision
from greta.llm.sources import locate
from greta.runtime import internal
from tests.support import gguf_files, models
from tests.support.devices import public_name
from tests.support.paths import MIXED, PROSE

REAL = os.environ.get("GRETA_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
WIDE = dict(hidden_size=256, intermediate_size=256, initializer_range=0.05)


def dequantised(path, metadata):
    """The same model in F32, by the `gguf` package's decoders."""
    tensors = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors
    }
    return gguf_files.write(path.with_name("decoded.gguf"), metadata, tensors)


def assert_close(llm, exact):
    """The divergence is half the variance of the logits' error. Only int8 operands exceed 1e-5."""
    ids, model = models.random_ids(40), llm._engine.model
    device, formats = internal.info(model.device), model.formats
    inputs = {precision.of_product(device, [name], name, "prefill").input.name for name in formats}
    allowed = 2**-13 if "int8" in inputs else 1e-5
    assert models.mean_kl(exact.logits(ids), llm.logits(ids)) < allowed
    ours, theirs = (m.generate([ids], max_tokens=4, logprobs=True)[0] for m in (llm, exact))
    np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=0.02)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    models.save_random(folder, **WIDE)
    metadata, tensors = gguf_files.convert(folder)
    source, path = gguf_files.write(folder / "f32.gguf", metadata, tensors), folder / "tiny.gguf"
    types = {"attn_q": "q5_0", "attn_k": "iq4_xs", r"0\.ffn_down": "q6_k", r"1\.ffn_down": "q4_k"}
    types["attn_v"] = "iq3_s"
    options = [f for name, kind in types.items() for f in ("--tensor-type", f"{name}={kind}")]
    options += ["--token-embedding-type", "q8_0"]
    gguf_files.llama_cpp("llama-quantize", *options, source, path, "Q4_K_M", 1)
    return path, dequantised(path, metadata)


@pytest.mark.slow_on_vulkan
def test_each_tensor_is_decoded_by_its_own_type(dev, cpu, mixed):
    """mod-gguf-mixed-quant"""
    llm = greta.LLM(mixed[0], dev)
    assert {"q8_0", "q5_0", "iq4_xs", "iq3_s", "q6_k", "q4_k"} <= set(llm._engine.model.formats)
    assert_close(llm, greta.LLM(mixed[1], cpu))


@pytest.mark.parametrize("format", ["q8_0", "Q4_0"])
@pytest.mark.parametrize(
    "family",
    [
        dict(family="qwen3_moe", moe_intermediate_size=64, num_experts=9, norm_topk_prob=True),
        dict(family="gpt2", head_dim=None, intermediate_size=None, num_key_value_heads=None),
    ],
    ids=lambda options: options["family"],
)
def test_quantize_gives_the_model_that_a_gguf_file_of_that_type_is(cpu, tmp_path, family, format):
    models.save_random(tmp_path, **family)
    model = gguf_files.convert(tmp_path)
    path = gguf_files.write(tmp_path / "a.gguf", *model, types=lambda name: format.upper())
    ids, llm = models.random_ids(20), greta.LLM(path, cpu)
    want = llm.logits(ids)
    np.testing.assert_array_equal(greta.LLM(tmp_path, cpu, quantize=format).logits(ids), want)
    assert_close(llm, greta.LLM(dequantised(path, model[0]), cpu))
    with pytest.raises(greta.InvalidArgument, match="quantised already"):
        greta.LLM(path, cpu, quantize=format)


def test_what_cannot_be_quantised_is_named(tiny_copy, cpu):
    with pytest.raises(greta.InvalidArgument, match="'q4_k_m', but must be q8_0 or q4_0"):
        greta.LLM(tiny_copy, cpu, quantize="q4_k_m")
    models.edit_weights(tiny_copy, lambda tensors: tensors["lm_head.weight"].fill(np.nan))
    with pytest.raises(greta.ModelError, match=r"output\.weight .*NaN"):
        greta.LLM(tiny_copy, cpu, quantize="q8_0")


@pytest.fixture(scope="module")
def original():
    return tokenizers.Tokenizer.from_file(str(locate(REAL).files[0].with_name("tokenizer.json")))


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """Gives the file that llama-quantize makes by a recipe."""
    folder = tmp_path_factory.mktemp("smollm2")
    model = gguf_files.convert(locate(REAL).files[0].parent, pre="smollm")
    source = gguf_files.write(folder / "SmolLM2.gguf", *model, types=lambda name: "F16")
    del model
    yield cache(lambda recipe: gguf_files.quantize(source, recipe))
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.parametrize(
    ("recipe", "tokens"),
    [
        ("Q4_K_M", 128),
        *(pytest.param(r, 2048, marks=pytest.mark.slow) for r in ("Q8_0", "Q4_0", "Q4_K_M")),
    ],
)
def test_smollm2_has_its_own_ids_and_diverges_no_more_than_llama_cpp(
    backend, smollm2, original, recipe, tokens
):
    dev = greta.device(public_name(backend))
    if dev._info.software:
        pytest.skip("a real model is too slow on a simulated GPU")
    ids = original.encode(PROSE).ids[:tokens]
    assert len(ids) == tokens
    llm = greta.LLM(smollm2(recipe), dev, context=tokens)
    for sample in (MIXED, PROSE, *MIXED.splitlines(), "<|im_start|>a<|im_end|>"):
        assert llm.tokenize(sample) == original.encode(sample).ids
    their_ids, theirs = gguf_files.llama_cpp_logits(smollm2(recipe), original.decode(ids), tokens)
    assert their_ids == ids
    exact = models.logits(models.load(REAL), ids)
    ours, bound = models.mean_kl(exact, llm.logits(ids)), models.mean_kl(exact, theirs)
    print(f"\n{recipe} on {dev.id}, {tokens} tokens: mean KL {ours:.5f}; llama.cpp {bound:.5f}")
    assert ours <= 1.1 * bound
    if tokens == 2048:
        llm = greta.LLM(smollm2(recipe), dev, context=tokens, numerics="portable")
        ours = models.mean_kl(exact, llm.logits(ids))
        print(f"portable: {ours:.5f}")
        assert ours <= 1.1 * bound


@pytest.mark.slow
def test_the_8_bit_cache_costs_no_more_than_that_of_llama_cpp(cpu, original, tmp_path):
    """Both read one file of float32, so the cache is all that differs from the reference."""
    tokens = int(os.environ.get("GRETA_TEST_TOKENS", 256))
    ids = original.encode(PROSE).ids[:tokens]
    model = gguf_files.convert(locate(REAL).files[0].parent, pre="smollm")
    path, exact = (
        gguf_files.write(tmp_path / "a.gguf", *model),
        models.logits(models.load(REAL), ids),
    )

    def ours(format):
        return greta.LLM(path, cpu, context=tokens, cache_format=format).logits(ids)

    def theirs(format):
        options = ("-fa", "on", "-ctk", format or "f16", "-ctv", format or "f16")
        return gguf_files.llama_cpp_logits(path, original.decode(ids), tokens, *options)[1]

    rise, bound = (
        models.mean_kl(exact, logits("q8_0")) - models.mean_kl(exact, logits(None))
        for logits in (ours, theirs)
    )
    path.unlink()
    print(f"\n{tokens} tokens: the mean KL rises by {rise:.2e}; in llama.cpp by {bound:.2e}")
    assert 0 < rise <= bound


def test_smollm2_chats_from_its_gguf_file_alone(cpu, smollm2):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = greta.LLM(smollm2("Q4_K_M"), cpu).chat(question, max_tokens=60)
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
