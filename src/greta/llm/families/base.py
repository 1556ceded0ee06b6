"""What a family says about itself, and the decoder that most of them vary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from greta.llm import rope
from greta.llm.config import Config, Experts, Layer
from greta.llm.settings import Settings

# Tensors go by GGUF's names, which are alike in all families. These are the safetensors' names
# for them, less a prefix such as "model.". A * is the number of a layer, then of an expert.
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
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
_UNSUPPORTED = (
    *("quantization_config", "quantization", "compression_config", "per_layer_config"),
    *("mlp_bias", "rope_interleaved", "rope_traditional", "no_rope_layers", "alibi", "clip_qkv"),
    *("attn_logit_softcapping", "final_logit_softcapping", "shared_expert_intermediate_size"),
    *("use_bidirectional_attention", "add_cross_attention", "is_encoder_decoder"),
    *("attention_chunk_size", "dual_chunk_attention_config"),
)
_MOST = 4096  # layers, or values of a head: lists of that length are made before any check


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]  # in config.json
    architecture: str  # in GGUF
    describe: Callable[[Settings], Config]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for absent options
    names: Mapping[str, str] = field(default_factory=lambda: NAMES)
    transposed: bool = False  # The layers' matrices are [in, out] in safetensors.
    marker: str | None = None  # the GGUF option that tells it from others of its architecture
    # The options that a GGUF file of the architecture implies, given those that it states.
    implied: Callable[[Settings], Mapping[str, Any]] = lambda settings: {}

    def read(self, settings: Settings) -> Config:
        settings.refuse(*_UNSUPPORTED)
        if not settings.flag("is_causal", True):
            raise settings.wrong("is_causal", "true, as greta only generates text")
        return self.describe(settings.over(self.defaults))


def decoder(s: Settings, rope_block: Settings | None = None, **changes: Any) -> Config:
    """Llama's, with `changes`."""
    hidden, heads = s.count("hidden_size"), s.count("num_attention_heads")
    kv_heads = s.count("num_key_value_heads", heads)
    head_dim = s.count("head_dim", hidden // heads, _MOST)
    if heads % kv_heads:
        raise s.wrong("num_key_value_heads", f"a divisor of the {heads} heads")
    if head_dim % 2:
        raise s.wrong("head_dim", "even")
    turning = rope.read(s, rope_block or rope.block_of(s), head_dim)
    layer = Layer(rope=turning, intermediate=s.count("intermediate_size"))
    config = Config(
        vocabulary=s.count("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        stack=(layer,) * s.count("num_hidden_layers", most=_MOST),
        max_positions=min(turning.positions, 2**31 - 1),
        activation=s.choice("hidden_act", ACTIVATIONS, "silu"),
        norm_eps=s.number("rms_norm_eps", 1e-6),
        tied_embeddings=s.flag("tie_word_embeddings"),
        biased=frozenset(("attn_qkv", "attn_output") if s.flag("attention_bias") else ()),
    )
    return replace(config, **changes)


def with_layers(config: Config, where: Callable[[int], bool], **changes: Any) -> Config:
    stack = (replace(x, **changes) if where(i) else x for i, x in enumerate(config.stack))
    return replace(config, stack=tuple(stack))


def with_window(
    config: Config, s: Settings, usually: Callable[[int], bool] = lambda i: True, **changes: Any
) -> Config:
    """`sliding_window`, in the layers that `layer_types` lists, or else where it `usually` is."""
    kinds = ("full_attention", "sliding_attention")
    listed = s.get("layer_types", [kinds[usually(i)] for i in range(config.layers)])
    if not isinstance(listed, list) or [k in kinds for k in listed] != [True] * config.layers:
        raise s.wrong("layer_types", f"{' or '.join(kinds)}, for each of {config.layers} layers")
    if not (window := s.count_or_zero("sliding_window")):
        return config
    return with_layers(config, lambda i: listed[i] == kinds[1], window=window, **changes)


def experts(s: Settings, renormalize: bool) -> Experts:
    count = s.count("num_local_experts" if s.get("num_local_experts") else "num_experts")
    return Experts(count, s.count("num_experts_per_tok", most=count), renormalize)
