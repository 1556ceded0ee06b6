"""A Llama model's config.json. An option that changes the result is honoured or refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from greta.errors import ModelError

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class Config:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    activation: str
    attention_bias: bool
    tied_embeddings: bool
    frequencies: tuple[float, ...]

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> "Config":
        if raw.get("model_type") != "llama":
            raise ModelError(
                f"config.json has model_type {raw.get('model_type')!r}, but greta runs only 'llama'"
            )
        for option in ("quantization_config", "mlp_bias", "rope_interleaved"):
            if raw.get(option):
                raise ModelError(f"config.json sets {option}, which greta does not support")
        activation = str(raw.get("hidden_act", "silu"))
        if activation not in _ACTIVATIONS:
            raise ModelError(
                f"config.json has hidden_act {activation!r}; greta knows {', '.join(_ACTIVATIONS)}"
            )
        hidden, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
        head_dim = _count(raw, "head_dim", hidden // heads)
        return cls(
            vocabulary=_count(raw, "vocab_size"),
            hidden=hidden,
            intermediate=_count(raw, "intermediate_size"),
            layers=_count(raw, "num_hidden_layers"),
            heads=heads,
            kv_heads=_count(raw, "num_key_value_heads", heads),
            head_dim=head_dim,
            max_positions=_count(raw, "max_position_embeddings", 2048),
            norm_eps=_positive(raw, "rms_norm_eps", 1e-6),
            activation=_ACTIVATIONS[activation],
            attention_bias=bool(raw.get("attention_bias")),
            tied_embeddings=bool(raw.get("tie_word_embeddings")),
            frequencies=_frequencies(raw, head_dim),
        )


def _frequencies(raw: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """RoPE's settings have had three spellings; the newest holds the base as well."""
    block = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(block, dict):
        raise ModelError(f"config.json has RoPE settings {block!r}, but they must be an object")
    rope = {**raw, **block}
    if _positive(rope, "partial_rotary_factor", 1) != 1:
        raise ModelError("config.json sets partial_rotary_factor, which greta does not support")
    frequencies = _positive(rope, "rope_theta", 10000) ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = block.get("rope_type") or block.get("type") or "default"
    if kind == "linear":
        frequencies /= _positive(rope, "factor")
    elif kind == "llama3":
        # Slow pairs are stretched, fast ones are kept, and those between are blended.
        low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
        turns = frequencies * _count(rope, "original_max_position_embeddings") / math.tau
        frequencies *= np.interp(turns, [low, high], [1 / _positive(rope, "factor"), 1])
    elif kind != "default":
        raise ModelError(
            f"config.json has RoPE scaling {kind!r}; greta knows default, linear and llama3"
        )
    return tuple(frequencies.tolist())


def _positive(raw: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if raw.get(key) is None else raw[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        found = f"has {key} = {value!r}" if key in raw else f"lacks {key}"
        raise ModelError(f"config.json {found}, which must be a positive number")
    return float(value)


def _count(raw: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = _positive(raw, key, default)
    if not value.is_integer():
        raise ModelError(f"config.json has {key} = {value}, which must be a whole number")
    return int(value)
