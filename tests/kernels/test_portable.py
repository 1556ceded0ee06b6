"""numerics="portable": every device gives the bits of the NumPy reference."""

import math
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

import greta
from greta.diagnostics.cases.table import QUANTISED
from greta.expressions import function, program
from greta.intents import Attention, Linear, Norm, RoPE, Score, Steer
from greta.intents.activations import ACTIVATIONS
from greta.intents.formats import FORMATS
from greta.intents.portable import arithmetic, host, ops
from greta.intents.sample import SETTINGS
from greta.ops.planner import plan
from tests.support import portable_model
from tests.support.devices import NAMES, open_device, shared_device
from tests.support.portable_bits import COVERED, assert_same_bits, awkward, awkward_matrix
from tests.support.portable_model import DIGESTS, encoded

# A change to these is a change to the arithmetic, and ends the life of every receipt.
PORTABLE = dict(numerics="portable")
PHASES = ["prefill", "decode"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of NaN and overflow


@pytest.fixture(params=[pytest.param(n, marks=[pytest.mark.slow] * ("vulkan" in n)) for n in NAMES])
def dev(request):
    """Lavapipe is slow to compile, so `make test` leaves it the digests alone."""
    return shared_device(request.param)


@pytest.fixture
def random():
    return np.random.default_rng(9)


@pytest.mark.parametrize("recipe", DIGESTS)
def test_the_reference_gives_the_digest(recipe):
    assert portable_model.reference_digest(recipe) == DIGESTS[recipe]


@pytest.mark.parametrize("recipe", ["bf16", "quantised"])
@pytest.mark.parametrize("name", NAMES)
def test_every_device_gives_the_digest(name, recipe):
    """CI repeats this on many Vulkan drivers, so that with experts has a test of its own."""
    assert portable_model.digest(recipe, shared_device(name)) == DIGESTS[recipe]


@pytest.mark.parametrize("threads", [1, 5])
def test_any_number_of_threads_gives_the_digest(threads):
    with open_device("cpu", threads=threads) as dev:
        assert {name: portable_model.digest(name, dev) for name in DIGESTS} == DIGESTS


# The digests cover the commonest formats, and these have each kind of decoder.
_QUICK = {"f16", "q5_1", "q3_k"}


@pytest.mark.parametrize(
    "format", [pytest.param(f, marks=() if f in _QUICK else pytest.mark.slow) for f in COVERED]
)
def test_products(dev, random, format):
    """Chains get unequal numbers of runs, and rows have awkward sizes."""
    depth = 1280 if FORMATS[format].block > 32 else 1120 if format in QUANTISED else 1123
    matrix, x = awkward_matrix(random, format, 35, depth), awkward(random, 7, depth)
    x[1] *= 2.0**-44
    x[2] *= 2.0**70
    x[3, :64], x[3, 64:96], x[4, 5], x[5, -1] = 0, 1 - 2.0**-20, np.inf, np.nan
    x[3, 65:96:3] *= -1  # The integers reach both ends of their range.
    want = ops.linear(Linear(in_features=depth, out_features=35), x, encoded(matrix))
    assert np.isfinite(want).all(axis=1).tolist() == [True] * 4 + [False, False, True]
    weight = greta.Weight(matrix, dev)
    many = [130] * (dev.kind == "cuda") + [37, 7]
    for phase, count in [("prefill", n) for n in many] + [("decode", n) for n in (7, 3, 1)]:
        some = np.arange(count) % len(x)  # On a GPU, each count takes another tile.
        got = greta.linear(dev.tensor(x[some]), weight, phase=phase, **PORTABLE)
        assert_same_bits(got, want[some])

    ids = np.int32([0, 34, 17])
    rows = greta.embedding(dev.tensor(ids), weight, **PORTABLE)
    assert_same_bits(rows, encoded(matrix).decode()[ids, :depth])


def test_a_zero_in_fp8_has_the_same_sign_on_every_device(dev):
    matrix = np.float32([[1, 0.0, -0.0, -1e-9] * 16] * 16)
    rows = greta.embedding(dev.tensor(np.int32([0])), greta.Weight(matrix, dev, "fp8"), **PORTABLE)
    assert rows.numpy()[0, 1:4].view(np.uint32).tolist() == [0, 0, 0]


@pytest.mark.parametrize("format", ["bf16", "q4_0"])
def test_a_product_norms_rows_that_are_longer_than_a_workgroup(dev, random, format):
    depth = 4128
    matrix, (gains, *x) = awkward_matrix(random, format, 5, depth), awkward(random, 4, depth)
    x = np.float32(x) * np.float32([1, 2**-40, 2**80])[:, None]
    intent = Linear(in_features=depth, out_features=5, format=format, norm_eps=0, **PORTABLE)
    want = ops.linear(intent, x, encoded(matrix), None, gains)
    assert np.isnan(want).any(axis=1).tolist() == [False, False, True]
    got = plan(intent, dev)(dev.tensor(x), greta.Weight(matrix, dev), norm=dev.tensor(gains))
    assert_same_bits(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["bf16", "q4_k", "q6_k"])
@pytest.mark.parametrize("card", ["H200", "Radeon"])
@pytest.mark.parametrize("name", [name for name in NAMES if "cpu" not in name])
def test_the_tiles_of_other_cards(monkeypatch, random, name, card, format):
    """A software device takes small tiles, and only a Hopper takes its own."""
    family = import_module(f"greta.kernels.{'slang' if 'vulkan' in name else 'triton'}.portable")
    facts = dict(name=card, target="sm_90" if card == "H200" else "gfx942", software=False)

    def theirs(device, *problem, choose=family._tile):
        tile = choose(replace(device, **facts), *problem)
        return tile._replace(stages=1, registers=0) if name == "rocm" else tile

    monkeypatch.setattr(family, "_tile", theirs)
    gate, up = (awkward_matrix(random, format, 35, 2304) for _ in range(2))
    x, sizes = awkward(random, 130, 2304), dict(in_features=2304, out_features=35)
    intent = Linear(**sizes, format=format, up_format=format, activation="silu", **PORTABLE)
    want = ops.linear(intent, x, encoded(gate), encoded(up))
    with open_device(name) as dev:
        weights = greta.Weight(gate, dev), greta.Weight(up, dev)
        for rows in 1, 3, 7, 37, 130:
            assert_same_bits(plan(intent, dev)(dev.tensor(x[:rows]), *weights), want[:rows])


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_layers_epilogue(dev, random, activation):
    x, (gate, up) = awkward(random, 3, 64), awkward(random, 2, 200, 64, dtype="bfloat16")
    vectors = dict(scale=awkward(random, 200), bias=awkward(random, 200, scale=8))
    vectors["bias"][:5] = 1e30, -1e30, -np.inf, 40, -40
    gains, residual = awkward(random, 64), awkward(random, 3, 200)
    intent = Linear(
        in_features=64,
        out_features=200,
        up_format="bf16",
        activation=activation,
        norm_eps=1e-6,
        phase="decode",
        **PORTABLE,
    )
    got = plan(intent, dev)(
        dev.tensor(x),
        greta.Weight(gate, dev),
        greta.Weight(up, dev),
        **{k: dev.tensor(v) for k, v in dict(vectors, norm=gains, residual=residual).items()},
    )
    want = ops.linear(intent, x, encoded(gate), encoded(up), gains, **vectors, residual=residual)
    assert len(x) <= np.isnan(want).sum() <= 2 * len(x)  # 1e30 may overflow.
    assert_same_bits(got, want)


@pytest.mark.parametrize(("kind", "dim", "eps"), [("rms", 2051, 0), ("layer", 300, 1e-5)])
def test_norms(dev, random, kind, dim, eps):
    x, (weight, bias) = awkward(random, 6, dim), awkward(random, 2, dim)
    x *= np.float32([1, 2**-40, 2**40, 0, 2**80, 1])[:, None]
    x[5, 7] = np.inf
    intent = Norm(dim=dim, kind=kind, eps=eps, **PORTABLE)
    want = ops.norm(intent, x, weight, bias)
    assert np.isnan(want).all(axis=1).tolist() == [False] * 4 + [True] * 2
    assert_same_bits(plan(intent, dev)(*map(dev.tensor, (x, weight, bias))), want)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(dev, random, interleaved):
    x, positions = awkward(random, 1, 3, 5, 48), np.int32([0, 1, 77, 70_000, 2**31 - 1])
    intent = RoPE(head_dim=48, rotary_dim=36, interleaved=interleaved, scale=1.19, **PORTABLE)
    got = plan(intent, dev)(dev.tensor(x), dev.tensor(positions))
    assert_same_bits(got, ops.rope(intent, x, positions))


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(
    ("dtype", "dim", "window"),
    [
        ("float16", 72, 100),
        pytest.param("bfloat16", 256, None, marks=pytest.mark.slow),
        pytest.param("float32", 20, 3, marks=pytest.mark.slow),
    ],
)
def test_attention(dev, random, phase, dtype, dim, window):
    q = awkward(random, 1, 4, 3, dim, scale=3)
    k, v = awkward(random, 2, 1, 2, 194, dim, dtype=dtype)
    q[0, 0, 0] *= 100
    q[0, 1, 1, 0], k[0, 1, -1, 0] = np.nan, -np.inf
    if window:
        k[:, :, : -window - 2] = v[:, :, : -window - 2] = np.nan
    intent = Attention(
        heads=4,
        kv_heads=2,
        head_dim=dim,
        causal=True,
        window=window,
        kv_dtype=dtype,
        phase=phase,
        **PORTABLE,
    )
    want = ops.attention(intent, q[0], k[0], v[0])
    assert np.isnan(want).sum() == 3 * dim
    assert_same_bits(plan(intent, dev)(*map(dev.tensor, (q, k, v))), want[None])


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("sharing", [3, 6])
def test_heads_that_share_their_pages(dev, random, phase, sharing):
    """A GPU takes four such heads together. The second sequence has a page that is out of range."""
    q, (k, v) = awkward(random, 2, 2 * sharing, 2, 128), awkward(random, 2, 2, 80, 128, dtype="f2")
    table, lengths = np.int32([[4, 2, 0, 1, 3], [4, 2, 5, 1, 3]]), np.int32([65, 65])
    intent = Attention(heads=2 * sharing, kv_heads=2, head_dim=128, causal=True)
    want = ops.attention(intent, q[0], k[:, :65], v[:, :65])
    sizes = dict(layers=1, kv_heads=2, head_dim=128, pages=5, page_size=16)
    with greta.KVCache(dev, format="f16", **sizes) as cache:
        for pool, x in (cache.keys[0], k), (cache.values[0], v):
            pages = x.reshape(2, 5, 16, 128).swapaxes(0, 1)[np.argsort(table[0])]
            greta.cast(dev.tensor(pages), "float16", out=pool)
        given = dev.tensor(q), cache, 0, dev.tensor(table), dev.tensor(lengths)
        got = greta.paged_attention(*given, phase=phase, **PORTABLE)
        assert_same_bits(got, np.stack([want, want * np.nan]))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_value_that_a_query_may_not_see_does_not_reach_it(dev, random, phase):
    """load-poisoned-prefix"""
    q, k, v = awkward(random, 3, 1, 2, 9, 16)
    v[0, :, -1, 3] = np.inf
    intent = Attention(heads=2, kv_heads=2, head_dim=16, causal=True, phase=phase, **PORTABLE)
    want = ops.attention(intent, q[0], k[0], v[0])
    assert np.isfinite(want[:, :-1]).all()
    assert_same_bits(plan(intent, dev)(*map(dev.tensor, (q, k, v))), want[None])


@pytest.mark.parametrize("rule", [dict(top_p=0.9), dict(top_k=9000, top_p=0.5)], ids=str)
def test_sampling_among_many_likely_tokens(dev, random, rule):
    """The rows are ever flatter, so a search for the threshold keeps more candidates for longer.
    In the last, many logits are equal."""
    logits = random.standard_normal((4, 20_011), np.float32) * np.float32([[4], [1], [1e-3], [1]])
    logits[-1] = np.round(logits[-1], 2)
    want = [ops.sample(row, position=i, **rule) for i, row in enumerate(logits)]
    positions = dev.tensor(range(4), "int32")
    tokens = greta.sample(dev.tensor(logits), position=positions, **rule, **PORTABLE)
    assert tokens.numpy().tolist() == want


def test_sampling_and_scoring(dev, random):
    settings = [
        dict(temperature=0),
        dict(temperature=1e-40),
        dict(temperature=1e30),
        dict(top_p=0),
        dict(min_p=1),
        dict(temperature=3, top_k=50, top_p=0.9),
        dict(temperature=2, min_p=0.001),
        {},
        {},
        {},
    ]
    settings = [dict(own, seed=i - 4, choice=i % 2, position=i) for i, own in enumerate(settings)]
    logits = awkward(random, len(settings), 1500, scale=3)
    logits[:, ::7], logits[:, 3], logits[0] = -np.inf, -3e38, -abs(logits[0])
    logits[-1, 9], logits[-2, 9] = np.nan, np.inf
    want = np.array([ops.sample(row, **own) for row, own in zip(logits, settings, strict=True)])
    assert (want >= 0).tolist() == [True] * 8 + [False] * 2
    scores = np.stack([ops.log_probabilities(row) for row in logits[:-2]])
    chosen = np.append(scores[range(8), want[:-2]], [np.nan] * 2)

    columns = {
        name: dev.tensor([own.get(name, setting.default) for own in settings], setting.dtype)
        for name, setting in SETTINGS.items()
    }
    given, logprobs = dev.tensor(logits), dev.empty(len(want))
    tokens = greta.sample(given, **columns, logprobs=logprobs, **PORTABLE)
    assert tokens.numpy().tolist() == want.tolist()
    assert_same_bits(logprobs, chosen)

    counts = dev.tensor([3] * len(want), "int32")
    scored = dev.tensor(np.maximum(want, 1), "int32")
    score = plan(Score(vocabulary=1500, alternatives=3, **PORTABLE), dev)
    got, best = (x.numpy() for x in score(given, scored, counts))
    order = np.argsort(-np.where(abs(logits) < 2.0**-50, 0, logits)[:-2], kind="stable")[:, :3]
    assert best[:-2].tolist() == order.tolist()
    assert_same_bits(got[:, 0], chosen)
    assert_same_bits(got[:-2, 1:], np.take_along_axis(scores, order, 1))


def test_steering(dev, random):
    logits, bias = random.standard_normal((2, 1, 64), np.float32)
    everyone, factors = np.full((1, 2), -1, np.int32), np.float32([[1 / 1.3, 1.3]])
    tables = (logits, np.int32([0]), everyone, factors, bias, everyone)
    got = plan(Steer(vocabulary=64, **PORTABLE), dev)(*map(dev.tensor, tables))
    assert_same_bits(got, logits * np.where(logits > 0, *factors[0]) + bias)


def test_the_functions_are_accurate():
    def worst(got, want):
        assert got.dtype == np.float32
        return (abs(got - want) / abs(want)).max()

    x = np.linspace(-50, 0, 100_001, dtype=np.float32)
    assert worst(arithmetic.exp2(x), 2.0 ** x.astype(float)) < 3e-7
    assert arithmetic.exp2(np.float32([0, -50.01, -np.inf])).tolist() == [1, 0, 0]
    x = np.geomspace(2.0**-50, 2.0**120, 100_001).astype(np.float32)
    assert worst(arithmetic.reciprocal(x), 1 / x.astype(float)) < 2e-7
    assert worst(arithmetic.inverse_root(x), x.astype(float) ** -0.5) < 2e-7
    assert worst(arithmetic.log(x[x > 1]), np.log(x[x > 1].astype(float))) < 4e-7
    x = np.linspace(-30, 30, 20_000, dtype=np.float32)
    for name, f in ((name, function(body)) for name, body in ACTIVATIONS.items()):
        exact = program.reference(f, x)
        error = program.portable(f, arithmetic.PRIMITIVES, x) - exact
        assert (abs(error) < 4e-7 * np.maximum(abs(x), abs(exact))).all(), name
    assert host.log(10) == pytest.approx(math.log(10), rel=1e-15)
    assert host.falling(1e4, 3, 4) == (1, 0.1, 0.01)


def test_the_reference_draws_as_the_intent_defines(random):
    logits = random.standard_normal((200, 300), np.float32) * 2
    settings = dict(temperature=1.5, top_k=100, top_p=0.9, min_p=0.02, seed=3)
    want = greta.intents.Sample(vocabulary=300).reference(
        logits.astype(float), position=np.arange(200), **settings
    )
    assert [ops.sample(x, position=i, **settings) for i, x in enumerate(logits)] == want.tolist()


def test_what_is_not_covered_is_refused_by_name(dev):
    x = dev.tensor(np.ones((32, 32), np.float32))
    halves, whole = (greta.Weight(x, dev, format) for format in ("f16", "f32"))
    fp4 = greta.Weight(greta.Blocks("mxfp4", bytes(17), (1, 32)), dev)
    for named, call in {
        "GEMM.*does not cover": lambda: greta.gemm(x, x, **PORTABLE),
        "Softmax.*does not cover": lambda: greta.softmax(x, **PORTABLE),
        "Linear.*portable.*plain Tensor": lambda: greta.linear(x, x, **PORTABLE),
        "portable.*e8m0 scales of mxfp4": lambda: greta.linear(x, fp4, **PORTABLE),
        "portable.*not all of one format": lambda: greta.gated_mlp(
            x, halves, whole, whole, **PORTABLE
        ),
    }.items():
        with pytest.raises(greta.Unsupported, match=named):
            call()


def test_a_value_that_is_not_finite_gives_an_error(dev):
    model = portable_model.checkpoint("bf16")
    model.tensors["blk.0.ffn_gate.weight"].values[3, 5] = -np.inf
    with (
        greta.LLM(model, dev, max_batch=1, **PORTABLE) as llm,
        pytest.raises(greta.ModelError, match="not finite"),
    ):
        llm.generate([portable_model.PROMPT], max_tokens=1)
