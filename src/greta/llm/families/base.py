"""`Family`: how to read a model architecture from config.json or from GGUF."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from greta.llm.config import Config
from greta.llm.settings import Settings

# Tensors go by GGUF's names, which are alike in all families. This maps the safetensors' names to
# them, less a prefix such as "model.". A * is the number of a layer, then of an expert. A GGUF name
# that ends in ".bias" or ".scale" is complete, and gets no further suffix.
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "layers.*.input_layernorm": "blk.*.attn_norm",
    "layers.*.self_attn.q_proj": "blk.*.attn_q",
    "layers.*.self_attn.k_proj": "blk.*.attn_k",
    "layers.*.self_attn.v_proj": "blk.*.attn_v",
    "layers.*.self_attn.q_norm": "blk.*.attn_q_norm",
    "layers.*.self_attn.k_norm": "blk.*.attn_k_norm",
    "layers.*.self_attn.o_proj": "blk.*.attn_output",
    "layers.*.post_attention_layernorm": "blk.*.ffn_norm",
    "layers.*.mlp.gate_proj": "blk.*.ffn_gate",
    "layers.*.mlp.up_proj": "blk.*.ffn_up",
    "layers.*.mlp.down_proj": "blk.*.ffn_down",
    "layers.*.mlp.gate": "blk.*.ffn_gate_inp",
    "layers.*.mlp.experts.*.gate_proj": "blk.*.ffn_gate.*",
    "layers.*.mlp.experts.*.up_proj": "blk.*.ffn_up.*",
    "layers.*.mlp.experts.*.down_proj": "blk.*.ffn_down.*",
    "layers.*.mlp.experts.gate_up_proj": "blk.*.ffn_gate_up_exps",
    "layers.*.mlp.experts.down_proj": "blk.*.ffn_down_exps",
}
_UNSUPPORTED = (
    *("quantization_config", "quantization", "compression_config", "per_layer_config"),
    *("rope_interleaved", "rope_traditional", "no_rope_layers", "alibi", "clip_qkv"),
    *("attn_logit_softcapping", "final_logit_softcapping", "shared_expert_intermediate_size"),
    *("use_bidirectional_attention", "add_cross_attention", "is_encoder_decoder"),
    *("attention_chunk_size", "dual_chunk_attention_config"),
)


@dataclass(frozen=True, kw_only=True)
class Family:
    describe: Callable[[Settings], Config]
    understands: tuple[str, ...] = ()  # options that are refused in other families

    # In safetensors:
    model_types: tuple[str, ...]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' defaults
    names: Mapping[str, str] = field(default_factory=lambda: NAMES)
    transposed: str | None = None  # a pattern for the matrices of floats that are [in, out]
    norm_offset: float = 0  # It is added to the norms' weights.

    # In GGUF:
    architecture: str
    marker: str | None = None  # the option that distinguishes it from others of its architecture
    interleaved_in_gguf: bool = False  # The converter has permuted Q and K for interleaved RoPE.
    # Its own GGUF options, with config.json's names for them.
    gguf_options: Mapping[str, str] = field(default_factory=dict)
    # The options that a GGUF file implies, given those that it states and its tensors' names (under
    # the key "tensors").
    implied: Callable[[Settings], Mapping[str, Any]] = lambda settings: {}

    def read(self, settings: Settings) -> Config:
        foreign = settings.without(*self.understands)
        foreign.refuse(*_UNSUPPORTED)
        if not foreign.flag("is_causal", True):
            raise settings.wrong("is_causal", "true, as greta runs this family only as a decoder")
        return self.describe(settings.over(self.defaults))
