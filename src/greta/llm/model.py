"""The decoder that every family is a case of, written with the public ops."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from greta.dtypes import DType
from greta.intents import Numerics, Phase
from greta.llm.config import Config
from greta.llm.parameters import Group
from greta.ops.attention import paged_attention, rope_cache
from greta.ops.elementwise import add, mul
from greta.ops.kv_cache import KVCache
from greta.ops.products import gated_mlp, linear, mixture_of_experts
from greta.ops.rows import embedding, layer_norm, rms_norm
from greta.ops.weight import Weight
from greta.runtime.tensor import Tensor

Weights: TypeAlias = Group[Weight, Tensor]


class Inputs(NamedTuple):
    """One step's tokens. All are on the device, so that a graph can serve every step."""

    ids: Tensor  # [sequences, tokens]
    positions: Tensor  # [sequences, tokens]
    lengths: Tensor  # [sequences], these tokens included
    page_table: Tensor  # [sequences, pages]


class Model:
    def __init__(
        self,
        config: Config,
        outer: Weights,
        layers: Sequence[Weights],
        dtype: DType,
        numerics: Numerics,
    ) -> None:
        self.config, self._outer, self._layers = config, outer, layers
        self.dtype = dtype  # of the KV cache
        self.numerics = numerics
        self._head = outer.matrices.get("output", outer.matrices["token_embd"])
        self.device = self._head.device

    @property
    def formats(self) -> tuple[str, ...]:
        """Of the weights, the commonest first."""
        matrices = (m for w in (self._outer, *self._layers) for m in w.matrices.values())
        counts = Counter(name for matrix in matrices for name in matrix.formats)
        return tuple(name for name, _ in counts.most_common())

    @property
    def bytes_per_token(self) -> int:
        """The weights that one decode step reads."""
        total = self._head.nbytes
        for layer, w in zip(self.config.stack, self._layers, strict=True):
            for matrix in w.matrices.values():
                routed = layer.experts if len(matrix.shape) == 3 else None
                total += matrix.nbytes // routed.count * routed.taken if routed else matrix.nbytes
        return total

    def named_parameters(self) -> Iterator[tuple[str, Weight | Tensor]]:
        groups = {"": self._outer, **{f"blk.{i}.": w for i, w in enumerate(self._layers)}}
        for prefix, w in groups.items():
            for table in (w.matrices, w.vectors):
                yield from ((prefix + name, table[name]) for name in table)

    def forward(self, inputs: Inputs, cache: KVCache, phase: Phase) -> Tensor:
        """The residual stream after the last layer: float32 [sequences, tokens, hidden]."""
        c, tables = self.config, self._outer.matrices
        x = embedding(inputs.ids, tables["token_embd"], numerics=self.numerics)
        if c.embedding_scale != 1:
            mul(x, c.embedding_scale, out=x)
        if c.learned_positions:
            add(
                x,
                embedding(inputs.positions, tables["position_embd"], numerics=self.numerics),
                out=x,
            )
        # A block's last product adds its result to x, unless a norm comes between.
        into = {} if c.post_norms else {"residual": x, "out": x}
        for index, w in enumerate(self._layers):
            y = self._attention(index, x, inputs, cache, phase, into)
            if c.post_norms:
                add(x, self._rms(y, w, "post_attention_norm"), out=x)
            y = self._mlp(index, x, phase, into)
            if c.post_norms:
                add(x, self._rms(y, w, "post_ffw_norm"), out=x)
        return x

    def logits(self, x: Tensor, phase: Phase) -> Tensor:
        x, norm = self._normed(x, self._outer, "output_norm")
        return linear(x, self._head, phase=phase, numerics=self.numerics, **norm)

    def _attention(
        self,
        index: int,
        x: Tensor,
        inputs: Inputs,
        cache: KVCache,
        phase: Phase,
        into: dict[str, Any],
    ) -> Tensor:
        c, layer, w = self.config, self.config.stack[index], self._layers[index]
        sequences, tokens = inputs.ids.shape
        x, norm = self._normed(x, w, "attn_norm")
        heads = self._project(x, w, "attn_qkv", phase, **norm).reshape(
            sequences, tokens, -1, c.head_dim
        )
        q, k, v = (
            heads[:, :, : c.heads],
            heads[:, :, c.heads : -c.kv_heads],
            heads[:, :, -c.kv_heads :],
        )
        if c.head_norms:
            q = self._rms(q, w, "attn_q_norm")
            k = self._rms(k, w, "attn_k_norm")
        q = rope_cache(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            inputs.positions,
            cache,
            index,
            inputs.page_table,
            frequencies=layer.rope.frequencies,
            rotary_dim=2 * len(layer.rope.frequencies),
            interleaved=c.interleaved_rope,
            scale=layer.rope.scale,
            numerics=self.numerics,
        )
        narrow = self.numerics == "invariant"
        mixed = paged_attention(
            q,
            cache,
            index,
            inputs.page_table,
            inputs.lengths,
            window=layer.window,
            scale=c.attention_scale,
            out_dtype=w.matrices["attn_output"].input_dtype if narrow else None,
            phase=phase,
            numerics=self.numerics,
        )
        mixed = mixed.transpose(1, 2).reshape(sequences, tokens, -1)
        return self._project(mixed, w, "attn_output", phase, **into)

    def _mlp(self, index: int, x: Tensor, phase: Phase, into: dict[str, Any]) -> Tensor:
        c, experts, w = self.config, self.config.stack[index].experts, self._layers[index]
        x, norm = self._normed(x, w, "ffn_norm")
        if not c.gated:
            wide = self._project(x, w, "ffn_up", phase, activation=c.activation, **norm)
            return self._project(wide, w, "ffn_down", phase, **into)
        matrices = (w.matrices[name] for name in ("ffn_gate", "ffn_up", "ffn_down"))
        options = {"activation": c.activation, "phase": phase, **norm, **into}
        options["numerics"] = self.numerics
        if experts is None:
            return gated_mlp(x, *matrices, **options)
        router = w.matrices["ffn_gate_inp"]
        return mixture_of_experts(
            x, router, *matrices, top_k=experts.taken, renormalize=experts.renormalize, **options
        )

    def _normed(self, x: Tensor, w: Weights, name: str) -> tuple[Tensor, dict[str, Any]]:
        """A product's input, and its options. It takes an RMS norm in its own pass."""
        weight, eps = w.vectors[name], self.config.norm_eps
        if self.config.norm == "layer":
            return layer_norm(x, weight, w.vectors[f"{name}.bias"], eps, numerics=self.numerics), {}
        return x, {"norm": weight, "eps": eps}

    def _rms(self, x: Tensor, w: Weights, name: str) -> Tensor:
        return rms_norm(x, w.vectors[name], self.config.norm_eps, numerics=self.numerics)

    def _project(self, x: Tensor, w: Weights, name: str, phase: Phase, **options: Any) -> Tensor:
        bias = w.vectors.get(f"{name}.bias")
        return linear(x, w.matrices[name], bias, phase=phase, numerics=self.numerics, **options)
