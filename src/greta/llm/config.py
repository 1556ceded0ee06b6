"""What a model computes, whichever family and file format it comes from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from greta.llm.layers import LayerEmbeddings, MTPInput, Sublayer
from greta.llm.layers.norms import Normalisation, RMSNorm
from greta.llm.layers.state import Pages, Slots, State
from greta.llm.layers.tensors import Wanted
from greta.llm.pooling import Pooling
from greta.runtime.layout import Shape


class Layer(NamedTuple):
    mixer: Sublayer  # attention or DeltaNet
    feed_forward: Sublayer
    last: Sublayer | None = None  # Few families have a third block.

    @property
    def blocks(self) -> list[Sublayer]:
        return [block for block in self if block]


@dataclass(frozen=True, kw_only=True)
class Config:
    vocabulary: int
    hidden: int
    max_positions: int
    usual_context: int | None = None  # a cap on the default context length
    layers: tuple[Layer, ...]
    output_norm: Normalisation | None
    tied_embeddings: bool
    learned_positions: bool = False
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_softcap: float | None = None
    suppressed: tuple[int, ...] = ()  # tokens that are never to be generated
    layer_embeddings: LayerEmbeddings | None = None
    input_norm: Normalisation | None = None  # of the embeddings
    token_types: int = 0  # BERT's segment embeddings; greta always adds the first.
    generates: bool = True  # whether it has an LM head
    pooling: Pooling | None = None  # set for an embedding model
    mtp_layer: Layer | None = None  # the layer of its MTP head, if the checkpoint has one
    mtp_input: MTPInput | None = None  # set if this config is itself an MTP head

    @property
    def causal(self) -> bool:
        return all(block.causal for _, block in self.sublayers())

    @cached_property
    def states(self) -> list[State]:
        return [block.state for _, block in self.sublayers() if block.state]

    @cached_property
    def window(self) -> int:
        """The widest sliding window of any layer, or 0."""
        return max((s.window or 0 for s in self.states if isinstance(s, Pages)), default=0)

    @property
    def recurrent(self) -> bool:
        return any(isinstance(state, Slots) for state in self.states)

    def outer_tensors(self) -> Iterator[Wanted]:
        """The tensors outside the layers, except the embedding tables and the LM head."""
        named = {"token_embd_norm": self.input_norm, "output_norm": self.output_norm}
        yield from (norm.tensor(name, self.hidden) for name, norm in named.items() if norm)
        if self.layer_embeddings:
            yield from self.layer_embeddings.tensors(self.hidden)
        if self.mtp_input:
            yield from self.mtp_input.tensors(self.hidden)

    def mtp_head(self) -> "Config":
        """A model of one layer, with this one's embeddings and output."""
        assert self.mtp_layer
        assert isinstance(self.output_norm, RMSNorm)
        changes: dict[str, Any] = dict(layers=(self.mtp_layer,), mtp_layer=None, pooling=None)
        return replace(self, mtp_input=MTPInput(self.output_norm), **changes)

    def sublayers(self) -> Iterator[tuple[str, Sublayer]]:
        """In the order in which they run, each with the prefix of its tensors' names."""
        return ((f"blk.{i}.", b) for i, layer in enumerate(self.layers) for b in layer.blocks)

    def map(self, change: Callable[[Sublayer], Sublayer]) -> "Config":
        layers = (Layer(*map(change, layer.blocks)) for layer in self.layers)
        return replace(self, layers=tuple(layers))

    def within(self, context: int) -> "Config":
        """The model as it runs with that context. Equal configs give equal bits."""
        return self.map(lambda block: block.within(context))

    def shapes(self) -> dict[str, Shape]:
        """The shapes of the tensors that a GGUF file of the model holds."""
        rows = {"token_embd": self.vocabulary}
        rows |= {"output": self.vocabulary} if self.generates and not self.tied_embeddings else {}
        rows |= {"token_types": self.token_types} if self.token_types else {}
        rows |= {"position_embd": self.max_positions} if self.learned_positions else {}
        shapes: dict[str, Shape] = {f"{name}.weight": (n, self.hidden) for name, n in rows.items()}
        for prefix, block in self.sublayers():
            for wanted in block.tensors(self.hidden):
                shapes |= {prefix + name: shape for name, shape in wanted.shapes().items()}
        return shapes | {k: shape for w in self.outer_tensors() for k, shape in w.shapes().items()}
