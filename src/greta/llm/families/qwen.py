"""Qwen2 adds biases to q, k and v. Qwen3 norms each head instead. Both may have experts."""

from typing import Any

from greta.llm.config import Config
from greta.llm.families.base import NAMES, Family
from greta.llm.families.decoder import (
    attention,
    decoder,
    depth,
    experts,
    mlp,
    norm,
    sparse_or_dense,
    windowed,
)
from greta.llm.layers import Experts, SelfAttention
from greta.llm.settings import Settings

SHARED = "shared_expert_intermediate_size"
SHARED_NAMES = NAMES | {
    "layers.*.mlp.shared_expert.gate_proj": "blk.*.ffn_gate_shexp",
    "layers.*.mlp.shared_expert.up_proj": "blk.*.ffn_up_shexp",
    "layers.*.mlp.shared_expert.down_proj": "blk.*.ffn_down_shexp",
    "layers.*.mlp.shared_expert_gate": "blk.*.ffn_gate_inp_shexp",
}


def with_shared_expert(s: Settings, **changes: Any) -> Experts:
    return experts(
        s,
        "moe_intermediate_size",
        renormalize=s.flag("norm_topk_prob"),
        shared_width=s.count(SHARED),
        shared_gate=True,
        **changes,
    )


def _mixers(s: Settings, mixer: SelfAttention, first: int) -> list[SelfAttention]:
    if not s.flag("use_sliding_window"):
        return [mixer] * depth(s)
    return windowed(s, mixer, lambda i: i >= first)


def _qwen2(s: Settings) -> Config:
    mixer = attention(s, qkv_bias=True, output_bias=False)
    return decoder(s, _mixers(s, mixer, s.count_or_zero("max_window_layers")), mlp(s))


def _qwen2_moe(s: Settings) -> Config:
    s.refuse("use_sliding_window")
    mixer = attention(s, qkv_bias=s.flag("qkv_bias", True), output_bias=False)
    return decoder(s, mixer, sparse_or_dense(s, with_shared_expert(s)))


def _qwen3(s: Settings) -> Config:
    mixer = attention(s, qk_norm=norm(s))
    return decoder(s, _mixers(s, mixer, s.count_or_zero("max_window_layers")), mlp(s))


def _qwen3_moe(s: Settings) -> Config:
    sparse = experts(s, "moe_intermediate_size", renormalize=s.flag("norm_topk_prob"))
    blocks = sparse_or_dense(s, sparse)
    return decoder(s, _mixers(s, attention(s, qk_norm=norm(s)), first=0), blocks)


_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

QWEN2 = Family(model_types=("qwen2",), architecture="qwen2", describe=_qwen2, defaults=_DEFAULTS)
QWEN2_MOE = Family(
    model_types=("qwen2_moe",),
    architecture="qwen2moe",
    describe=_qwen2_moe,
    understands=(SHARED,),
    defaults=_DEFAULTS | {"num_experts_per_tok": 4, "num_key_value_heads": 16},
    names=SHARED_NAMES,
    gguf_options={"expert_shared_feed_forward_length": SHARED},
)
QWEN3 = Family(
    model_types=("qwen3",),
    architecture="qwen3",
    describe=_qwen3,
    defaults=_DEFAULTS | {"head_dim": 128},
)
QWEN3_MOE = Family(
    model_types=("qwen3_moe",),
    architecture="qwen3moe",
    describe=_qwen3_moe,
    defaults=_DEFAULTS | {"num_experts_per_tok": 8, "num_key_value_heads": 4},
    implied=lambda s: {"norm_topk_prob": True},
)
