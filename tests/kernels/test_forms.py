"""An op writes the form that the next product reads, and that changes no bit."""

import numpy as np
import pytest

import greta
from greta.ops.planner import explanation
from tests.support import dry


def operands(dev, format):
    random = np.random.default_rng(0)
    x, gains = (dev.tensor(random.standard_normal(shape, np.float32)) for shape in ((5, 72), 72))
    shapes = (100, 72), (100, 72), (72, 100)
    return x, gains, [greta.Weight(random.standard_normal(s) / 8, dev, format) for s in shapes]


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("format", ["bf16", "q8_0"])
@pytest.mark.parametrize("numerics", ["invariant", "portable"])
def test_a_fused_mlp_has_the_bits_of_its_products_apart(dev, format, numerics):
    x, gains, (gate, up, down) = operands(dev, format)
    fused = greta.gated_mlp(x, gate, up, down, norm=gains, numerics=numerics)
    sizes = dict(in_features=72, hidden_features=100, format=format, norm_eps=1e-5)
    widen, _ = greta.GatedMLP(**sizes, numerics=numerics).halves()
    apart = greta.linear(greta.plan(widen, dev)(x, gate, up, gains), down, numerics=numerics)
    assert fused.numpy().tobytes() == apart.numpy().tobytes()


def test_rows_may_come_staged_to_a_product_that_would_round_them_itself(dev):
    """Plain tensors make the first product a composed one, which hands the staged rows on."""
    x, gains, (_, _, down) = operands(dev, "q8_0")
    gate = dev.tensor(np.random.default_rng(1).standard_normal((100, 72), np.float32))
    fused = greta.gated_mlp(x[:1], gate, gate, down, norm=gains, phase="decode")
    whole = greta.gated_mlp(x, gate, gate, down, norm=gains, phase="decode")
    assert fused.numpy().tobytes() == whole.numpy()[:1].tobytes()


def test_on_the_cpu_a_quantised_mlp_takes_no_pass_to_stage_its_rows(cpu):
    x, gains, weights = operands(cpu, "q8_0")
    with cpu.default_stream.capture() as graph:
        greta.gated_mlp(x, *weights, norm=gains)
    names = [command.program.name for command in graph._commands]
    assert names == ["greta_norm", "greta_linear_q8_0", "greta_linear_q8_0"]


@pytest.mark.parametrize(
    ("target", "format", "variants", "input_dtype"),
    [
        (
            "sm_90",
            "bf16",
            ["overlapped_row", "lone_row", "persistent", "specialised", "tiled"],
            "bfloat16",
        ),
        ("sm_90", "q4_0", ["specialised", "streaming", "tiled"], "float32"),
        ("gfx942", "bf16", ["lone_row", "tiled"], "bfloat16"),
        ("gfx942", "f16", ["tiled"], "float32"),
    ],
)
def test_a_plan_lists_its_variants_and_the_form_of_its_input(target, format, variants, input_dtype):
    with dry.device(target)[0] as dev:
        intent = greta.Linear(in_features=4096, out_features=64, format=format, phase="decode")
        found = explanation(intent, dev)
        assert [variant.name for variant in found.variants] == variants
        assert all(f"variant {name}:" in greta.plan(intent, dev).explain() for name in variants)
        assert greta.Weight(np.ones((64, 64)), dev, format).input_dtype == input_dtype
