"""The gated delta net's ops: against transformers, and with the same bits in any call."""

from itertools import pairwise

import numpy as np
import pytest

import greta
from greta.diagnostics.cases import CASES
from greta.ops.delta import gated_delta, short_convolution
from tests.support import guarded

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 4, 32, 16
KEYS = KEY_HEADS * KEY_DIM
CHANNELS = 2 * KEYS + HEADS * VALUE_DIM
SLOTS = 4

random = np.random.default_rng(0)
WEIGHT, DT_BIAS = (random.standard_normal(shape, "f") for shape in ((CHANNELS, 4), HEADS))
DECAY = np.float32([-0.01, -0.1, -1, -30])
# A token has the convolution's inputs, and then a and b.
PROMPT, OTHER = (random.standard_normal((n, CHANNELS + 2 * HEADS), "f") for n in (83, 5))


class Net:
    """The two ops, one after the other. Every slot starts as NaN."""

    def __init__(self, dev, tiled=False):
        self.dev, self.tiled = dev, tiled
        shapes = (SLOTS, 3, CHANNELS), (SLOTS, HEADS, KEY_DIM, VALUE_DIM)
        self.states = [dev.tensor(np.full(shape, np.nan, "f")) for shape in shapes]

    def step(self, phase, width, *sequences, spare=0):
        """The results of each sequence, which is its rows of tokens and their two slots."""
        rows = [row for own, _ in sequences for row in own] + [PROMPT[:0]] * spare
        x = np.full((len(rows), width, PROMPT.shape[1]), np.nan, "f")
        positions, slots = np.full(x.shape[:2], -1), np.zeros((len(rows), 2))
        for i, row in enumerate(rows):
            x[i, width - len(row) :], positions[i, width - len(row) :] = row, range(len(row))
        slots[: len(rows) - spare] = np.vstack(
            [np.broadcast_to(own, (len(each), 2)) for each, own in sequences]
        )
        offsets = np.cumsum([0, *(len(own) for own, _ in sequences)])
        padded = np.pad(offsets, (0, len(rows) - len(sequences)), "edge")

        tensor = self.dev.tensor
        x, batch = tensor(x), [tensor(each, "int32") for each in (positions, padded, slots)]
        y = short_convolution(
            x[..., :CHANNELS], tensor(WEIGHT), self.states[0], *batch, phase=phase
        )
        q, k = (y[..., at : at + KEYS].reshape(*x.shape[:2], -1, KEY_DIM) for at in (0, KEYS))
        v = y[..., 2 * KEYS :].reshape(*x.shape[:2], HEADS, VALUE_DIM)
        gates = x[..., CHANNELS:-HEADS], x[..., -HEADS:], tensor(DECAY), tensor(DT_BIAS)
        out = gated_delta(q, k, v, *gates, self.states[1], *batch, tiled=self.tiled, phase=phase)
        out = out.numpy()
        assert not out[positions < 0].any()
        return [out[a:b][positions[a:b] >= 0] for a, b in pairwise(offsets)]

    def state(self, slot):
        return [x.numpy()[slot] for x in self.states]

    def bits(self, slot, *results):
        return [x.tobytes() for x in (np.concatenate(results), *self.state(slot))]


def cut(tokens, width):
    return [tokens[at : at + width] for at in range(0, len(tokens), width)]


