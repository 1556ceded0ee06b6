"""Gated DeltaNet: linear attention, whose state does not grow with the sequence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from greta.llm.layers.base import MIXER_NORMS, Fused, Sublayer
from greta.llm.layers.forward import Inputs, Pass
from greta.llm.layers.norms import RMSNorm
from greta.llm.layers.state import Recurrent, Slots
from greta.llm.layers.tensors import Converted, Floats, Projections, Stack, Wanted, Weights, spans
from greta.ops.delta import gated_delta, short_convolution
from greta.ops.fuse import fuse
from greta.ops.maths import silu
from greta.ops.rows import rms_norm
from greta.runtime.tensor import Tensor

_SCRATCH = 36  # the most floats that a prefill kernel keeps for each token and value head


@fuse
def _gated_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor) -> Tensor:
    return rms_norm(x, weight, eps) * silu(gate)


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Sublayer):
    k_heads: int
    v_heads: int
    k_dim: int
    v_dim: int
    convolution: int  # the width of the short convolution, in tokens
    head_norm: RMSNorm
    tiled: bool = False  # Value head h reads key head h % k_heads, and not that of its group.

    norm_names: tuple[str, str, str] = MIXER_NORMS

    @property
    def beyond_portable(self) -> str:
        return "a model with a delta net"

    @property
    def _qkv(self) -> tuple[int, int, int]:
        return self.k_heads * self.k_dim, self.k_heads * self.k_dim, self.v_heads * self.v_dim

    @property
    def _rows(self) -> dict[str, int]:
        wide = {"attn_qkv": sum(self._qkv), "attn_gate": self._qkv[2]}
        return wide | {"ssm_beta": self.v_heads, "ssm_alpha": self.v_heads}

    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        yield from self._other_layouts(hidden)
        yield Projections(self._rows, hidden, fused="ssm_inputs", stacked=True)
        yield Projections({"ssm_out": hidden}, self._qkv[2])
        yield Floats("taps", {"ssm_conv1d.weight": (sum(self._qkv), self.convolution)})
        yield Floats("decay", {"ssm_a": (self.v_heads,)})
        yield Floats("dt_bias", {"ssm_dt.bias": (self.v_heads,)})
        yield self.head_norm.tensor("ssm_norm", self.v_dim)

    def _other_layouts(self, hidden: int) -> Iterator[Converted]:
        def joined(name: str, groups: int, **members: tuple[int, ...]) -> Converted:
            """A fused tensor whose rows form `groups` groups. Each group holds, in order, its share
            of every piece of every member."""
            sizes = [size for pieces in members.values() for size in pieces]

            def apart(matrix: Any) -> dict[str, Stack]:
                shares = iter(spans(*(size // groups for size in sizes)))
                each = [matrix[rows] for rows in spans(*[sum(sizes) // groups] * groups)]
                return {
                    f"{member}.weight": Stack(
                        [group[rows] for rows in [next(shares) for _ in pieces] for group in each]
                    )
                    for member, pieces in members.items()
                }

            return Converted(f"{name}.weight", (sum(sizes), hidden), apart)

        wide = {"attn_qkv": self._qkv, "attn_gate": self._qkv[2:]}
        narrow = dict.fromkeys(("ssm_beta", "ssm_alpha"), (self.v_heads,))
        yield joined("ssm_in", self.k_heads, **wide)
        yield joined("ssm_ba", self.k_heads, **narrow)
        yield joined("attn_qkv_gate", 1, **wide)
        yield joined("ssm_beta_alpha", 1, **narrow)
        taps = (sum(self._qkv), 1, self.convolution)
        yield Converted("ssm_filter.weight", taps, lambda x: {"ssm_conv1d.weight": x[:, 0]})
        yield Converted(
            "ssm_a_log.weight", (self.v_heads,), lambda x: {"ssm_a": -np.exp(x.astype(float))}
        )

    @property
    def state(self) -> Slots:
        recent = (self.convolution - 1, sum(self._qkv))
        return Slots((recent, (self.v_heads, self.k_dim, self.v_dim)))

    def activations(self, hidden: int) -> int:
        return hidden + sum(self._rows.values()) + sum(self._qkv) + _SCRATCH * self.v_heads

    def forward(
        self, x: Tensor, w: Weights, state: Recurrent, inputs: Inputs, run: Pass, fused: Fused
    ) -> Tensor:
        def heads(y: Tensor, count: int) -> Tensor:
            return y.reshape(*x.shape[:2], count, -1)

        recent, memory = state.pools
        where = inputs.positions, inputs.offsets, inputs.slots
        y = run.project(x, w, "ssm_inputs", **fused.first)
        qkv, gate, b, a = (y[..., columns] for columns in spans(*self._rows.values()))
        qkv = short_convolution(qkv, w.vectors["taps"], recent, *where, phase=run.phase)
        q, k, v = (qkv[..., columns] for columns in spans(*self._qkv))
        mixed = gated_delta(
            *(heads(q, self.k_heads), heads(k, self.k_heads), heads(v, self.v_heads)),
            *(a, b, w.vectors["decay"], w.vectors["dt_bias"], memory, *where),
            tiled=self.tiled,
            phase=run.phase,
        )
        weight, eps = w.vectors["ssm_norm"], self.head_norm.eps
        mixed = _gated_norm(mixed, weight, eps, heads(gate, self.v_heads))
        return run.project(mixed.reshape(*x.shape[:2], -1), w, "ssm_out", **fused.last)
