"""Whole models against transformers. `-s` prints the figures.

GRETA_TEST_MODEL names the real model; the default is the smallest of the family, for speed.
"""

import numpy as np
import pytest
import torch

import greta
from greta import dtypes
from greta.diagnostics import precision
from tests.support import models
from tests.support.devices import public_name
from tests.support.models import REAL
from tests.support.paths import PROSE


def kl_and_bound(llm, model, ids, *others):
    """Our largest divergence from transformers in fp32, and that of transformers in bf16."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    exact = models.logits(models.load(model).to(where), ids)
    rounded = models.logits(models.load(model, torch.bfloat16).to(where), ids)
    ours = [models.mean_kl(exact, each.logits(ids)) for each in (llm, *others)]
    bound, figures = models.mean_kl(exact, rounded), " and ".join(f"{kl:.2e}" for kl in ours)
    print(f"\n{llm.device}, {len(ids)} tokens: mean KL {figures}; transformers bf16 {bound:.2e}")
    return np.max(ours), bound


@pytest.mark.parametrize("count", [96, pytest.param(2048, marks=pytest.mark.slow)])
def test_smollm2_is_closer_to_fp32_than_bf16_is(backend, count):
    llm = greta.LLM(REAL, public_name(backend))
    software = llm.device.id == "vulkan:software"
    if software and count > 96:
        pytest.skip("it takes too long there")
    ids = llm.tokenize(PROSE)[:count]
    assert len(ids) == count
    portable = [] if software else [greta.LLM(REAL, llm.device, numerics="portable")]
    ours, bound = kl_and_bound(llm, REAL, ids, *portable)
    assert ours <= bound


def in_fp8(model, inputs):
    """Round its matrices to FP8 by rows, and if `inputs`, what they multiply as matrix units do."""

    def rounded(x, scales):
        return (x / scales).to(torch.float8_e4m3fn).float() * scales

    def round_input(module, given):
        peaks = given[0].abs().amax(-1, keepdim=True)
        return rounded(given[0], torch.exp2(peaks.log2().floor() - 7))

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):  # The head's matrix is the embedding's too.
            module.weight.data = rounded(module.weight, module.weight.abs().amax(1, True) / 448)
            if inputs:
                module.register_forward_pre_hook(round_input)
    return model


@pytest.mark.slow
def test_smollm2_in_fp8_is_as_accurate_as_its_rounding_allows(backend):
    dev = greta.device(public_name(backend))
    if dev.id == "vulkan:software" or backend == "cpu-portable":
        pytest.skip("it takes too long there")
    llm = greta.LLM(REAL, dev, quantize="fp8")
    ids = llm.tokenize(PROSE)[:2048]
    exact = models.logits(models.load(REAL), ids)
    ours = models.mean_kl(exact, llm.logits(ids))
    weights, both = (
        models.mean_kl(exact, models.logits(in_fp8(models.load(REAL), inputs), ids))
        for inputs in (False, True)
    )
    print(f"\n{dev}: mean KL {ours:.2e}; simulated {weights:.2e}, and {both:.2e} with FP8 inputs")
    promised = precision.of_product(dev._info, ["fp8"], "fp8", "prefill")
    assert ours <= 1.1 * (both if promised.input == dtypes.float8 else weights)


def test_a_random_model_of_smollm2s_shape_on_a_gpu(backend, tmp_path):
    dev = greta.device(public_name(backend))
    if dev.id in ("cpu:0", "vulkan:software"):
        pytest.skip("for GPUs without a network; here the real model runs instead")
    reference = models.save_random(tmp_path, **models.SMOLLM2_360M)
    llm = greta.LLM(tmp_path, dev)
    ours, bound = kl_and_bound(llm, tmp_path, models.random_ids(2048, vocabulary=49152))
    assert ours <= bound
    models.assert_decoding_matches(llm, reference, tolerance=0.05)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_models_beat_transformers_bf16(dev, tmp_path, dtype):
    models.save_random(tmp_path, dtype)
    ours, bound = kl_and_bound(greta.LLM(tmp_path, dev), tmp_path, models.random_ids(150))
    assert ours <= bound
