"""Running one step of the model: its inputs, its graph and its results."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.intents import Phase
from greta.intents.sample import SETTINGS
from greta.llm.llama import Inputs, Llama
from greta.llm.request import Request
from greta.ops.elementwise import copy
from greta.ops.kv_cache import KVCache
from greta.ops.rows import sample
from greta.runtime.graph import Graph
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

Output: TypeAlias = Literal["nothing", "tokens", "logits"]

_STEPS_KEPT = 8  # Each holds its graph's activations.


class Step:
    """A step of one shape. The host writes a pinned block, and one graph does all the rest."""

    def __init__(
        self,
        model: Llama,
        cache: KVCache,
        stream: Stream,
        phase: Phase,
        sequences: int,
        tokens: int,
        output: Output,
    ) -> None:
        self._model, self._cache, self._stream = model, cache, stream
        self._phase, self._tokens, self._output = phase, tokens, output
        self._graph: Graph | None = None

        device = model.device
        fields = {
            "ids": ((sequences, tokens), dtypes.int32),
            "positions": ((sequences, tokens), dtypes.int32),
            "lengths": ((sequences,), dtypes.int32),
            "page_table": ((sequences, cache.pages), dtypes.int32),
            **{name: ((sequences,), setting.dtype) for name, setting in SETTINGS.items()},
        }
        offsets = np.cumsum([0, *(8 * math.prod(shape) for shape, _ in fields.values())]).tolist()
        self._pinned = device.tensor(np.zeros(offsets[-1], np.uint8), memory="pinned")
        self._block = device.empty(offsets[-1], "uint8")
        places = {
            name: (*field, offset)
            for (name, field), offset in zip(fields.items(), offsets, strict=False)
        }
        self._host = {
            name: self._pinned.memory.view(*place).numpy() for name, place in places.items()
        }
        self._device = {name: self._block.memory.view(*place) for name, place in places.items()}
        self._seated: list[Request | None] = [None] * sequences

        self._drawn = (
            device.empty(sequences, "int32", "pinned"),
            device.empty(sequences, "float32", "pinned"),
        )
        self.tokens, self.logprobs = (tensor.numpy() for tensor in self._drawn)
        self._logits: Tensor | None = None

    def run(self, requests: Sequence[Request], eager: bool = False) -> None:
        """Take each request's next tokens, and wait for the results."""
        self._stream.synchronize()  # After Ctrl-C, the last step may still be reading the block.
        host = self._host
        for row, request in enumerate(requests):
            if self._seated[row] is not request:
                self._seat(row, request)
            end = request.cached + self._tokens
            host["ids"][row] = request.next_ids(self._tokens)
            host["positions"][row] = range(request.cached, end)
            host["lengths"][row] = host["position"][row] = end

        if eager:
            with self._stream:
                self._encode()
        else:
            if self._graph is None:
                with self._stream.capture() as graph:
                    self._encode()
                self._graph = graph
            self._graph.launch(self._stream)
        self._stream.synchronize()

    def logits(self) -> Array:
        assert self._logits is not None
        return self._logits.numpy()

    def _seat(self, row: int, request: Request) -> None:
        """Write what stays the same for a request's whole life."""
        self._seated[row] = None
        self._host["page_table"][row, : len(request.pages)] = request.pages
        for name in SETTINGS.keys() & vars(request.sampling):
            self._host[name][row] = getattr(request.sampling, name)
        self._seated[row] = request

    def _encode(self) -> None:
        copy(self._block, self._pinned)
        inputs = Inputs(*(self._device[name] for name in Inputs._fields))
        x = self._model.forward(inputs, self._cache, self._phase)
        if self._output == "logits":
            self._logits = self._model.logits(x, self._phase)
        elif self._output == "tokens":
            settings: dict[str, Any] = {name: self._device[name] for name in SETTINGS}
            tokens, logprobs = self._drawn
            sample(
                self._model.logits(x[:, -1], self._phase), **settings, logprobs=logprobs, out=tokens
            )


class Runner:
    def __init__(self, model: Llama, cache: KVCache) -> None:
        self.eager = False  # Launching op by op gives the same bits, and is easier to debug.
        self._step = lru_cache(_STEPS_KEPT)(partial(Step, model, cache, model.device.stream()))

    def run(self, phase: Phase, requests: Sequence[Request], tokens: int, output: Output) -> Step:
        step = self._step(phase, len(requests), tokens, output)
        step.run(requests, self.eager)
        for request in requests:
            request.cached += tokens
        return step
