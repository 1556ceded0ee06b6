"""One model over several devices gives the bits of one."""

from collections import Counter
from functools import cache

import pytest

import greta
from greta.diagnostics.random_model import random_checkpoint
from greta.drivers.cpu import CpuDriver
from greta.runtime.bridge import Bridge
from greta.runtime.relay import CapturingRelay
from tests.llm.test_engine import SAMPLED, STEERED, alone, among_others, emptied
from tests.support import families, models
from tests.support.devices import NAMES, busy, open_device, shared_device

BACKENDS = [name for name in NAMES if "-" not in name]
PROMPTS = [models.random_ids(70), models.random_ids(9, seed=1)]
OPTIONS = dict(context=128, prefill_chunk=32, max_batch=2)


@cache
def twin(name):
    """The same hardware as `shared_device(name)`, opened a second time."""
    return open_device(name)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def folder(case):
        path = tmp_path_factory.mktemp(case)
        models.save_random(path, **(families.CASES | families.CONVERTED)[case])
        return path

    return folder


def answers(model, eager=False, **options):
    """Of several chunks, beside another sequence, with the prompt's logits and without."""
    with greta.LLM(model, **OPTIONS | options) as llm:
        assert len(llm._placement.devices) == len(options.get("split", [llm.device]))
        llm._engine.runner.eager = eager
        unread = llm.generate(PROMPTS, **STEERED | dict(max_tokens=1, prompt_logprobs=False))
        return unread + llm.generate(PROMPTS, **STEERED | dict(max_tokens=6))


def counted(work):
    before = Counter(greta.telemetry.counters())
    work()
    return Counter(greta.telemetry.counters()) - before


def test_like_devices_give_the_bits_of_one(backend, tiny):
    dev = shared_device(backend)
    want = answers(tiny, device=dev)
    assert answers(tiny, split=[dev, twin(backend)]) == want
    assert answers(tiny, split=[dev, dev]) == want
    assert answers(tiny, split=[dev, twin(backend)], eager=True) == want


@pytest.mark.parametrize(
    ("case", "layers"),
    [
        ("llama-tied", [1, 1]),
        ("gpt2", [1, 1]),
        ("ministral3-window", [1, 1]),
        ("qwen3.5-moe", [1, 1, 1]),
        ("deepseek-v3", [1, 1]),
    ],
)
def test_every_kind_of_layer_can_be_split(cpu, saved, case, layers):
    split = [cpu, twin("cpu"), cpu][: len(layers)]
    assert answers(saved(case), split=split, layers=layers) == answers(saved(case), device=cpu)


