"""A GGUF file's options, restated as the config.json that its family reads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from greta.errors import ModelError
from greta.llm.checkpoints.base import Stored
from greta.llm.config import Config
from greta.llm.families import FAMILIES, Family
from greta.llm.layers import SelfAttention, Sublayer
from greta.llm.settings import Settings

# The architecture's options, and config.json's names for them.
_OPTIONS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.causal": "is_causal",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "rope.dimension_count": "rotary_dim",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "rope.scaling.yarn_truncate": "truncate",
}
# Options that are ignored: the tensors' shapes repeat them, or they do not affect text.
_HARMLESS = (
    *("vocab_size", "attention.value_length", "rope.scaling.finetuned"),
    *("tensor_data_layout", "vision.", "mm.", "pooling_type"),
    "rope.scaling.yarn_attn_factor",  # It may hold either of two options. llama.cpp ignores it.
)
# Options that come as tensors.
FACTORS = {
    "rope_divisors": "rope_freqs.weight",
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}


def describe(metadata: Settings, tensors: Mapping[str, Stored]) -> Config:
    family = _family(metadata)
    if metadata.get(key := f"{family.architecture}.pooling_type", 0) not in range(4):
        metadata.refuse(key)  # This is a reranker.
    stated = _stated(metadata, family)
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{metadata.where} has no token_embd.weight, so it holds no whole model")
    stated = _without_drafts(stated)
    heads = stated.count("num_attention_heads")
    head_dim = stated.count("head_dim", stated.count("hidden_size") // heads)
    unstated = {
        "tensors": tensors.keys(),
        "vocab_size": len(tensors["token_embd.weight"].values),
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_key_value_heads": heads,
        "head_dim": head_dim,
        "type_vocab_size": metadata.get("tokenizer.ggml.token_type_count", 2),
        "sliding_window": None,
        "layer_types": _layer_types(stated),
        "rope_parameters": None,
        "partial_rotary_factor": stated.count("rotary_dim", head_dim, head_dim) / head_dim,
        **_rope_scaling(stated, tensors),
    }
    implied = family.implied(stated.over(unstated))
    stated = stated.without("sliding_window_pattern") if unstated["layer_types"] else stated
    settings = stated.over({**unstated, **implied})
    config = family.read(settings)
    # Require these: no default suits all sizes of a family, and a wrong one would go unnoticed.
    if config.learned_positions:
        settings.number("layer_norm_epsilon")
    else:
        settings.number("rms_norm_eps")
        settings.number("rope_theta")
    if not any(getattr(layer.mixer, "window", None) for layer in config.layers):
        stated.refuse("sliding_window")
    return config.map(_interleaved) if family.interleaved_in_gguf else config


def _without_drafts(stated: Settings) -> Settings:
    """GGUF's layer count includes the MTP layers, which come last."""
    layers = stated.count("num_hidden_layers") - stated.count_or_zero("num_nextn_predict_layers")
    return stated.without("num_hidden_layers").over({"num_hidden_layers": layers})


def _layer_types(stated: Settings) -> list[str] | None:
    """The pattern of windows is a period, or a flag for each layer."""
    if not isinstance(flags := stated.get("sliding_window_pattern"), list):
        return None
    return ["sliding_attention" if flag else "full_attention" for flag in flags]


def _interleaved(block: Sublayer) -> Sublayer:
    return replace(block, interleaved=True) if isinstance(block, SelfAttention) else block


def _family(metadata: Settings) -> Family:
    if metadata.get("general.type", "model") != "model":
        raise metadata.wrong("general.type", "a model, not an adapter or a part of one")
    name = metadata.choice(
        "general.architecture", {f.architecture: f.architecture for f in FAMILIES}
    )
    kin = sorted((f for f in FAMILIES if f.architecture == name), key=lambda f: f.marker is None)
    return next(f for f in kin if f.marker is None or metadata.get(f"{name}.{f.marker}"))


def _stated(metadata: Settings, family: Family) -> Settings:
    """The architecture's options, under config.json's names. An unknown option is refused."""
    prefix, options = f"{family.architecture}.", {**_OPTIONS, **_SCALING, **family.gguf_options}
    usual = {prefix + key: name for key, name in options.items()}
    for key in metadata.values:
        if (
            key.startswith(prefix)
            and key not in usual
            and not key.startswith(_HARMLESS, len(prefix))
        ):
            metadata.refuse(key)
    return Settings(
        metadata.where,
        {name: metadata.get(key) for key, name in usual.items() if key in metadata.values},
        {name: key for key, name in usual.items()} | FACTORS,
    )


def _rope_scaling(stated: Settings, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    given = {name: stated.get(name) for name in _SCALING.values()}
    block = {name: value for name, value in given.items() if value or value is False}
    for usual, name in FACTORS.items():
        if name in tensors:
            values = tensors[name].values
            is_list = isinstance(values, np.ndarray) and values.size <= 4096
            block[usual] = np.asarray(values, float).tolist() if is_list else repr(values.shape)
    divisors = block.pop("rope_divisors", None)
    if "long_factor" in block:
        block["rope_type"] = "longrope"
    elif block.get("rope_type") == "none" or not block.keys() & {"rope_type", "factor"}:
        block = {key: value for key, value in block.items() if key == "attention_factor"}
    else:
        block = {"rope_type": "linear", "factor": 1} | block
    scaling = replace(stated, values=block)
    if block.get("rope_type") == "yarn":  # Here the file's factor multiplies YaRN's own.
        block |= {"attn_factor": block.pop("attention_factor", 1), "mscale": 1}
    elif "long_factor" not in block and scaling.number("attention_factor", 1) != 1:
        scaling.refuse("attention_factor")
    return {"rope_scaling": block, "rope_divisors": divisors}
