"""gpt-oss: attention with sinks and a short window in every other layer, and clamped experts."""

from greta.llm.config import Config
from greta.llm.families.base import NAMES, Family
from greta.llm.families.decoder import AFTER_ATTENTION, attention, decoder, norm, routing, windowed
from greta.llm.layers import ClampedExperts
from greta.llm.settings import Settings


def _gpt_oss(s: Settings) -> Config:
    experts = ClampedExperts(
        pre_norm=norm(s),
        norm_names=AFTER_ATTENTION,
        width=s.count("intermediate_size"),
        activation="silu",
        routing=routing(s),
        router_bias=True,
        limit=s.number("swiglu_limit"),
        sharpness=s.number("swiglu_alpha"),
    )
    return decoder(s, windowed(s, attention(s, sinks=True), lambda i: i % 2 == 0), experts)


GPT_OSS = Family(
    model_types=("gpt_oss",),
    architecture="gpt-oss",
    describe=_gpt_oss,
    # Early converters did not record that YaRN's ramp is not rounded to whole pairs.
    implied=lambda s: {"rope_scaling": {"truncate": False} | s.get("rope_scaling")},
    defaults={
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7,
    },
    transposed=r"_exps\.weight$",
    names=NAMES
    | {
        "layers.*.self_attn.sinks": "blk.*.attn_sinks",
        "layers.*.post_attention_layernorm": "blk.*.post_attention_norm",
        "layers.*.mlp.router": "blk.*.ffn_gate_inp",
        "layers.*.mlp.experts.gate_up_proj": "blk.*.ffn_paired_exps",
        "layers.*.mlp.experts.gate_up_proj_bias": "blk.*.ffn_paired_exps.bias",
        "layers.*.mlp.experts.down_proj_bias": "blk.*.ffn_down_exps.bias",
    },
)
