"""The shapes of real models. Each block lists its options and tensors under their GGUF names."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

EPS, ROPE_BASE = 1e-5, 5e5  # Neither bears on speed, so all shapes share them.


class Floats(NamedTuple):
    """A small tensor that stays in float32. Its values are uniform between two bounds."""

    shape: tuple[int, ...]
    low: float
    high: float


Options: TypeAlias = dict[str, int | float | str | list[int]]
Tensors: TypeAlias = dict[str, tuple[int, ...] | Floats]  # A bare shape is that of a matrix.


def _norm(length: int) -> Floats:
    return Floats((length,), 1, 1)


def _biases(tensors: Tensors) -> Tensors:
    """A small bias for each matrix. Large ones would make all tokens choose the same experts."""
    return {
        name.replace(".weight", ".bias"): Floats(shape[:-1], -0.05, 0.05)
        for name, shape in tensors.items()
    }


class Block(ABC):
    token_bytes = 0  # KV cache bytes per token, at 16 bits

    @abstractmethod
    def options(self) -> Options: ...

    @abstractmethod
    def tensors(self, hidden: int) -> Tensors: ...


@dataclass(frozen=True)
class Attention(Block):
    """Llama's."""

    heads: int
    kv_heads: int
    head_dim: int

    @property
    def rotary_dim(self) -> int:
        return self.head_dim

    @property
    def token_bytes(self) -> int:
        return 4 * self.kv_heads * self.head_dim

    def options(self) -> Options:
        return {
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "rope.dimension_count": self.rotary_dim,
            "rope.freq_base": ROPE_BASE,
        }

    def tensors(self, hidden: int) -> Tensors:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "attn_q.weight": (q, hidden),
            "attn_k.weight": (kv, hidden),
            "attn_v.weight": (kv, hidden),
            "attn_output.weight": (hidden, q),
        }


class NormedAttention(Attention):
    """Qwen3's, which norms each head of queries and keys."""

    def tensors(self, hidden: int) -> Tensors:
        norms = {f"attn_{part}_norm.weight": _norm(self.head_dim) for part in "qk"}
        return super().tensors(hidden) | norms


class GatedAttention(NormedAttention):
    """Qwen3.5's. A gate follows each head of queries, and RoPE turns a quarter of a head."""

    @property
    def rotary_dim(self) -> int:
        return self.head_dim // 4

    def options(self) -> Options:
        pairs = self.rotary_dim // 2  # M-RoPE assigns the pairs in turn to three coordinates.
        sections = [len(range(first, pairs, 3)) for first in range(3)]
        return super().options() | {"rope.dimension_sections": [*sections, 0]}

    def tensors(self, hidden: int) -> Tensors:
        return super().tensors(hidden) | {"attn_q.weight": (2 * self.heads * self.head_dim, hidden)}


@dataclass(frozen=True)
class SinkAttention(Attention):
    """gpt-oss's, with biases, a sink for each head, and YaRN."""

    window: int | None = None

    yarn_factor, yarn_context = 32.0, 4096

    def options(self) -> Options:
        yarn: Options = {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": self.yarn_factor,
            "rope.scaling.original_context_length": self.yarn_context,
        }
        window: Options = {"attention.sliding_window": self.window} if self.window else {}
        return super().options() | yarn | window

    def tensors(self, hidden: int) -> Tensors:
        matrices = super().tensors(hidden)
        return matrices | _biases(matrices) | {"attn_sinks.weight": Floats((self.heads,), 0, 4)}


