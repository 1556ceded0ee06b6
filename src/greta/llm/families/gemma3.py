"""Gemma 3's text model: norms on both sides of each block, and mostly short windows."""

import math
from typing import Any

from greta.llm import rope
from greta.llm.config import Config
from greta.llm.families.base import NAMES, Family
from greta.llm.families.decoder import ACTIVATIONS, attention, decoder, mlp, norm, windowed
from greta.llm.settings import Settings


def _gemma3(s: Settings) -> Config:
    full, local = rope.blocks_by_layer(s)
    scale = s.number("query_pre_attn_scalar") ** -0.5
    mixer = attention(s, full, softmax_scale=scale, qk_norm=norm(s), post_norm=norm(s))
    period, unscaled = s.count("sliding_window_pattern"), rope.read(s, local, mixer.head_dim)
    return decoder(
        s,
        windowed(s, mixer, lambda i: (i + 1) % period != 0, rope=unscaled),
        mlp(s, activation=s.choice("hidden_activation", ACTIVATIONS), post_norm=norm(s)),
        max_positions=s.count("max_position_embeddings"),
        embedding_scale=math.sqrt(s.count("hidden_size")),
    )


def _implied(s: Settings) -> dict[str, Any]:
    """GGUF leaves out the scale of attention. Only 27B, of 62 layers, has an unusual one."""
    width = s.count("hidden_size") / s.count("num_attention_heads")
    is_27b = s.count("num_hidden_layers") == 62
    implied = {"query_pre_attn_scalar": width if is_27b else s.count("head_dim")}
    # Ollama's files omit these options. The sizes with a 128K context use linear RoPE scaling.
    implied |= {"rms_norm_eps": 1e-6, "rope_theta": 1e6}
    says_nothing = not s.get("rope_theta") and not s.get("rope_scaling")
    if says_nothing and s.get("max_position_embeddings") == 131072:
        return implied | {"rope_scaling": {"rope_type": "linear", "factor": 8}}
    return implied


GEMMA3 = Family(
    model_types=("gemma3_text", "gemma3"),
    architecture="gemma3",
    describe=_gemma3,
    implied=_implied,
    norm_offset=1,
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
