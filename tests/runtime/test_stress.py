"""Long runs, many threads, lost devices, and jobs of ten times the usual size."""

import ctypes
import gc
import sys
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import psutil
import pytest

import greta
from greta.diagnostics import random_model
from greta.drivers.commands import Launch
from greta.drivers.vulkan import binding as vk
from greta.llm.engine import Sampling
from greta.runtime import dispatcher
from tests.support.devices import open_device, vast, vulkan_name

pytestmark = pytest.mark.slow


def checkpoint(layers=1):
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=layers)
    return random_model._checkpoint("random", random_model._SMALL | sizes, "bf16")


def heap_bytes():
    """What glibc's malloc has handed out."""

    class Mallinfo(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("the C library has no mallinfo2")
    mallinfo.restype = Mallinfo
    fields = mallinfo().fields
    return fields[4] + fields[7]


def holdings(dev):
    dev.synchronize()
    gc.collect()
    dev.empty_cache()
    process = psutil.Process()
    return Counter(
        device_bytes=dev.memory_stats().allocated,
        threads=process.num_threads(),
        files=process.num_fds(),
        objects=sys.getallocatedblocks(),
        heap_bytes=heap_bytes(),
    )


def leaks(dev, work, times, warm_up):
    """What grew by more than the bounded caches of Python and of greta do."""

    def after(rounds):
        for index in range(rounds):
            work(index)
            if index % 8 == 0:  # A driver keeps as many command buffers as were ever in flight.
                dev.synchronize()
        return holdings(dev)

    before = after(warm_up)
    grown = after(times) - before
    allowed = Counter(objects=max(times // 20, 600), heap_bytes=1 << 19)
    return dict(grown - allowed)


def test_negative_control_a_leak_is_caught(cpu):
    kept = []
    found = leaks(cpu, lambda _: kept.append((cpu.empty(4096), cpu.stream())), 200, 1)
    assert found.keys() == {"device_bytes", "threads", "objects", "heap_bytes"}


def test_100_000_allocations_and_launches_leak_nothing(backend):
    with open_device(backend) as dev:
        total = dev.tensor([0])

        def work(index):
            scratch = dev.empty(1 + index % 997, "int64", ("device", "pinned")[index % 7 == 0])
            greta.add(total, 1, out=scratch[:1] if index % 100 == 0 else total)

        assert not leaks(dev, work, 100_000, 3000)
        assert total.numpy() == 103_000 * 99 // 100


def test_10_000_graph_launches_leak_nothing(backend):
    with open_device(backend) as dev:
        x, streams = dev.tensor([0]), [dev.stream(), dev.stream()]
        with streams[0].capture() as graph:
            greta.add(greta.add(x, 2), -1, out=x)

        def work(index):
            graph.launch(streams[index % 2])
            if index % 10 == 0:
                dev.default_stream.wait(streams[0].record())

        assert not leaks(dev, work, 10_000, 1000)
        assert x.numpy() == 11_000


def test_200_model_loads_leak_nothing(backend, tiny):
    with open_device(backend) as dev:
        answers = set()

        def work(index):
            llm = greta.LLM(tiny, dev, context=32, max_batch=1)
            if index % 4 == 0:
                answers.add(tuple(llm.generate("hi", max_tokens=2)[0].token_ids))

        assert not leaks(dev, work, 200, 20)
        assert len(answers) == 1


def test_closing_a_model_frees_it_without_the_collector(cpu):
    def answer():
        with greta.LLM(checkpoint(), cpu, context=32) as llm:
            llm.generate([1, 2], max_tokens=3, presence_penalty=1)
        cpu.synchronize()
        return cpu.memory_stats().allocated

    answer()  # Constants stay with the device.
    gc.collect()
    before = cpu.memory_stats().allocated
    gc.disable()
    try:
        assert answer() == before
    finally:
        gc.enable()


@pytest.fixture
def _restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("_restless_threads")
def test_eight_threads_share_a_new_device_and_a_model(backend):
    def answer(llm, seed):
        return llm.generate([seed, 1, 2], max_tokens=5, temperature=1, seed=seed, logprobs=True)

    with open_device(backend) as dev, ThreadPoolExecutor(8) as threads:
        shared = greta.LLM(checkpoint(), dev, context=32, max_batch=4)

        def work(seed):
            values = np.arange(1000) * seed
            x, stream = dev.tensor(values), dev.stream()
            with stream.capture() as graph:
                greta.add(greta.mul(x, 1), seed, out=x)
            for _ in range(10):
                graph.launch(stream)
                dev.default_stream.wait(stream)
                greta.add(greta.cast(x, "int32"), 1).numpy()
                dev.empty_cache()
            np.testing.assert_array_equal(x.numpy(), values + 10 * seed)
            own = greta.LLM(checkpoint(), dev, context=32)
            return answer(shared, seed), answer(own, seed)

        found = list(threads.map(work, range(8)))
        assert found == [(answer(shared, seed),) * 2 for seed in range(8)]


@pytest.mark.parametrize(
    "command", ["vkQueueSubmit", "vkWaitSemaphores", "vkGetSemaphoreCounterValue"]
)
def test_a_device_that_is_lost_at_any_moment_gives_no_wrong_token(command):
    def run(moment):
        with open_device("vulkan") as dev:
            llm, tokens = greta.LLM(checkpoint(), dev, context=32, max_batch=1), []
            api, calls = dev._dispatcher.driver._context.api, count(1)
            real = getattr(api, command)

            def failing(*arguments):
                if next(calls) == moment:
                    api.check(command, vk.ERROR_DEVICE_LOST)
                return real(*arguments)

            setattr(api, command, failing)
            job = llm._prompter.job([1, 2, 3], Sampling(max_tokens=3))
            try:
                for _, update in llm._engine.run([job]):
                    tokens += update.tokens
            except greta.DeviceLost:
                with pytest.raises(greta.DeviceLost):
                    llm.generate([1, 2, 3], max_tokens=1)
                return tokens, True
            finally:
                setattr(api, command, real)
            return tokens, False

    want, _ = run(0)
    for moment in (3**n for n in count()):
        got, lost = run(moment)
        assert got == (want[: len(got)] if lost else want)
        if not lost:
            break
    assert moment > 1


def test_a_lost_device_gives_its_memory_back_when_it_is_opened_again():
    lost = greta.device(vulkan_name())
    x, lease = lost.empty(1000), weakref.ref(lost._dispatcher.lease)
    lost._dispatcher.driver._context.api.lost = True
    assert greta.device(vulkan_name()) is not lost
    gc.collect()
    assert lease() is None
    with pytest.raises(greta.DeviceLost):
        x.numpy()


def costs(dev, monkeypatch, prompt=60, batch=2, layers=1, tokens=8, last_only=True):
    """Counts of the host's and the device's work, for loading a model and then for answering."""
    found, model = Counter(), checkpoint(layers)
    prompts = np.random.default_rng(0).integers(1000, size=(batch, prompt))

    def submitted(_, timeline, submission):
        launches = [command for command in submission.commands if isinstance(command, Launch)]
        found.update(launches=len(launches), groups=sum(launch.workgroups for launch in launches))
        found.update(flops=sum(launch.flops for launch in launches if not launch.bounded))
        return submission

    def counted(name, work):
        def called(frame, event, argument):
            found[name] += 1

        sys.settrace(called)
        try:
            return work()
        finally:
            sys.settrace(None)

    monkeypatch.setattr(dispatcher, "observers", [submitted])
    holdings(dev)
    dev._pool._peak = 0
    sizes = dict(context=prompt + tokens, max_batch=batch, prefill_chunk=128)
    llm = counted("calls_to_load", lambda: greta.LLM(model, dev, **sizes))
    monkeypatch.setattr(llm._engine.scheduler.shapes, "_last_only", last_only)
    counted("calls_to_answer", lambda: llm.generate(prompts, max_tokens=tokens))
    return {**found, "peak_bytes": dev.memory_stats().peak}


def test_ten_times_the_job_costs_at_most_ten_times_as_much(backend, monkeypatch):
    with open_device(backend) as dev:
        for larger in (dict(prompt=600), dict(batch=20), dict(layers=10), dict(tokens=80)):
            # A prompt skips most of the last layer, so one layer would be under a tenth of ten.
            measure = partial(costs, dev, monkeypatch, last_only="layers" not in larger)
            measure()  # It compiles the kernels.
            usual, large = measure(), measure(**larger)
            ratios = {name: large[name] / usual[name] for name in usual}
            assert 2 < max(ratios.values()) <= 10, (larger, ratios)


def test_more_than_2_to_the_31_elements_in_one_launch(backend):
    with open_device(backend) as dev:
        if (x := vast(dev, 2**31 + 6, "float16")) is None:
            return
        greta.fill(x, 1)
        greta.fill(x[-1:], 5)
        greta.add(x, 1, out=x)
        ends = [x[at : at + 2].numpy().tolist() for at in (0, 2**31 - 1, 2**31 + 4)]
        assert ends == [[2, 2], [2, 2], [2, 6]]


def test_2_to_the_32_elements_in_one_launch_are_refused_by_name(cpu):
    x = vast(cpu, 2**32 + 2, "float16")
    matrix = x.reshape(2, -1)[:, :8]
    with pytest.raises(greta.Unsupported, match="gemm counts in 32 bits"):
        greta.gemm(matrix, matrix.T)
    with pytest.raises(greta.Unsupported, match=r"elementwise counts in 32 bits.*4294967298"):
        greta.add(x, 1, out=x)
