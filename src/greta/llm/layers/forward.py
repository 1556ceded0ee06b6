"""What all blocks see of one forward pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from greta.dtypes import Array
from greta.intents import Numerics, Phase
from greta.llm.layers.tensors import Weights
from greta.ops.products import linear
from greta.runtime.device import Device
from greta.runtime.relay import Relay
from greta.runtime.tensor import Tensor


class Inputs(NamedTuple):
    """One step's tokens. All are on the device, so that a graph can serve every step.

    Rows are left-padded with position -1. A long prompt takes several rows: sequence s has those
    from `offsets[s]` up to `offsets[s + 1]`, in token order. Sequences past the last one are empty.
    """

    ids: Tensor  # [rows, tokens]
    positions: Tensor  # [rows, tokens]
    lengths: Tensor  # [rows]: the sequence's length at the row's end
    page_table: Tensor  # [rows, pages]
    offsets: Tensor  # [rows + 1]
    window_table: Tensor  # the page table of layers with a window
    slots: Tensor  # the recurrent state's slot before the row (or -1), and after it

    @classmethod
    def of_rows(cls, device: Device, ids: Array, start: int, pages: int) -> "Inputs":
        """Inputs in which each row is a sequence from position `start`, with a slot and `pages`."""
        rows, tokens = ids.shape
        positions = np.tile(np.arange(start, start + tokens), (rows, 1))
        page_table = np.arange(rows * pages).reshape(rows, pages)
        slots = np.array([(row if start else -1, row) for row in range(rows)])
        lengths, offsets = np.full(rows, start + tokens), np.arange(rows + 1)
        arrays = ids, positions, lengths, page_table, offsets, page_table, slots
        return cls(*(device.tensor(array, "int32") for array in arrays))

    def last(self) -> "Inputs":
        """The inputs of each row's last token."""
        return self._replace(ids=self.ids[:, -1:], positions=self.positions[:, -1:])


@dataclass(frozen=True)
class Pass:
    phase: Phase
    numerics: Numerics
    layer_embeddings: Tensor | None = None  # [rows, tokens, layers, size]
    relay: Relay | None = None  # A split model has a stream for each stage, then the experts'.
    _shared: dict[Hashable, Tensor] = field(default_factory=dict)

    def project(self, x: Tensor, w: Weights, name: str, **options: Any) -> Tensor:
        """`linear` with the weight of that name, and with its bias if it has one."""
        weight, bias = w.matrices[name], w.vectors.get(f"{name}.bias")
        return linear(x, weight, bias, phase=self.phase, numerics=self.numerics, **options)

    def once(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Compute a tensor once per pass, for all layers that ask for it."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]
