"""Mistral is Llama with a sliding window, and Mixtral is Mistral with experts."""

from greta.llm.config import Config
from greta.llm.families.base import NAMES, Family
from greta.llm.families.decoder import attention, decoder, experts, mlp, windowed
from greta.llm.settings import Settings


def _mistral(s: Settings) -> Config:
    return decoder(s, windowed(s, attention(s)), mlp(s))


def _mixtral(s: Settings) -> Config:
    return decoder(s, windowed(s, attention(s)), experts(s, "intermediate_size", renormalize=True))


_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}

# A file may have both markers. Mixtral is defined first, so that it wins.
MIXTRAL = Family(
    model_types=("mixtral",),
    architecture="llama",
    marker="expert_count",
    interleaved_in_gguf=True,
    describe=_mixtral,
    defaults={**_DEFAULTS, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    names={
        "layers.*.block_sparse_moe.gate": "blk.*.ffn_gate_inp",
        "layers.*.block_sparse_moe.experts.*.w1": "blk.*.ffn_gate.*",
        "layers.*.block_sparse_moe.experts.*.w3": "blk.*.ffn_up.*",
        "layers.*.block_sparse_moe.experts.*.w2": "blk.*.ffn_down.*",
        **NAMES,
    },
)
MISTRAL = Family(
    model_types=("mistral", "ministral"),
    architecture="llama",
    marker="attention.sliding_window",
    interleaved_in_gguf=True,
    describe=_mistral,
    defaults=_DEFAULTS | {"sliding_window": 4096},
)
