"""What a model computes, whichever family and file format it comes from."""

from dataclasses import dataclass
from typing import Literal

from greta.llm.rope import Rope


@dataclass(frozen=True)
class Experts:
    count: int
    taken: int  # by each token
    renormalize: bool  # the weights of those taken sum to 1


@dataclass(frozen=True, kw_only=True)
class Layer:
    rope: Rope
    window: int | None = None  # the most keys that a query sees
    intermediate: int  # the width of the MLP, or of one expert
    experts: Experts | None = None


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder of pre-normed layers. The defaults are Llama's."""

    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    stack: tuple[Layer, ...]
    max_positions: int
    activation: str
    norm_eps: float
    tied_embeddings: bool

    learned_positions: bool = False
    embedding_scale: float = 1
    norm: Literal["rms", "layer"] = "rms"  # a layer norm has a bias
    norm_offset: float = 0  # added to every norm's stored weights
    head_norms: bool = False  # of each head of q and k
    post_norms: bool = False  # of what attention and the MLP add to the residual stream
    attention_scale: float | None = None
    interleaved_rope: bool = False
    gated: bool = True
    biased: frozenset[str] = frozenset()  # of "attn_qkv", "attn_output", "ffn_up" and "ffn_down"

    @property
    def layers(self) -> int:
        return len(self.stack)
