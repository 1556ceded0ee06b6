"""A model in one GGUF file, or in numbered parts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from greta.errors import ModelError
from greta.llm.checkpoints import gguf_file, gguf_tokenizer
from greta.llm.checkpoints.base import Checkpoint, Stored
from greta.llm.config import Config
from greta.llm.families import FAMILIES
from greta.llm.files import map_file
from greta.llm.settings import Settings
from greta.llm.sources import Source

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
    *("vocab_size", "attention.value_length", "rope.dimension_count", "rope.scaling.finetuned"),
    *("tensor_data_layout", "vision.", "mm."),
)
_FACTORS = {
    "rope_divisors": "rope_freqs.weight",
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}


def read(source: Source) -> Checkpoint:
    first = source.files[0]
    mappings = {path: map_file(path) for path in source.files}
    parts = {path: gguf_file.read(path, mapping) for path, mapping in mappings.items()}
    _check_parts(parts)
    metadata = Settings(str(first), parts[first].metadata)
    tensors = {
        name: Stored(name, values)
        for part in parts.values()
        for name, values in part.tensors.items()
        if not name.startswith(("v.", "mm."))  # a vision tower
    }
    config = _describe(metadata, tensors)
    tokenizer = gguf_tokenizer.read(metadata)
    return Checkpoint(
        name=source.name,
        config=config,
        tensors={name: stored for name, stored in tensors.items() if name not in _FACTORS.values()},
        tokenizer=tokenizer,
        stop_tokens=gguf_tokenizer.stop_tokens(metadata, tokenizer),
        files=source.files,
        mappings=tuple(mappings.values()),
    )


def _check_parts(parts: Mapping[Path, gguf_file.Contents]) -> None:
    for index, (path, (metadata, _)) in enumerate(parts.items()):
        number, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise ModelError(
                f"{path} is one of {count!r:.20} parts, but not in its place; keep all in one "
                "folder, under names that end like -00001-of-00002.gguf"
            )


def _describe(metadata: Settings, tensors: Mapping[str, Stored]) -> Config:
    if metadata.get("general.type", "model") != "model":
        raise metadata.wrong("general.type", "a model, not an adapter or a part of one")
    architecture = metadata.choice(
        "general.architecture", {family.architecture: family.architecture for family in FAMILIES}
    )
    prefix = f"{architecture}."
    family = next(
        family
        for family in FAMILIES
        if family.architecture == architecture
        and (family.marker is None or metadata.get(prefix + family.marker))
    )
    known = (*_OPTIONS, *_SCALING)
    options = {
        k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)
    }
    metadata.refuse(
        *(prefix + k for k in options if k not in known and not k.startswith(_HARMLESS))
    )
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{metadata.where} has no token_embd.weight, so it holds no whole model")

    spellings = {usual: prefix + key for key, usual in (_OPTIONS | _SCALING).items()} | _FACTORS
    stated = Settings(
        metadata.where, {usual: options.get(k) for k, usual in _OPTIONS.items()}, spellings
    )
    width = stated.count(
        "head_dim", stated.count("hidden_size") // stated.count("num_attention_heads")
    )
    settings = stated.over(
        {
            "vocab_size": len(tensors["token_embd.weight"].values),
            "tie_word_embeddings": "output.weight" not in tensors,
            "partial_rotary_factor": metadata.count(prefix + "rope.dimension_count", width, width)
            / width,
            **_rope_scaling(stated, options, tensors),
            **family.implied(stated),
        }
    )
    # Left out, these two take the family's default. The others mean "none" or "as usual".
    absent = [k for k in ("rope_local_base_freq", "sliding_window_pattern") if not stated.get(k)]
    config = family.read(
        replace(settings, values={k: v for k, v in settings.values.items() if k not in absent})
    )
    if not any(layer.window for layer in config.stack):
        stated.refuse("sliding_window")
    biased = {"attn_qkv": "blk.0.attn_q.bias", "attn_output": "blk.0.attn_output.bias"}
    return replace(
        config,
        biased=config.biased | {name for name, bias in biased.items() if bias in tensors},
        norm_offset=0,  # The converter has added it.
        interleaved_rope=architecture == "llama",  # The converter has reordered q and k.
    )


def _rope_scaling(
    stated: Settings, options: Mapping[str, Any], tensors: Mapping[str, Stored]
) -> dict[str, Any]:
    block = {usual: options[key] for key, usual in _SCALING.items() if options.get(key)}
    for usual, name in _FACTORS.items():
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
