"""Searching the tiles of a model's products on this device, for `greta bench --tune`.

A tile is timed inside a whole step, since neighbouring kernels overlap. It can win only if the
step's results are the same bits as with the tile of the table.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import numpy as np

from greta import telemetry
from greta.diagnostics import compiling
from greta.errors import CompileError
from greta.intents import Phase
from greta.kernels import tuning
from greta.kernels.tuning import Problem, Tile
from greta.llm.layers.state import Capacity, pages_for
from greta.llm.model import Inputs, Model
from greta.ops.planner import family
from greta.runtime import internal
from greta.runtime.tensor import Tensor

_BATCHES = (1, 16, 64)
_WORTHWHILE = 0.997  # of the best time so far; anything closer is noise
_AHEAD = 3  # rounds of variants that are compiled side by side
_SECONDS = 55.0  # for each of the four steps, so that a slow card is done in five minutes too


@dataclass(frozen=True)
class Gain:
    phase: Phase
    rows: int
    tried: int
    changed: int  # how many products got another tile
    before_ms: float
    after_ms: float


class _Step:
    def __init__(self, model: Model, phase: Phase, sequences: int, tokens: int) -> None:
        self._model, self._phase = model, phase
        pages = pages_for(tokens)
        capacity = Capacity(sequences * pages, sequences * pages, sequences)
        self._stream, self._cache = model.device.stream(), model.new_cache(capacity)
        ids = np.random.default_rng(0).integers(model.config.vocabulary, size=(sequences, tokens))
        self._inputs = Inputs.of_rows(model.device, ids, 0, pages)

    def encode(self) -> tuple[Tensor, Tensor]:
        hidden = self._model.forward(self._inputs, self._cache, self._phase)
        return hidden, self._model.logits(hidden[:, -1], self._phase)

    def compile(self, forced: Mapping[Problem, Tile]) -> dict[Problem, Tile]:
        """Returns the tile that each product got."""
        with tuning.trying(forced) as trial, suppress(CompileError):
            compiling.begin(self._model.device, self.encode)
        return trial.taken

    def measure(self, forced: Mapping[Problem, Tile]) -> tuple[float, list[bytes]]:
        """The step's time in milliseconds, and its results."""
        stream, times = self._stream, []
        with tuning.trying(forced), stream.capture() as graph:
            results = self.encode()
        graph.launch(stream)
        for _ in range(3):
            start = stream.record()
            graph.launch(stream)
            times.append((start, stream.record()))
        best = min(end - start for start, end in times)
        return best, [result.numpy().tobytes() for result in results]


def tune(model: Model, prefill: int) -> list[Gain]:
    """Tune the tiles for decode and prefill, and save the best in the cache folder."""
    steps: list[tuple[Phase, int, int]] = [("decode", rows, 1) for rows in _BATCHES]
    return [search(model, *step) for step in (*steps, ("prefill", 1, prefill))]


def search(model: Model, phase: Phase, sequences: int, tokens: int) -> Gain:
    deadline = monotonic() + _SECONDS
    device, step = model.device, _Step(model, phase, sequences, tokens)
    offered = family(device).search
    assert offered
    best = step.compile({})
    variants = {
        problem: offered.variants(internal.info(device), problem, tile)
        for problem, tile in best.items()
    }
    rounds = [
        {problem: tile for problem, tile in zip(variants, tiles, strict=True) if tile}
        for tiles in itertools.zip_longest(*variants.values())
    ]
    usual, (before, bits) = dict(best), step.measure(best)
    fastest, tried = before, 0
    for problem, tile in _compiled_ahead(step, rounds):
        if monotonic() > deadline:
            break
        with suppress(CompileError):  # The tile is too large for this device.
            milliseconds, results = step.measure({**best, problem: tile})
            if results == bits and milliseconds < _WORTHWHILE * fastest:
                best[problem], fastest = tile, milliseconds
        tried += 1
        telemetry.emit("kernel.tuning", done=tried, total=sum(map(len, rounds)))
    tuning.keep(offered, internal.info(device), best)
    changed = sum(best[problem] != tile for problem, tile in usual.items())
    return Gain(phase, sequences * tokens, tried, changed, before, fastest)


def _compiled_ahead(
    step: _Step, rounds: Sequence[Mapping[Problem, Tile]]
) -> Iterator[tuple[Problem, Tile]]:
    """A round has one variant of each product, so that all have their turn before time is up."""
    for start in range(0, len(rounds), _AHEAD):
        for tiles in rounds[start : start + _AHEAD]:
            step.compile(tiles)
        for tiles in rounds[start : start + _AHEAD]:
            yield from tiles.items()
