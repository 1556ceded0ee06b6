"""The ops of a gated delta net. All their floats are float32.

`positions` [rows, tokens] is negative for padding, which is skipped and gives zeros. Sequence s has
the rows from `offsets[s]` up to `offsets[s + 1]`. Its initial state is read from slot `slots[r, 0]`
of its first row r, or is zeros for -1. The state is written to `slots[r, 1]` after its last row,
and in decode after every row.
"""

from greta.intents import GatedDelta, Phase, ShortConvolution
from greta.ops.describe import shape_of
from greta.ops.planner import plan
from greta.ops.replay import op
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

_HEADS = "rows, tokens, heads, dim"


@op
def short_convolution(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    positions: Tensor,
    offsets: Tensor,
    slots: Tensor,
    *,
    phase: Phase = "prefill",
    stream: Stream | None = None,
) -> Tensor:
    """SiLU of the causal depthwise convolution of x [rows, tokens, channels].

    `weight` is [channels, width], and `state` [slots, width - 1, channels] has the latest inputs.
    """
    intent = ShortConvolution(
        channels=shape_of("short_convolution", "x", x, "rows, tokens, channels")[-1],
        width=shape_of("short_convolution", "weight", weight, "channels, width")[-1],
        phase=phase,
    )
    return plan(intent, x.device)(x, weight, state, positions, offsets, slots, stream=stream)


@op
def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    decay: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    positions: Tensor,
    offsets: Tensor,
    slots: Tensor,
    *,
    tiled: bool = False,
    phase: Phase = "prefill",
    stream: Stream | None = None,
) -> Tensor:
    """The gated delta rule over q, k and v [rows, tokens, heads, dim], with a result like v.

    It normalises q and k itself. A value head's state [key_dim, value_dim] shrinks by
    `exp(decay * softplus(a + dt_bias))`, and learns at the rate `sigmoid(b)`. With `tiled`, value
    head h reads key head `h % key_heads`; otherwise neighbouring value heads share one.

    A prompt that is cut into calls at multiples of 64 tokens gives the bits of one call.
    """
    *_, key_heads, key_dim = shape_of("gated_delta", "k", k, _HEADS)
    *_, value_heads, value_dim = shape_of("gated_delta", "v", v, _HEADS)
    intent = GatedDelta(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        tiled=tiled,
        phase=phase,
    )
    return plan(intent, k.device)(
        q, k, v, a, b, decay, dt_bias, state, positions, offsets, slots, stream=stream
    )
