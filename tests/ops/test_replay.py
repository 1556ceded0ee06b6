"""An eager call that comes again is replayed, and nobody can tell but by its speed."""

import numpy as np
import pytest

import greta
from greta.diagnostics.cases import CASES
from greta.expressions import function
from greta.intents import Elementwise
from greta.ops import planner, replay
from tests.support import guarded
from tests.support.servers import until

ADD = Elementwise(function=function(lambda a, b: a + b))


@pytest.fixture
def encoded(monkeypatch):
    """The plan of each call that was not replayed."""
    plans, run = [], planner.Plan._run
    monkeypatch.setattr(
        planner.Plan, "_run", lambda p, *rest, **named: plans.append(p) or run(p, *rest, **named)
    )
    return plans


@pytest.mark.parametrize("name", CASES)
def test_every_op_is_replayed_on_other_memory_with_its_bits(cpu, encoded, name):
    case = CASES[name]()
    cpu._replays.clear()
    want, plan = guarded.run(cpu, case), greta.plan(case.intent, cpu)
    assert plan in encoded
    held = [cpu.alloc(size) for size in (256, 1024, 4096, 16384)]  # Other blocks come next.
    encoded.clear()
    got = guarded.run(cpu, case)
    assert plan not in encoded
    assert [x.tobytes() for x in got] == [x.tobytes() for x in want], held


def test_launches_copies_and_fills_follow_their_memory(runtime, encoded):
    held = []
    for step in range(20):
        held.append(x := runtime.tensor(np.arange(12, dtype="f").reshape(3, 4) + step))
        encoded.clear()
        held += [greta.concat([x, x[:1], x * 2]), greta.fill(runtime.empty(8), 3)]
        assert step == 0 or not encoded
    for step, (x, joined, filled) in enumerate(zip(*[iter(held)] * 3, strict=True)):
        assert x.numpy()[0, 0] == step
        np.testing.assert_array_equal(joined, np.vstack([x.numpy(), x.numpy()[:1], 2 * x.numpy()]))
        assert filled.numpy().tolist() == [3] * 8


@pytest.mark.parametrize("foreign", [False, True])
def test_operands_that_overlap_otherwise_are_encoded_anew(foreign):
    """With `out` ahead of the input, a kernel that wrote it directly would read its own results."""
    cpu = greta.device("cpu")
    for shift in (4000, 0, 4, 2000, 4, 4000):
        values = np.arange(8000, dtype="f")
        want, whole = values.copy(), cpu.tensor(values)
        want[shift : shift + 4000] = values[:4000] + 1
        x, out = (
            greta.from_dlpack(values[at : at + 4000]) if foreign else whole[at : at + 4000]
            for at in (0, shift)
        )
        assert greta.add(x, 1, out=out) is out
        cpu.synchronize()
        np.testing.assert_array_equal(values if foreign else whole, want)


def test_a_replay_ends_without_anybody_asking_for_an_event_and_others_can_wait_for_it(runtime):
    x, first, second = runtime.zeros(4), runtime.stream(), runtime.stream()
    runtime.synchronize()
    for _ in range(5):
        greta.add(x, 1, out=x, stream=first)
    until(first.query)
    greta.add(x, 1, out=x, stream=first)
    second.wait(first)
    assert greta.add(x, 1, stream=second).numpy().tolist() == [7] * 4


def test_a_brief_replay_waits_for_the_work_before_it(cpu):
    a, total = cpu.ones((512, 512)), cpu.zeros(())
    for step in range(1, 4):
        total += (a @ a)[0, 0]
        assert float(total) == 512 * step


def test_the_bits_do_not_follow_the_callers_treatment_of_denormals(cpu):
    torch = pytest.importorskip("torch")
    x = cpu.tensor([1e-40])
    torch.set_flush_denormal(True)
    try:
        results = [(x + x).numpy().view("i") for _ in range(3)]
    finally:
        torch.set_flush_denormal(False)
    assert {int(y[0]) for y in results} == {2 * int(np.float32(1e-40).view("i"))}


def test_a_repeated_call_follows_its_operands_contents_views_and_numbers(runtime):
    add = greta.plan(ADD, runtime)
    x, out = runtime.tensor([1.0, 2, 3, 4]), runtime.empty(2)
    for _ in range(2):  # The second round replays the first one's commands.
        for view, number in ((x[:2], 1), (x[2:], 1), (x[::2], 1), (x[::2], 0.5)):
            assert add(view, number, out=out).numpy().tolist() == (view.numpy() + number).tolist()
            first, second = add(view, number), add(view, number)
            assert first.memory.address != second.memory.address
            assert first.numpy().tolist() == second.numpy().tolist() == out.numpy().tolist()
        greta.fill(x[2], 7)

    runtime.synchronize()
    allocated = runtime.memory_stats().allocated
    x.close()
    assert runtime.memory_stats().allocated < allocated
    with pytest.raises(greta.Closed):
        add(view, 0.5, out=out)


def product(dev, rows):
    """Every back end needs a temporary for it."""
    random = np.random.default_rng(0)
    weight = greta.Weight(random.standard_normal((64, 64), np.float32), dev, "q8_0")
    xs = [dev.tensor(random.standard_normal((rows, 64), np.float32)) for _ in range(3)]
    norm = dev.tensor(np.ones(64, np.float32))
    return xs, lambda x, **where: greta.linear(x, weight, norm=norm, **where)


def test_calls_in_flight_on_two_streams_share_no_temporary(runtime, encoded):
    xs, call = product(runtime, 2)
    wants, streams = [call(x).numpy() for x in xs], [runtime.stream(), runtime.stream()]
    outs = [runtime.empty((2, 64)) for _ in range(6)]
    encoded.clear()
    for _ in range(20):
        for out in outs:
            greta.fill(out, 0)
        runtime.synchronize()
        for i, out in enumerate(outs):
            call(xs[i % 3], out=out, stream=streams[i % 2])
        for i, out in enumerate(outs):
            np.testing.assert_array_equal(out.numpy(), wants[i % 3])
    assert sum(isinstance(plan.intent, greta.Linear) for plan in encoded) < 20 * len(outs)


def test_a_replay_holds_neither_temporaries_nor_results(runtime):
    (x, *_), call = product(runtime, 3)
    runtime.synchronize()
    allocated, want = runtime.memory_stats().allocated, call(x).numpy()
    for step in range(6):
        np.testing.assert_array_equal(call(x).numpy(), want)
        runtime.synchronize()
        assert runtime.memory_stats().allocated == allocated
        if step == 3:
            runtime.empty_cache()


def test_a_device_whose_cache_is_full_forgets_and_goes_on(runtime, monkeypatch):
    monkeypatch.setattr(replay, "_CALLS_KEPT", 1)
    add, x = greta.plan(ADD, runtime), runtime.tensor([0.0] * 4096)
    for number in range(10):
        for _ in range(3):
            add(x, number, out=x)
    assert set(x.numpy().tolist()) == {3 * sum(range(10))}
    assert len(runtime._replays) == 1


def test_a_call_that_has_run_is_still_captured(runtime):
    add, x = greta.plan(ADD, runtime), runtime.tensor([0.0])
    add(x, 1, out=x), add(x, 1, out=x)
    with runtime.default_stream.capture() as graph:
        add(x, 1, out=x)
    assert x.numpy() == 2
    graph.launch()
    assert x.numpy() == 3
