"""How much memory a model takes, and what happens when there is not enough."""

import json
import math
import os
import re
import struct
import subprocess
import sys

import numpy as np
import pytest

import greta
from greta.diagnostics.random_model import random_checkpoint
from greta.intents.formats import FORMATS
from greta.llm import budget
from greta.llm.loading import load
from greta.llm.parameters import Parameters
from greta.llm.placement import Placement
from tests.support.devices import NAMES, open_device
from tests.support.models import edit_json, random_ids
from tests.support.paths import ROOT

MB, GIB = 10**6, 2**30


def fit(free, shared, context=None, sequences=1, name="random:8b:q4_k_m"):
    """For weights of 5 GB, whose cache takes 128 KiB a token."""
    config = random_checkpoint(name).config
    needs = budget.Needs(config, 5000 * MB, FORMATS["f16"], 512, sequences)
    room = budget.Room(free, free, shared, 4 * GIB)
    context = budget.fit(needs, room, context, name, {})
    return context, 16 * budget.capacity(needs, room, context, 10**9).pages


def test_the_context_is_what_fits_and_on_shared_memory_4096():
    assert fit(80 * GIB, shared=False) == (131072, 131072)
    assert fit(80 * GIB, shared=True, sequences=4) == (4096, 4 * 4096)
    assert fit(80 * GIB, shared=True, context=50_000) == (50_000, 50_000)
    for shared, free in ((False, 8000 * MB), (True, 5500 * MB)):
        context, tokens = fit(free, shared, sequences=2)
        assert context <= tokens < context + 128
        assert 0 < free - 5000 * MB - tokens * 128 * 1024 < 300 * MB


def test_shared_memory_keeps_2_gib_free_unless_a_context_is_asked_for(tiny, monkeypatch):
    with open_device("cpu", memory_bytes=16 * GIB) as dev:
        monkeypatch.setattr(budget.cpu, "usable_memory", lambda: 16 * GIB)
        monkeypatch.setattr(dev, "_shared_bytes_left", lambda: 5 * GIB)
        assert budget.room(dev)[:2] == (5 * GIB, 3 * GIB)
        monkeypatch.setattr(dev, "_shared_bytes_left", lambda: 2 * GIB)
        with pytest.raises(greta.OutOfMemory, match="left to others by default; --context 512 or"):
            greta.LLM(tiny, dev)
        assert greta.LLM(tiny, dev, context=512).context == 512


def test_a_refusal_names_a_context_that_does_fit(backend, tiny_copy):
    edit_json(tiny_copy / "config.json", max_position_embeddings=10**6)
    with open_device(backend, memory_bytes=256 * MB) as dev:
        with pytest.raises(greta.OutOfMemory) as caught:
            greta.LLM(tiny_copy, dev, context=10**6)
        assert dev.memory_stats().peak == 0
        found = re.search(r"needs (\S+) bytes.* (\S+) are free; --context (\d+)", str(caught.value))
        needed, free, context = (int(text.replace(",", "")) for text in found.groups())
        assert needed > 512 * 10**6
        assert 200 * MB < free <= 256 * MB
        llm = greta.LLM(tiny_copy, dev, context=context)
        assert llm.generate([random_ids(20)], max_tokens=2)[0].token_ids


