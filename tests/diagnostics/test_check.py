"""`greta check` passes on a sound device, and fails on each kind of unsound one."""

import re
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import greta
from greta.cli import application
from greta.diagnostics import bounds
from greta.diagnostics.cases import CASES
from greta.llm.model import Model
from greta.ops.planner import Plan
from tests.support.devices import public_name


def check(device, *options):
    result = CliRunner().invoke(application(), ["check", "--device", device, *options])
    return result.exit_code, re.findall(r"^FAILED +([^:]*)", result.stdout, re.M), result.stdout


@pytest.mark.slow_on_vulkan
def test_a_sound_device_passes_and_the_report_says_what_it_is(backend):
    status, failed, report = check(public_name(backend))
    assert (status, failed) == (0, []), report
    assert greta.device(public_name(backend)).name in report
    assert "greta_version: " in report
    assert re.search(r"All \d\d checks passed", report)


def test_all_runs_the_whole_table():
    status, failed, report = check("cpu", "--all")
    assert (status, failed) == (0, []), report
    assert set(CASES) <= set(re.findall(r"^ok +([^:]*)", report, re.M))


def test_a_wrong_kernel_and_an_error_each_fail_their_own_check(monkeypatch):
    call = Plan.__call__

    def faulty(plan, *operands, **named):
        if isinstance(plan.intent, greta.Norm) and plan.intent.kind == "layer":
            plan = replace(plan, intent=replace(plan.intent, eps=1e-3))
        if type(plan.intent).__name__ == "Softmax":
            raise greta.CompileError("no such instruction")
        return call(plan, *operands, **named)

    monkeypatch.setattr(Plan, "__call__", faulty)
    status, failed, report = check("cpu")
    assert (status, failed) == (1, ["norm-layer-float32", "softmax-float32"])
    assert "CompileError: no such instruction" in report


def test_bits_that_depend_on_the_batch_are_caught(monkeypatch):
    logits = Model.logits

    def by_rows(model, x, phase):
        return greta.mul(logits(model, x, phase), 1 + 2**-20 * (len(x) in range(2, 9)))

    monkeypatch.setattr(Model, "logits", by_rows)
    status, failed, _ = check("cpu")
    assert status == 1
    assert "same bits in a batch" in failed
    assert "same bits on another run" not in failed


@pytest.mark.parametrize(
    ("got", "want", "within"),
    [
        (np.float32([1, 2]), [1, 2.00001], True),
        (np.float32([1, 2]), [1, 2.0001], False),
        (np.float32([np.nan, 2]), [1, 2], False),
        (np.float32([np.nan, -np.inf]), [np.nan, -np.inf], True),
        (np.float32([0, 2]), [np.nan, 2], False),
        (np.int32([3]), [4], False),
    ],
)
def test_the_comparison(got, want, within):
    assert (bounds.share(got, np.array(want), 2e-5) < 1) == within


def test_tuning_is_refused_where_there_is_no_choice():
    result = CliRunner().invoke(
        application(), ["bench", "--tune", "--device", "cpu", "--model", "random:1b"]
    )
    assert result.exit_code == 1
    assert "nothing to tune" in result.stderr
