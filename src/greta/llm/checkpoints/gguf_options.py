"""A GGUF file's options, restated as the config.json that its family reads."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from greta.errors import ModelError
from greta.llm.checkpoints.base import Stored
from greta.llm.config import Config
from greta.llm.families import FAMILIES, Family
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
}
# Those that the tensors' shapes repeat, or that have no bearing on the text.
_HARMLESS = (
    *("vocab_size", "attention.value_length", "rope.scaling.finetuned"),
    *("tensor_data_layout", "vision.", "mm."),
)
# Options that come as tensors.
FACTORS = {
    "rope_divisors": "rope_freqs.weight",
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}


def describe(metadata: Settings, tensors: Mapping[str, Stored]) -> Config:
    family = _family(metadata)
    stated = _stated(metadata, f"{family.architecture}.")
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{metadata.where} has no token_embd.weight, so it holds no whole model")
    heads = stated.count("num_attention_heads")
    head_dim = stated.count("head_dim", stated.count("hidden_size") // heads)
    unstated = {
        "vocab_size": len(tensors["token_embd.weight"].values),
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_key_value_heads": heads,
        "head_dim": head_dim,
        "sliding_window": None,
        "partial_rotary_factor": stated.count("rotary_dim", head_dim, head_dim) / head_dim,
        **_rope_scaling(stated, tensors),
        **family.implied(stated),
    }
    config = family.read(stated.over(unstated))
    if not any(layer.window for layer in config.stack):
        stated.refuse("sliding_window")
    biased = {"attn_qkv": "blk.0.attn_q.bias", "attn_output": "blk.0.attn_output.bias"}
    return replace(
        config,
        biased=config.biased | {name for name, bias in biased.items() if bias in tensors},
        norm_offset=0,  # The converter has added it.
        interleaved_rope=family.architecture == "llama",  # The converter has reordered q and k.
    )


def _family(metadata: Settings) -> Family:
    if metadata.get("general.type", "model") != "model":
        raise metadata.wrong("general.type", "a model, not an adapter or a part of one")
    name = metadata.choice(
        "general.architecture", {f.architecture: f.architecture for f in FAMILIES}
    )
    kin = (family for family in FAMILIES if family.architecture == name)
    return next(f for f in kin if f.marker is None or metadata.get(f"{name}.{f.marker}"))


def _stated(metadata: Settings, prefix: str) -> Settings:
    """The architecture's options, under config.json's names. One that has none is refused."""
    usual = {prefix + key: name for key, name in (_OPTIONS | _SCALING).items()}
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
    block = {name: stated.get(name) for name in _SCALING.values() if stated.get(name)}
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
        own = 1 + 0.1 * math.log(max(scaling.number("factor"), 1))
        block["attention_factor"] = own * scaling.number("attention_factor", 1)
    elif "long_factor" not in block and scaling.number("attention_factor", 1) != 1:
        scaling.refuse("attention_factor")
    return {"rope_scaling": block, "rope_divisors": divisors}
