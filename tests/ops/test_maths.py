"""What random programs would not meet: edges of types, long rows, indexing, aliasing and errors."""

import operator

import numpy as np
import pytest

import greta
from tests.support.devices import shared_device

same = np.testing.assert_array_equal
EDGES = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 80, -80, np.inf, -np.inf, np.nan], np.float32)


@pytest.fixture
def each(backend):
    return shared_device(backend)


def test_powers_of_every_sign_and_edge(each):
    x, y = EDGES[[0, *range(2, 12)], None], np.append(EDGES[:7], EDGES[9:])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(each.tensor(x) ** each.tensor(y), x**y, rtol=1e-5)
        for exponent in (0, 2, -3, 0.5, 2.5):
            want = np.sqrt(x) if exponent == 0.5 else x**exponent
            np.testing.assert_allclose(each.tensor(x) ** exponent, want, rtol=1e-5)
    same(each.tensor([3, -2]) ** 39, np.array([3, -2]) ** 39)


def test_functions_at_their_edges(each):
    x = each.tensor(EDGES)
    with np.errstate(all="ignore"):
        for name in ("exp", "log", "sqrt", "tanh", "abs", "isfinite"):
            np.testing.assert_allclose(getattr(greta, name)(x), getattr(np, name)(EDGES), rtol=1e-5)
        np.testing.assert_allclose(greta.sigmoid(x), 1 / (1 + np.exp(-EDGES)), rtol=1e-5)
    same(greta.maximum(x[:, None], x), np.maximum(EDGES[:, None], EDGES))
    same(x[:, None] >= x, EDGES[:, None] >= EDGES)
    same(greta.cast(x, "bool"), EDGES.astype(bool))


def test_the_widest_integers_are_exact(each):
    big = np.array([2**64 - 1, 2**63, 5, 2**63 - 1], np.uint64)
    x, signed = each.tensor(big), each.tensor([-1, 2**63 - 1, 5, 0])
    same(x > signed, [True, True, False, True])
    same(greta.equal(x, 2**64 - 1), [True, False, False, False])
    assert [int(f(x)) for f in (greta.max, greta.min, greta.argmax)] == [2**64 - 1, 5, 0]
    assert int(greta.sum(x)) == int(big.sum())
    assert int(greta.min(each.tensor([-(2**63), 0]))) == -(2**63)
    np.testing.assert_allclose(greta.fuse(lambda x: (x - 1) / 2)(x), (big - 1) / 2, rtol=1e-6)
    same(greta.top_k(x, 3)[1], [0, 1, 3])


def test_floats_at_the_ends_of_the_widest_integers_are_cast_exactly(each):
    for dtype, ends in ("int64", [-(2**63), 2**63 - 2**39]), ("uint64", [2**63, 2**64 - 2**40]):
        x = each.tensor(np.array(ends, np.float32))
        assert greta.cast(x, dtype).numpy().tolist() == ends
        assert greta.fuse(greta.cast)(x, dtype).numpy().tolist() == ends


def test_top_k_orders_nan_first_and_ties_by_index(each):
    values = np.array([[1, np.nan, 3, -np.inf, 3, -np.nan], [0, -0.0, 1e-40, -1, -1, 7]], "f")
    best, where = greta.top_k(each.tensor(values), 5)
    same(where, [[1, 5, 2, 4, 0], [5, 2, 0, 1, 3]])
    same(best, np.take_along_axis(values, where.numpy(), 1))
    same(
        greta.top_k(each.tensor(values.T), 6, axis=0, mode="smallest")[1].T,
        values.argsort(stable=True),
    )
    same(greta.argmax(each.tensor(values), axis=1), [1, 5])
    assert greta.top_k(each.tensor(values), 0)[0].shape == (2, 0)


def test_rows_of_no_element_and_of_very_many(cpu):
    nothing = cpu.empty((3, 0))
    same(greta.sum(nothing, axis=1), [0, 0, 0])
    same(greta.mean(nothing, axis=1), [np.nan] * 3)
    same(greta.cumulative_sum(nothing, axis=1, include_initial=True), np.zeros((3, 1)))
    assert greta.max(nothing, axis=0).shape == (0,)
    same(cpu.empty((0, 2))[cpu.tensor([0])], [[np.nan] * 2])

    values = np.random.default_rng(0).integers(-9, 10, (2, 300_001), np.int8)
    values[1, -1] = 10
    for x in (values, values.astype("f")):
        for name in ("sum", "max", "min", "argmax"):
            same(getattr(greta, name)(cpu.tensor(x), axis=1), getattr(np, name)(x, axis=1))
        same(greta.cumulative_sum(cpu.tensor(x), axis=1), x.cumsum(1))


