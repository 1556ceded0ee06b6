"""The `invariant` contract: the same bits, whatever else is going on."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import greta
from greta.diagnostics.cases.table import random_blocks
from greta.llm.model import Model
from tests.support import gguf_files
from tests.support.devices import open_device, public_name
from tests.support.models import random_ids, save_random
from tests.support.paths import ROOT

PROMPT = random_ids(83)
SAMPLED = dict(max_tokens=12, temperature=1.3, top_p=0.9, seed=7, logprobs=True, ignore_eos=True)
PHASES = ["prefill", "decode"]


@pytest.fixture(scope="module")
def in_float32(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("float32"), "float32")
    return folder


@pytest.fixture
def touchy(dev, tiny, in_float32):
    """On the CPU, rounding attention's result to bfloat16 can hide another order of its sums."""
    return in_float32 if dev.kind == "cpu" else tiny


def load(tiny, dev, **options):
    """With NaN in every slot of the cache, so that reading an unused one shows."""
    llm = greta.LLM(tiny, dev, **options)
    for pool in llm._engine.cache.pools:
        greta.fill(pool, np.nan)
    dev.synchronize()
    return llm


def answer(llm):
    return llm.generate([PROMPT], **SAMPLED)[0]


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.mark.parametrize(
    "options",
    [{}, dict(prefill_chunk=1), dict(prefill_chunk=7), dict(prefill_chunk=64), dict(context=95)],
    ids=str,
)
def test_any_chunk_and_context(dev, touchy, options):
    base, other = load(touchy, dev), load(touchy, dev, **options)
    assert answer(other) == answer(base)
    assert same_bits(other.logits(PROMPT), base.logits(PROMPT))


def test_later_tokens_do_not_change_earlier_logits(dev, tiny):
    llm = load(tiny, dev)
    assert same_bits(llm.logits(PROMPT)[:41], llm.logits(PROMPT[:41]))


@pytest.mark.parametrize("others", [1, 9])
def test_alone_or_in_a_batch(dev, tiny, others):
    crowd = [random_ids(3 + 11 * i, seed=i + 1) for i in range(others)]
    crowd.insert(others // 2, PROMPT)
    assert load(tiny, dev).generate(crowd, **SAMPLED)[others // 2] == answer(load(tiny, dev))


def test_graph_or_eager(dev, tiny):
    eager = load(tiny, dev)
    eager._engine.runner.eager = True
    launches = greta.telemetry.counters().get("runtime.graph_launches")
    got = answer(eager)
    assert greta.telemetry.counters().get("runtime.graph_launches") == launches
    assert got == answer(load(tiny, dev))


def test_warm_or_cold_prefix_cache(dev, tiny):
    llm = load(tiny, dev)
    cold = answer(llm)
    longer = PROMPT + cold.token_ids + random_ids(9)
    reused = greta.telemetry.counters()["llm.prefix_tokens_reused"]
    assert answer(llm) == cold
    warm = llm.generate([longer], **SAMPLED)
    assert greta.telemetry.counters()["llm.prefix_tokens_reused"] == reused + 2 * 80
    assert warm == load(tiny, dev).generate([longer], **SAMPLED)


@pytest.fixture(
    scope="module",
    params=[
        "Q4_K_M",
        "experts-Q4_0",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("experts", "gemma3-Q8_0")),
    ],
)
def other(request, tmp_path_factory):
    """A GGUF file with quantised weights, experts, or windows."""
    folder, kind = tmp_path_factory.mktemp("other"), request.param
    options = dict(hidden_size=256, intermediate_size=256, initializer_range=0.05)
    if "experts" in kind:
        options = dict(family="qwen3_moe", moe_intermediate_size=64, num_experts=6)
        options |= dict(num_experts_per_tok=3)
    elif "gemma3" in kind:
        options = dict(family="gemma3_text", intermediate_size=64, sliding_window=24)
    save_random(folder, **options)
    format = kind.partition("-")[2] or "F16"
    path = gguf_files.write(folder / "a.gguf", *gguf_files.convert(folder), lambda name: format)
    return gguf_files.quantize(path, kind) if kind == "Q4_K_M" else path


@pytest.mark.slow_on_vulkan
def test_quantised_weights_and_experts_keep_the_contract(dev, other):
    base = load(other, dev)
    want, logits = answer(base), base.logits(PROMPT)
    reused = greta.telemetry.counters()["llm.prefix_tokens_reused"]
    assert answer(base) == want
    assert greta.telemetry.counters()["llm.prefix_tokens_reused"] > reused

    chunked = load(other, dev, prefill_chunk=7, context=95)
    assert answer(chunked) == want
    assert same_bits(chunked.logits(PROMPT[:41]), logits[:41])

    crowd = [random_ids(3 + 11 * i, seed=i + 1) for i in range(4)]
    assert load(other, dev).generate([*crowd[:2], PROMPT, *crowd[2:]], **SAMPLED)[2] == want

    eager = load(other, dev)
    eager._engine.runner.eager = True
    assert answer(eager) == want


def test_any_thread_count(tiny):
    first, second = (answer(load(tiny, open_device("cpu", threads=n))) for n in (1, 5))
    assert first == second


def test_callers_on_several_threads(runtime, tiny):
    llm = load(tiny, runtime)
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(answer, [llm] * 8))
    assert answers == [answer(load(tiny, runtime))] * 8


