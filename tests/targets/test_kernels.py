"""What the op table cannot show of the Triton kernels. These run on a real card too."""

import numpy as np
import pytest

import greta
from greta.diagnostics.cases.table import random_blocks
from greta.kernels.triton import tables
from greta.ops.experts import expert_linear
from tests.llm.test_speculation import drafts_in, plainly, with_oracle
from tests.support import models, portable_model
from tests.support.devices import open_device
from tests.support.portable_model import DIGESTS

PROMPT = models.random_ids(24)
random = np.random.default_rng(0)


def test_a_tiny_llama_matches_transformers(gpu, tmp_path):
    """In float32, so that the bound is tight, and through both phases' graphs."""
    reference = models.save_random(tmp_path, "float32")
    llm, prompt = greta.LLM(tmp_path, gpu, context=64), models.random_ids(32)
    np.testing.assert_allclose(llm.logits(prompt), models.logits(reference, prompt), atol=1e-4)

    (answer,) = llm.generate([prompt], max_tokens=5, logprobs=True, ignore_eos=True)
    scores = models.log_softmax(models.logits(reference, prompt + answer.token_ids[:-1]))[-5:]
    assert answer.token_ids == scores.argmax(axis=1).tolist()
    np.testing.assert_allclose(answer.logprobs, scores.max(axis=1), atol=1e-4)


def sampled(tiny, dev, others=0, **options):
    prompts = [PROMPT, *(models.random_ids(8, seed=n + 1) for n in range(others))]
    sampling = dict(max_tokens=4, temperature=1.3, top_p=0.9, logprobs=True, ignore_eos=True)
    with greta.LLM(tiny, dev, context=64, **options) as llm:
        return llm.generate(prompts, **sampling)[0]


def test_a_bfloat16_llama_is_close_and_the_same_in_any_batch_or_chunk(gpu, tiny):
    alone = sampled(tiny, gpu)
    scores = models.log_softmax(models.logits(models.load(tiny), PROMPT + alone.token_ids[:-1]))
    np.testing.assert_allclose(alone.logprobs, scores[range(-4, 0), alone.token_ids], atol=0.05)
    assert sampled(tiny, gpu, others=1, prefill_chunk=8) == alone


def test_drafts_and_scores_have_the_bits_of_plain_steps(gpu, tiny):
    llm = greta.LLM(tiny, gpu, speculate="lookup", max_batch=1)
    options = dict(max_tokens=5, temperature=1, logprobs=True, ignore_eos=True)
    want = plainly(llm, PROMPT, options)
    drafts = [*want.token_ids[:2], want.token_ids[2] ^ 1, *want.token_ids[3:]]
    with_oracle(llm, [PROMPT], [drafts], spoils=0)
    assert drafts_in(llm, PROMPT, options) == (want, 2, 2)
    assert llm.score(PROMPT, want.token_ids) == want.logprobs


def test_no_kernel_of_a_model_counts_on_its_waves_keeping_in_step(hip, tiny, monkeypatch):
    with open_device("rocm") as dev:
        in_step = sampled(tiny, dev)
        monkeypatch.setattr(hip, "staggered", True)
        assert sampled(tiny, dev) == in_step
        assert portable_model.digest("bf16", dev) == DIGESTS["bf16"]


@pytest.mark.parametrize(
    "format",
    [
        "bf16",
        "q8_0",
        "q4_k",
        "q5_1",
        "q6_k",
        "q3_k",
        "int4_128",
        "mxfp4",
        "nvfp4",
        "iq4_xs",
        "iq2_xs",
    ],
)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.usefixtures("no_replay")
def test_nvidias_own_kernels_give_the_bits_of_the_shared_ones(gpu, format, phase):
    if not tables.hopper_features(gpu._info):
        pytest.skip("this card runs only the shared kernels")
    x = gpu.tensor(random.standard_normal((300, 2304)), "float32")
    shape = (6000, 2304)
    gate, up = (
        greta.Weight(random.standard_normal(shape), gpu, format)
        if format == "bf16"
        else greta.Weight(random_blocks(random, format, *shape), gpu)
        for _ in range(2)
    )
    formats = dict(format=format, up_format=format, activation="silu", phase=phase)
    plan = greta.plan(greta.Linear(in_features=2304, out_features=6000, **formats), gpu)
    with tables.shared_only():
        want = plan(x, gate, up).numpy()
    for rows in (1, 7, 40, 300):
        assert plan(x[:rows], gate, up).numpy().tobytes() == want[:rows].tobytes(), rows


