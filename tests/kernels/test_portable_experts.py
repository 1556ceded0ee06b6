"""numerics="portable": every device gives the reference's bits for each step of a mixture."""

import numpy as np
import pytest

import greta
from greta.diagnostics.cases.table import QUANTISED
from greta.expressions import function
from greta.intents import ExpertLinear, MixtureOfExperts, Route
from greta.intents.formats import FORMATS
from greta.intents.portable import experts
from greta.ops.experts import expert_linear, mix, route
from tests.support import portable_model
from tests.support.devices import EMULATED, NAMES, open_device, shared_device
from tests.support.portable_bits import COVERED, assert_same_bits, awkward, awkward_matrix
from tests.support.portable_model import DIGESTS, encoded

PORTABLE = dict(numerics="portable")
PHASES = ["prefill", "decode"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of NaN and overflow


@pytest.fixture(params=[pytest.param(n, marks=[pytest.mark.slow] * ("vulkan" in n)) for n in NAMES])
def dev(request):
    """Lavapipe is slow to compile, so `make test` leaves it the digest alone."""
    return shared_device(request.param)


@pytest.fixture
def random():
    return np.random.default_rng(9)


@pytest.mark.parametrize("name", NAMES)
def test_every_device_gives_the_digest(name):
    assert portable_model.digest("experts", shared_device(name)) == DIGESTS["experts"]


@pytest.mark.parametrize("name", ["cpu"] if EMULATED else NAMES)
def test_experts_on_the_cpu_give_the_digest(name):
    """The emulator is too slow to run the model twice."""
    with open_device("cpu") as host:
        got = portable_model.digest("experts", shared_device(name), experts_device=host)
    assert got == DIGESTS["experts"]


ROUTES = {
    "softmax": Route(experts=5, top_k=3, **PORTABLE),
    "all-rivals": Route(experts=600, top_k=8, renormalize=False, **PORTABLE),
    "groups": Route(experts=72, top_k=11, scoring="sigmoid", groups=6, top_groups=2, **PORTABLE),
    "sigmoid": Route(experts=33, top_k=2, scoring="sigmoid", renormalize=False, **PORTABLE),
}


@pytest.mark.parametrize("name", ROUTES)
def test_routing(dev, random, name):
    intent = ROUTES[name]
    logits = awkward(random, 16, intent.experts, scale=3)
    logits[0] = np.resize([-0.0, 0, 1e-40, -1e-40, 2.0**-51], intent.experts)
    logits[1], logits[2], logits[3] = np.round(logits[1]), logits[2] * 30, logits[3] / 8 - 34
    logits[4], logits[5, :3], logits[6] = -100, [-3e38, 3e38, -3e38], logits[6] * 2.0**-47
    # The third weight is kept, and its share is tiny.
    logits[8], logits[8, :3] = -99, [0, 0, -34.5]
    logits[-3:, -1] = np.nan, np.inf, -np.inf
    vectors = []
    if intent.scoring == "sigmoid":
        vectors = list(awkward(random, 2, intent.experts, scale=0.1))
        vectors[0][::2] = 0  # which leaves ties
    choices, shares = experts.route(intent, logits, *vectors)
    assert np.isfinite(shares[:-3]).all()
    assert np.isnan(shares[-3:]).all()
    if not vectors:
        assert choices[0].tolist() == list(range(intent.top_k))

    def check(*vectors):
        got = route(intent, *map(dev.tensor, (logits, *vectors)))
        choices, shares = experts.route(intent, logits, *vectors)
        assert got[0].numpy().tolist() == choices.tolist()
        assert_same_bits(got[1], shares)
        return shares

    check(*vectors)
    if vectors:
        bias, scales = vectors
        spoiler = np.where(np.arange(intent.experts) == choices[7, 0], -np.inf, 0).astype("f4")
        assert np.isnan(check(bias + spoiler, scales)).all()
        assert np.isnan(check(bias, scales + spoiler)[7]).sum() == 1


def test_a_tiny_bias_or_key_breaks_no_tie(dev):
    logits, bias = np.float32([[[4, 4, 4, 0, -8]], [[0, 1, -5, 0, 0]]]) * np.float32(2**-51)
    assert experts.route(ROUTES["softmax"], logits, bias[0])[0].tolist() == [[0, 1, 2]]
    choices, _ = route(ROUTES["softmax"], dev.tensor(logits), dev.tensor(bias[0]))
    assert choices.numpy().tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("name", ROUTES)
def test_the_reference_routes_as_the_intent_defines(random, name):
    intent = ROUTES[name]
    logits = random.standard_normal((50, intent.experts), np.float32) * 3
    vectors = random.standard_normal((2, intent.experts), np.float32) / 8
    choices, shares = experts.route(intent, logits, *vectors)
    want = intent.reference(logits.astype(float), *vectors)
    assert choices.tolist() == want[0].tolist()
    np.testing.assert_allclose(shares, want[1], rtol=2e-6)


def _stack(random, dev, format, count, rows, depth):
    matrices = [awkward_matrix(random, format, rows, depth) for _ in range(count)]
    return greta.Weight(matrices, dev, experts=True), list(map(encoded, matrices))


def check_products(dev, random, format):
    """One expert has several tiles of rows, one a single row, and one none."""
    depth = 1280 if FORMATS[format].block > 32 else 1120 if format in QUANTISED else 1123
    weight, matrices = _stack(random, dev, format, 4, 35 if dev.kind == "cpu" else 11, depth)
    choices, x = np.int32([[3, 0], [1, 3], [0, 3], [3, 0], [0, 3]]), awkward(random, 5, 2, depth)
    x[1] *= 2.0**-44
    x[2, 0] *= 2.0**70
    x[2, 1, :64], x[3, 0, 5], x[4, 1, -1] = 0, np.inf, np.nan
    intent = ExpertLinear(in_features=depth, out_features=weight.shape[1], experts=4, top_k=2)
    want = experts.expert_linear(intent, x, choices, matrices)
    assert np.flatnonzero(~np.isfinite(want).all(axis=2)).tolist() == [6, 9]
    for phase, count in ("prefill", 42), ("prefill", 5), ("decode", 5), ("decode", 1):
        some = np.arange(count) % len(x)
        given = dev.tensor(x[some]), dev.tensor(choices[some])
        assert_same_bits(expert_linear(*given, weight, phase=phase, **PORTABLE), want[some])


@pytest.mark.parametrize(
    "format", [pytest.param(f, marks=[pytest.mark.slow] * (f != "q5_1")) for f in COVERED]
)
def test_products(dev, random, format):
    """On GPUs the decoders are those of `linear`, and the digest has experts of floats."""
    check_products(dev, random, format)


@pytest.mark.parametrize("format", COVERED)
def test_products_in_every_format(cpu, random, format):
    check_products(cpu, random, format)


def test_mixing(dev, random):
    x, shares, residual = awkward(random, 6, 4, 300), awkward(random, 6, 4), awkward(random, 6, 300)
    x[0], residual[0] = -0.0, -0.0
    x[1] *= 2.0**-48
    residual[1] *= 2.0**-48
    x[2, :2], shares[2, :2] = [[3e38], [-3e38]], 1
    x[3, 1, 7], x[3, 2, 8], residual[3, 9], shares[3, 1] = np.inf, np.nan, -np.inf, 0
    shares[4, 3], shares[5, 0], x[5, 0] = np.inf, 2.0**-55, 2.0**70
    want = experts.mix(x, shares, residual)
    assert np.isnan(want).sum(axis=1).tolist() == [0, 0, 0, 3, 300, 0]
    x, shares, residual = map(dev.tensor, (x, shares, residual))
    assert_same_bits(mix(x, shares, residual, **PORTABLE), want)
    # That is how the sum meets the residual when the experts are on another device.
    apart = mix(x, shares, **PORTABLE)
    assert_same_bits(mix(apart[:, None], None, residual, out=residual, **PORTABLE), want)


@pytest.mark.parametrize("phase", PHASES)
def test_a_whole_mixture(dev, random, phase):
    """Two experts tie in every row. On the CPU, each has more rows than a task takes at once."""
    rows = 300 if dev.kind == "cpu" else 5
    x, residual = awkward(random, 2, rows, 64, dtype="bfloat16")
    gains, router = awkward(random, 64), awkward(random, 6, 64, scale=0.1)
    router[4], x[1], x[2, 9] = router[1], 0, np.inf
    shapes = ("q4_0", 6, 96, 64), ("q4_0", 6, 96, 64), ("bf16", 6, 64, 96)
    weights, matrices = zip(*(_stack(random, dev, *shape) for shape in shapes), strict=True)
    sizes = dict(in_features=64, hidden_features=96, experts=6, top_k=3)
    intent = MixtureOfExperts(**sizes, renormalize=False, norm_eps=1e-5)
    want = experts.mixture(intent, x, encoded(router), *matrices, gains, residual)
    assert np.flatnonzero(np.isnan(want).any(axis=1)).tolist() == [2]
    for some in slice(None), slice(3, 4):
        got = greta.mixture_of_experts(
            dev.tensor(x[some]),
            greta.Weight(router, dev),
            *weights,
            top_k=3,
            renormalize=False,
            norm=dev.tensor(gains),
            residual=dev.tensor(residual[some]),
            phase=phase,
            out=dev.empty(x[some].shape),
            **PORTABLE,
        )
        assert_same_bits(got, want[some])


@pytest.mark.parametrize("name", ["gate_inp", "gate_inp_shexp", "down_exps", "up_shexp"])
def test_a_value_that_is_not_finite_gives_an_error(cpu, name):
    model = portable_model.checkpoint("experts")
    model.tensors[f"blk.0.ffn_{name}.weight"].values[..., -1, 5] = -np.inf
    with (
        greta.LLM(model, cpu, max_batch=1, **PORTABLE) as llm,
        pytest.raises(greta.ModelError, match="not finite"),
    ):
        llm.generate([portable_model.PROMPT], max_tokens=1)


def test_what_is_not_covered_is_refused_by_name(cpu):
    x, ones = cpu.tensor(np.ones((1, 32), np.float32)), np.ones((2, 32, 32), np.float32)
    router, choices = greta.Weight(ones[0, :2], cpu), cpu.tensor([[0]], "int32")
    halves, whole = (greta.Weight(ones, cpu, format) for format in ("f16", "f32"))
    fp4 = greta.Weight(greta.Blocks("mxfp4", bytes(17 * 64), ones.shape), cpu)
    for named, stacks in {
        "portable.*e8m0 scales of mxfp4": (whole, whole, fp4),
        "portable.*not all of one format": (halves, whole, whole),
    }.items():
        with pytest.raises(greta.Unsupported, match=named):
            greta.mixture_of_experts(x, router, *stacks, top_k=1, **PORTABLE)
    doubled = function(lambda y, up: y + y)
    with pytest.raises(greta.Unsupported, match="does not cover experts with biases"):
        expert_linear(x[:, None], choices, whole, combine=doubled, phase="decode", **PORTABLE)
