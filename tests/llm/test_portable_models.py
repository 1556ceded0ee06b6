"""Portable numerics in whole models: equal across devices, and accurate."""

import numpy as np
import pytest

import greta
from tests.support import models
from tests.support.devices import public_name
from tests.support.families import CASES
from tests.support.models import REAL
from tests.support.paths import PROSE

SAMPLING = dict(temperature=1.2, top_p=0.9, repetition_penalty=1.3, logprobs=True, ignore_eos=True)


def portable(model, device, **options):
    return greta.LLM(model, device, numerics="portable", **options)


def assert_equal_runs(one, other, ids, tokens):
    np.testing.assert_array_equal(one.logits(ids).view("u4"), other.logits(ids).view("u4"))
    ours, theirs = (llm.generate([ids], max_tokens=tokens, **SAMPLING) for llm in (one, other))
    assert ours == theirs


@pytest.fixture
def gpu(backend):
    if backend == "cpu":
        pytest.skip("the CPU is what the others are compared with")
    return public_name(backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype"), [("gemma3", "bfloat16"), ("gpt2", "float32"), ("phi3-longrope", "float16")]
)
def test_families_agree_and_match_transformers(cpu, gpu, tmp_path, case, dtype):
    reference, ids = models.save_random(tmp_path, dtype, **CASES[case]), models.random_ids(70)
    llm = portable(tmp_path, cpu, context=128)
    assert models.mean_kl(models.logits(reference, ids), llm.logits(ids)) < 1e-4
    assert_equal_runs(llm, portable(tmp_path, gpu, context=128), ids, 4)


@pytest.mark.slow
def test_smollm2_agrees_with_the_cpu(cpu, gpu):
    llm, other = (portable(REAL, device, context=512) for device in (cpu, gpu))
    prompt, tokens = (8, 3) if other.device._info.software else (200, 256)
    assert_equal_runs(llm, other, llm.tokenize(PROSE)[:prompt], tokens)


def assert_any_batch_gives_the_same(cpu, model, quantize):
    ids, others = models.random_ids(130), [models.random_ids(9, seed) for seed in (1, 2)]
    llm = portable(model, cpu, quantize=quantize)
    (alone,) = llm.generate([ids], max_tokens=9, **SAMPLING)
    crowded = portable(model, cpu, quantize=quantize, prefill_chunk=7)
    assert crowded.generate([ids, *others], max_tokens=9, **SAMPLING)[0] == alone

    (read,) = llm.generate([ids + alone.token_ids], max_tokens=1, prompt_logprobs=True)
    assert read.prompt_logprobs[-9:] == alone.logprobs


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_the_phase_the_batch_and_the_chunk_change_no_bit(cpu, tiny, quantize):
    assert_any_batch_gives_the_same(cpu, tiny, quantize)


@pytest.mark.parametrize(
    ("case", "quantize"), [("mixtral", None), ("qwen2-moe", "q8_0"), ("qwen3-moe", "q4_0")]
)
def test_experts_match_transformers_in_any_batch(cpu, tmp_path, case, quantize):
    reference, ids = models.save_random(tmp_path, "float32", **CASES[case]), models.random_ids(70)
    want = models.logits(reference, ids)
    np.testing.assert_allclose(portable(tmp_path, cpu).logits(ids), want, atol=2e-4)
    assert_any_batch_gives_the_same(cpu, tmp_path, quantize)
