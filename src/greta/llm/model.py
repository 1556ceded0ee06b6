"""The Llama family, written with the public ops."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from greta import telemetry
from greta.intents import Phase
from greta.llm.checkpoint import Checkpoint
from greta.ops.attention import paged_attention, rope_cache
from greta.ops.kv_cache import KVCache
from greta.ops.products import gated_mlp, linear
from greta.ops.rows import embedding
from greta.ops.weight import Weight
from greta.runtime.device import Device
from greta.runtime.tensor import Tensor


class Inputs(NamedTuple):
    """One step's tokens. All are on the device, so that a graph can serve every step."""

    ids: Tensor  # [sequences, tokens]
    positions: Tensor  # [sequences, tokens]
    lengths: Tensor  # [sequences], these tokens included
    page_table: Tensor  # [sequences, pages]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    qkv_bias: Tensor | None
    output: Weight
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate: Weight
    up: Weight
    down: Weight


class Model:
    def __init__(self, checkpoint: Checkpoint, device: Device, quantize: str | None) -> None:
        self.config = config = checkpoint.config
        self.device, self._format = device, quantize
        table, head = "model.embed_tokens.weight", "lm_head.weight"
        if config.tied_embeddings and table not in checkpoint.names:
            table = head  # Exports keep either name, or both.
        matrix = checkpoint.tensor(table, config.vocabulary, config.hidden)
        self.dtype = matrix.dtype
        self.embeddings = self.head = Weight(matrix, device)
        if not config.tied_embeddings:
            self.head = Weight(checkpoint.tensor(head, config.vocabulary, config.hidden), device)
        self.norm = device.tensor(checkpoint.tensor("model.norm.weight", config.hidden), "float32")
        self.layers = [self._load_layer(checkpoint, index) for index in range(config.layers)]

    def _load_layer(self, checkpoint: Checkpoint, index: int) -> Layer:
        c, prefix = self.config, f"model.layers.{index}"

        def weight(columns: int, rows: dict[str, int]) -> Weight:
            parts = [
                checkpoint.tensor(f"{prefix}.{name}.weight", size, columns)
                for name, size in rows.items()
            ]
            return Weight(parts, self.device, self._format)

        def vector(kind: str, rows: dict[str, int]) -> Tensor:
            parts = [
                checkpoint.tensor(f"{prefix}.{name}.{kind}", size) for name, size in rows.items()
            ]
            return self.device.tensor(np.concatenate(parts), "float32")

        q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        output = {"self_attn.o_proj": c.hidden}
        layer = Layer(
            attention_norm=vector("weight", {"input_layernorm": c.hidden}),
            qkv=weight(c.hidden, qkv),
            qkv_bias=vector("bias", qkv) if c.attention_bias else None,
            output=weight(q, output),
            output_bias=vector("bias", output) if c.attention_bias else None,
            mlp_norm=vector("weight", {"post_attention_layernorm": c.hidden}),
            gate=weight(c.hidden, {"mlp.gate_proj": c.intermediate}),
            up=weight(c.hidden, {"mlp.up_proj": c.intermediate}),
            down=weight(c.intermediate, {"mlp.down_proj": c.hidden}),
        )
        telemetry.emit("model.loading", model=checkpoint.name, done=index + 1, total=c.layers)
        return layer

    @property
    def bytes_per_token(self) -> int:
        """The weights that one decode step reads."""
        weights = (
            w for layer in self.layers for w in vars(layer).values() if isinstance(w, Weight)
        )
        return self.head.nbytes + sum(weight.nbytes for weight in weights)

    def forward(self, inputs: Inputs, cache: KVCache, phase: Phase) -> Tensor:
        """The residual stream after the last layer: float32 [sequences, tokens, hidden]."""
        c, (sequences, tokens) = self.config, inputs.ids.shape
        x = embedding(inputs.ids, self.embeddings)
        for index, layer in enumerate(self.layers):
            qkv = linear(
                x, layer.qkv, layer.qkv_bias, norm=layer.attention_norm, eps=c.norm_eps, phase=phase
            )
            heads = qkv.reshape(sequences, tokens, -1, c.head_dim).transpose(1, 2)
            q, k, v = heads[:, : c.heads], heads[:, c.heads : -c.kv_heads], heads[:, -c.kv_heads :]
            q = rope_cache(
                q,
                k,
                v,
                inputs.positions,
                cache,
                index,
                inputs.page_table,
                frequencies=c.frequencies,
            )
            mixed = paged_attention(q, cache, index, inputs.page_table, inputs.lengths, phase=phase)
            mixed = mixed.transpose(1, 2).reshape(sequences, tokens, -1)
            linear(mixed, layer.output, layer.output_bias, residual=x, out=x, phase=phase)
            gated_mlp(
                x,
                layer.gate,
                layer.up,
                layer.down,
                activation=c.activation,
                norm=layer.mlp_norm,
                eps=c.norm_eps,
                residual=x,
                out=x,
                phase=phase,
            )
        return x

    def logits(self, x: Tensor, phase: Phase) -> Tensor:
        return linear(x, self.head, norm=self.norm, eps=self.config.norm_eps, phase=phase)
