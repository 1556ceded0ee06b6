"""Llama's blocks, read from a config. A family changes what differs, and lists its layers."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import repeat
from typing import Any

from greta.errors import InvalidArgument, ModelError
from greta.intents import Route
from greta.intents.activations import ACTIVATIONS as _OWN
from greta.llm import rope
from greta.llm.config import Config, Layer
from greta.llm.layers import MLP, Experts, LatentAttention, RMSNorm, SelfAttention, Sublayer
from greta.llm.layers.base import FEED_FORWARD_NORMS
from greta.llm.settings import Settings

ACTIVATIONS = {name: name for name in _OWN} | {
    "swish": "silu",
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
}
# GGUF's name for the norm before the feed-forward block, in some families.
AFTER_ATTENTION = ("post_attention_norm", *FEED_FORWARD_NORMS[1:])
MOST = 4096  # caps layers and head sizes, as lists of that length are built before any check


def depth(s: Settings) -> int:
    return s.count("num_hidden_layers", most=MOST)


def norm(s: Settings) -> RMSNorm:
    return RMSNorm(s.number("rms_norm_eps", 1e-6))


def attention(s: Settings, rope_block: Settings | None = None, **changes: Any) -> SelfAttention:
    heads = s.count("num_attention_heads")
    kv_heads = s.count("num_key_value_heads", heads)
    head_dim = s.count("head_dim", s.count("hidden_size") // heads, MOST)
    if heads % kv_heads:
        raise s.wrong("num_key_value_heads", f"a divisor of the {heads} heads")
    if head_dim % 2:
        raise s.wrong("head_dim", "even")
    usual = SelfAttention(
        pre_norm=norm(s),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope.read(s, rope_block or rope.block_of(s), head_dim),
        qkv_bias=s.flag("attention_bias"),
        output_bias=s.flag("attention_bias"),
    )
    return replace(usual, **changes)


def layer_flags(
    s: Settings, key: str, kinds: tuple[str, str], usually: Callable[[int], bool]
) -> list[bool]:
    """For each layer, whether the list `key` gives it the second of the two kinds."""
    layers = depth(s)
    listed = s.get(key, [kinds[usually(i)] for i in range(layers)])
    if not isinstance(listed, list) or [each in kinds for each in listed] != [True] * layers:
        raise s.wrong(key, f"{' or '.join(kinds)}, for each of {layers} layers")
    return [each == kinds[1] for each in listed]


def layers_of_type(s: Settings, kind: str, usually: Callable[[int], bool]) -> list[bool]:
    """For each layer, whether it is of that kind, and not "full_attention"."""
    return layer_flags(s, "layer_types", ("full_attention", kind), usually)


def windowed(
    s: Settings, full: SelfAttention, usually: Callable[[int], bool] = lambda i: True, **local: Any
) -> list[SelfAttention]:
    """Each layer's attention, with `sliding_window` where `layer_types` asks for it. Without that
    list, `usually` decides from the layer's index."""
    slides = layers_of_type(s, "sliding_attention", usually)
    window = s.count_or_zero("sliding_window")
    sliding = replace(full, window=window, **local) if window else full
    return [sliding if flag else full for flag in slides]


def mlp(s: Settings, **changes: Any) -> MLP:
    usual = MLP(
        pre_norm=norm(s),
        width=s.count("intermediate_size"),
        activation=s.choice("hidden_act", ACTIVATIONS, "silu"),
        bias=s.flag("mlp_bias"),
    )
    return replace(usual, **changes)


def routing(s: Settings, **options: Any) -> Route:
    count = s.count("num_local_experts" if s.get("num_local_experts") else "num_experts")
    try:
        return Route(experts=count, top_k=s.count("num_experts_per_tok", most=count), **options)
    except InvalidArgument as error:
        raise ModelError(f"{s.where} has experts that greta cannot route ({error})") from None


def experts(s: Settings, width: str, renormalize: bool, **changes: Any) -> Experts:
    s.refuse("mlp_bias")
    usual = Experts(
        pre_norm=norm(s),
        width=s.count(width),
        activation=s.choice("hidden_act", ACTIVATIONS, "silu"),
        routing=routing(s, renormalize=renormalize),
    )
    return replace(usual, **changes)


def sparse_or_dense(s: Settings, sparse: Experts, **changes: Any) -> list[Sublayer]:
    """Each layer's experts or MLP, by Qwen's options. `changes` apply to the MLPs."""
    step, dense = s.count("decoder_sparse_step", 1), s.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise s.wrong("mlp_only_layers", "a list of layers")
    return [mlp(s, **changes) if (i + 1) % step or i in dense else sparse for i in range(depth(s))]


def decoder(
    s: Settings,
    mixers: Sublayer | Iterable[Sublayer],
    feed_forwards: Sublayer | Iterable[Sublayer],
    **changes: Any,
) -> Config:
    """`mixers` and `feed_forwards` are each one block for all layers, or one for each layer."""
    each = (repeat(x, depth(s)) if isinstance(x, Sublayer) else x for x in (mixers, feed_forwards))
    layers = tuple(Layer(*blocks) for blocks in zip(*each, strict=True))
    ropes = [m.rope for m, *_ in layers if isinstance(m, SelfAttention | LatentAttention)]
    if not ropes:
        raise s.wrong("layer_types", "a list with attention in some layer")
    usual = Config(
        vocabulary=s.count("vocab_size"),
        hidden=s.count("hidden_size"),
        max_positions=min(2**31 - 1, *(r.positions for r in ropes)),
        usual_context=min((r.usual for r in ropes if r.usual), default=None),
        layers=layers,
        output_norm=norm(s),
        tied_embeddings=s.flag("tie_word_embeddings"),
    )
    return replace(usual, **changes)
