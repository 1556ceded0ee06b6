"""Single ops in bfloat16, each written for greta and for PyTorch."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F

import greta
from benchmarks.shapes import EPS
from benchmarks.works import Work
from greta.dtypes import Array

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
FEW_ROWS = 16  # A matmul of up to this many rows runs as decode.


class Op(Work):
    """One op, whose operands have the shapes `inputs` and then `streamed`.

    Calls rotate through copies of the streamed operands, so that these come from memory, as in a
    model, and not from a cache. By default they are weights.
    """

    inputs: Shapes = ()
    streamed: Shapes = ()
    calls = 4  # the minimum per graph, enough to amortise the graph's launch

    def place(self, device: greta.Device, *streamed: Array) -> tuple[Any, ...]:
        """One copy of the streamed operands, as greta wants them."""
        return tuple(greta.Weight(matrix, device) for matrix in streamed)

    @abstractmethod
    def in_greta(self, *operands: Any, out: greta.Tensor | None) -> greta.Tensor: ...

    @abstractmethod
    def in_torch(self, *operands: torch.Tensor) -> torch.Tensor: ...

    def expected(self, *operands: torch.Tensor) -> torch.Tensor:
        return self.in_torch(*(operand.float() for operand in operands))


@dataclass(frozen=True)
class Product(Op):
    rows: int
    outputs: int
    depth: int

    unit = "TFLOP/s"

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.outputs}x{self.depth}"

    @property
    def amount(self) -> float:
        return 2e-12 * self.rows * self.outputs * self.depth

    @property
    def inputs(self) -> Shapes:
        return ((self.rows, self.depth),)

    @property
    def streamed(self) -> Shapes:
        return ((self.outputs, self.depth),)

    @property
    def phase(self) -> Any:
        return "decode" if self.rows <= FEW_ROWS else "prefill"

    @property
    def calls(self) -> int:
        return 32 if self.rows <= FEW_ROWS else 4

    def tiny(self) -> "Product":
        return type(self)(min(self.rows, FEW_ROWS + 1), self.outputs // 64, self.depth // 64)

    def in_greta(self, x, weight, *, out):
        return greta.linear(x, weight, phase=self.phase, out=out)

    def in_torch(self, x, weight):
        return torch.mm(x, weight.T)


class FusedLinear(Product):
    """With a bias, an activation and a residual."""

    @property
    def inputs(self) -> Shapes:
        return (self.rows, self.depth), (self.outputs,), (self.rows, self.outputs)

    def in_greta(self, x, bias, residual, weight, *, out):
        return greta.linear(
            x, weight, bias, activation="silu", residual=residual, phase=self.phase, out=out
        )

    def in_torch(self, x, bias, residual, weight):
        return F.silu(torch.mm(x, weight.T) + bias) + residual


@greta.fuse
def _capped(x: greta.Tensor, weight: greta.Weight, gate: greta.Tensor, phase: Any) -> greta.Tensor:
    return 30 * greta.tanh(greta.linear(x, weight, phase=phase) / 30) * gate


class UsersEpilogue(Product):
    """A soft cap and a gate for each column, through `greta.fuse`."""

    @property
    def name(self) -> str:
        return f"{super().name}, capped"

    @property
    def inputs(self) -> Shapes:
        return (self.rows, self.depth), (self.outputs,)

    def in_greta(self, x, gate, weight, *, out):
        return _capped(x, weight, gate, self.phase, out=out)

    def in_torch(self, x, gate, weight):
        return 30 * torch.tanh(torch.mm(x, weight.T) / 30) * gate


class GatedMLP(Product):
    """With its norm and its residual. PyTorch takes gate and up in one product."""

    @property
    def amount(self) -> float:
        return 3 * super().amount

    @property
    def inputs(self) -> Shapes:
        return (self.rows, self.depth), (self.depth,)

    @property
    def streamed(self) -> Shapes:
        return (2 * self.outputs, self.depth), (self.depth, self.outputs)

    def place(self, device, gate_up, down):
        return super().place(device, *np.split(gate_up, 2), down)

    def in_greta(self, x, norm, gate, up, down, *, out):
        return greta.gated_mlp(
            x, gate, up, down, norm=norm, eps=EPS, residual=x, phase=self.phase, out=out
        )

    def in_torch(self, x, norm, gate_up, down):
        gate, up = torch.mm(F.rms_norm(x, norm.shape, norm, EPS), gate_up.T).chunk(2, -1)
        return torch.mm(F.silu(gate) * up, down.T) + x


class EagerCall(Product):
    """The host overhead of a matmul that is too small to keep the device busy."""

    unit, amount = "calls/s", 1

    def tiny(self) -> "EagerCall":
        return self

    def in_torch(self, x, weight):
        return F.linear(x, weight)


@dataclass(frozen=True)
class CausalAttention(Op):
    tokens: int

    unit = "TFLOP/s"

    @property
    def name(self) -> str:
        return f"{self.tokens:,} tokens"

    @property
    def amount(self) -> float:
        return 2e-12 * HEADS * HEAD_DIM * self.tokens**2

    @property
    def inputs(self) -> Shapes:
        return tuple((1, heads, self.tokens, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))

    def tiny(self) -> "CausalAttention":
        return replace(self, tokens=self.tokens // 256)

    def in_greta(self, q, k, v, *, out):
        return greta.attention(q, k, v, causal=True, out=out)

    def in_torch(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def expected(self, q, k, v):
        """Repeats the KV heads: in float32, PyTorch's GQA path would materialise q @ k.T."""
        k, v = (x.float().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q.float(), k, v, is_causal=True)


