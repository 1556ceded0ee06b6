"""Each kind of cache, from `rope_cache` through `paged_attention`."""

import gguf
import numpy as np
import pytest

import greta
from greta.intents.cache_codes import dequantise

PHASES = ["prefill", "decode"]
TOKENS, PAGE, HEADS = 48, 16, 4
KINDS = {
    "latent": dict(head_dim=40, values_from=8),
    "latent-q8_0": dict(head_dim=64, values_from=32, format="q8_0"),
    "wide-latent-q8_0": dict(head_dim=576, values_from=64, format="q8_0"),
}


class Sequence:
    """Random tokens in a cache of their own, on pages that are in reverse order."""

    def __init__(self, dev, **kind):
        pages = TOKENS // PAGE
        self.dev = dev
        self.cache = greta.KVCache(dev, layers=1, kv_heads=1, pages=pages, page_size=PAGE, **kind)
        self.table = dev.tensor([range(pages)[::-1]], "int32")
        x = np.random.default_rng(0).standard_normal((1, HEADS + 2, TOKENS, kind["head_dim"]))
        q, k, v = (dev.tensor(each, "float32") for each in np.split(x, [HEADS, HEADS + 1], 1))
        positions, latent = dev.tensor(range(TOKENS), "int32"), "values_from" in kind
        self.q = greta.rope_cache(
            q, k, None if latent else v, positions, self.cache, 0, self.table, rotary_dim=8
        )
        self.k = greta.rope(k, positions, rotary_dim=8).numpy()
        self.v = self.k[..., kind["values_from"] :] if latent else v.numpy()

    def attend(self, start, stop, **options):
        lengths = self.dev.tensor([stop], "int32")
        q = self.q[:, :, start:stop]
        return greta.paged_attention(q, self.cache, 0, self.table, lengths, **options).numpy()

    def exact(self):
        """What a cache that rounded nothing would give."""
        sizes = dict(head_dim=self.k.shape[-1], v_head_dim=self.v.shape[-1])
        intent = greta.Attention(heads=HEADS, kv_heads=1, causal=True, **sizes)
        return intent.reference(q=self.q.numpy().astype(np.float64), k=self.k, v=self.v)


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_query_gets_what_was_stored_and_the_same_bits_in_any_chunk(runtime, kind, phase):
    """The op table has the tight bounds. This one allows for the rounding of the cache too."""
    sequence = Sequence(runtime, **KINDS[kind])
    whole = sequence.attend(0, TOKENS, phase=phase)
    np.testing.assert_allclose(whole, sequence.exact(), atol=2**-5)
    for start, stop in [(33, 34), (5, 40)]:
        part = sequence.attend(start, stop, phase=phase)
        assert part.tobytes() == whole[:, :, start:stop].tobytes()


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(
    ("format", "numerics"), [("bf16", "invariant"), ("bf16", "portable"), ("q8_0", "invariant")]
)
def test_pages_before_the_window_may_hold_anything(runtime, format, numerics, phase):
    """The queries before 41 stand for padding. They look into those pages, and share a tile with
    the real ones, whose first window starts with the last page."""
    sequence = Sequence(runtime, head_dim=96 if format == "q8_0" else 32, format=format)
    options = dict(window=10, phase=phase, numerics=numerics)
    want = sequence.attend(41, TOKENS, **options)
    assert np.isfinite(want).all()
    for anything in (np.nan, -np.inf, 6e4):
        for pool in sequence.cache.pools:
            greta.fill(pool[1:], 127 if pool.dtype == np.int8 else anything)
        assert sequence.attend(3, TOKENS, **options)[:, :, -7:].tobytes() == want.tobytes()


@pytest.mark.parametrize("phase", PHASES)
def test_a_nan_value_reaches_the_queries_whose_window_holds_it_and_no_later_one(runtime, phase):
    sequence = Sequence(runtime, head_dim=32)
    greta.fill(sequence.cache.values[0][0, 0, 3, -1:], np.nan)  # of key 35
    spoilt = np.isnan(sequence.attend(41, TOKENS, window=10, phase=phase)).any(-1)
    assert (spoilt == (np.arange(41, TOKENS) < 45)).all()


def test_a_latent_cache_allocates_only_its_keys(cpu):
    cache = greta.KVCache(cpu, layers=2, kv_heads=1, head_dim=576, values_from=64, pages=3)
    assert cache.pools == cache.keys
    assert cache.values[1].memory is cache.keys[1].memory
    assert cache.values[1].shape == (3, 1, 16, 512)


@pytest.mark.parametrize(
    ("kind", "head_bytes"),
    [
        ({}, 2 * 128),
        (dict(dtype="float32", values_from=8), 256),
        (dict(format="q8_0"), 2 * 68),
        (dict(format="q8_0", values_from=32), 68),
    ],
)
def test_a_tokens_bytes_are_known_before_they_are_allocated(cpu, kind, head_bytes):
    sizes = dict(layers=2, kv_heads=3, head_dim=64)
    assert greta.KVCache.token_bytes(**sizes, **kind) == 6 * head_bytes
    assert greta.KVCache(cpu, pages=5, **sizes, **kind).nbytes == 5 * 16 * 6 * head_bytes


def test_q8_0_holds_no_value_worse_than_llama_cpp_does(runtime):
    sequence = Sequence(runtime, head_dim=96, format="q8_0")
    cache, kind = sequence.cache, gguf.GGMLQuantizationType.Q8_0
    for x, pools in [
        (sequence.k, cache.keys + cache.key_scales),
        (sequence.v, cache.values + cache.value_scales),
    ]:
        ours = dequantise(*(pool.numpy() for pool in pools))[::-1].reshape(x.shape)
        theirs = gguf.dequantize(gguf.quantize(x, kind), kind)
        assert (abs(ours - x) <= abs(theirs - x) + 2**-20 * abs(x)).all()
        assert np.square(ours - x).sum() < np.square(theirs - x).sum()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e7])
def test_what_q8_0_cannot_hold_does_not_become_a_number(runtime, value):
    cache = greta.KVCache(runtime, layers=1, kv_heads=1, head_dim=96, pages=1, format="q8_0")
    x, zero = np.ones((1, 1, 1, 96), np.float32), runtime.tensor([[0]], "int32")
    x[..., 40] = value
    greta.rope_cache(*[runtime.tensor(x)] * 3, zero, cache, 0, zero, rotary_dim=8)
    assert np.isfinite(cache.value_scales[0].numpy()[0, 0, 0]).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("kind", "what"),
    [
        (dict(head_dim=32, format="q8_0"), "a q8_0 cache"),
        (dict(head_dim=512), "heads of more than 256"),
        (dict(head_dim=40, values_from=8), "a v unlike k"),
    ],
)
def test_portable_mode_names_what_it_does_not_cover(cpu, kind, what):
    with pytest.raises(greta.Unsupported, match=what):
        Sequence(cpu, **kind).attend(0, 1, numerics="portable")