@pytest.mark.parametrize("width", [40, 2056])
def test_a_rows_bits_follow_neither_the_other_rows_nor_its_strides(each, width):
    rows = 40_000 // width if each.kind != "rocm" else 3  # Enough to be loaded as vectors.
    values = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    normed = greta.fuse(
        lambda x, axis: greta.exp(x * 0.3 + 1) / greta.sum(x * x, axis=axis, keepdims=True)
    )
    for function in (greta.sum, greta.cumulative_sum, normed):
        want = function(each.tensor(values), axis=1).numpy()
        same(function(each.tensor(values[-1:]), axis=1), want[-1:])
        same(function(each.tensor(values.T.copy()), axis=0).numpy().T, want)


def test_indexing_by_tensors_and_lists(each):
    values = np.arange(120, dtype="f").reshape(4, 5, 6)
    x, a, b = each.tensor(values), np.array([[3], [-1]]), np.array([0, 2, -4], np.int32)
    for key in (
        a,
        np.s_[:, b],
        np.s_[..., a],
        (a, b),
        np.s_[a, :, b],
        np.s_[1:, a, None, b],
        np.s_[:, a, b],
    ):
        items = key if isinstance(key, tuple) else (key,)
        same(
            x[tuple(each.tensor(i) if isinstance(i, np.ndarray) else i for i in items)], values[key]
        )
    same(x[2, [1, 1]], values[2, [1, 1]])
    assert x[[]].shape == (0, 5, 6)
    same(greta.take(x, each.tensor(b), axis=-1), values[..., b])


def test_an_index_out_of_range_never_leaves_its_buffer(each):
    around = each.full(30, 7)
    for ids in (np.array([10, -11, 2**62, -(2**63)]), np.array([2**64 - 1], np.uint64)):
        same(around[10:20][each.tensor(ids)], np.zeros(len(ids)))


def test_assigning_and_operators_in_place(each):
    def program(x, make):
        x[2:4] = make([1.5, 2.5, 3.5])
        x[1:, 0] = x[:-1, 0]
        x[0] = 9
        x[4] = make([1, 2, 3])
        x[:, 1] += 1
        x *= x[0]
        x[x > 30] = -1
        return x

    values = np.arange(15, dtype="f").reshape(5, 3)
    same(program(x := each.tensor(values), each.tensor), program(values, np.array))
    same(x, values)


def test_out_may_overlap_the_operands_of_any_op():
    """ops-edges"""
    cpu = greta.device("cpu")
    calls = {
        lambda x, **out: greta.concat([x[3:], x[:3]], **out): np.s_[:],
        lambda x, **out: greta.stack([x[1], x[0]], **out): np.s_[:2],
        lambda x, **out: greta.cumulative_sum(x, axis=0, **out): np.s_[:],
        lambda x, **out: greta.sum(x, axis=0, **out): np.s_[:, 0],
        lambda x, **out: greta.take(x, cpu.tensor([5, 0, 1, 2, 3, 4]), axis=0, **out): np.s_[:],
        lambda x, **out: greta.maximum(x.T, x[0], **out): np.s_[:],
        greta.fuse(
            lambda x: x - greta.mean(x, axis=0) * greta.max(x, axis=1, keepdims=True)
        ): np.s_[:],
    }
    for call, part in calls.items():
        x = cpu.tensor(np.random.default_rng(0).standard_normal((6, 6), np.float32))
        want, out = call(x).numpy(), x[part]
        assert call(x, out=out) is out
        same(out, want)
        repeated = np.lib.stride_tricks.as_strided(np.zeros(1, "f"), want.shape, (0,) * want.ndim)
        with pytest.raises(greta.InvalidArgument, match="share their memory"):
            call(x, out=greta.from_dlpack(repeated))


def test_constructors_can_be_captured(each):
    with each.default_stream.capture() as graph:
        made = each.zeros((2, 3)), each.ones(3, "bool"), each.full(2, 7), each.arange(1, 2, 0.25)
        counted = each.arange(3)
        counted += 1
    graph.launch()
    graph.launch()
    wanted = np.zeros((2, 3), "f"), np.ones(3, bool), np.full(2, 7), np.arange(1, 2, 0.25, "f")
    for got, want in zip((*made, counted), (*wanted, np.arange(1, 4)), strict=True):
        np.testing.assert_array_equal(got.numpy(), want, strict=True)


def test_the_product_operator(cpu):
    a, v = np.arange(24, dtype="f").reshape(2, 3, 4), np.arange(4, dtype="f")
    for left, right in ((a, a[0].T), (a, v), (v, a.swapaxes(1, 2)), (v, v)):
        np.testing.assert_array_equal(
            cpu.tensor(left, "float16") @ cpu.tensor(right), left @ right, strict=True
        )
    same(cpu.tensor(a) @ greta.Weight(a[0], cpu).T, a @ a[0].T)