@dataclass(frozen=True)
class DeltaNet(Block):
    k_heads: int
    v_heads: int
    head_dim: int = 128
    taps: int = 4  # of the convolution

    def options(self) -> Options:
        return {
            "ssm.conv_kernel": self.taps,
            "ssm.group_count": self.k_heads,
            "ssm.time_step_rank": self.v_heads,
            "ssm.state_size": self.head_dim,
            "ssm.inner_size": self.v_heads * self.head_dim,
        }

    def tensors(self, hidden: int) -> Tensors:
        v = self.v_heads * self.head_dim
        qkv = 2 * self.k_heads * self.head_dim + v
        return {
            "attn_qkv.weight": (qkv, hidden),
            "attn_gate.weight": (v, hidden),
            "ssm_beta.weight": (self.v_heads, hidden),
            "ssm_alpha.weight": (self.v_heads, hidden),
            "ssm_conv1d.weight": Floats((qkv, self.taps), -0.5, 0.5),
            # These two ranges give a head's state a memory of one to several hundred tokens.
            "ssm_a": Floats((self.v_heads,), -16, -1),
            "ssm_dt.bias": Floats((self.v_heads,), -7, -2),
            "ssm_norm.weight": _norm(self.head_dim),
            "ssm_out.weight": (hidden, v),
        }


def _gated_mlp(hidden: int, width: int, suffix: str = "", *stack: int) -> Tensors:
    return {
        f"ffn_gate{suffix}.weight": (*stack, width, hidden),
        f"ffn_up{suffix}.weight": (*stack, width, hidden),
        f"ffn_down{suffix}.weight": (*stack, hidden, width),
    }


@dataclass(frozen=True)
class MLP(Block):
    width: int

    def options(self) -> Options:
        return {"feed_forward_length": self.width}

    def tensors(self, hidden: int) -> Tensors:
        return _gated_mlp(hidden, self.width)


@dataclass(frozen=True)
class Experts(MLP):
    count: int
    top_k: int

    def options(self) -> Options:
        return super().options() | {
            "expert_count": self.count,
            "expert_used_count": self.top_k,
            "expert_feed_forward_length": self.width,
        }

    def tensors(self, hidden: int) -> Tensors:
        router: Tensors = {"ffn_gate_inp.weight": (self.count, hidden)}
        return router | _gated_mlp(hidden, self.width, "_exps", self.count)


class ExpertsWithShared(Experts):
    """Qwen3.5's. Every token also takes one more expert, which has a gate of its own."""

    def options(self) -> Options:
        return super().options() | {"expert_shared_feed_forward_length": self.width}

    def tensors(self, hidden: int) -> Tensors:
        bound = (3 / hidden) ** 0.5
        gate: Tensors = {"ffn_gate_inp_shexp.weight": Floats((hidden,), -bound, bound)}
        return super().tensors(hidden) | _gated_mlp(hidden, self.width, "_shexp") | gate


class ClampedExperts(Experts):
    """gpt-oss's, with biases and a SwiGLU whose inputs are clamped."""

    def tensors(self, hidden: int) -> Tensors:
        matrices = super().tensors(hidden)
        return matrices | _biases(matrices)


class Family(NamedTuple):
    architecture: str
    second_norm: str  # the name of the norm before a layer's feed-forward block


LLAMA = Family("llama", "ffn_norm")
QWEN3_MOE = Family("qwen3moe", "ffn_norm")
QWEN3_5 = Family("qwen35", "post_attention_norm")
QWEN3_5_MOE = Family("qwen35moe", "post_attention_norm")
GPT_OSS = Family("gpt-oss", "post_attention_norm")


