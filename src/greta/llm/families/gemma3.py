"""Gemma 3's text model: norms on both sides of each block, and mostly short windows."""

import math
from typing import Any

from greta.llm import rope
from greta.llm.config import Config
from greta.llm.families.base import ACTIVATIONS, NAMES, Family, decoder, with_window
from greta.llm.settings import Settings


def _gemma3(s: Settings) -> Config:
    # The layers with a window have a RoPE of their own, which scaling leaves alone.
    blocks = s.section("rope_parameters")
    blocks.refuse(*sorted(blocks.values.keys() - {"full_attention", "sliding_attention"}))
    local = blocks.section("sliding_attention").over({"rope_theta": s.get("rope_local_base_freq")})
    config = decoder(
        s,
        s.section("rope_scaling").over(blocks.section("full_attention").values),
        max_positions=s.count("max_position_embeddings"),
        activation=s.choice("hidden_activation", ACTIVATIONS),
        embedding_scale=math.sqrt(s.count("hidden_size")),
        attention_scale=s.number("query_pre_attn_scalar") ** -0.5,
        norm_offset=1,
        head_norms=True,
        post_norms=True,
    )
    period = s.count("sliding_window_pattern")
    turning = rope.read(s, local, config.head_dim)
    return with_window(config, s, lambda i: (i + 1) % period != 0, rope=turning)


def _implied(s: Settings) -> dict[str, Any]:
    """GGUF leaves out the scale of attention. Only 27B, of 62 layers, has an unusual one."""
    width = s.count("hidden_size") / s.count("num_attention_heads")
    is_27b = s.count("num_hidden_layers") == 62
    return {"query_pre_attn_scalar": width if is_27b else s.get("head_dim", width)}


GEMMA3 = Family(
    model_types=("gemma3_text", "gemma3"),
    architecture="gemma3",
    describe=_gemma3,
    implied=_implied,
    defaults={
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    names=NAMES
    | {
        "layers.*.post_attention_layernorm": "blk.*.post_attention_norm",
        "layers.*.pre_feedforward_layernorm": "blk.*.ffn_norm",
        "layers.*.post_feedforward_layernorm": "blk.*.post_ffw_norm",
    },
)
