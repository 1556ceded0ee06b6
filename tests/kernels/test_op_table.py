"""Every case of the table, on every back end, against float64 NumPy."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

import greta
from greta import dtypes
from greta.diagnostics import precision
from greta.diagnostics.cases import CASES, ESSENTIAL, Case
from greta.intents.activations import ACTIVATIONS
from greta.intents.formats import FORMATS
from greta.ops.planner import explanation
from greta.runtime import internal
from tests.support import guarded


def cases(prefix=""):
    """On Vulkan, `make test` runs those of `greta check`."""
    for name in CASES:
        if name.startswith(prefix):
            yield pytest.param(name, marks=[pytest.mark.slow_on_vulkan] * (name not in ESSENTIAL))


@pytest.mark.parametrize("name", [*cases()])
def test_op(dev, name):
    case = CASES[name]()
    assert guarded.worst(dev, case, guarded.run(dev, case)) <= 1


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_plans_operands_are_those_that_are_promised(dev, phase):
    for formats in [*((name,) for name in FORMATS), ("q6_k", "q4_k"), ("q4_k", "bf16")]:
        intent = greta.Linear(in_features=256, out_features=8, format=formats, phase=phase)
        found = {name: x.input.dtype for name, x in explanation(intent, dev).operands.items()}
        promised = (precision.of_product(internal.info(dev), formats, x, phase) for x in formats)
        # The MI300X's FP8 has the same precision, and half the range.
        found = {name: dtypes.float8 if x == dtypes.float8_fnuz else x for name, x in found.items()}
        assert found == {name: x.input for name, x in zip(formats, promised, strict=True)}


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_no_activation_passes_for_another(dev, phase):
    for meant, computed in permutations(ACTIVATIONS, 2):
        case = CASES[f"linear-activation-{phase}-{meant}"]()
        wrong = Case(replace(case.intent, activation=computed), **case.operands)
        assert guarded.worst(dev, case, guarded.run(dev, wrong)) > 5, (meant, computed)


@pytest.mark.parametrize("name", [*cases("linear-gguf-decode")])
def test_a_product_that_drops_one_input_is_caught(dev, name):
    case = CASES[name]()
    x = case.operands["x"].copy()
    x[0, np.argsort(abs(x[0]))[x.size // 2]] = 0
    assert (
        guarded.worst(dev, case, guarded.run(dev, Case(case.intent, **case.operands | {"x": x})))
        > 1
    )


def test_the_harness_sees_a_stray_write_and_an_unwritten_output(cpu):
    case = CASES["fill-strided"]()
    out = guarded.Guarded(cpu, case.out, poisoned=True)
    assert guarded.worst(cpu, case, [out.contents(written=True)]) > 1
    greta.fill(out.bytes[guarded.GUARD + 4], 0)
    with pytest.raises(AssertionError, match="outside the output"):
        out.contents(written=True)