def test_layers_that_share_keys_stay_together_and_their_embeddings_cross(cpu, tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 3
    changes = dict(num_hidden_layers=6, layer_types=kinds)
    models.save_random(tmp_path, **families.CONVERTED["gemma4-small"] | changes)
    split = [cpu, twin("cpu")]
    assert greta.LLM(tmp_path, split=split)._placement.layers == (2, 4)
    assert answers(tmp_path, split=split) == answers(tmp_path, device=cpu)
    with pytest.raises(greta.InvalidArgument, match="layers 2 to 5 share their keys"):
        greta.LLM(tmp_path, split=split, layers=[3, 3])


def test_unlike_devices_give_the_bits_of_one_in_portable_mode(cpu, tmp_path):
    """The work goes through all back ends, and back again."""
    if not (gpus := [shared_device(name) for name in BACKENDS if name != "cpu"]):
        pytest.skip("there is only the CPU")
    there = [cpu, *gpus, twin(BACKENDS[-1]), cpu]
    split = there + there[-2:0:-1]
    models.save_random(tmp_path, num_hidden_layers=len(split), tie_word_embeddings=True)
    want = answers(tmp_path, device=cpu, numerics="portable")
    assert answers(tmp_path, split=split, layers=[1] * len(split), numerics="portable") == want


@pytest.mark.parametrize("case", ["qwen3.5-moe", "gpt-oss", "gemma4-experts"])
def test_experts_on_a_like_device_give_the_same_bits(cpu, saved, case):
    want = answers(saved(case), device=cpu)
    assert answers(saved(case), device=cpu, experts_device=twin("cpu")) == want
    assert answers(saved(case), split=[cpu, cpu], experts_device=twin("cpu")) == want
    assert answers(saved(case), device=cpu, experts_device=twin("cpu"), eager=True) == want


def test_experts_on_the_same_card_opened_twice_give_the_same_bits(backend, saved):
    model, dev = saved("qwen3-moe"), shared_device(backend)
    assert answers(model, device=dev, experts_device=twin(backend)) == answers(model, device=dev)


def test_experts_on_the_cpu_match_transformers_and_only_they_are_there(backend, tmp_path):
    reference = models.save_random(tmp_path, "float32", **families.CASES["qwen3-moe"])
    dev, host = shared_device(backend), twin("cpu")
    llm = greta.LLM(tmp_path, dev, experts_device=host, **OPTIONS)
    tensors = dict(llm._engine.model.named_tensors(llm._engine.cache))
    there = {name for name, x in tensors.items() if x.device is host}
    assert there == {f"blk.{i}.ffn_{x}_exps" for i in (0, 1) for x in ("gate", "up", "down")}
    models.assert_decoding_matches(llm, reference, 2e-4, tokens=10)


def test_one_prompt_among_others_gets_the_same_bits_on_a_split_model(backend, tiny):
    dev = shared_device(backend)
    is_gpu = dev.kind != "cpu" and not dev._info.software
    model = random_checkpoint("random:1b") if is_gpu else tiny
    options = dict(context=512, cache_tokens=4096, max_batch=65, prefill_chunk=256)
    want = alone(greta.LLM(model, dev, **options), SAMPLED)
    llm = greta.LLM(model, split=[dev, twin(backend)], **options)
    assert len(llm._placement.devices) == 2
    assert among_others(emptied(llm), 9, SAMPLED) == want


def test_negative_control_a_token_that_is_not_fed_back_is_caught(cpu, tiny, monkeypatch):
    def apart(self, source, destination, nbytes):
        self.entry, self.exit = (end.zeros(nbytes, "uint8").memory for end in (source, destination))
        self._buffers = []

    want = answers(tiny, device=cpu)
    monkeypatch.setattr("greta.llm.engine.step.Bridge", type("", (Bridge,), {"__init__": apart}))
    assert answers(tiny, split=[cpu, twin("cpu")]) != want


def test_a_decode_step_is_one_graph_launch_on_each_device(backend, tiny):
    llm = greta.LLM(tiny, split=[shared_device(backend), twin(backend)], **OPTIONS)
    taken = counted(lambda: llm.generate([[1, 2]], max_tokens=8, ignore_eos=True))
    assert (taken["llm.prefill_steps"], taken["llm.decode_steps"]) == (1, 7)
    assert taken["runtime.graph_launches"] == 2 * 8


def test_a_pipeline_does_not_overwrite_what_its_last_launch_has_yet_to_read(backend):
    """The second stream is held up, so the first could run both launches before it reads one."""
    first, second = shared_device(backend).stream(), twin(backend).stream()
    count, total = first.device.tensor([0.0]), second.device.tensor([0.0])
    relay = CapturingRelay([first, second])
    with relay.running():
        (there,) = relay.carry(1, greta.add(count, 1, out=count))
        greta.add(total * 10, there, out=total)
    pipeline = relay.pipeline(lambda: None, lambda: None)
    with busy(second):
        pipeline.start()
        pipeline.finish()
    pipeline.start()
    pipeline.finish()
    assert total.numpy() == 12


def test_a_lost_device_fails_the_requests_with_its_name(cpu, tiny):
    second = greta.Device(CpuDriver("cpu", "portable", 1, 1 << 30), index=7)
    llm = greta.LLM(tiny, split=[cpu, second], layers=[1, 1], **OPTIONS)
    driver, updates = second._dispatcher.driver, []
    job = llm._prompter.job([1, 2], greta.llm.engine.Sampling(ignore_eos=True))
    llm._engine.submit(llm._engine.requests([job], [updates.append]))
    llm._engine.step()

    def fault(*_):
        driver.lost = True
        raise greta.DeviceLost("the GPU has stopped")

    driver.submit = fault
    with pytest.raises(greta.DeviceLost, match="cpu:7 was lost: the GPU has stopped"):
        llm.generate([[3]], max_tokens=4)
    assert "cpu:7 was lost" in str(updates[-1].outcome)
    with pytest.raises(greta.DeviceLost, match="cpu:7"):
        llm.generate([[3]], max_tokens=4)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (dict(device="cpu", split="cpu,cpu"), "leave out device"),
        (dict(layers=[2]), "add split"),
        (dict(split=[]), "must name devices"),
        (dict(split=2), "must name devices"),
        (dict(split="cpu,"), "no device called ''"),
        (dict(split=["cpu", None]), "named by a string"),
        (dict(split="cpu,cpu", layers=[2]), "give one for each"),
        (dict(split="cpu,cpu", layers=[2, 0]), "whole numbers from 1"),
        (dict(split="cpu,cpu", layers="1,x"), "whole numbers from 1"),
        (dict(split="cpu,cpu", layers=2), "whole numbers from 1"),
        (dict(split="cpu,cpu", layers="1,2"), "add up to 3, but .* has 2"),
        (dict(device="cpu", experts_device="cpu"), "has no experts"),
        (dict(device="cpu", experts_device="disk"), "no device called 'disk'"),
    ],
)
def test_a_wrong_placement_is_refused(tiny, options, complaint):
    with pytest.raises(greta.InvalidArgument, match=complaint):
        greta.LLM(tiny, **options)