class MaskedAttention(CausalAttention):
    """Multi-head attention without GQA, and with one additive mask for all heads."""

    @property
    def amount(self) -> float:
        return 2 * super().amount

    @property
    def inputs(self) -> Shapes:
        return (*[(1, HEADS, self.tokens, HEAD_DIM)] * 3, (1, 1, self.tokens, self.tokens))

    def in_greta(self, q, k, v, mask, *, out):
        return greta.attention(q, k, v, mask=mask, out=out)

    def in_torch(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    expected = Op.expected


class Streaming(Op):
    """A memory-bound op."""

    unit = "GB/s"
    calls = 16

    @property
    def amount(self) -> float:
        return self.traffic / 1e9


@dataclass(frozen=True)
class DecodeAttention(Streaming):
    """One query, over a paged cache whose pages are shuffled."""

    tokens: int

    inputs = ((1, HEADS, 1, HEAD_DIM),)

    @property
    def name(self) -> str:
        return f"{self.tokens:,} tokens"

    @property
    def traffic(self) -> int:
        return 4 * self.tokens * KV_HEADS * HEAD_DIM

    @property
    def streamed(self) -> Shapes:
        return ((self.tokens // 16, KV_HEADS, 16, HEAD_DIM),) * 2

    def tiny(self) -> "DecodeAttention":
        return replace(self, tokens=self.tokens // 256)

    def place(self, device, keys, values):
        pages = len(keys)
        cache = greta.KVCache(device, layers=1, kv_heads=KV_HEADS, head_dim=HEAD_DIM, pages=pages)
        greta.copy(cache.keys[0], device.tensor(keys))
        greta.copy(cache.values[0], device.tensor(values))
        table = np.random.default_rng(0).permutation(pages)[None]
        return cache, device.tensor(table, "int32"), device.tensor([self.tokens], "int32")

    def in_greta(self, q, cache, table, lengths, *, out):
        return greta.paged_attention(q, cache, 0, table, lengths, phase="decode", out=out)

    def in_torch(self, q, keys, values):
        k, v = (pool.transpose(0, 1).flatten(1, 2)[None] for pool in (keys, values))
        grouped = q.view(1, KV_HEADS, -1, HEAD_DIM)
        return F.scaled_dot_product_attention(grouped, k, v).reshape(q.shape)


@dataclass(frozen=True)
class Norm(Streaming):
    kind: str  # the name of the function
    rows: int
    width: int

    @property
    def name(self) -> str:
        return f"{self.kind}, {self.rows}x{self.width}"

    @property
    def traffic(self) -> int:
        """Read and written."""
        return 4 * self.rows * self.width

    @property
    def inputs(self) -> Shapes:
        return ((self.width,),)

    @property
    def streamed(self) -> Shapes:
        return ((1, self.rows, self.width),)

    def tiny(self) -> "Norm":
        return replace(self, rows=8)

    def place(self, device, x):
        return (device.tensor(x),)

    def in_greta(self, weight, x, *, out):
        return getattr(greta, self.kind)(x, weight, eps=EPS, out=out)

    def in_torch(self, weight, x):
        return getattr(F, self.kind)(x, weight.shape, weight, eps=EPS)


def _five_ops(library: Any, x: Any, y: Any) -> Any:
    return library.sigmoid(x * 0.5 + y) * x - y


def _unit_rows(library: Any, x: Any, y: Any) -> Any:
    both = x + y
    return both * library.rsqrt(library.sum(both * both, axis=-1, keepdims=True))


_CHAINS = {"chain": _five_ops, "rows": _unit_rows}
_FUSED = {name: greta.fuse(chain) for name, chain in _CHAINS.items()}


class Chain(Norm):
    """Elementwise ops on two tensors, as one function that each library fuses."""

    inputs = ()

    @property
    def traffic(self) -> int:
        return 6 * self.rows * self.width

    @property
    def streamed(self) -> Shapes:
        return super().streamed * 2

    def place(self, device, *both):
        return tuple(map(device.tensor, both))

    def in_greta(self, x, y, *, out):
        return _FUSED[self.kind](greta, x, y, out=out)

    def in_torch(self, x, y):
        return _CHAINS[self.kind](torch, x, y)
