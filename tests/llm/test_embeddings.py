"""`LLM.embed`, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import greta
from tests.support import llama_source
from tests.support.models import edit_json, edit_weights, random_ids, randomize_vectors, save_random
from tests.support.paths import MIXED, PROSE

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Why is the sky blue?", "", "Ünïcode, 漢字 and 🙂", PROSE[:1500], *MIXED.splitlines()[:8]]
POOLS = {
    "mean_tokens": lambda states: states.mean(0),
    "max_tokens": lambda states: states.max(0),
    "cls_token": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}


def name_pooling(folder, mode, *others):
    kinds = ["Transformer", "Pooling", *others]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{i}_{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    flags = {f"pooling_mode_{name}": name == mode for name in POOLS} | {"include_prompt": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))


@torch.no_grad()
def expected(model, texts, mode, normalize):
    states = (model(torch.tensor([ids])).last_hidden_state[0].numpy() for ids in texts)
    rows = np.stack(list(map(POOLS[mode], states)))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True) if normalize else rows


@pytest.fixture(scope="module")
def minilm():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    ids = tokenizer(TEXTS)["input_ids"]
    return ids, expected(transformers.AutoModel.from_pretrained(MINILM), ids, "mean_tokens", True)


@pytest.fixture
def bert(tmp_path):
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.BertConfig(
        vocab_size=256, max_position_embeddings=200, initializer_range=0.1, **sizes
    )
    model = transformers.BertModel(config).eval()
    randomize_vectors(model)
    model.save_pretrained(tmp_path)
    name_pooling(tmp_path, "mean_tokens")
    return tmp_path, model


def test_minilm_matches_transformers(minilm, cpu):
    got = greta.LLM(MINILM, cpu).embed(TEXTS)
    assert (got.dtype, got.shape) == (np.float32, (len(TEXTS), 384))
    np.testing.assert_allclose(got, minilm[1], atol=1e-5)


def test_so_does_the_file_that_llama_cpp_makes_of_it(minilm, cpu, tmp_path):
    folder = snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    llm = greta.LLM(llama_source.convert(folder, tmp_path / "model.gguf", "f16"), cpu)
    assert list(map(llm.tokenize, TEXTS)) == minilm[0]
    np.testing.assert_allclose(llm.embed(TEXTS), minilm[1], atol=1e-3)


LENGTHS = [1, 3, 4, 17, 33, 130, 200, 2, 64]


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("numerics", ["invariant", "portable"])
def test_an_encoder_has_the_same_bits_in_any_batch(bert, runtime, cpu, numerics):
    (folder, model), texts = bert, [random_ids(n, seed=0) for n in LENGTHS]  # with one prefix
    llm = greta.LLM(folder, runtime, numerics=numerics, prefill_chunk=32)
    together = llm.embed(texts)
    np.testing.assert_allclose(together, expected(model, texts, "mean_tokens", False), atol=1e-3)
    assert np.array_equal(llm.embed(texts[::-1] * 2)[: len(texts)][::-1], together)
    assert np.array_equal(llm.embed(texts[3]), together[3:4])
    if numerics == "portable":
        assert np.array_equal(greta.LLM(folder, cpu, numerics=numerics).embed(texts), together)


@pytest.mark.parametrize("mode", POOLS)
@pytest.mark.parametrize("others", [(), ("Normalize",)])
def test_the_pooling_is_the_one_that_the_checkpoint_names(
    bert, tmp_path_factory, cpu, mode, others
):
    decoder = tmp_path_factory.mktemp("decoder")
    causal = save_random(decoder, "float32", family="qwen3").model
    texts = [random_ids(n, seed=0) for n in LENGTHS]
    for folder, model in (bert, (decoder, causal)):
        name_pooling(folder, mode, *others)
        llm = greta.LLM(folder, cpu, prefill_chunk=48)
        got = llm.embed(texts)
        np.testing.assert_allclose(got, expected(model, texts, mode, bool(others)), atol=1e-4)
        assert np.array_equal(llm.embed(texts[5]), got[5:6])  # Now the prefix cache has it.


def test_a_decoder_embeds_from_both_formats_and_needs_no_head(tmp_path, cpu):
    """As Qwen3-Embedding: the last token is pooled, and is the end token."""
    model = save_random(folder := tmp_path / "model", "float32", family="qwen3", vocab_size=49152)
    real = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="tokenizer*")
    shutil.copytree(
        real,
        folder,
        dirs_exist_ok=True,
        ignore=lambda _, names: [n for n in names if "tokenizer" not in n],
    )
    edit_json(folder / "tokenizer_config.json", add_eos_token=True)
    edit_json(folder / "config.json", eos_token_id=2, bos_token_id=1)
    name_pooling(folder, "lasttoken", "Normalize")
    file = llama_source.convert(folder, tmp_path / "model.gguf")
    edit_weights(folder, lambda tensors: tensors.pop("lm_head.weight"))
    from_folder, from_file = greta.LLM(folder, cpu), greta.LLM(file, cpu)
    ids = [[*from_folder.tokenize(text), 2] for text in TEXTS]
    want = expected(model.model, ids, "lasttoken", True)
    for llm in (from_folder, from_file):
        np.testing.assert_allclose(llm.embed(TEXTS), want, atol=1e-4)
    assert from_file.generate("a", max_tokens=1)[0].token_ids


def test_what_an_embedding_model_cannot_do_is_refused(bert, tiny, cpu):
    folder, _ = bert
    llm = greta.LLM(folder, cpu)
    assert llm.embed([]).shape == (0, 64)
    for call, cause in [
        (lambda: llm.generate([1]), "is an embedding model"),
        (lambda: llm.logits([1]), "is an embedding model"),
        (lambda: llm.embed([[1] * 201]), "context of 200"),
        (lambda: greta.LLM(tiny, cpu).embed("a"), "names no pooling"),
    ]:
        with pytest.raises(greta.Error, match=cause):
            call()
    name_pooling(folder, "mean_tokens", "Dense", "Normalize")
    with pytest.raises(greta.ModelError, match="no module beyond Pooling and Normalize"):
        greta.LLM(folder, cpu)