@pytest.mark.parametrize(
    ("gigabytes", "name", "cure"),
    [
        (1.9, "random:1b", "--quantize q8_0, or --quantize q4_0, or --quantize fp8 would fit"),
        (1.2, "random:1b", "; --quantize q4_0 would fit"),
        (1.2, "random:8b:q4_k_m", r"quantisation with up to [\d,]+ bytes of weights would fit"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_loading(gigabytes, name, cure):
    with open_device("cpu", memory_bytes=int(gigabytes * 1e9)) as dev:
        with pytest.raises(greta.OutOfMemory, match=cure):
            greta.LLM(random_checkpoint(name), dev)
        assert dev.memory_stats().peak == 0


def test_progress_rises_to_every_weight(tiny, cpu):
    events = []
    stop = greta.telemetry.subscribe(lambda name, fields: events.append((name, fields)))
    load(tiny, Placement.open(cpu))
    stop()
    last = [fields for name, fields in events if name == "model.loading"][-1]
    assert last["done"] == last["total"] == 96 * (2 * 300 + 2 * (256 + 128 + 3 * 200))


def hollow_model(folder, vocabulary, layers):
    """A Llama of zeros, in a sparse file. Returns its bytes, and those of its largest tensor."""
    sizes = dict(hidden_size=1024, intermediate_size=1024, num_attention_heads=8)
    sizes |= dict(vocab_size=vocabulary, num_hidden_layers=layers, tie_word_embeddings=True)
    (folder / "config.json").write_text(json.dumps(dict(model_type="llama", **sizes)))
    shapes = {"embed_tokens": [vocabulary, 1024], "norm": [1024]}
    for at in (f"layers.{i}" for i in range(layers)):
        shapes |= {f"{at}.{name}_layernorm": [1024] for name in ("input", "post_attention")}
        shapes |= {f"{at}.self_attn.{name}_proj": [1024, 1024] for name in "qkvo"}
        shapes |= {f"{at}.mlp.{name}_proj": [1024, 1024] for name in ("gate", "up", "down")}
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[f"{name}.weight"] = dict(dtype="BF16", shape=shape, data_offsets=[start, end])
    header, path = json.dumps(entries).encode(), folder / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(path, 8 + len(header) + end)
    return end, 2 * vocabulary * 1024


PEAK = """
import re, sys, greta
from tests.support import devices
dev = devices.open_device(sys.argv[2])
llm = greta.LLM(sys.argv[1], dev, context=16)
if dev.kind == "cpu":
    llm.generate([[1]], max_tokens=2)
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(peak - dev.memory_stats().allocated * ("llvmpipe" in dev.name))
"""


def peak_bytes(folder, device):
    """Of a new process. A software GPU's own memory is not counted, as it stands for VRAM."""
    if sys.platform != "linux":
        pytest.skip("the peak is read from /proc")
    environment = {k: v for k, v in os.environ.items() if k != "VK_INSTANCE_LAYERS"}
    command = [sys.executable, "-c", PEAK, folder, device]
    return int(subprocess.check_output(command, cwd=ROOT, env=environment))


def test_on_the_cpu_the_process_stays_near_the_files_size(tmp_path):
    """Even if the file is nearly all one tensor, as a small Gemma's is."""
    size, _ = hollow_model(tmp_path, vocabulary=262144, layers=1)
    assert size < peak_bytes(tmp_path, "cpu") < 1.25 * size + 300 * MB


@pytest.mark.parametrize("device", sorted({"vulkan-plain", "cuda"} & {*NAMES}))
def test_loading_to_a_gpu_does_not_hold_the_file(device, tmp_path):
    open_device(device).close()  # or skip, if there is none
    size, largest = hollow_model(tmp_path, vocabulary=1024, layers=48)
    assert peak_bytes(tmp_path, device) < largest + 500 * MB < size


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("random:1b", 2.47),
        ("random:8b", 16.06),
        ("random:1b:Q4_K_M", 0.80),
        ("random:8b:q4_k_m", 4.91),
        ("random:8b:q8_0", 8.53),
    ],
)
def test_the_random_models_are_as_large_as_llama_3s_files(name, gigabytes):
    checkpoint = random_checkpoint(name)
    found = Parameters(checkpoint)
    layers = (found.sublayer(i).matrices for i, _ in enumerate(checkpoint.config.sublayers()))
    groups = (found.outer.matrices | found.head.matrices, *layers)
    parts = (part for group in groups for matrix in group.values() for part in matrix.parts)
    total = sum((p.data if isinstance(p, greta.Blocks) else p).nbytes for p in parts)
    assert total / 1e9 == pytest.approx(gigabytes, abs=0.01)


@pytest.mark.parametrize("format", FORMATS)
def test_random_weights_look_like_trained_ones(format):
    rows = random_checkpoint(f"random:1b:{format}").tensors["blk.3.ffn_up.weight"].values[::64]
    values = rows.decode() if isinstance(rows, greta.Blocks) else rows.astype(np.float32)
    assert (values.mean(), values.std()) == pytest.approx((0, 0.02), abs=0.002)
