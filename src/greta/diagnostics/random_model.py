"""Random weights in the shapes of real models, for timing without a download."""

import math
from functools import cache
from typing import Any

import numpy as np

from greta.dtypes import Array
from greta.errors import InvalidArgument
from greta.intents.blocks import Blocks
from greta.intents.formats import E8M0, FORMATS, ONLY_FACTORS, Format
from greta.llm.checkpoints.base import Checkpoint, Stored
from greta.llm.config import Config
from greta.llm.families import FAMILIES
from greta.llm.settings import Settings

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_QWEN_3_5 = {
    "model_type": "qwen3_5",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
}
SHAPES: dict[str, dict[str, Any]] = {
    "random:1b": {
        **_LLAMA_3,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "random:8b": {
        **_LLAMA_3,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
    },
    "random:30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    },
    "random:qwen3.5-0.8b": {
        **_QWEN_3_5,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "random:qwen3.5-9b": {
        **_QWEN_3_5,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    "random:qwen3.6-35b-a3b": {
        **_QWEN_3_5,
        "model_type": "qwen3_5_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    "random:gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_local_experts": 32,
    },
}
_SMALL = {
    **_LLAMA_3,
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}  # llama.cpp's: this format, with some Q6_K
_DEVIATION = 0.02
_BLOCKS = 1 << 20  # more than any tensor has rows


def is_random(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith("random:")


def random_checkpoint(name: str, quantize: str | None = None) -> Checkpoint:
    """The checkpoint for a name such as "random:8b" or "random:8b:q4_k_m".

    It takes no time and little memory.
    """
    shape, recipe = ":".join(name.lower().split(":")[:2]), name.lower().split(":", 2)[2:]
    if shape not in SHAPES:
        raise InvalidArgument(f"there is no shape {name}; use {', '.join(SHAPES)}")
    if recipe and quantize:
        raise InvalidArgument(f"{name} names its format already; leave out quantize")
    format = recipe[0] if recipe else (quantize or "bf16").lower()
    if format not in (known := [*FORMATS, *_MIXES]):
        raise InvalidArgument(f"there is no format {format}; use one of {', '.join(known)}")
    return _checkpoint(shape, SHAPES[shape], format)


def small_checkpoint() -> Checkpoint:
    return _checkpoint("random:small", _SMALL, "bf16")


def _checkpoint(shape: str, settings: dict[str, Any], format: str) -> Checkpoint:
    (family,) = (f for f in FAMILIES if settings["model_type"] in f.model_types)
    c = family.read(Settings(shape, settings))
    random = np.random.default_rng(0)
    tensors = {}
    for name, size in c.shapes().items():
        stem = name.removesuffix(".weight")
        values: Array | Blocks
        if len(size) > 1 and name.endswith(".weight"):
            values = random_matrix(_fitting(_format_in(format, stem, c), size[-1]), size, random)
        else:
            values = np.full(size, _constant(name), np.float32)
        tensors[name] = Stored(stem, values)
    return Checkpoint(
        name=shape if format == "bf16" else f"{shape}:{format}", config=c, tensors=tensors
    )


def _constant(name: str) -> float:
    """Biases are 0, a delta net decays slowly, and norms change nothing."""
    return 0 if name.endswith(".bias") else -0.05 if name.endswith("ssm_a") else 1


def _format_in(recipe: str, stem: str, c: Config) -> str:
    """A tensor's format.

    A mix uses Q6_K for the output head, and for the v and down projections in the first and last
    eighth of the layers and in every third layer between.
    """
    if stem.endswith(("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")):
        return "f32"  # Routers and convolutions are never quantised.
    if recipe not in _MIXES:
        return recipe
    more = stem == ("token_embd" if c.tied_embeddings else "output")
    if stem.endswith(("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps", "ffn_down_shexp")):
        layer, eighth = int(stem.split(".")[1]), len(c.layers) // 8
        more = not eighth <= layer < 7 * len(c.layers) // 8 or (layer - eighth) % 3 == 2
    return "q6_k" if more else _MIXES[recipe]


def _fitting(format: str, columns: int) -> Format:
    """llama.cpp's substitutes, for rows that are not whole blocks."""
    if FORMATS[format].dtype is not None or columns % FORMATS[format].block == 0:
        return FORMATS[format]
    return FORMATS[{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}.get(format, "iq4_nl")]


def random_matrix(
    format: Format, shape: tuple[int, ...], random: np.random.Generator
) -> Array | Blocks:
    """Rows are overlapping views of one buffer, one block apart. The device gets real copies."""
    (*outer, columns), step = shape, format.block_bytes
    start = int(random.integers(_BLOCKS - math.prod(outer) - columns)) * step
    strides = (*(step * math.prod(outer[axis + 1 :]) for axis in range(len(outer))), 1)
    row_bytes = columns * step // format.block
    data = np.ndarray((*outer, row_bytes), np.uint8, _sequence(format), start, strides)
    return Blocks(format.name, data, shape) if format.dtype is None else data.view(format.dtype)


@cache
def _sequence(format: Format) -> Array:
    """Blocks whose values have the mean 0 and the usual deviation."""
    random, period = np.random.default_rng(0), 4099
    if format.dtype is not None:
        blocks = random.normal(0, _DEVIATION, (period, format.block)).astype(format.dtype)
    else:
        blocks = random.integers(256, size=(period, format.block_bytes), dtype=np.uint8)
        if format.by_row:
            blocks -= blocks | 128 == 255  # The format forbids NaN codes.
        fields = list(format.stored)
        at = sum(format.stored[field] for field in fields[: fields.index("scales")])
        scales = blocks[:, at : at + format.stored["scales"]]
        offsets = format.offsets and not format.zero_points

        def values(scale: float, offset: float, factors: Any = 1) -> Array:
            scales[:] = format.scale_type.write(factors * np.array((scale, offset)[: 1 + offsets]))
            return Blocks(format.name, blocks, (period, format.block)).decode()

        offset = -values(1, 0).mean() / values(0, 1).mean() if offsets else 0
        scale = _DEVIATION / values(1, offset).std()
        factors: Any = 1
        if format.scale_type in (E8M0, ONLY_FACTORS):  # A mix of coarse scales has the right size.
            factors = np.exp2(random.uniform(-0.5, 0.5, (period, 1)))
        elif not offsets and not format.by_row:
            # The levels reach one further below zero than above.
            factors = np.resize([-1, 1], (period, 1))
        values(scale, scale * offset, factors)
    return np.resize(blocks.view(np.uint8), (_BLOCKS, format.block_bytes))
