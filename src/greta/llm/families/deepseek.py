"""DeepSeek V3 and GLM-4.7-Flash: latent attention, and experts that are chosen by sigmoids."""

from dataclasses import replace
from typing import Any

from greta.llm import rope
from greta.llm.config import Config
from greta.llm.families.base import NAMES, Family
from greta.llm.families.decoder import MOST, decoder, experts, layer_flags, mlp, norm, routing
from greta.llm.layers import Experts, LatentAttention, RMSNorm
from greta.llm.settings import Settings

_GLM_VOCABULARY = 154880
_SCORINGS = {1: "softmax", 2: "sigmoid"}  # GGUF's numbers for them


def _attention(s: Settings) -> LatentAttention:
    s.refuse("attention_bias")
    plain_dim, rope_dim = s.count("qk_nope_head_dim"), s.count("qk_rope_head_dim", most=MOST)
    block, scale = rope.block_of(s), (plain_dim + rope_dim) ** -0.5
    if block.get("mscale_all_dim") and block.get("rope_type", block.get("type")) != "default":
        scale *= rope.sharpening(block.number("factor"), block.number("mscale_all_dim")) ** 2
    return LatentAttention(
        pre_norm=norm(s),
        heads=s.count("num_attention_heads"),
        q_rank=s.count_or_zero("q_lora_rank"),
        kv_rank=s.count("kv_lora_rank"),
        plain_dim=plain_dim,
        rope_dim=rope_dim,
        v_dim=s.count("v_head_dim"),
        rope=rope.read(s, block, rope_dim),
        interleaved=s.flag("rope_interleave"),
        softmax_scale=scale,
        rank_norm=RMSNorm(1e-6),  # regardless of rms_norm_eps
    )


def _experts(s: Settings) -> Experts:
    s = s.over({"num_experts": s.get("n_routed_experts")})
    renormalize = s.flag("norm_topk_prob")
    return experts(
        s,
        "moe_intermediate_size",
        renormalize,
        routing=routing(
            s,
            renormalize=renormalize,
            scoring=s.choice("scoring_func", {"sigmoid": "sigmoid"}, "sigmoid"),
            groups=s.count("n_group", 1),
            top_groups=s.count("topk_group", 1),
        ),
        choice_bias=True,
        share_scale=s.number("routed_scaling_factor"),
        shared_width=s.count_or_zero("n_shared_experts") * s.count("moe_intermediate_size"),
    )


def _deepseek(s: Settings) -> Config:
    first, sparse = s.count_or_zero("first_k_dense_replace"), _experts(s)
    routed = layer_flags(s, "mlp_layer_types", ("dense", "sparse"), lambda i: i >= first)
    return decoder(s, _attention(s), [sparse if flag else mlp(s) for flag in routed])


def _implied(s: Settings) -> dict[str, Any]:
    """Older files state the heads' sizes where newer ones state the latent's."""
    rope_dim, scaling = s.count("rotary_dim"), s.section("rope_scaling")
    strength = scaling.get("mscale_all_dim") and 10 * scaling.number("mscale_all_dim")
    strengths = dict.fromkeys(("mscale", "mscale_all_dim"), strength) if strength else {}
    # Early GLM files do not state their scoring function. DeepSeek V2 files, which are refused,
    # never do.
    usual = 2 if s.get("vocab_size") == _GLM_VOCABULARY else 1
    return {
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": s.count("qk_head_dim", s.get("head_dim")) - rope_dim,
        "v_head_dim": s.get("value_length"),
        "partial_rotary_factor": 1,
        "rope_scaling": {**scaling.values, **strengths},
        "scoring_func": _SCORINGS.get(s.count("gating", usual), "unknown"),
        **dict.fromkeys(("q_lora_rank", "n_group", "topk_group", "norm_topk_prob")),
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1,
    }


DEEPSEEK_V3 = Family(
    model_types=("deepseek_v3",),
    architecture="deepseek2",
    describe=_deepseek,
    implied=_implied,
    defaults={
        "first_k_dense_replace": 3,
        "kv_lora_rank": 512,
        "max_position_embeddings": 4096,
        "n_group": 8,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "rope_interleave": True,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
        "v_head_dim": 128,
    },
    gguf_options={
        "attention.key_length_mla": "qk_head_dim",
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.value_length": "value_length",
        "attention.value_length_mla": "v_head_dim",
        "expert_gating_func": "gating",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_shared_count": "n_shared_experts",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
        "leading_dense_block_count": "first_k_dense_replace",
    },
    names=NAMES
    | {
        "layers.*.self_attn.q_a_proj": "blk.*.attn_q_a",
        "layers.*.self_attn.q_a_layernorm": "blk.*.attn_q_a_norm",
        "layers.*.self_attn.q_b_proj": "blk.*.attn_q_b",
        "layers.*.self_attn.kv_a_proj_with_mqa": "blk.*.attn_kv_a_mqa",
        "layers.*.self_attn.kv_a_layernorm": "blk.*.attn_kv_a_norm",
        "layers.*.self_attn.kv_b_proj": "blk.*.attn_kv_b",
        "layers.*.mlp.gate.e_score_correction_bias": "blk.*.exp_probs_b.bias",
        "layers.*.mlp.shared_experts.gate_proj": "blk.*.ffn_gate_shexp",
        "layers.*.mlp.shared_experts.up_proj": "blk.*.ffn_up_shexp",
        "layers.*.mlp.shared_experts.down_proj": "blk.*.ffn_down_shexp",
    },
)
GLM_4_FLASH = replace(
    DEEPSEEK_V3,
    model_types=("glm4_moe_lite",),
    defaults={
        **DEEPSEEK_V3.defaults,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 202752,
        "n_group": 1,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.8,
        "topk_group": 1,
        "v_head_dim": 256,
    },
)
