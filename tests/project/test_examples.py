"""The programs of examples/. decode_graph.py and own_kernel.py run beside their subjects' tests."""

import json
import runpy

import numpy as np
import pytest
import torch
import transformers

import greta
from tests.support import models
from tests.support.devices import public_name
from tests.support.paths import EXAMPLES


@pytest.fixture
def printed(capsys):
    def run(name, *arguments):
        runpy.run_path(str(EXAMPLES / name))["main"](*map(str, arguments))
        return capsys.readouterr().out.splitlines()

    return run


def test_two_streams(printed, backend):
    assert (
        printed("two_streams.py", public_name(backend))[0] == f"first 121, last {243 * 4095 + 121}"
    )


def test_profile_mlp(printed, backend, tmp_path):
    assert "linear" in "".join(printed("profile_mlp.py", public_name(backend), tmp_path / "t.json"))
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("graph") == 3


def test_torch_model(printed, tiny_copy):
    models.edit_json(tiny_copy / "tokenizer_config.json", eos_token="</s>")
    assert printed("torch_model.py", tiny_copy)[-1] == "the same alone: True"


@pytest.mark.slow_on_vulkan
def test_bert_matches_transformers_with_padding(printed, backend):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["Hello.", "A much longer sentence, beside which the other one is mostly padding."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    hidden = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state.detach()
    want = torch.nn.functional.normalize((hidden * batch.attention_mask[..., None]).sum(1))

    embed, dev = (
        runpy.run_path(str(EXAMPLES / "bert.py"))["embed"],
        greta.device(public_name(backend)),
    )
    got = embed(texts, dev, name).numpy()
    np.testing.assert_allclose(got, want, atol=2e-6)
    np.testing.assert_array_equal(embed(texts[:1], dev, name), got[:1])
    assert "Air scatters" in printed("bert.py", public_name(backend))[0]


def test_jax_block(printed):
    assert printed("jax_block.py")[-1] == "the same alone: True"
