"""Qwen3-Next, and Qwen3.5 and later: a delta net in three layers of four, and gated attention."""

from dataclasses import replace
from typing import Any

from greta.llm import rope
from greta.llm.config import Config, Layer
from greta.llm.families.base import Family
from greta.llm.families.decoder import (
    AFTER_ATTENTION,
    attention,
    decoder,
    depth,
    layers_of_type,
    mlp,
    norm,
    sparse_or_dense,
)
from greta.llm.families.qwen import SHARED, SHARED_NAMES, with_shared_expert
from greta.llm.layers import DeltaNet, Sublayer
from greta.llm.settings import Settings


def _hybrid(s: Settings, feed_forwards: Sublayer | list[Sublayer]) -> Config:
    s.choice("hidden_act", {"silu": None, "swish": None}, "silu")
    delta_net = DeltaNet(
        pre_norm=norm(s),
        k_heads=s.count("linear_num_key_heads"),
        v_heads=s.count("linear_num_value_heads"),
        k_dim=s.count("linear_key_head_dim"),
        v_dim=s.count("linear_value_head_dim"),
        convolution=s.count("linear_conv_kernel_dim"),
        head_norm=norm(s),
        tiled=s.flag("tiled_value_heads"),
    )
    if delta_net.v_heads % delta_net.k_heads:
        raise s.wrong("linear_num_key_heads", f"a divisor of the {delta_net.v_heads} value heads")
    # M-RoPE divides the pairs among an image's coordinates, which are all equal for text.
    block = rope.block_of(s).without("mrope_section", "mrope_interleaved")
    period = s.count("full_attention_interval")
    full = attention(s, block, qk_norm=norm(s), gated=True)
    linear = layers_of_type(s, "linear_attention", lambda i: (i + 1) % period != 0)
    config = decoder(s, [delta_net if flag else full for flag in linear], feed_forwards)
    return replace(config, mtp_layer=Layer(full, config.layers[-1].feed_forward))


def _dense(s: Settings) -> Config:
    return _hybrid(s, mlp(s, norm_names=AFTER_ATTENTION))


def _sparse(s: Settings) -> Config:
    sparse = with_shared_expert(s, norm_names=AFTER_ATTENTION)
    return _hybrid(s, sparse_or_dense(s, sparse, norm_names=AFTER_ATTENTION))


def _implied(s: Settings) -> dict[str, Any]:
    implied: dict[str, Any] = {}
    if isinstance(flags := s.get("recurrent_layers"), list):
        kinds = ["linear_attention" if flag else "full_attention" for flag in flags]
        implied["layer_types"] = kinds[: depth(s)]  # MTP layers follow.
    size = s.count("linear_value_size") // s.count("linear_num_value_heads")
    return implied | {"linear_value_head_dim": size}


QWEN3_NEXT = Family(
    model_types=("qwen3_next",),
    architecture="qwen3next",
    describe=_sparse,
    understands=(SHARED,),
    implied=_implied,
    norm_offset=1,
    defaults={
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 32768,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.25,
    },
    gguf_options={
        "attention.recurrent_layers": "recurrent_layers",
        "expert_shared_feed_forward_length": SHARED,
        "full_attention_interval": "full_attention_interval",
        "rope.dimension_sections": "mrope_section",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.inner_size": "linear_value_size",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    names=SHARED_NAMES
    | {
        "layers.*.post_attention_layernorm": "blk.*.post_attention_norm",
        "layers.*.linear_attn.in_proj_qkvz": "blk.*.ssm_in",
        "layers.*.linear_attn.in_proj_ba": "blk.*.ssm_ba",
        "layers.*.linear_attn.in_proj_qkv": "blk.*.attn_qkv",
        "layers.*.linear_attn.in_proj_z": "blk.*.attn_gate",
        "layers.*.linear_attn.in_proj_b": "blk.*.ssm_beta",
        "layers.*.linear_attn.in_proj_a": "blk.*.ssm_alpha",
        "layers.*.linear_attn.conv1d": "blk.*.ssm_filter",
        "layers.*.linear_attn.A_log": "blk.*.ssm_a_log",
        "layers.*.linear_attn.dt_bias": "blk.*.ssm_dt.bias",
        "layers.*.linear_attn.norm": "blk.*.ssm_norm",
        "layers.*.linear_attn.out_proj": "blk.*.ssm_out",
        # Within "mtp.":
        "fc": "nextn.eh_proj",
        "pre_fc_norm_embedding": "nextn.enorm",
        "pre_fc_norm_hidden": "nextn.hnorm",
    },
)
QWEN3_5_MOE = replace(
    QWEN3_NEXT,
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    architecture="qwen35moe",
    implied=lambda s: _implied(s) | {"tiled_value_heads": True},  # The converter reorders them.
)
QWEN3_5 = replace(
    QWEN3_5_MOE,
    model_types=("qwen3_5", "qwen3_5_text"),
    architecture="qwen35",
    describe=_dense,
    understands=(),
)
