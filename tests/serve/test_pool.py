"""`greta.serve.WorkerPool`: processes that come and go."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

import greta
from greta.llm.checkpoints import open_checkpoint
from greta.serve import WorkerLost, WorkerPool, cluster, fingerprint, link, process, worker
from greta.serve.wire import Report
from tests.support.devices import public_name
from tests.support.models import edit_json
from tests.support.servers import frozen, until

SAMPLED = dict(max_tokens=12, temperature=1, seed=3, top_logprobs=2, ignore_eos=True)
SMALL = dict(max_batch=2, prefill_chunk=32)


@pytest.fixture(autouse=True)
def _no_validation_in_workers(request, monkeypatch):
    """A second process would overwrite the validation log of this one."""
    if "backend" in request.fixturenames:
        request.getfixturevalue("backend")  # This process's own instance starts with the layer.
        monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)


@pytest.fixture(scope="module")
def pair(tiny):
    with WorkerPool(tiny, ["cpu", "cpu"], **SMALL) as pool:
        yield pool


@contextmanager
def events(wanted):
    seen = []
    stop = greta.telemetry.subscribe(lambda name, fields: name == wanted and seen.append(fields))
    yield seen
    stop()


def test_a_worker_has_the_bits_of_an_llm(backend, tiny):
    name, messages = public_name(backend), [{"role": "user", "content": "hello"}]
    llm = greta.LLM(tiny, name)
    with WorkerPool(tiny, name, **SMALL) as pool, pool.checkout() as remote:
        assert (remote.device, remote.pid != os.getpid()) == (llm.device.id, True)
        assert remote.generate(["a", [1, 2], "c"], **SAMPLED) == llm.generate(
            ["a", [1, 2], "c"], **SAMPLED
        )
        assert "".join(remote.stream(messages, **SAMPLED)) == llm.chat(messages, **SAMPLED).text
        pid = remote.pid
    assert not psutil.pid_exists(pid)
    for call in (pool.checkout, lambda: pool.checkout("cpu:0"), lambda: remote.generate("a")):
        with pytest.raises(greta.Closed):
            call()


def test_an_absent_device_gives_a_worker_on_the_cpu_and_an_event(pair):
    with events("hardware.device_unavailable") as seen:
        assert pair.checkout("cpu").device == pair.checkout("vulkan:99").device == "cpu:0"
    assert [(event["requested"], event["fallback"]) for event in seen] == [("vulkan:99", "cpu:0")]
    with pytest.raises(greta.InvalidArgument, match="abacus"):
        pair.checkout("abacus")


def test_a_device_without_a_worker_gets_one(backend, tiny):
    with WorkerPool(tiny, "cpu", max_batch=1, prefill_chunk=32) as pool:
        remote = pool.checkout(public_name(backend))
        assert remote is pool.checkout(public_name(backend))
        assert remote.device.startswith(backend)
        assert len({w.fingerprint for w in pool.workers}) == len({"cpu", backend})
        assert pool.checkout().device == "cpu:0"


def test_a_dead_worker_fails_only_its_own_requests_and_comes_back(pair):
    want = pair.checkout().generate("a", **SAMPLED)
    first, second = pair.workers
    with ThreadPoolExecutor(2) as threads, events("serve.worker_lost") as seen:
        os.kill(pid := first.pid, signal.SIGSTOP)
        doomed = threads.submit(first.generate, "a", **SAMPLED)
        until(lambda: first.load)
        assert pair.checkout() is second
        with frozen(second.pid):
            spared = threads.submit(second.generate, "a", **SAMPLED)
            until(lambda: second.load)
            os.kill(pid, signal.SIGKILL)
            with pytest.raises(WorkerLost, match="signal 9"):
                doomed.result()
        assert spared.result() == first.generate("a", **SAMPLED) == want
    assert (first.restarts, second.restarts, len(seen), first.pid != pid) == (1, 0, 1, True)


def test_a_silent_worker_is_passed_over(pair, monkeypatch):
    first, second = pair.workers
    with frozen(first.pid):
        monkeypatch.setattr(first._link, "_heard", first._link._heard - 1000)
        until(lambda: first.state == "stalled")
        assert pair.checkout() is second
    until(lambda: first.state == "ready")


def test_a_worker_says_that_it_is_busy_before_its_first_step(pair, monkeypatch):
    """Or a long one would count as the silence of an idle worker."""
    remote, reports = pair.checkout(), []
    receive = remote._link._receive
    monkeypatch.setattr(remote._link, "_receive", lambda: reports.append(receive()) or reports[-1])
    until(lambda: reports)
    remote.generate("a", max_tokens=2)
    first = next(report.status for report in reports if report.status.busy)
    assert (first.waiting, first.running) == (1, 0)


@pytest.mark.slow
def test_a_worker_that_hangs_is_replaced(tiny, monkeypatch):
    monkeypatch.setattr(link, "_HUNG", 4)
    with WorkerPool(tiny, "cpu", **SMALL) as pool:
        remote = pool.checkout()
        link_before = remote._link
        remote.generate("a", max_tokens=2)
        os.kill(remote.pid, signal.SIGSTOP)
        with pytest.raises(WorkerLost, match="hung"):
            remote.generate("a")
        assert link_before.process.wait() == -signal.SIGKILL


@pytest.mark.slow
def test_a_restart_that_fails_is_told_and_tried_again(tiny_copy):
    with WorkerPool(tiny_copy, "cpu", **SMALL) as pool:
        remote, config = pool.checkout(), tiny_copy / "config.json"
        config.rename(aside := tiny_copy / "aside")
        os.kill(remote.pid, signal.SIGKILL)
        until(lambda: remote.state == "down")
        with pytest.raises(greta.ModelError, match=r"config\.json"):
            remote.generate("a")
        aside.rename(config)
        until(lambda: remote.state == "ready")
        assert len(remote.generate("a", **SAMPLED)[0].token_ids) == 12


def test_a_stream_that_is_closed_stops_its_worker(pair):
    remote = pair.checkout()
    stream = remote.stream("a", ignore_eos=True)
    next(stream)
    stream.close()
    assert remote.load == 0
    until(lambda: remote._status.pages_used == remote._status.running == 0)


def test_what_stops_a_first_start_is_raised_and_leaves_no_process(tiny):
    before = set(psutil.Process().children())
    with pytest.raises(greta.InvalidArgument, match="only 512 positions"):
        WorkerPool(tiny, "cpu,cpu", context=513)
    with pytest.raises(greta.InvalidArgument, match="no option contxt"):
        WorkerPool(tiny, "cpu", contxt=5)
    with pytest.raises(greta.DeviceUnavailable):
        WorkerPool(tiny, "vulkan:99")
    assert set(psutil.Process().children()) <= before


def test_a_device_that_is_lost_while_idle_ends_its_process(tiny, monkeypatch):
    """The process's own code, run here, where its device can be taken away."""
    sent = []

    class Connection:
        @staticmethod
        def send(message):
            sent.append(message)
            if isinstance(message, Report):
                server._devices[0]._dispatcher._driver = Lost

    class Lost:
        lost = True

    monkeypatch.setattr(process._Process, "_listen", lambda self: None)
    monkeypatch.setattr(process, "_HEARTBEAT", 0)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("greta.runtime.device._opened", {})
    server = process._Process(Connection, process.Spec(str(tiny), "cpu", SMALL))
    with pytest.raises(greta.DeviceLost):
        server.serve()
    assert [type(message).__name__ for message in sent] == ["Ready", "Report", "Report"]


