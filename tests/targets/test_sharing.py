"""Sharing memory and streams with another user of HIP, played here by bare calls to the stand-in.

Its streams run only when somebody waits for them, so a missing order gives a stale value.
"""

import ctypes
import gc
from ctypes import byref, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest

import greta
from greta.drivers.vendor.cards import api
from greta.interop import calls
from greta.runtime import dlpack, export, foreign
from tests.support.devices import open_device

VALUES = np.arange(64, dtype=np.int32)


@pytest.fixture
def dev(hip):
    with open_device("rocm") as dev:
        yield dev


class Other:
    """A library with one stream, and one array of 64 integers."""

    def __init__(self):
        self.hip = hip = api("rocm")
        self.stream, self.address = hip.get(hip.stream_create, 1), hip.get(hip.allocate, 256)
        self.asked = []
        self.fill(self.address, 1)
        hip.stream_synchronize(self.stream)

    def fill(self, address, value):
        self.hip.fill(address, value, 64, self.stream)

    def read(self, address, stream=None):
        stream = self.stream if stream is None else stream
        self.hip.copy(self.address, address, 256, stream)
        self.hip.stream_synchronize(stream)
        return self.view().copy()

    def view(self):
        return np.ctypeslib.as_array((ctypes.c_int32 * 64).from_address(self.address))

    def __cuda_stream__(self):
        return 0, self.stream

    def __dlpack_device__(self):
        return 10, 0

    def __dlpack__(self, stream):
        """As libraries did before DLPack 1.0."""
        self.asked.append(stream)
        self.order(stream)
        return dlpack.make(self.view(), (10, 0), None)

    def order(self, stream):
        event = self.hip.get(self.hip.event_create, 2)
        self.hip.event_record(event, self.stream)
        self.hip.stream_wait(stream, event, 0)


@pytest.fixture
def other(dev):
    return Other()


def test_the_device_type_is_rocm(hip):
    with greta.device("rocm:1") as dev:
        x = dev.tensor(VALUES)[8:]
        assert x.__dlpack_device__() == (10, 1)
        for version in (None, (1, 0)):
            capsule = x.__dlpack__(stream=-1, max_version=version)
            tensor, _ = dlpack._open(capsule)
            assert (tensor.device_type, tensor.device_id) == (10, 1)
            assert dlpack.describe(capsule).address == x.memory.address + 32
        for name in ("__dlpack__", "__cuda_array_interface__"):
            only = SimpleNamespace(**{n: getattr(x, n) for n in (name, "__dlpack_device__")})
            back = greta.from_dlpack(only)
            assert (back.device, back.memory.address) == (dev, x.memory.address + 32)
            np.testing.assert_array_equal(back.numpy(), VALUES[8:])


@pytest.mark.parametrize(("stream", "seen"), [("own", 7), (0, 7), (None, 7), (-1, 0)])
def test_the_consumers_stream_waits_and_the_host_does_not(dev, other, stream, seen):
    x, ours = dev.tensor(0 * VALUES), dev.stream()
    greta.fill(x, 7, stream=ours)
    capsule = x.__dlpack__(stream=other.stream if stream == "own" else stream)
    assert not ours.query()
    reader = 0 if stream in (0, None) else other.stream
    assert (other.read(dlpack.describe(capsule).address, reader) == seen).all()


@pytest.mark.parametrize("stream", [1, 2, -2, "0"])
def test_cudas_special_streams_are_refused(dev, stream):
    with pytest.raises(BufferError, match=f"no stream {stream!r} on rocm"):
        dev.empty(1).__dlpack__(stream=stream)


def test_an_exported_copy_is_ordered_too(dev, other):
    x = greta.fill(dev.tensor(VALUES), 7, stream=dev.stream())
    capsule = x.__dlpack__(stream=other.stream, copy=True)
    assert dlpack.describe(capsule).address != x.memory.address
    assert (other.read(dlpack.describe(capsule).address) == 7).all()


@pytest.mark.parametrize("collected", [False, True])
def test_a_copy_for_no_stream_is_complete_when_exported(dev, other, monkeypatch, collected):
    """Another thread may collect the copy before the export looks for it."""
    x, duplicate = greta.fill(dev.tensor(VALUES), 7), export._duplicate
    if collected:
        monkeypatch.setattr(export, "_duplicate", lambda x: (duplicate(x), dev.synchronize())[0])
    capsule = x.__dlpack__(stream=dlpack.UNORDERED, copy=True)
    assert (other.read(dlpack.describe(capsule).address) == 7).all()


@pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "negative-control"])
def test_an_import_waits_for_the_producer(dev, other, ordered):
    other.order = other.order if ordered else lambda stream: None
    other.fill(other.address, 7)
    stream = dev.stream()
    x = greta.from_dlpack(other, stream=stream)
    assert (other.asked, x.memory.address) == ([stream.__cuda_stream__()[1]], other.address)
    assert (x.numpy() == (7 if ordered else 1)).all()


def test_the_array_interface_is_ordered_both_ways(dev, other):
    other.fill(other.address, 7)
    interface = dict(shape=(64,), typestr="<i4", data=(other.address, False), stream=other.stream)
    x = greta.from_dlpack(SimpleNamespace(__cuda_array_interface__=interface), device=dev)
    assert (x.numpy() == 7).all()
    y = greta.fill(dev.tensor(VALUES), 9)
    assert y.reshape(8, 8).T.__cuda_array_interface__["strides"] == (4, 32)
    assert (other.read(y.__cuda_array_interface__["data"][0]) == 9).all()