@dataclass(frozen=True)
class Shape:
    name: str
    family: Family
    vocabulary: int
    hidden: int
    layers: int
    mixers: tuple[Block, ...]  # a pattern that repeats through the layers
    feed_forward: MLP
    tied: bool = False

    @property
    def head(self) -> str:
        return "token_embd.weight" if self.tied else "output.weight"

    @property
    def token_bytes(self) -> int:
        """KV cache bytes per token, at 16 bits and before any sliding window is full."""
        return sum(mixer.token_bytes for _, mixer in self.each_layer())

    def each_layer(self) -> Iterator[tuple[str, Block]]:
        """For each layer, the prefix of its tensors' names and its mixer."""
        return ((f"blk.{i}.", self.mixers[i % len(self.mixers)]) for i in range(self.layers))

    def options(self) -> Options:
        options: Options = {
            "vocab_size": self.vocabulary,
            "context_length": 131072,
            "embedding_length": self.hidden,
            "block_count": self.layers,
            "attention.layer_norm_rms_epsilon": EPS,
        }
        for block in *self.mixers, self.feed_forward:
            options |= block.options()
        return {f"{self.family.architecture}.{key}": value for key, value in options.items()}

    def tensors(self) -> Tensors:
        hidden = self.hidden
        tensors: Tensors = dict.fromkeys(
            ("token_embd.weight", self.head), (self.vocabulary, hidden)
        )
        norms = {f"{name}.weight": _norm(hidden) for name in ("attn_norm", self.family.second_norm)}
        for prefix, mixer in self.each_layer():
            layer = norms | mixer.tensors(hidden) | self.feed_forward.tensors(hidden)
            tensors |= {prefix + name: tensor for name, tensor in layer.items()}
        return tensors | {"output_norm.weight": _norm(hidden)}

    def tiny(self) -> "Shape":
        return TINY[self.family]


def _hybrid(delta_net: DeltaNet, attention: GatedAttention) -> tuple[Block, ...]:
    """The default pattern of layers, for a GGUF file that specifies none."""
    return delta_net, delta_net, delta_net, attention


def _alternating(windowed: SinkAttention) -> tuple[Block, ...]:
    return windowed, replace(windowed, window=None)


LLAMA_8B = Shape("8b", LLAMA, 128256, 4096, 32, (Attention(32, 8, 128),), MLP(14336))
LLAMA_1B = Shape("1b", LLAMA, 128256, 2048, 16, (Attention(32, 8, 64),), MLP(8192), tied=True)
SMOL_360M = Shape("360m", LLAMA, 49152, 960, 32, (Attention(15, 5, 64),), MLP(2560), tied=True)
QWEN_30B = Shape(
    *("30b-a3b", QWEN3_MOE, 151936, 2048, 48),
    mixers=(NormedAttention(32, 4, 128),),
    feed_forward=Experts(768, count=128, top_k=8),
)
QWEN_08B = Shape(
    *("qwen3.5-0.8b", QWEN3_5, 248320, 1024, 24),
    mixers=_hybrid(DeltaNet(16, 16), GatedAttention(8, 2, 256)),
    feed_forward=MLP(3584),
    tied=True,
)
QWEN_9B = Shape(
    *("qwen3.5-9b", QWEN3_5, 248320, 4096, 32),
    mixers=_hybrid(DeltaNet(16, 32), GatedAttention(16, 4, 256)),
    feed_forward=MLP(12288),
)
QWEN_35B = Shape(
    *("qwen3.6-35b-a3b", QWEN3_5_MOE, 248320, 2048, 40),
    mixers=_hybrid(DeltaNet(16, 32), GatedAttention(16, 2, 256)),
    feed_forward=ExpertsWithShared(512, count=256, top_k=8),
)
GPT_OSS_20B = Shape(
    *("gpt-oss-20b", GPT_OSS, 201088, 2880, 24),
    mixers=_alternating(SinkAttention(64, 8, 64, window=128)),
    feed_forward=ClampedExperts(2880, count=32, top_k=4),
)

_TINY_HYBRID = _hybrid(DeltaNet(2, 4, 64), GatedAttention(4, 2, 64))
TINY = {
    family: Shape(f"tiny-{family.architecture}", family, 1280, 256, max(2, len(mixers)), mixers, ff)
    for family, mixers, ff in (
        (LLAMA, (Attention(4, 2, 64),), MLP(512)),
        (QWEN3_MOE, (NormedAttention(4, 2, 128),), Experts(512, 4, 2)),
        (QWEN3_5, _TINY_HYBRID, MLP(512)),
        (QWEN3_5_MOE, _TINY_HYBRID, ExpertsWithShared(256, 4, 2)),
        (GPT_OSS, _alternating(SinkAttention(4, 2, 64, window=4)), ClampedExperts(256, 4, 2)),
    )
}
