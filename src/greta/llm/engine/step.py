"""A step of one shape: its inputs, its graphs and its results."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.intents import Score
from greta.intents.sample import SETTINGS
from greta.llm.engine.batch import Row, StepShape
from greta.llm.engine.job import MAX_ALTERNATIVES
from greta.llm.engine.steering import Steering
from greta.llm.layers.state import DECODE_ROWS
from greta.llm.model import Cache, Inputs, Model
from greta.ops.elementwise import add, cast, copy, fill
from greta.ops.planner import plan
from greta.ops.rows import embedding, sample
from greta.runtime.bridge import Bridge
from greta.runtime.device import Device
from greta.runtime.pipeline import Pipeline
from greta.runtime.relay import CapturingRelay, Relay
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

_SIDES = (0, 1)


class Packet:
    """Named arrays in one buffer, which moves between host and device in one copy.

    The pinned host buffer is double-buffered: the host uses one `side` while the previous step
    still uses the other.
    """

    def __init__(self, device: Device, fields: Mapping[str, tuple[tuple[int, ...], DType]]) -> None:
        places, size = {}, 0
        for name, (shape, dtype) in fields.items():
            places[name] = shape, dtype, size
            size += -(-math.prod(shape) * dtype.itemsize // 16) * 16

        def views(whole: Tensor) -> dict[str, Tensor]:
            return {name: whole.memory.view(*place) for name, place in places.items()}

        self._whole = device.empty(size, "uint8")
        self._pinned = [device.tensor(np.zeros(size, np.uint8), memory="pinned") for _ in _SIDES]
        self.device = views(self._whole)
        self.host = [{name: x.numpy() for name, x in views(side).items()} for side in self._pinned]

    def upload(self, side: int) -> None:
        copy(self._whole, self._pinned[side])

    def download(self, side: int) -> None:
        copy(self._pinned[side], self._whole)


class Drawn:
    """Each row's sampled token, kept on the device so that the next step need not await the host.

    The last stage writes it and the first reads it, as float32 [rows + 1, 1]. The last entry stays
    0, for rows whose token comes from the host.
    """

    def __init__(self, first: Stream, last: Stream, rows: int) -> None:
        bridge = Bridge(last.device, first.device, 4 * (rows + 1))
        self.written = bridge.entry.view((rows + 1, 1), dtypes.float32)
        self.read = bridge.exit.view((rows + 1, 1), dtypes.float32)
        self.feed_back = partial(bridge.cross, last, first)
        fill(self.written, 0, stream=last)


class Step:
    """The captured graphs for one batch shape, with their input and output buffers.

    The host writes the input packet, and one graph for each stage does the rest. The packet moves
    from stage to stage with the activations, and the last stage samples the tokens.

    `streams` has one for each stage, and then one for the experts if they are elsewhere.
    """

    def __init__(
        self, model: Model, cache: Cache, streams: Sequence[Stream], drawn: Drawn, shape: StepShape
    ) -> None:
        self._model, self._cache, self._streams = model, cache, streams
        self._last = streams[len(model.placement.devices) - 1]
        self._drawn, self._shape = drawn, shape
        self._windowed = bool(model.config.window)
        _, rows, width, columns, _ = shape
        config, row_states = model.config, ((rows, model.config.hidden), dtypes.float32)
        # An MTP head reads the target's hidden states, and its own. A batch of more than
        # DECODE_ROWS gets no drafts, so it returns no states.
        reads = {"preceding": ((rows, width, config.hidden), dtypes.float32)}
        gives = model.gives_states and shape.phase == "decode"
        self._inputs = Packet(
            streams[0].device,
            {
                "ids": ((rows, width), dtypes.int32),
                "positions": ((rows, width), dtypes.int32),
                "lengths": ((rows,), dtypes.int32),
                "page_table": ((rows, columns), dtypes.int32),
                "offsets": ((rows + 1,), dtypes.int32),
                "window_table": ((rows, columns if self._windowed else 1), dtypes.int32),
                "slots": ((rows, 2), dtypes.int32),
                "sources": ((rows,), dtypes.int32),  # the entry of `drawn` that is added to the id
                "alternatives": ((rows,), dtypes.int32),
                **{name: ((rows,), setting.dtype) for name, setting in SETTINGS.items()},
                **(reads if config.mtp_input else {}),
            },
        )
        self._outputs = Packet(
            model.device,
            {
                "tokens": ((rows,), dtypes.int32),
                "logprobs": ((rows, 1 + MAX_ALTERNATIVES), dtypes.float32),
                "best": ((rows, MAX_ALTERNATIVES), dtypes.int32),
                **({"states": row_states} if gives and rows <= DECODE_ROWS else {}),
            },
        )
        self._pipelines: list[Pipeline] = []
        self._redraws: list[Pipeline] = []

    def capture(self) -> None:
        if not self._pipelines:
            self._pipelines = self._captured(self._streams, self._forward, self._inputs.upload)

    def capture_redraw(self, steering: Steering) -> None:
        if not self._redraws:
            self._redraws = self._captured([self._last], lambda _: self._draw(steering))

    def launch(self, rows: Sequence[Row], side: int, eager: bool) -> None:
        """Queue the step, up to the first stage for which the host would have to wait."""
        self._write(self._inputs.host[side], rows)
        if self._shape.phase == "decode":
            self._drawn.feed_back()
        if eager:
            relay = Relay(self._streams)
            with relay.running():
                self._inputs.upload(side)
                self._forward(relay)
                self._outputs.download(side)
        else:
            self.capture()
            self._pipelines[side].start()

    def finish(self, side: int, eager: bool) -> None:
        """Queue the stages that `launch` left."""
        if not eager:
            self._pipelines[side].finish()

    def redraw(self, steering: Steering, side: int, eager: bool) -> None:
        """Sample the last launch's tokens again, with the logits processors applied."""
        if eager:
            with self._last:
                self._draw(steering)
                self._outputs.download(side)
        else:
            self.capture_redraw(steering)
            self._redraws[side].start()

    def results(self, side: int) -> dict[str, Array]:
        return self._outputs.host[side]

    def _write(self, host: dict[str, Array], rows: Sequence[Row]) -> None:
        """Fill the input packet. Rows are left-padded with position -1, which stores no key."""
        count, width = len(rows), self._shape.width
        ids, table, sources = host["ids"], host["page_table"], host["sources"]
        ids[:], sources[:] = 0, len(self._drawn.read) - 1
        for index, (request, start, stop, draws, *_, draft) in enumerate(rows):
            if draft is not None:
                ids[index] = draft
            elif stop > len(request.ids):
                sources[index] = request.row
            else:
                ids[index, start - stop :] = request.ids[start:stop]
            own = request.allocated
            table[index, : len(own.pages)] = own.pages
            if self._windowed:
                host["window_table"][index, own.first : own.first + len(own.window)] = own.window
            if draws:
                request.row = index
            if "preceding" in host and (known := request.preceding):
                host["preceding"][index, start - stop :] = [known[at] for at in range(start, stop)]

        def column(name: str, values: Sequence[Any], padding: int = 0) -> None:
            host[name][: len(values)], host[name][len(values) :] = values, padding

        requests, starts, stops, *_ = zip(*rows, strict=True)
        firsts = [i for i in range(count) if not i or requests[i] is not requests[i - 1]]
        column("offsets", firsts, count)
        column("slots", [row.slots for row in rows], -1)
        written = host["slots"][:, 1]  # Only the last row that writes a slot needs to.
        written[:-1][written[:-1] == written[1:]] = -1
        positions = np.array(stops)[:, None] + np.arange(-width, 0)
        column("positions", np.where(positions < np.array(starts)[:, None], -1, positions), -1)  # type: ignore[arg-type]
        causal = self._model.config.causal
        column("lengths", stops if causal else [request.length for request in requests])
        column("alternatives", [row.request.alternatives if row.draws else -1 for row in rows], -1)
        # Rows that sample no token get greedy settings, which cost least.
        idle = (0,) * len(rows[0].request.settings)
        settings = zip(*(row.request.settings if row.draws else idle for row in rows), strict=True)
        for name, values in zip(SETTINGS, [*settings, stops], strict=True):
            column(name, values)

    def _captured(
        self,
        streams: Sequence[Stream],
        work: Callable[[Relay], None],
        upload: Callable[[int], None] = lambda side: None,
    ) -> list[Pipeline]:
        """A pipeline for each side of the packets. The two share commands and activations."""
        relay = CapturingRelay(streams)
        with relay.running():
            work(relay)
        download = self._outputs.download
        return [relay.pipeline(partial(upload, side), partial(download, side)) for side in _SIDES]

    def _forward(self, relay: Relay) -> None:
        given, phase = self._inputs.device, self._shape.phase
        inputs = Inputs(*(given[name] for name in Inputs._fields))
        if phase == "decode":
            fed_back = embedding(given["sources"], self._drawn.read, numerics=self._model.numerics)
            add(inputs.ids, cast(fed_back, "int32"), out=inputs.ids)
        preceding, last_only = given.get("preceding"), self._shape.last_only
        self.hidden = self._model.forward(inputs, self._cache, phase, relay, preceding, last_only)
        if (states := self._outputs.device.get("states")) is not None:
            copy(states, self._model.states(self.hidden[:, -1]))
        if self._model.config.generates:
            self._arrived = {name: relay.latest(x) for name, x in given.items()}
            self.logits = self._model.logits(self.hidden[:, -1], phase)
            self._draw(None)

    def _draw(self, steering: Steering | None) -> None:
        given, logits = self._arrived, self.logits
        tokens, logprobs, best, *_ = self._outputs.device.values()
        settings: dict[str, Any] = {name: given[name] for name in SETTINGS}
        steered, numerics = steering.apply(logits) if steering else logits, self._model.numerics
        sample(steered, **settings, numerics=numerics, out=tokens)
        score = Score(vocabulary=logits.shape[1], alternatives=MAX_ALTERNATIVES, numerics=numerics)
        plan(score, logits.device)(logits, tokens, given["alternatives"], out=(logprobs, best))
        cast(tokens, "float32", out=self._drawn.written[: len(tokens), 0])