def test_a_worker_is_pinned_to_its_devices_numa_node(tiny, monkeypatch):
    core = max(os.sched_getaffinity(0))
    lists = {"/sys/devices/system/node/node3/cpulist": f"{core},9000-9003\n"}
    read = worker.system.read
    monkeypatch.setattr(worker.selection, "numa_node", lambda device: 3)
    monkeypatch.setattr(worker.system, "read", lambda path: lists.get(path) or read(path))
    with WorkerPool(tiny, "cpu", **SMALL) as pool:
        threads = psutil.Process(pool.checkout().pid).threads()
        assert {frozenset(os.sched_getaffinity(t.id)) for t in threads} == {frozenset([core])}


def test_the_fingerprint_changes_when_the_bits_may_and_only_then(tiny, tiny_copy, monkeypatch):
    def of(model, **options):
        checkpoint = open_checkpoint(model, None)
        llm = greta.LLM(checkpoint, "cpu", **options)
        return fingerprint.of_run(llm, fingerprint.of_files(checkpoint), options)

    usual = of(tiny)
    (tiny_copy / "README.md").write_text("A copy.")
    assert of(tiny_copy, context=99, max_batch=3, prefill_chunk=7, cache_tokens=160) == usual

    others = [of(tiny, quantize="q8_0"), of(tiny, quantize="q4_0")]
    weights = tiny_copy / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-2] ^= 1
    weights.write_bytes(data)
    shutil.copystat(tiny / weights.name, weights)  # the same size and date
    others.append(of(tiny_copy))
    edit_json(tiny_copy / "config.json", rms_norm_eps=1e-3)
    others.append(of(tiny_copy))
    edit_json(tiny_copy / "tokenizer_config.json", chat_template="{{ messages }}")
    others.append(of(tiny_copy))
    with monkeypatch.context() as patch:
        patch.setattr("greta.identity._code", lambda: "another")
        others.append(of(tiny))
    portable = of(tiny, numerics="portable")
    others.append(portable)

    identity = greta.hardware.identity("cpu")
    for fact in ({"cpu_kernels": "portable", "platform": "x"}, {"driver_version": "2"}):
        monkeypatch.setattr(greta.hardware, "identity", lambda _, fact=fact: identity | fact)
        others.append(of(tiny))
        assert of(tiny, numerics="portable") == portable
    monkeypatch.setattr(greta.hardware, "identity", lambda _: identity | {"gpu_count": 7})
    assert of(tiny) == usual
    assert len({usual, *others}) == 1 + len(others)


@pytest.mark.parametrize(
    ("asked", "reason", "want"),
    [("auto", None, "rocm:0"), ("vulkan", None, "vulkan:5"), ("auto", "no Triton", "vulkan:5")],
)
@pytest.mark.parametrize("variable", ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_a_ray_replica_takes_the_visible_card(monkeypatch, variable, asked, reason, want):
    Gpu, card = greta.hardware.Gpu, dict(name="MI300X")
    rocm = (Gpu(backend="rocm", index=0, also=("vulkan:5",), reason=reason, **card),)
    vulkan = tuple(Gpu(backend="vulkan", index=index, **card) for index in range(8))
    found = replace(
        greta.hardware.detect(),
        cuda=None,
        rocm=greta.hardware.Rocm(devices=rocm),
        vulkan=greta.hardware.Vulkan(devices=vulkan),
    )
    monkeypatch.setattr(greta.hardware, "detect", lambda: found)
    for name in ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(greta.DeviceUnavailable, match="exactly one"):
        cluster.assigned(asked)
    monkeypatch.setenv(variable, "5")
    assert cluster.assigned(asked) == want
    with pytest.raises(greta.DeviceUnavailable, match="cuda does not reach it"):
        cluster.assigned("cuda")
