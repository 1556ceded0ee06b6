"""Gemma 4's text model, in all its forms.

Its full layers have wider heads than those with a window. The small sizes have embeddings for each
layer and share keys between layers, and one size has experts beside its MLPs.
"""

import math
from dataclasses import replace
from typing import Any

from greta.llm import rope
from greta.llm.config import Config
from greta.llm.families.base import NAMES, Family
from greta.llm.families.decoder import (
    ACTIVATIONS,
    attention,
    decoder,
    depth,
    layers_of_type,
    mlp,
    norm,
    routing,
)
from greta.llm.families.gemma3 import GEMMA3
from greta.llm.layers import (
    EmbeddingGate,
    ExpertsBesideMLP,
    LayerEmbeddings,
    SelfAttention,
    Sublayer,
)
from greta.llm.settings import Settings

_LISTED = ("num_key_value_heads", "intermediate_size")  # GGUF may give these for each layer.
_PER_LAYER = ("head_dim", *_LISTED, "unscaled_shares")


def _of_layers(s: Settings, slides: list[bool], first_shared: int) -> list[Settings]:
    """Each layer's settings. Files say what differs by the kind of layer, or layer by layer."""
    listed, layers = s.section("per_layer_config"), []
    own = {key.lstrip("0") or "0": listed.section(key) for key in listed.values}
    for i, sliding in enumerate(slides):
        changes = {}
        if s.get("per_layer_config") is None and not sliding:
            changes["head_dim"] = s.get("global_head_dim")
            if s.flag("attention_k_eq_v") and (heads := s.get("num_global_key_value_heads")):
                changes["num_key_value_heads"] = heads
        if s.flag("use_double_wide_mlp") and i >= first_shared:
            changes["intermediate_size"] = 2 * s.count("intermediate_size")
        if given := own.get(str(i)):
            given.refuse(*sorted(given.values.keys() - set(_PER_LAYER)))
            changes |= given.values
        layers.append(s.without(*changes).over(changes))
    return layers


def _mixers(
    s: Settings, layers: list[Settings], slides: list[bool], first_shared: int
) -> list[SelfAttention]:
    full, local = rope.blocks_by_layer(s)
    kv_sources = {sliding: i for i, sliding in enumerate(slides[:first_shared])}
    if set(slides) - kv_sources.keys():
        raise s.wrong("num_kv_shared_layers", "few enough to leave keys to each kind of layer")
    return [
        attention(
            own.without("rope_divisors") if sliding else own,
            local if sliding else full,
            window=s.count("sliding_window") if sliding else None,
            values_are_keys=s.flag("attention_k_eq_v") and not sliding,
            kv_source=kv_sources[sliding] if i >= first_shared else None,
            softmax_scale=1,
            **dict.fromkeys(("qk_norm", "v_norm", "post_norm"), norm(s)),
        )
        for i, (own, sliding) in enumerate(zip(layers, slides, strict=True))
    ]


def _feed_forward(s: Settings, activation: str) -> Sublayer:
    dense = mlp(s, activation=activation, post_norm=norm(s))
    if not s.flag("enable_moe_block"):
        return dense
    return ExpertsBesideMLP(
        pre_norm=None,
        post_norm=norm(s),
        norm=norm(s),
        dense=dense,
        learned_scales=not s.flag("unscaled_shares"),
        width=s.count("moe_intermediate_size"),
        activation=activation,
        routing=routing(s.over({"num_experts_per_tok": s.get("top_k_experts")})),
    )


