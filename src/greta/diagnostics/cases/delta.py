"""The gated delta net."""

from typing import Any

import numpy as np

from greta.diagnostics.cases.table import PHASES, Case, Draw, case, ints
from greta.dtypes import Array
from greta.intents import GatedDelta, Phase, ShortConvolution

_SLOTS = 8


def _batch(
    lengths: list[int], tokens: int, offsets: list[int], slots: list[list[int]]
) -> dict[str, Array]:
    """A batch of left-padded rows with `lengths` tokens.

    Rows outside any sequence get slots too.
    """
    real = np.arange(tokens) >= tokens - np.array(lengths)[:, None]
    return dict(
        positions=ints(np.where(real, real.cumsum().reshape(real.shape), -1)),
        offsets=ints(offsets + offsets[-1:] * (len(lengths) + 1 - len(offsets))),
        slots=ints(slots + [[0, _SLOTS - 1]] * (len(lengths) - len(slots))),
    )


def _crowd(phase: Phase) -> dict[str, Array]:
    """A sequence with padding in its middle, a new one, one of padding alone, and a short one.

    Of the first sequence's rows, one writes the slot that it started from, and one writes none.
    """
    lengths, tokens = ([13, 0, 7, 13], 13) if phase == "prefill" else ([1, 0, 1, 1], 1)
    slots = [[1, 1], [2, 5], [2, -1], [2, 6], [-1, 0], [2, 3], [2, 4]]
    return _batch([*lengths, min(tokens, 9), 0, 1, 0], tokens, [0, 4, 5, 6, 7], slots)


def _astray() -> dict[str, Array]:
    """Offsets and slots that are out of range, on both sides."""
    return _batch([1, 1, 1], 1, [-5, 1, 2, 2**31 - 1], [[_SLOTS, 2], [1, -1], [-7, _SLOTS]])


def _columns(r: Draw, positions: Array, *shape: int) -> Array:
    """A slice of a wider tensor, with NaN for the padding."""
    wide = r.floats(*positions.shape, int(np.prod(shape)) + 3)
    wide[positions < 0] = np.nan
    return wide[..., 3:].reshape(*positions.shape, *shape)


def _convolution(r: Draw, phase: Phase, batch: dict[str, Array], channels: int) -> Case:
    return Case(
        ShortConvolution(channels=channels, width=4, phase=phase),
        out=None,
        written=("state",),
        x=_columns(r, batch["positions"], channels),
        weight=r.floats(channels, 4),
        state=r.floats(_SLOTS, 3, channels),
        **batch,
    )


def _delta(r: Draw, phase: Phase, batch: dict[str, Array], **sizes: Any) -> Case:
    usual: dict[str, Any] = dict(key_heads=2, value_heads=4, key_dim=32, value_dim=16)
    intent, positions = GatedDelta(phase=phase, **usual | sizes), batch["positions"]
    heads = intent.value_heads
    return Case(
        intent,
        out=None,
        written=("state",),
        q=_columns(r, positions, intent.key_heads, intent.key_dim),
        k=_columns(r, positions, intent.key_heads, intent.key_dim),
        v=_columns(r, positions, heads, intent.value_dim),
        a=_columns(r, positions, heads),
        b=_columns(r, positions, heads),
        decay=-np.geomspace(0.02, 2, heads, dtype=np.float32),
        dt_bias=r.floats(heads),
        state=r.floats(_SLOTS, heads, intent.key_dim, intent.value_dim),
        **batch,
    )


@case(*PHASES, phase=PHASES)
def convolution(r: Draw, phase: Phase) -> Case:
    return _convolution(r, phase, _crowd(phase), 261)


@case(phase=PHASES)
def convolution_astray(r: Draw, phase: Phase) -> Case:
    return _convolution(r, phase, _astray(), 5)


@case(phase=PHASES)
def delta(r: Draw, phase: Phase) -> Case:
    return _delta(r, phase, _crowd(phase))


@case(phase=PHASES)
def delta_astray(r: Draw, phase: Phase) -> Case:
    return _delta(r, phase, _astray(), tiled=True)


@case(*PHASES, phase=PHASES)
def delta_full_size(r: Draw, phase: Phase) -> Case:
    batch = _batch([18], 19, [0, 1], [[1, 1]])
    batch = batch if phase == "prefill" else _batch([1, 1], 1, [0, 2], [[1, 1]] * 2)
    return _delta(r, phase, batch, key_heads=1, value_heads=2, key_dim=128, value_dim=128)


@case(phase=PHASES)
def delta_awkward(r: Draw, phase: Phase) -> Case:
    """One key head repeats a key, which is learnt in full, and the other has a key of zeros.

    Head 0 never forgets, and head 1 has a small softplus and a large rate. Head 2 forgets either
    everything or nothing, at random, and head 3 has saturated gates.
    """
    rows, tokens = (1, 34) if phase == "prefill" else (12, 1)
    made = _delta(r, phase, _batch([tokens] * rows, tokens, [0, rows], [[1, 2]] * rows))
    q, k, a, b = (made.operands[name] for name in "qkab")
    k[:, :, 0], b[..., :2] = k[0, 0, 0], 20
    q[-1, -1, 1] = k[0, 0, 1] = 0
    a[..., 1] -= 12
    a[..., 2] = r.choice([50, -6], (rows, tokens))
    a[..., 3], b[..., 3] = r.choice([-200, 200], (2, rows, tokens))
    made.operands["decay"][:] = 0, -1000, -2, -0.5
    return made
