"""Per-layer embeddings, as in the small Gemma 4 models."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

from greta.llm.layers.base import Fused, Sublayer
from greta.llm.layers.forward import Inputs, Pass
from greta.llm.layers.norms import RMSNorm
from greta.llm.layers.tensors import Projections, Wanted, Weights
from greta.ops.elementwise import mul
from greta.ops.fuse import fuse
from greta.ops.rows import embedding, rms_norm
from greta.runtime.tensor import Tensor


@fuse
def _blend(projected: Tensor, weight: Tensor, eps: float, looked_up: Tensor) -> Tensor:
    return (rms_norm(projected, weight, eps) + looked_up * sqrt(len(weight))) * sqrt(0.5)


@dataclass(frozen=True)
class LayerEmbeddings:
    """Computes all layers' embeddings up front, from a table and from the token's embedding."""

    vocabulary: int
    layers: int
    size: int
    norm: RMSNorm

    def tensors(self, hidden: int) -> Iterator[Wanted]:
        yield Projections({"per_layer_token_embd": self.vocabulary}, self.layers * self.size)
        yield Projections({"per_layer_model_proj": self.layers * self.size}, hidden)
        yield self.norm.tensor("per_layer_proj_norm", self.size)

    def __call__(self, x: Tensor, ids: Tensor, w: Weights, run: Pass) -> Tensor:
        shape = (*ids.shape, self.layers, self.size)
        projected = run.project(x, w, "per_layer_model_proj", scale=x.shape[-1] ** -0.5)
        looked_up = embedding(ids, w.matrices["per_layer_token_embd"]).reshape(shape)
        weight = w.vectors["per_layer_proj_norm"]
        return _blend(projected.reshape(shape), weight, self.norm.eps, looked_up)


@dataclass(frozen=True, kw_only=True)
class EmbeddingGate(Sublayer):
    """Adds a layer's own embedding to the residual stream, gated by a projection of that stream."""

    layer: int
    size: int
    activation: str

    norm_names: tuple[str, str, str] = ("", "post_norm", "")

    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        yield Projections({"inp_gate": self.size}, hidden)
        yield Projections({"proj": hidden}, self.size)

    def activations(self, hidden: int) -> int:
        return hidden + self.size

    def forward(
        self, x: Tensor, w: Weights, state: None, inputs: Inputs, run: Pass, fused: Fused
    ) -> Tensor:
        assert run.layer_embeddings is not None
        gate = run.project(x, w, "inp_gate", activation=self.activation, **fused.first)
        mul(gate, run.layer_embeddings[:, :, self.layer], out=gate)
        return run.project(gate, w, "proj", **fused.last)
