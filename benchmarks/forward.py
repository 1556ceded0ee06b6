"""A random model's forward pass in plain PyTorch and float32. It shares no code with greta."""

import math

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import shapes
from benchmarks.models import PERIOD, Matrix, Model, distinct_rows


class Forward:
    """The gguf package decodes the weights. Matmuls compute only the PERIOD distinct rows."""

    def __init__(self, model: Model) -> None:
        self._shape, self._matrices = model.shape, model.matrices
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._floats = {
            name: torch.from_numpy(values).to(self._device) for name, values in model.floats.items()
        }
        self._decoded = {
            (kind, n): torch.tensor(gguf.dequantize(distinct_rows(kind, n), kind)).to(self._device)
            for kind, n in {(m.kind, m.columns) for m in self._matrices.values()}
        }

    def logits(self, ids: list[int], last: int) -> Tensor:
        s, table = self._shape, self._matrices["token_embd.weight"]
        x = self._rows(table)[(table.start + torch.tensor(ids)) % PERIOD]
        for layer, mixer in s.each_layer():
            mix = self._delta_net if isinstance(mixer, shapes.DeltaNet) else self._attention
            x = x + mix(self._norm(x, f"{layer}attn_norm"), layer, mixer)
            x = x + self._feed_forward(self._norm(x, layer + s.family.second_norm), layer)
        return self._linear(self._norm(x[-last:], "output_norm"), s.head.split(".")[0]).cpu()

    def route(self, x: Tensor, layer: str) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their routing weights."""
        scores = self._linear(x, f"{layer}ffn_gate_inp")
        scores, chosen = scores.topk(self._shape.feed_forward.top_k)
        return chosen, scores.softmax(1)

    def _rows(self, matrix: Matrix) -> Tensor:
        return self._decoded[matrix.kind, matrix.columns]

    def _linear(self, x: Tensor, name: str, experts: Tensor | None = None) -> Tensor:
        """With `experts` [tokens, top_k], x is [tokens, 1 or top_k, columns]."""
        m, bias = self._matrices[f"{name}.weight"], self._floats.get(f"{name}.bias")
        products = F.linear(x, self._rows(m))
        rows = m.start + torch.arange(m.shape[-2], device=self._device)
        if experts is None:
            y = products[:, rows % PERIOD]
            return y if bias is None else y + bias
        rows = rows + experts[..., None] * len(rows)
        y = products.expand(*experts.shape, -1).gather(2, rows % PERIOD)
        return y if bias is None else y + bias[experts]

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self._floats[f"{name}.weight"], shapes.EPS)

    def _attention(self, x: Tensor, layer: str, block: shapes.Attention) -> Tensor:
        tokens, gate = len(x), 1
        q, k, v = (
            self._linear(x, f"{layer}attn_{part}").reshape(tokens, -1, block.head_dim)
            for part in "qkv"
        )
        if isinstance(block, shapes.GatedAttention):
            q, gate = q[:, ::2], q[:, 1::2].sigmoid()
        if isinstance(block, shapes.NormedAttention):
            q, k = self._norm(q, f"{layer}attn_q_norm"), self._norm(k, f"{layer}attn_k_norm")
        q, k = _rope(q, block), _rope(k, block)
        k, v = (y.repeat_interleave(block.heads // block.kv_heads, 1) for y in (k, v))
        seen = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).tril()
        if isinstance(block, shapes.SinkAttention):
            sinks = self._floats[f"{layer}attn_sinks.weight"]
            mixed = _with_sinks(q, k, v, seen.triu(1 - (block.window or tokens)), sinks)
        else:
            heads = (y.transpose(0, 1).contiguous()[None] for y in (q, k, v))
            mixed = F.scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1)
        return self._linear((mixed * gate).flatten(1), f"{layer}attn_output")

    def _delta_net(self, x: Tensor, layer: str, block: shapes.DeltaNet) -> Tensor:
        tokens, dim, floats = len(x), block.head_dim, self._floats
        padded = F.pad(self._linear(x, f"{layer}attn_qkv"), (0, 0, block.taps - 1, 0))
        qkv = (padded.unfold(0, block.taps, 1) * floats[f"{layer}ssm_conv1d.weight"]).sum(2)
        counts = [block.k_heads, block.k_heads, block.v_heads]
        q, k, v = F.silu(qkv).reshape(tokens, -1, dim).split(counts, 1)
        # In a GGUF file, value head h reads key head h % k_heads.
        q, k = (F.normalize(y, dim=2).repeat(1, block.v_heads // block.k_heads, 1) for y in (q, k))
        steps = F.softplus(self._linear(x, f"{layer}ssm_alpha") + floats[f"{layer}ssm_dt.bias"])
        decays = (steps * floats[f"{layer}ssm_a"]).exp()
        strengths = self._linear(x, f"{layer}ssm_beta").sigmoid()
        mixed = self._norm(_delta_rule(q * dim**-0.5, k, v, decays, strengths), f"{layer}ssm_norm")
        gate = F.silu(self._linear(x, f"{layer}attn_gate"))
        return self._linear(mixed.flatten(1) * gate, f"{layer}ssm_out")

    def _feed_forward(self, x: Tensor, layer: str) -> Tensor:
        block = self._shape.feed_forward
        if not isinstance(block, shapes.Experts):
            return self._mlp(x, layer)
        chosen, shares = self.route(x, layer)
        y = (shares[..., None] * self._mlp(x[:, None], layer, "_exps", chosen)).sum(1)
        if isinstance(block, shapes.ExpertsWithShared):
            share = (x @ self._floats[f"{layer}ffn_gate_inp_shexp.weight"]).sigmoid()
            y = y + share[:, None] * self._mlp(x, layer, "_shexp")
        return y

    def _mlp(
        self, x: Tensor, layer: str, suffix: str = "", experts: Tensor | None = None
    ) -> Tensor:
        gate, up = (self._linear(x, f"{layer}ffn_{p}{suffix}", experts) for p in ("gate", "up"))
        if isinstance(self._shape.feed_forward, shapes.ClampedExperts):
            gate = gate.clamp(max=7)
            wide = gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
        else:
            wide = F.silu(gate) * up
        return self._linear(wide, f"{layer}ffn_down{suffix}", experts)


def _rope(x: Tensor, block: shapes.Attention) -> Tensor:
    """x is [tokens, heads, head_dim]. Rotated pairs come out as halves, which changes no score."""
    dim, scale = block.rotary_dim, 1.0
    pairs = torch.arange(dim // 2, device=x.device)
    frequencies = shapes.ROPE_BASE ** (-2 * pairs / dim)
    if isinstance(block, shapes.SinkAttention):
        # YaRN interpolates the pairs that rotate less than once over the original context, keeps
        # those that rotate over 32 times, and blends the rest.
        fast, slow = (
            dim / 2 * math.log(block.yarn_context / (2 * math.pi * turns), shapes.ROPE_BASE)
            for turns in (32, 1)
        )
        slowed = ((pairs - fast) / (slow - fast)).clamp(0, 1)
        frequencies = frequencies.lerp(frequencies / block.yarn_factor, slowed)
        scale += 0.1 * math.log(block.yarn_factor)
    angles = torch.arange(len(x), device=x.device)[:, None, None] * frequencies
    cos, sin = scale * angles.cos(), scale * angles.sin()
    if type(block) is shapes.Attention:  # Llama's GGUF files interleave the pairs.
        a, b = x[..., :dim:2], x[..., 1:dim:2]
    else:
        a, b = x[..., :dim].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., dim:]], -1)


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more score in the softmax, with no value."""
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(~seen, -math.inf)
    total = scores.logsumexp(2, keepdim=True).logaddexp(sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, decays: Tensor, strengths: Tensor) -> Tensor:
    """The recurrence: decay each head's state, then move its value for the key towards v."""
    memory, results = q.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    rows = (y[:, :, None] for y in (q, k, v, decays[..., None], strengths[..., None]))
    for query, key, value, decay, strength in zip(*rows, strict=True):
        memory *= decay
        memory.baddbmm_(key.mT, strength * (value - key @ memory))
        results.append(query @ memory)
    return torch.stack(results)[:, :, 0]
