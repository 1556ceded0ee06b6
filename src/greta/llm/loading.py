"""From a model's name to all that an engine needs."""

import math
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import TypeAlias

from greta import telemetry
from greta.dtypes import Array
from greta.errors import InvalidArgument, ModelError, Unsupported
from greta.intents import Numerics
from greta.intents.blocks import QUANTISERS
from greta.intents.formats import FORMATS
from greta.llm import budget, template
from greta.llm.checkpoints import Checkpoint, open_checkpoint
from greta.llm.layers.state import Capacity
from greta.llm.layers.tensors import Group, Weights
from greta.llm.model import Model
from greta.llm.parameters import Footprint, Matrix, Parameters
from greta.llm.partition import Partitioner
from greta.llm.placement import Placement
from greta.llm.tokenizer import Tokenizer
from greta.ops.weight import Weight
from greta.runtime.device import Device

__all__ = ["Checkpoint", "Loaded", "ModelName", "load", "open_checkpoint"]

ModelName: TypeAlias = str | os.PathLike[str] | Checkpoint

_SUBLAYERS_AT_ONCE = 3  # Small matrices are packed on one thread each.
_RESIDENT_VALUES = 1 << 23  # how many may be read before their pages are given back


@dataclass(frozen=True)
class Loaded:
    name: str
    files: tuple[Path, ...]
    model: Model
    tokenizer: Tokenizer | None
    stop_tokens: frozenset[int]
    sampling: Mapping[str, float]  # what the checkpoint recommends
    context: int  # the most tokens of one sequence
    capacity: Capacity  # what the cache is to hold


def load(
    model: ModelName,
    placement: Placement,
    *,
    numerics: Numerics = "invariant",
    revision: str | None = None,
    quantize: str | None = None,
    cache_format: str | None = None,
    speculate: ModelName = "off",
    context: int | None = None,
    sequences: int = 1,
    prefill_chunk: int = 512,
    cache_tokens: int | None = None,
    usual_cache_tokens: int = 0,
) -> Loaded:
    """The cache holds `cache_tokens`, or else one context and, if memory allows, the usual number.

    Whatever can be refused is refused before anything is allocated on a device.
    """
    counts = {"context": 1 if context is None else context, "prefill_chunk": prefill_chunk}
    for name, value in counts.items():
        if not isinstance(value, Integral) or value < 1:
            raise InvalidArgument(f"{name} is {value!r}, but must be a whole number from 1")
    if quantize is not None and (quantize := str(quantize).lower()) not in QUANTISERS:
        raise InvalidArgument(
            f"quantize is {quantize!r}, but must be {' or '.join(QUANTISERS)}; other formats come "
            "as GGUF files"
        )
    cache_format = _checked_cache_format(cache_format, numerics)
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, revision)
    if cache_format:
        config = checkpoint.config.map(lambda block: block.for_quantised_cache())
        checkpoint = replace(checkpoint, config=config)
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    if context is not None and context > config.max_positions:
        raise InvalidArgument(
            f"context is {context}, but {checkpoint.name} has only {config.max_positions} positions"
        )
    for _, block in config.sublayers():
        if numerics == "portable" and block.beyond_portable:
            raise Unsupported(
                f'{checkpoint.name} is {block.beyond_portable}, which numerics="portable" does not '
                'cover; use "invariant"'
            )
    parameters = Parameters(checkpoint)
    is_quantised = any(FORMATS[part.format].dtype is None for part in parameters.footprint)
    if quantize and is_quantised:
        raise InvalidArgument(f"{checkpoint.name} is quantised already; leave out quantize")

    keys = FORMATS[cache_format] if cache_format else parameters.cache_format(quantize)
    partitioner = Partitioner(
        checkpoint.name,
        parameters,
        budget.Needs(config, 0, keys, int(prefill_chunk), sequences),
        quantize,
        [] if is_quantised else list(QUANTISERS),
        None if context is None else int(context),
        cache_tokens,
    )
    placement, context, capacity = partitioner.fit(placement, usual_cache_tokens)
    if tokenizer and tokenizer.can_chat:
        template.prepare()
    outer, head, *weights = _Upload(checkpoint, parameters, placement, quantize).groups()
    return Loaded(
        checkpoint.name,
        checkpoint.files,
        Model(config.within(context), placement, outer, head, weights, keys, numerics),
        tokenizer,
        checkpoint.stop_tokens,
        checkpoint.sampling,
        context,
        capacity,
    )


def _checked_cache_format(name: str | None, numerics: str) -> str | None:
    if name is None:
        return None
    if (name := str(name).lower()) != "q8_0":
        raise InvalidArgument(f"cache_format is {name!r}, but must be q8_0, or be left out")
    if numerics == "portable":
        raise Unsupported('numerics="portable" does not cover a q8_0 cache; leave out cache_format')
    return name


class _Upload:
    """Streams parameters from their mapped files, and reports how far it has come."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        parameters: Parameters,
        placement: Placement,
        quantize: str | None,
    ) -> None:
        self._checkpoint, self._parameters = checkpoint, parameters
        self._placement, self._quantize = placement, quantize
        first, last = placement.devices[0], placement.devices[-1]
        tied = parameters.outer.matrices.keys() & parameters.head.matrices.keys()
        self._shared = tied if first is last else set()  # Two devices need a copy each.
        twice = (parameters.head.matrices[name].footprint for name in tied - self._shared)
        self._total = _values(sum(twice, parameters.footprint))
        self._done = self._released = 0
        self._lock = threading.Lock()

    def groups(self) -> list[Weights]:
        """What comes before the layers, what comes after them, and then each sublayer."""
        p, layers, devices = (
            self._parameters,
            self._checkpoint.config.layers,
            self._placement.devices,
        )
        sublayers = [
            (device, block.expert_tensors)
            for device, stage in zip(devices, self._placement.stages, strict=True)
            for layer in stage
            for block in layers[layer].blocks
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
            {name: self._weight(matrix, home(name)) for name, matrix in found.matrices.items()},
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
