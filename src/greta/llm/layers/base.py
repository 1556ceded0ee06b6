"""What loading, the memory budget and the engine may ask of a block."""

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

__all__ = ["Fused", "Inputs", "Sublayer"]

MIXER_NORMS = ("attn_norm", "post_attention_norm", "attn_output_norm")
FEED_FORWARD_NORMS = ("ffn_norm", "post_ffw_norm", "layer_output_norm")

S = TypeVar("S", bound="Sublayer")


class Fused(NamedTuple):
    """The options with which a block's products take over the work around it."""

    first: Options  # the norm before the block
    last: Options  # the sum with the residual stream


@dataclass(frozen=True, kw_only=True)
class Sublayer(ABC):
    """A mixer or a feed-forward block: `sum_norm(x + scale * post_norm(block(pre_norm(x))))`."""

    pre_norm: Normalisation | None
    post_norm: Normalisation | None = None
    sum_norm: Normalisation | None = None
    scale: float = 1
    causal: bool = True  # A token's result does not depend on the tokens after it.
    norm_names: tuple[str, str, str]  # of the three norms' tensors
    ends_scaled: bool = False  # Last of all, the stream is multiplied by a number from the file.
    lender: int | None = None  # the earlier layer whose state it reads, if it keeps none of its own

    @abstractmethod
    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        """Those of the block, without the norms around it."""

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
        """What it is, if portable mode does not cover it."""
        return None

    @property
    def expert_tensors(self) -> tuple[str, ...]:
        """The names of those of its weights that `experts_device` takes."""
        return ()

    def scratch(self, context: int) -> int:
        """How many float32 values a decode step holds besides, at that length."""
        return 0

    def bytes_read(self, w: Weights) -> int:
        """Of its weights, for one token."""
        return sum(matrix.nbytes for matrix in w.matrices.values())

    def within(self: S, context: int) -> S:
        """The block as it runs when no sequence is longer than that."""
        return self

    def for_quantised_cache(self: S) -> S:
        """The block as it runs when its keys are rounded to a few bits."""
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