def test_what_released_programs_did_with_tensors_still_holds(cpu):
    x, y = cpu.zeros(2), cpu.zeros(2)
    assert (x == y, x != y, x in [y], len({x, y}), bool(x), bool(x[:0])) == (
        False,
        True,
        False,
        2,
        True,
        False,
    )
    assert isinstance(x + np.ones(2), np.ndarray)
    same(greta.add(x, True), [1, 1])
    assert greta.max(x) < 1
    assert not greta.max(x) > 1


def test_a_mask_crosses_dlpack_both_ways(cpu):
    mask = np.array([True, False])
    np.testing.assert_array_equal(np.from_dlpack(~greta.from_dlpack(mask)), ~mask, strict=True)


HUGE = 10**5000
ERRORS = [
    (lambda x: x + x.T, r"add: shapes \(2, 3\) and \(3, 2\) do not broadcast"),
    (lambda x: x + "1", "add: .* not str"),
    (lambda x: greta.exp(2.0), "exp: .* greta.Tensor, not float"),
    (lambda x: greta.where(x == 0, x, 1), "where: .* greta.equal"),
    (lambda x: x * (x != x.T), "multiply: .* greta.equal"),
    (lambda x: greta.where(x, x, 1), "where: .* bool, not of float32"),
    (lambda x: (x > 0) - (x > 1), "subtract: .* not bool"),
    (lambda x: x // 2, "floor_divide: .* not float32"),
    (lambda x: greta.argmax(x) ** -1, "pow: .* exponent"),
    (lambda x: x < HUGE, "less: a number of 16610 bits"),
    (lambda x: greta.argmax(x) * 2**64, "multiply: 18446744073709551616 is too large"),
    (lambda x: x.device.full(1, HUGE), "int64 cannot hold a number of 16610 bits"),
    (lambda x: x.device.full(1, 2, "bool"), "bool cannot hold 2"),
    (lambda x: x.device.arange(0, 5, 0), r"arange: .*\(0, 5, 0\)"),
    (lambda x: greta.sum(x, axis=2), r"sum: .*\(2, 3\) has no axis 2"),
    (lambda x: greta.sum(x, axis=(1, -1)), "sum: .* twice"),
    (lambda x: greta.mean(x, axis=0.5), "whole numbers, but got 0.5"),
    (lambda x: greta.max(x[:, :0], axis=1), r"max: .*\(2, 0\) hold no element"),
    (lambda x: greta.sum(x, axis=1, out=x), r"sum: out has shape \(2, 3\), but must have \(2,\)"),
    (lambda x: greta.equal(x, x, out=x), "equal: the type of out is float32, but must be bool"),
    (lambda x: greta.cumulative_sum(x), "needs an axis"),
    (lambda x: greta.top_k(x, 4), r"top_k: k is 4.*\(2, 3\)"),
    (lambda x: greta.gelu(x, approximate="fast"), "gelu: approximate is 'fast'"),
    (lambda x: greta.concat([x, x.T]), r"concat: shapes \(2, 3\) and \(3, 2\)"),
    (lambda x: greta.stack([]), "stack: .* list of one tensor or more"),
    (lambda x: greta.stack([x, x], axis=3), "stack: .* no axis 3"),
    (lambda x: x[x], "type of an index is float32"),
    (lambda x: x[x > 0], "greta.where"),
    (lambda x: x[[0, 2]], "from 0 to 2 .* size 2"),
    (lambda x: x[[0, 1], [0, 1, 2]], r"shapes \(2,\) and \(3,\) do not broadcast"),
    (lambda x: operator.setitem(x, [0], 1), "only slices"),
    (lambda x: operator.setitem(x, 0, x), r"shape \(2, 3\) to one of \(3,\)"),
    (lambda x: x @ x, r"b has shape \(2, 3\)"),
    (lambda x: x @ greta.Weight(x), "weight.T"),
    (lambda x: bool(x > 0), r"\(2, 3\) is not one number"),
    (
        lambda x: greta.attention(*[x[None, None]] * 3, mask=x),
        r"mask has shape \(2, 3\).*\(1, 1, 2, 2\)",
    ),
    (lambda x: greta.attention(*[x[None, None]] * 3, softcap=0), "softcap is 0"),
    (
        lambda x: greta.attention(*[x[None, None]] * 3, sinks=x[0, :1], numerics="portable"),
        "with sinks",
    ),
]


@pytest.mark.parametrize(("call", "message"), ERRORS, ids=[message for _, message in ERRORS])
def test_an_error_names_what_is_wrong(cpu, call, message):
    with pytest.raises(greta.Error, match=message):
        call(cpu.ones((2, 3)))
