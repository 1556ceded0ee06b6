"""Options of small random models, for each family and each of its variants."""

import numpy as np


def rope(kind, **options):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=5e4, **options))


ORIGINAL = dict(original_max_position_embeddings=48)
YARN = rope("yarn", factor=4.0, **ORIGINAL) | dict(max_position_embeddings=192)
WINDOW = dict(sliding_window=24)
LONGROPE = dict(
    short_factor=np.linspace(1, 2, 9).tolist(),
    long_factor=np.linspace(1, 9, 9).tolist(),
    partial_rotary_factor=0.75,
)
PHI3 = dict(family="phi3", head_dim=None, pad_token_id=0)
EXPERTS = dict(num_experts_per_tok=2, num_local_experts=5)
QWEN3_MOE = dict(family="qwen3_moe", moe_intermediate_size=64, **EXPERTS)
SHARED = dict(
    num_experts=5,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=32,
)
GEMMA3 = dict(
    family="gemma3_text",
    num_hidden_layers=7,
    query_pre_attn_scalar=32,
    rope_parameters=dict(
        full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
        sliding_attention=dict(rope_type="default", rope_theta=2e4),
    ),
    **WINDOW,
)
SMOLLM3 = dict(family="smollm3", num_hidden_layers=5, head_dim=None, pad_token_id=0)
OLMO3 = dict(
    family="olmo3",
    num_hidden_layers=5,
    head_dim=None,
    max_position_embeddings=192,
    rope_parameters=dict(
        full_attention=YARN["rope_parameters"],
        sliding_attention=dict(rope_type="default", rope_theta=5e4),
    ),
    **WINDOW,
)
MINISTRAL3 = dict(family="ministral3", max_position_embeddings=192) | rope(
    "yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **ORIGINAL
)
LLAMAS_OWN = dict.fromkeys(["head_dim", "intermediate_size", "num_key_value_heads"])
BOTH_FORMATS = {
    "llama": {},
    "llama-tied": dict(tie_word_embeddings=True, num_key_value_heads=4, head_dim=24),
    "llama-linear-biased": rope("linear", factor=4.0) | dict(attention_bias=True),
    "llama-3": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "llama-yarn": YARN,
    "mistral": dict(family="mistral", **WINDOW),
    "mixtral": dict(family="mixtral", **EXPERTS),
    "qwen2": dict(family="qwen2", head_dim=None),
    "qwen2-moe": dict(family="qwen2_moe", head_dim=None, **SHARED),
    "qwen3-yarn": dict(family="qwen3", **YARN),
    "qwen3-moe": QWEN3_MOE | dict(norm_topk_prob=True),
    "gemma3": GEMMA3,
    "phi3": PHI3 | WINDOW,
    "phi3-longrope": PHI3 | ORIGINAL | rope("longrope", **LONGROPE),
    "gpt2": dict(family="gpt2", **LLAMAS_OWN),
    "smollm3": SMOLLM3,
    "granite": dict(
        family="granite",
        head_dim=None,
        embedding_multiplier=3.0,
        attention_multiplier=0.11,
        residual_multiplier=0.4,
        logits_scaling=2.5,
        attention_bias=True,
        mlp_bias=True,
    ),
    "olmo3": OLMO3,
    "ministral3": MINISTRAL3,
}
CASES = BOTH_FORMATS | {  # The rest have options that GGUF cannot express.
    "llama-relu2": dict(hidden_act="relu2"),
    "llama-gelu-sharded": dict(hidden_act="gelu", shard="100KB"),
    "llama-yarn-tuned": rope(
        "yarn", factor=4.0, beta_fast=4, truncate=False, mscale=2.0, mscale_all_dim=0.5, **ORIGINAL
    ),
    "smollm3-window": SMOLLM3
    | dict(no_rope_layers=[1, 0, 0, 1, 1], use_sliding_window=True, mlp_bias=True, **WINDOW),
    "ministral3-window": MINISTRAL3 | WINDOW,
    "ministral": dict(
        family="ministral", layer_types=["full_attention", "sliding_attention"], **WINDOW
    ),
    "mixtral-window": dict(family="mixtral", **EXPERTS, **WINDOW),
    "qwen2-window": dict(family="qwen2", use_sliding_window=True, max_window_layers=1, **WINDOW),
    "qwen3-window": dict(family="qwen3", use_sliding_window=True, max_window_layers=1, **WINDOW),
    "qwen3-moe-mixed": QWEN3_MOE | dict(mlp_only_layers=[0], use_sliding_window=True, **WINDOW),
    "gemma3-pattern": GEMMA3
    | dict(num_hidden_layers=2, sliding_window_pattern=2, query_pre_attn_scalar=20),
}

DELTA_NET = dict(
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=16,
    rope_parameters=dict(rope_type="default", rope_theta=5e4, partial_rotary_factor=0.25),
)
SECTIONS = rope(
    "default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True
)
GEMMA4 = dict(
    family="gemma4_text",
    global_head_dim=64,
    hidden_size_per_layer_input=0,
    layer_types=["sliding_attention", "full_attention"],
    final_logit_softcapping=3.0,
    **WINDOW,
)
KEYS_ARE_VALUES = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
LATENT = dict(
    head_dim=None,
    num_key_value_heads=4,
    kv_lora_rank=64,
    qk_rope_head_dim=32,
    qk_nope_head_dim=24,
    v_head_dim=40,
    moe_intermediate_size=32,
    first_k_dense_replace=1,
    scoring_func="sigmoid",
)
# These go through llama.cpp's own converter.
CONVERTED = {
    "qwen3.5": DELTA_NET | SECTIONS | dict(family="qwen3_5_text"),
    "qwen3.5-moe": DELTA_NET | SHARED | dict(family="qwen3_5_moe_text", intermediate_size=None),
    "qwen3-next": DELTA_NET | SHARED | dict(family="qwen3_next"),
    "gemma4-small": GEMMA4
    | dict(
        num_hidden_layers=4,
        layer_types=GEMMA4["layer_types"] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=300,
    ),
    "gemma4-experts": GEMMA4
    | KEYS_ARE_VALUES
    | dict(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=32),
    "gemma4-unified": GEMMA4
    | KEYS_ARE_VALUES
    | dict(family="gemma4_unified_text", hidden_size_per_layer_input=None),
    "gpt-oss": dict(family="gpt_oss", max_position_embeddings=192, intermediate_size=96)
    | EXPERTS
    | WINDOW
    | rope("yarn", factor=4.0, truncate=False, **ORIGINAL),
    "deepseek-v3": LATENT
    | dict(family="deepseek_v3", max_position_embeddings=192, q_lora_rank=48, n_shared_experts=2)
    | dict(n_routed_experts=12, n_group=4, topk_group=2, num_experts_per_tok=3)
    | rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, **ORIGINAL),
    "glm-4.7-flash": LATENT
    | dict(family="glm4_moe_lite", q_lora_rank=32, n_routed_experts=5, num_experts_per_tok=2),
}