def test_negative_control_a_phase_chosen_by_row_count_is_caught(dev, touchy, monkeypatch):
    """The usual shortcut: decoding kernels for short chunks. The check above must notice it."""
    forward = Model.forward

    def by_rows(self, inputs, cache, phase, *rest):
        return forward(self, inputs, cache, "decode" if inputs.ids.size < 8 else phase, *rest)

    monkeypatch.setattr(Model, "forward", by_rows)
    with pytest.raises(AssertionError):
        test_any_chunk_and_context(dev, touchy, dict(prefill_chunk=7))


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("format", ["f32", "bf16", "q8_0", "tensor"])
def test_a_products_row_is_the_same_among_any_number(dev, phase, format):
    random = np.random.default_rng(0)
    x = dev.tensor(random.standard_normal((131, 328)), "float32")
    matrix = random.standard_normal((70, 328))
    w = dev.tensor(matrix, "float32") if format == "tensor" else greta.Weight(matrix, dev, format)
    whole = greta.linear(x, w, activation="silu", phase=phase).numpy()
    for rows in (slice(100, 101), slice(95, 102), slice(0, 131)):
        assert same_bits(
            greta.linear(x[rows], w, activation="silu", phase=phase).numpy(), whole[rows]
        )


@pytest.mark.parametrize(
    ("phase", "format"), [("prefill", "iq2_xs"), ("prefill", "int4_128"), ("decode", "nvfp4")]
)
def test_a_row_is_the_same_among_any_number_in_the_newer_formats(dev, phase, format):
    """Each takes the phase that its gated case leaves out. test_formats.py has fp8 and the rest."""
    random = np.random.default_rng(0)
    w = greta.Weight(random_blocks(random, format, 35, 768), dev)
    x = dev.tensor(random.standard_normal((99 if phase == "prefill" else 9, 768)), "float32")
    whole = greta.linear(x, w, phase=phase).numpy()
    for rows in (slice(-1, None), slice(1, 8)):
        assert same_bits(greta.linear(x[rows], w, phase=phase).numpy(), whole[rows])


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("window", [None, 45])
def test_a_querys_attention_is_the_same_among_any_number(dev, phase, window):
    random = np.random.default_rng(0)
    q, k, v = (dev.tensor(random.standard_normal((1, h, 140, 32)), "float32") for h in (2, 1, 1))
    options = dict(causal=True, window=window, phase=phase)
    whole = greta.attention(q, k, v, **options).numpy()
    for start, stop in [(0, 1), (70, 71), (61, 130)]:
        part = greta.attention(q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], **options)
        assert same_bits(part.numpy(), whole[:, :, start:stop])


def test_the_example_replays_one_graph_and_matches_the_llm(backend, tiny, capsys):
    example = runpy.run_path(ROOT / "examples/decode_graph.py")
    example["main"](str(tiny), public_name(backend))
    assert capsys.readouterr().out.startswith("32 replays match")
