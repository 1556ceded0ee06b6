"""The input of a head for multi-token prediction (MTP)."""

from collections.abc import Iterator
from dataclasses import dataclass

from greta.llm.layers.forward import Pass
from greta.llm.layers.norms import RMSNorm
from greta.llm.layers.tensors import Projections, Wanted, Weights
from greta.ops.indexing import concat
from greta.runtime.tensor import Tensor


@dataclass(frozen=True)
class MTPInput:
    """Joins a token's embedding with the final state of the token before it."""

    norm: RMSNorm

    def tensors(self, hidden: int) -> Iterator[Wanted]:
        yield self.norm.tensor("nextn.enorm", hidden)
        yield self.norm.tensor("nextn.hnorm", hidden)
        yield Projections({"nextn.eh_proj": hidden}, 2 * hidden)

    def __call__(self, embedded: Tensor, preceding: Tensor, w: Weights, run: Pass) -> Tensor:
        halves = {"nextn.enorm": embedded, "nextn.hnorm": preceding}
        both = concat([self.norm(x, w, name, run) for name, x in halves.items()], axis=-1)
        return run.project(both, w, "nextn.eh_proj")