def _gemma4(s: Settings) -> Config:
    s.choice("use_bidirectional_attention", {"vision": None}, "vision")
    count, activation = depth(s), s.choice("hidden_activation", ACTIVATIONS)
    slides = [*layers_of_type(s, "sliding_attention", lambda i: (i + 1) % 6 != 0)[:-1], False]
    first_shared = max(0, count - s.count_or_zero("num_kv_shared_layers"))
    settings, cap = _of_layers(s, slides, first_shared), "final_logit_softcapping"
    config = decoder(
        s,
        _mixers(s, settings, slides, first_shared),
        [_feed_forward(own, activation) for own in settings],
        max_positions=s.count("max_position_embeddings"),
        embedding_scale=math.sqrt(s.count("hidden_size")),
        logit_softcap=s.number(cap) if s.get(cap) else None,
    )
    if not (size := s.count_or_zero("hidden_size_per_layer_input")):
        ends = (replace(layer.feed_forward, ends_scaled=True) for layer in config.layers)
        layers = (x._replace(feed_forward=end) for x, end in zip(config.layers, ends, strict=True))
        return replace(config, layers=tuple(layers))
    gate = EmbeddingGate(
        pre_norm=None,
        post_norm=norm(s),
        ends_scaled=True,
        layer=0,
        size=size,
        activation=activation,
    )
    return replace(
        config,
        layers=tuple(x._replace(last=replace(gate, layer=i)) for i, x in enumerate(config.layers)),
        layer_embeddings=LayerEmbeddings(config.vocabulary, count, size, norm(s)),
    )


def _implied(s: Settings) -> dict[str, Any]:
    """GGUF lists what differs by layer, and omits the V projection where K serves as V."""
    slides, narrow = layers_of_type(s, "sliding_attention", bool), s.count("sliding_head_dim")
    if s.count("sliding_rotary_dim", narrow) != narrow:
        s.refuse("sliding_rotary_dim")
    layers: list[dict[str, float]] = [{"head_dim": narrow} if sliding else {} for sliding in slides]
    for i, layer in enumerate(layers):
        # With NVFP4, the converter folds the per-expert scales into the experts' weights.
        layer["unscaled_shares"] = f"blk.{i}.ffn_down_exps.scale" not in s.get("tensors")
    for key in _LISTED:
        if isinstance(s.get(key), list):
            for layer, value in zip(layers, s.numbers(key, len(layers)), strict=True):
                layer[key] = value
    full = (i for i, sliding in enumerate(slides) if not sliding)
    return {
        "per_layer_config": {str(i): layer for i, layer in enumerate(layers)},
        "attention_k_eq_v": f"blk.{next(full, 0)}.attn_v.weight" not in s.get("tensors"),
        "enable_moe_block": bool(s.get("num_local_experts")),
        "hidden_size_per_layer_input": 0,
    }


GEMMA4 = Family(
    model_types=("gemma4", "gemma4_text"),
    architecture="gemma4",
    describe=_gemma4,
    understands=("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention"),
    implied=_implied,
    defaults={
        "global_head_dim": 512,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
        },
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "vocab_size": 262144,
    },
    gguf_options={
        "attention.key_length_swa": "sliding_head_dim",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "final_logit_softcapping": "final_logit_softcapping",
        "rope.dimension_count_swa": "sliding_rotary_dim",
    },
    names={
        **GEMMA3.names,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "layers.*.layer_scalar": "blk.*.layer_output_scale",
        "layers.*.per_layer_input_gate": "blk.*.inp_gate",
        "layers.*.per_layer_projection": "blk.*.proj",
        "layers.*.post_per_layer_input_norm": "blk.*.post_norm",
        "layers.*.post_feedforward_layernorm_1": "blk.*.post_ffw_norm_1",
        "layers.*.post_feedforward_layernorm_2": "blk.*.post_ffw_norm_2",
        "layers.*.pre_feedforward_layernorm_2": "blk.*.pre_ffw_norm_2",
        "layers.*.router.proj": "blk.*.ffn_gate_inp",
        "layers.*.router.scale": "blk.*.ffn_gate_inp.scale",
        "layers.*.router.per_expert_scale": "blk.*.ffn_down_exps.scale",
        **{own.replace(".mlp.", "."): usual for own, usual in NAMES.items() if ".experts." in own},
    },
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_types=("gemma4_unified", "gemma4_unified_text"),
    defaults={
        **GEMMA4.defaults,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    },
)