def by_transformers(tokens, tiled):
    """The results and the final state."""
    import torch
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    x, a, b = torch.tensor(tokens)[None].split([CHANNELS, HEADS, HEADS], -1)
    y = qwen.causal_conv1d_fn(x.mT, torch.tensor(WEIGHT), activation="silu").mT
    q, k, v = y.split([KEYS, KEYS, HEADS * VALUE_DIM], -1)
    q, k = (x.unflatten(-1, (KEY_HEADS, KEY_DIM)) for x in (q, k))
    each = HEADS // KEY_HEADS
    q, k = (x.tile(each, 1) if tiled else x.repeat_interleave(each, 2) for x in (q, k))
    out, state = qwen.torch_recurrent_gated_delta_rule(
        q,
        k,
        v.unflatten(-1, (HEADS, VALUE_DIM)),
        torch.tensor(DECAY) * torch.nn.functional.softplus(a + torch.tensor(DT_BIAS)),
        b.sigmoid(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return out[0].numpy(), state[0].numpy()


@pytest.mark.parametrize("tiled", [False, True])
def test_prefill_from_off_the_grid_and_then_decode_match_transformers(dev, tiled):
    net = Net(dev, tiled)
    results = net.step("prefill", 2, ([PROMPT[:2]], (-1, 1)))
    results += net.step("prefill", 32, (cut(PROMPT[2:80], 32), (1, 2)))
    results += net.step("decode", 1, (cut(PROMPT[80:], 1), (2, 2)))
    want, state = by_transformers(PROMPT, tiled)
    np.testing.assert_allclose(np.concatenate(results), want, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(net.state(2)[1], state, rtol=1e-5, atol=2e-6)
    np.testing.assert_array_equal(net.state(2)[0], PROMPT[-3:, :CHANNELS])


def test_prefill_has_the_same_bits_in_any_rows_calls_and_company(dev):
    net = Net(dev)
    (whole,) = net.step("prefill", 128, ([PROMPT], (-1, 0)))
    want = net.bits(0, whole)

    net = Net(dev)
    ragged = np.split(PROMPT, [1, 21, 21, 40, 60, 63])
    others = ([OTHER], (-1, 0)), ([OTHER[:2], OTHER[2:]], (-1, 1))
    _, got, _ = net.step("prefill", 20, others[0], (ragged, (-1, 2)), others[1], spare=1)
    assert net.bits(2, got) == want

    net = Net(dev)
    (first,) = net.step("prefill", 32, (cut(PROMPT[:64], 32), (-1, 3)))
    (second,) = net.step("prefill", 1, (cut(PROMPT[64:], 1), (3, 3)))
    assert net.bits(3, first, second) == want

    (shorter,) = net.step("prefill", 21, ([PROMPT[:21]], (-1, 0)))
    assert shorter.tobytes() == whole[:21].tobytes()


def test_a_replay_in_one_call_has_the_bits_of_decoding_step_by_step(dev):
    net, rows = Net(dev), cut(PROMPT[:5], 1)
    steps = [net.step("decode", 1, ([row], (0 if i else -1, 0)))[0] for i, row in enumerate(rows)]
    replayed = [*rows[:2], PROMPT[:0], *rows[2:]]
    _, got = net.step("decode", 1, ([OTHER[:1]], (0, 2)), (replayed, (-1, 1)), spare=1)
    assert net.bits(1, got) == net.bits(0, *steps)


def test_decode_can_go_back_to_the_state_after_any_row(dev):
    rows, stepped, at_once = cut(PROMPT[:3], 1), Net(dev), Net(dev)
    (results,) = at_once.step("decode", 1, (rows, [(-1, 2), (-1, 0), (-1, 3)]))
    for i, slot in enumerate((2, 0, 3)):
        (result,) = stepped.step("decode", 1, ([rows[i]], (1 if i else -1, 1)))
        assert at_once.bits(slot, results[i : i + 1]) == stepped.bits(1, result)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_offsets_that_do_not_ascend_stay_within_the_tensors(dev, phase):
    """What the results are is not defined, so only the poison around them tells."""
    for name in ("convolution", "delta"):
        case = CASES[f"{name}-{phase}"]()
        case.operands["offsets"][:] = [7, 2, 2**31 - 1, -(2**31), 5, 1, 8, 0, 3]
        guarded.run(dev, case)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("offsets", lambda x: x[1:], r"offsets has shape \(8,\), but must be \[9\]"),
        ("slots", lambda x: x[:, :1], r"slots has shape \(8, 1\), but must be \[8, 2\]"),
        ("state", lambda x: x[::2], "state has the strides .* but must be contiguous"),
        ("state", lambda x: x[:, 1:], r"state has shape .* but must be \[slots, 4, 32, 16\]"),
        ("k", lambda x: x[..., :24], "key_dim is 24, but must be one of 16, 32, 64, 128"),
        ("v", lambda x: x[:, :, :3], "3 value heads cannot share 2 key heads evenly"),
        ("phase", lambda _: "decode", "a row has 13 tokens, but in decode must have one"),
    ],
)
def test_bad_operands_are_named(cpu, name, change, message):
    given = {key: cpu.tensor(x) for key, x in CASES["delta-prefill"]().operands.items()}
    with pytest.raises(greta.InvalidArgument, match=message):
        gated_delta(**given | {name: change(given.get(name))})
