"""A plain Llama in PyTorch. It replays one step at one position, with no host work at all."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import reference
from benchmarks.shapes import EPS, ROPE_BASE
from benchmarks.sides.base import COMPILED, Setup, Team, torch_seconds
from benchmarks.works import Decode, Trial

_REPLAYS = 16  # of a decode step, for one timing


def layer(x: Tensor, positions: Tensor, angles: Tensor, weights: list[Tensor], cache: list[Tensor]):
    """For x [sequences * tokens, hidden], and keys and values [sequences, heads, slots, dim]."""
    attention_norm, qkv, output, mlp_norm, gate_up, down = weights
    keys, values = cache
    sequences, kv_heads, slots, dim = keys.shape
    heads = F.linear(_norm(x, attention_norm), qkv).view(sequences, len(positions), -1, dim)
    q, k, v = heads.transpose(1, 2).split([x.shape[1] // dim, kv_heads, kv_heads], dim=1)
    q, k = _rope(q, angles[positions]), _rope(k, angles[positions])
    keys[:, :, positions], values[:, :, positions] = k, v
    if len(positions) == 1:  # Treat the query heads of one KV head as its tokens.
        seen = (torch.arange(slots, device=x.device) <= positions)[None]
        grouped = q.reshape(sequences, kv_heads, -1, dim)
        mixed = F.scaled_dot_product_attention(grouped, keys, values, seen)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        mixed = mixed.transpose(1, 2)
    x = x + F.linear(mixed.reshape(x.shape), output)
    gate, up = F.linear(_norm(x, mlp_norm), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


def greedy(x: Tensor, norm: Tensor, head: Tensor) -> Tensor:
    return F.linear(_norm(x, norm), head).argmax(-1)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def _rope(x: Tensor, angles: Tensor) -> Tensor:
    (a, b), cos, sin = x.float().chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class TorchModel(Team):
    """One trial. Only one layer is compiled and checked; the others are allocated for timing."""

    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        ((side, work),) = trials
        self._work, self._shape, device = work, work.model.shape, setup.torch_device
        self._dtype = torch.bfloat16 if side == COMPILED else torch.float32
        self._layer, self._greedy = (
            torch.compile(f, dynamic=False, options={"coordinate_descent_tuning": True})
            if side == COMPILED
            else f
            for f in (layer, greedy)
        )
        (self._attention,) = self._shape.mixers
        self._slots, dim = work.depth + work.tokens, self._attention.head_dim
        middle = [work.depth + work.tokens // 2]
        self._positions = torch.tensor(
            middle if isinstance(work, Decode) else range(work.tokens), device=device
        )
        frequencies = ROPE_BASE ** -(torch.arange(0, dim, 2) / dim)
        self._angles = torch.outer(torch.arange(self._slots), frequencies).to(device)

    def prepare(self, trial: Trial) -> None:
        s, place = self._shape, (self._positions, self._angles)
        x = self._random(self._work.sequences * len(self._positions), s.hidden)
        weights, cache = self._new_layer()
        exact = [[tensor.float() for tensor in tensors] for tensors in (weights, cache)]
        expected = layer(x.float(), *place, *exact)
        del exact
        reference.check_rows(self._layer(x, *place, weights, cache), expected)
        head = self._random(s.vocabulary, s.hidden)
        self._greedy(x[-self._work.sequences :], weights[0], head)

    def seconds(self, trial: Trial) -> Iterator[float]:
        s, work = self._shape, self._work
        layers = [self._new_layer() for _ in range(s.layers)]
        table, norm = self._random(s.vocabulary, s.hidden), self._random(s.hidden) + 1
        count = work.sequences * len(self._positions)
        ids = torch.randint(s.vocabulary, (count,), device=table.device)

        def step() -> Tensor:
            x = table[ids]
            for weights, cache in layers:
                x = self._layer(x, self._positions, self._angles, weights, cache)
            return self._greedy(x[-work.sequences :], norm, table)

        steps, replays = (work.tokens, _REPLAYS) if isinstance(work, Decode) else (1, 1)
        return (steps * seconds for seconds in torch_seconds(step, self.setup, replays))

    def _new_layer(self) -> tuple[list[Tensor], list[Tensor]]:
        s, a, random = self._shape, self._attention, self._random
        weights = [
            random(s.hidden) + 1,
            random((a.heads + 2 * a.kv_heads) * a.head_dim, s.hidden),
            random(s.hidden, s.hidden),
            random(s.hidden) + 1,
            random(2 * s.feed_forward.width, s.hidden),
            random(s.hidden, s.feed_forward.width),
        ]
        pool = self._work.sequences, a.kv_heads, self._slots, a.head_dim
        return weights, [random(*pool), random(*pool)]

    def _random(self, *shape: int) -> Tensor:
        empty = torch.empty(shape, dtype=self._dtype, device=self.setup.torch_device)
        return empty.normal_(std=shape[-1] ** -0.5)
