"""Qwen2 adds biases to q, k and v. Qwen3 norms each head instead, and may have experts."""

from greta.llm.config import Config
from greta.llm.families.base import Family, decoder, experts, with_layers, with_window
from greta.llm.settings import Settings


def _windowed(config: Config, s: Settings, first: int) -> Config:
    return with_window(config, s, lambda i: i >= first) if s.flag("use_sliding_window") else config


def _qwen2(s: Settings) -> Config:
    config = decoder(s, biased=frozenset({"attn_qkv"}))
    return _windowed(config, s, s.count_or_zero("max_window_layers"))


def _qwen3(s: Settings) -> Config:
    return _windowed(decoder(s, head_norms=True), s, s.count_or_zero("max_window_layers"))


def _qwen3_moe(s: Settings) -> Config:
    step, dense = s.count("decoder_sparse_step", 1), s.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise s.wrong("mlp_only_layers", "a list of layers")
    return with_layers(
        _windowed(decoder(s, head_norms=True), s, first=0),
        lambda i: (i + 1) % step == 0 and i not in dense,
        experts=experts(s, renormalize=s.flag("norm_topk_prob")),
        intermediate=s.count("moe_intermediate_size"),
    )


_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

QWEN2 = Family(model_types=("qwen2",), architecture="qwen2", describe=_qwen2, defaults=_DEFAULTS)
QWEN3 = Family(
    model_types=("qwen3",),
    architecture="qwen3",
    describe=_qwen3,
    defaults=_DEFAULTS | {"head_dim": 128},
)
QWEN3_MOE = Family(
    model_types=("qwen3_moe",),
    architecture="qwen3moe",
    describe=_qwen3_moe,
    defaults=_DEFAULTS | {"num_experts_per_tok": 8},
    implied=lambda s: {"norm_topk_prob": True},
)
