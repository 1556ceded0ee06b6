"""Quantised products through packed integer dot products, more sharply than the op table can."""

import numpy as np
import pytest

import greta
from greta.diagnostics.cases.table import CLASSIC, random_blocks
from greta.drivers.vulkan import VulkanDriver
from greta.ops.planner import explanation
from tests.support.devices import NAMES, shared_device, vulkan_adapter
from tests.support.quantised import dequantise, on_steps

PHASES = ["prefill", "decode"]


@pytest.fixture
def plain():
    if "vulkan-plain" not in NAMES:
        pytest.skip("GRETA_TEST_DEVICES leaves vulkan-plain out")
    return shared_device("vulkan-plain")


def product(dev, x, blocks, phase):
    return greta.linear(dev.tensor(x, "float32"), greta.Weight(blocks, dev), phase=phase).numpy()


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(
    "format",
    [
        pytest.param(format, marks=[pytest.mark.slow] * (format not in ("q4_k", "q6_k")))
        for format in (*CLASSIC, "iq2_xs", "nvfp4", "int4_128")
    ],
)
def test_the_only_error_is_half_a_step_of_each_input(plain, format, phase):
    """The shape has several tiles each way, and more groups than a team has threads."""
    random = np.random.default_rng(0)
    blocks = random_blocks(random, format, 70, 1280)
    # GGUF has no format with zero points, so its package cannot decode one.
    weights = (blocks.decode() if format == "int4_128" else dequantise(blocks)).astype(np.float64)
    x = random.standard_normal((67 if phase == "prefill" else 4, 40, 32), np.float32)
    x *= np.float32(2) ** random.integers(-3, 3, (len(x), 40, 1))
    x[::2] = on_steps(x[::2])
    x[:4] *= np.float32([2.0**-80, 1e-20, 2.0**90, 1e20])[:, None, None]

    one_byte = phase == "prefill" and format[:2] not in ("q5", "q6", "q8")
    steps = np.abs(x).max(axis=2) / (127 if one_byte else 127 * 257)
    steps[::2] = 0
    x = x.reshape(len(x), -1)
    want = x @ weights.T
    slack = 1e-5 * np.abs(want).max(axis=1, keepdims=True)
    error = np.abs(product(plain, x, blocks, phase) - want)
    np.testing.assert_array_less(error, steps.repeat(32, axis=1) / 2 @ np.abs(weights).T + slack)


@pytest.mark.parametrize("phase", PHASES)
def test_zeros_give_zeros_and_what_is_not_finite_spoils_its_own_row_alone(plain, phase):
    x = np.ones((4, 256))
    x[0], x[1, 77], x[2, 255] = 0, np.nan, -np.inf
    y = product(plain, x, random_blocks(np.random.default_rng(0), "q4_k", 8, 256), phase)
    assert not y[0].any()
    assert np.isfinite(y).sum(axis=1).tolist() == [8, 0, 0, 8]


@pytest.mark.parametrize(
    ("changes", "format", "phase", "operands"),
    [
        ({}, "q4_k", "prefill", "int8"),
        ({}, ("q6_k", "q4_k"), "prefill", "int16+int8"),
        ({}, "q5_k", "prefill", "int16"),
        ({}, "q4_k", "decode", "int16"),
        ({}, ("q4_k", "bf16"), "prefill", "float32+float32"),
        ({"integer_dots": False}, "q4_k", "decode", "float32"),
    ],
)
def test_the_plan_names_its_operands(plain, changes, format, phase, operands):
    adapter = vulkan_adapter(**dict(matrix_size=None, integer_dots=True) | changes)
    intent = greta.Linear(in_features=256, out_features=8, format=format, phase=phase)
    found = explanation(intent, greta.Device(VulkanDriver(adapter))).operands
    assert "+".join(each.input.dtype.name for each in found.values()) == operands
