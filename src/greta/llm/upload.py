"""A model's parameters, from their mapped files to their devices."""

import math
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from greta import telemetry
from greta.dtypes import Array
from greta.errors import InvalidArgument, ModelError
from greta.llm.checkpoints import Checkpoint
from greta.llm.layers.tensors import Group, Weights
from greta.llm.parameters import Footprint, Matrix, Parameters
from greta.llm.placement import Placement
from greta.ops.weight import Weight
from greta.runtime.device import Device

_SUBLAYERS_AT_ONCE = 3  # Small matrices are packed on one thread each.
_RESIDENT_VALUES = 1 << 23  # how many values are read between releases of the mapped pages


class Upload:
    """Packs and uploads the weights, and reports progress. `lent` has matrices that are on the
    device already, which an MTP head shares with its target."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        parameters: Parameters,
        placement: Placement,
        quantize: str | None,
        lent: Mapping[str, Weight] | None = None,
    ) -> None:
        self._lent = lent or {}
        self._checkpoint, self._parameters = checkpoint, parameters
        self._placement, self._quantize = placement, quantize
        first, last = placement.devices[0], placement.devices[-1]
        tied = parameters.outer.matrices.keys() & parameters.head.matrices.keys()
        self._shared = tied if first is last else set()  # Two devices need a copy each.
        twice = parameters.footprint_of(tied - self._shared)
        self._total = _values(parameters.footprint + twice - parameters.footprint_of(self._lent))
        self._done = self._released = 0
        self._lock = threading.Lock()

    def groups(self) -> list[Weights]:
        """What comes before the layers, what comes after them, and then each sublayer."""
        p, devices = self._parameters, self._placement.devices
        sublayers = [
            (device, block.expert_tensors)
            for device, stage in zip(devices, self._placement.stages, strict=True)
            for layer in stage
            for block in self._checkpoint.config.layers[layer].blocks
        ]
        own = {name: m for name, m in p.head.matrices.items() if name not in self._shared}
        with ThreadPoolExecutor(_SUBLAYERS_AT_ONCE) as threads:
            ends = threads.map(
                self._group, (p.outer, Group(own, p.head.vectors)), (devices[0], devices[-1])
            )
            middle = threads.map(
                lambda index: self._group(p.sublayer(index), *sublayers[index]),
                range(len(sublayers)),
            )
            outer, head, *weights = *ends, *middle
        head.matrices |= {name: outer.matrices[name] for name in self._shared}
        return [outer, head, *weights]

    def _group(
        self, found: Group[Matrix, Array], device: Device, experts: tuple[str, ...] = ()
    ) -> Weights:
        def home(name: str) -> Device:
            return (self._placement.experts or device) if name in experts else device

        return Group(
            {
                name: self._lent[name] if name in self._lent else self._weight(matrix, home(name))
                for name, matrix in found.matrices.items()
            },
            {name: home(name).tensor(vector) for name, vector in found.vectors.items()},
        )

    def _weight(self, matrix: Matrix, device: Device) -> Weight:
        formats = matrix.formats(self._quantize)
        try:
            return Weight(
                matrix.parts, device, formats, experts=matrix.experts, progress=self._advance
            )
        except InvalidArgument as error:
            model = self._checkpoint.name
            raise ModelError(f"cannot load {matrix.name} of {model}: {error}") from None

    def _advance(self, values: int) -> None:
        with self._lock:
            self._done += values
            if self._done - self._released >= _RESIDENT_VALUES or self._done == self._total:
                self._released, name = self._done, self._checkpoint.name
                self._checkpoint.release_pages()
                telemetry.emit("model.loading", model=name, done=self._done, total=self._total)


def _values(footprint: Footprint) -> int:
    return sum(count * math.prod(part.shape) for part, count in footprint.items())