@pytest.mark.usefixtures("no_replay")
def test_a_routed_row_has_the_bits_of_any_way_to_launch_it(gpu):
    """One row's pairs are launched as they come. More are sorted, in the end over several blocks of
    `gather`, with an expert that has one row, experts that have none, and one that has all."""
    experts, rows, shape = 8, 520, (24, 512)
    stack = random_blocks(random, "mxfp4", experts, *shape)
    weight, x = greta.Weight(stack, gpu), random.standard_normal((rows, 1, shape[1]), np.float32)
    choices = np.stack([random.choice([0, 2, 6], rows), np.full(rows, 3)], 1)
    choices[1, 0] = 5

    def product(count):
        given = gpu.tensor(x[:count]), gpu.tensor(choices[:count], "int32")
        return expert_linear(*given, weight, phase="decode").numpy()

    with tables.shared_only():
        got = product(rows)
    want = np.einsum("rkod,rd->rko", stack.decode()[choices], x[:, 0])
    np.testing.assert_allclose(got, want, atol=2**-9 * abs(want).max())
    for count in (1, 2, 13):
        assert product(count).tobytes() == got[:count].tobytes(), count


def test_with_a_mask_a_query_has_the_same_bits_in_any_chunk(gpu):
    """A chunk's start decides which of the kernel's loops takes a block of keys."""
    if tables.table(gpu._info).masked is None:
        pytest.skip("only Hopper has a tile of its own for masks")
    q, k, v = (gpu.tensor(random.standard_normal((1, 2, 384, 128)), "bfloat16") for _ in range(3))
    mask = gpu.tensor(random.standard_normal((384, 384)), "bfloat16")

    def log_sums(first):
        """They are float32, and so show what rounding the result would hide."""
        options = dict(mask=mask[first:], causal=True, return_lse=True)
        return greta.attention(q[:, :, first:], k, v, **options)[1].numpy()

    assert log_sums(208).tobytes() == log_sums(0)[:, :, 208:].tobytes()


@pytest.mark.usefixtures("no_replay")
def test_negative_control_another_matrix_instruction_gives_other_bits(hip, monkeypatch):
    """So test_tiles.py can fail here."""
    x, matrix = random.standard_normal((2, 32, 256))

    def bits(side):
        monkeypatch.setattr(tables, "product", lambda *_: tables.Tile(64, 64, 64, 4, 1))
        monkeypatch.setattr(tables, "product_mfma", lambda *_: side)
        return greta.linear(dev.tensor(x, "float32"), weight).numpy()

    with open_device("rocm") as dev:
        weight = greta.Weight(matrix, dev, "bf16")
        narrow, wide = bits(16), bits(32)
    np.testing.assert_allclose(narrow, wide, atol=1e-4)
    assert narrow.tobytes() != wide.tobytes()


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_pages_beyond_4_gib(gpu, cpu, phase):
    """Offsets of elements overflow 31 bits here, and 32. Each wrap would land on another page."""
    page_elements, tokens = 2 * 16 * 64, 64
    far = [2**32 // page_elements + 1, 2**31 // page_elements + 1, 1, 2**30 // page_elements + 1]
    q, k, v = (random.standard_normal((1, n, tokens, 64)).astype("float32") for n in (4, 2, 2))

    def attend(dev, table):
        with greta.KVCache(dev, layers=1, kv_heads=2, head_dim=64, pages=max(table) + 1) as cache:
            pages, positions = dev.tensor([table], "int32"), dev.tensor([range(tokens)], "int32")
            turned = greta.rope_cache(*map(dev.tensor, (q, k, v)), positions, cache, 0, pages)
            lengths = dev.tensor([tokens], "int32")
            out = greta.paged_attention(turned, cache, 0, pages, lengths, phase=phase).numpy()
            pools = cache.keys + cache.values
            return out, np.float32([pool[page].numpy() for pool in pools for page in table])

    got, near, want = attend(gpu, far), attend(gpu, [0, 1, 2, 3]), attend(cpu, [0, 1, 2, 3])
    for at_far, at_near, reference in zip(got, near, want, strict=True):
        assert at_far.tobytes() == at_near.tobytes()
        np.testing.assert_allclose(at_far, reference, atol=2**-7 * abs(reference).max())
