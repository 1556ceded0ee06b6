"""The interface of a block (a `Sublayer`), as loading, the memory budget and the engine use it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from greta.llm.layers.forward import Inputs, Pass
from greta.llm.layers.norms import Normalisation, Options
from greta.llm.layers.state import State
from greta.llm.layers.tensors import Vector, Wanted, Weights
from greta.ops.elementwise import add, mul
from greta.runtime.tensor import Tensor

MIXER_NORMS = ("attn_norm", "post_attention_norm", "attn_output_norm")
FEED_FORWARD_NORMS = ("ffn_norm", "post_ffw_norm", "layer_output_norm")

S = TypeVar("S", bound="Sublayer")


class Fused(NamedTuple):
    """Options that fuse the work around a block into its first and last matmuls."""

    first: Options  # the norm before the block
    last: Options  # the residual addition


@dataclass(frozen=True, kw_only=True)
class Sublayer(ABC):
    """A mixer or a feed-forward block: `sum_norm(x + scale * post_norm(block(pre_norm(x))))`."""

    pre_norm: Normalisation | None
    post_norm: Normalisation | None = None
    sum_norm: Normalisation | None = None
    scale: float = 1
    causal: bool = True  # A token's result does not depend on the tokens after it.
    norm_names: tuple[str, str, str]  # of the three norms' tensors
    ends_scaled: bool = False  # Finally, the residual stream is multiplied by a learned scalar.
    kv_source: int | None = None  # with KV sharing, the earlier layer whose cache it reads

    @abstractmethod
    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        """The block's tensors, without the norms around it."""

    @abstractmethod
    def forward(
        self, x: Tensor, w: Weights, state: Any, inputs: Inputs, run: Pass, fused: Fused
    ) -> Tensor:
        """The block itself. `state` is what `self.state.allocate` gave."""

    @abstractmethod
    def activations(self, hidden: int) -> int:
        """How many float32 values it holds for each token of a step."""

    @property
    def state(self) -> State | None:
        return None

    @property
    def beyond_portable(self) -> str | None:
        """If portable mode does not cover the block, a description for the error message."""
        return None

    @property
    def expert_tensors(self) -> tuple[str, ...]:
        """The names of the weights that `experts_device` moves."""
        return ()

    def scratch(self, context: int) -> int:
        """How many float32 values of scratch memory a decode step needs at that context length."""
        return 0

    def bytes_read(self, w: Weights) -> int:
        """The bytes of weights that it reads for one token."""
        return sum(matrix.nbytes for matrix in w.matrices.values())

    def within(self: S, context: int) -> S:
        """The block as it runs when no sequence is longer than that."""
        return self

    def for_quantised_cache(self: S) -> S:
        """The block as it runs with a quantised KV cache."""
        return self

    def tensors(self, hidden: int) -> Iterator[Wanted]:
        yield from self.own_tensors(hidden)
        norms = self.pre_norm, self.post_norm, self.sum_norm
        for norm, name in zip(norms, self.norm_names, strict=True):
            if norm:
                yield norm.tensor(name, hidden)
        if self.ends_scaled:
            yield Vector("layer_output_scale", 1)

    def __call__(self, x: Tensor, w: Weights, state: Any, inputs: Inputs, run: Pass) -> Tensor:
        """The residual stream after the block. It overwrites `x`."""
        before, after, last = self.norm_names
        y, first = self.pre_norm.before_product(x, w, before, run) if self.pre_norm else (x, {})
        if not self.post_norm and self.scale == 1:
            self.forward(y, w, state, inputs, run, Fused(first, {"residual": x, "out": x}))
        else:
            y = self.forward(y, w, state, inputs, run, Fused(first, {}))
            if self.post_norm:
                y = self.post_norm(y, w, after, run)
            add(x, y if self.scale == 1 else mul(y, self.scale, out=y), out=x)
        x = self.sum_norm(x, w, last, run) if self.sum_norm else x
        return mul(x, w.vectors["layer_output_scale"], out=x) if self.ends_scaled else x