def test_memory_is_not_reused_under_a_consumers_queued_work(dev, other):
    capsule = dev.empty(64, "int32").__dlpack__(stream=other.stream)
    address = dlpack.describe(capsule).address
    other.fill(address, -1)
    del capsule
    later = []
    while not later or later[-1].memory.address != address:  # It does come back in the end.
        assert len(later) < 200
        for each in later[-1:]:
            each.__dlpack__(stream=-1)
            each.close()
        later.append(dev.tensor(VALUES))
    other.hip.stream_synchronize(other.stream)
    np.testing.assert_array_equal(later[-1].numpy(), VALUES)


def test_a_foreign_stream_carries_both_libraries_work_in_order(hip, dev, other):
    x, stream = dev.tensor(VALUES), dev.stream(other)
    assert stream.__cuda_stream__() == other.__cuda_stream__()
    other.fill(x.memory.address, 3)
    assert not stream.query()
    greta.add(x, 1, out=x, stream=stream)
    other.hip.copy(other.address, x.memory.address, 256, other.stream)
    stream.synchronize()
    assert (other.view() == 4).all()
    stream.close()
    dev.close()
    assert other.stream in hip.live
    with pytest.raises(greta.InvalidArgument, match="no CUDA or HIP stream"):
        open_device("rocm").stream("first")


def test_work_on_a_foreign_stream_can_be_awaited_while_that_is_captured_or_gone(hip, dev, other):
    x, stream, library = dev.tensor(VALUES), dev.stream(other), other.hip
    greta.fill(x, 1, stream=stream)
    library.capture_begin(other.stream, 2)
    assert (x.numpy() == 1).all()
    library.capture_end(other.stream, byref(c_void_p()))
    greta.fill(x, 2, stream=stream)
    library.stream_destroy(other.stream)
    assert (x.numpy() == 2).all()


def test_ops_can_be_guests_in_anothers_capture(hip, dev, other):
    """What greta.interop.torch does, from the loading of the kernels on."""
    random = np.random.default_rng(0)
    arrays = [random.integers(-3, 4, shape) for shape in [(2, 64), (16, 64), 16, (2, 16)]]
    x, weight, bias, out = (dev.tensor(array, "bfloat16") for array in arrays)
    arena, wrapped, library = dev.alloc(4096), dev.stream(other), other.hip
    greta.fill(dev.empty(4), 0)  # unfinished work, about which nobody may ask

    library.capture_begin(other.stream, 2)
    hip.strict_captures.add(other.stream)
    try:
        guest = foreign.GuestStream(dev, other.stream, lambda nbytes: (arena.address, arena))
        calls.linear(x, weight, bias).run(out, guest)
        with pytest.raises(greta.CaptureError, match="another library is capturing"):
            greta.add(x, 1, stream=wrapped)
    finally:
        library.capture_end(other.stream, byref(graph := c_void_p()))
    np.testing.assert_array_equal(out.numpy(), arrays[3])

    library.executable_launch(library.get(library.graph_instantiate, graph, 0), other.stream)
    library.stream_synchronize(other.stream)
    np.testing.assert_array_equal(out.numpy(), arrays[0] @ arrays[1].T + arrays[2])
    assert [intent.format for intent in dev._plans if hasattr(intent, "format")] == [("bf16",)]


def test_a_closed_devices_last_array_can_die_during_anothers_capture(hip, dev, other):
    with open_device("rocm") as closed:
        capsule = closed.empty(4).__dlpack__(stream=-1)
    address = dlpack.describe(capsule).address
    other.hip.capture_begin(other.stream, 2)
    hip.strict_captures.add(other.stream)
    try:
        assert address in hip.live
        del capsule
        gc.collect()
        assert address not in hip.live
    finally:
        other.hip.capture_end(other.stream, byref(c_void_p()))


def test_a_borrowed_weight_is_not_read_past_a_rows_end(dev):
    """Its rows have no padding, so that would reach the next row, and its infinity."""
    weight = np.ones((16, 77))
    weight[1, 0] = np.inf
    x, weight = dev.tensor(np.ones((2, 77)), "bfloat16"), dev.tensor(weight, "bfloat16")
    out = dev.empty((2, 16), "bfloat16")
    calls.linear(x, weight, None).run(out, dev.default_stream)
    np.testing.assert_array_equal(out.numpy()[:, 0], [77, 77])


def test_masked_attention_runs_on_the_gpus_kernels(dev):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 1, 6, 32)).astype(np.float32)
    keys, counts = np.array([[2, 3, 4, 5, 0, 1], [6, 7, 8, 9, 10, 11]]), np.array([4, 6])
    out = dev.empty(q.shape)
    tensors = map(dev.tensor, (q, k, v, keys, counts))
    calls.attention(*tensors, causal=True).run(out, dev.default_stream)
    for b, real in enumerate([slice(2, 6), slice(0, 6)]):
        alone = greta.attention(*(dev.tensor(x[b, None, :, real]) for x in (q, k, v)), causal=True)
        np.testing.assert_array_equal(out[b, :, real].numpy(), alone.numpy()[0])
