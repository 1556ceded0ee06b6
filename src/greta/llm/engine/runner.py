"""Running batches on the model's devices, one queued behind the other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from greta import telemetry
from greta.dtypes import Array
from greta.errors import ModelError, OutOfMemory
from greta.intents import Score
from greta.llm.engine.batch import Batch, Row, Shapes, StepShape
from greta.llm.engine.job import Scored, Update
from greta.llm.engine.request import Request
from greta.llm.engine.steering import Steering
from greta.llm.engine.step import Drawn, Step
from greta.llm.model import Cache, Model
from greta.ops.planner import plan
from greta.runtime.event import Event
from greta.runtime.tensor import Tensor


@dataclass
class Flight:
    """A batch on the device. `launch`, `complete` and `collect` take it in that order."""

    batch: Batch
    step: Step
    side: int
    done: Sequence[Event] = ()


class Runner:
    def __init__(
        self, model: Model, cache: Cache, shapes: Shapes, retry: Callable[[Request], bool]
    ) -> None:
        """`retry` hears of a request whose numbers are not finite, and says if it runs again."""
        self._retry = retry
        self.eager = False  # Launching op by op gives the same bits, and is easier to debug.
        stages, experts = model.placement.devices, model.placement.experts
        self.streams = [device.stream() for device in (*stages, experts) if device]
        self._stages = self.streams[: len(stages)]
        self._model, self._cache, self._shapes = model, cache, shapes
        self._rows = max(shapes.sequences, shapes.prefill_rows)
        self._drawn = Drawn(self._stages[0], self._stages[-1], self._rows)
        self._steps: dict[StepShape, Step] = {}
        self._side = 0
        self._draining = False

    @property
    def has_decoded(self) -> bool:
        return any(shape.phase == "decode" for shape in self._steps)

    def warm_up(self) -> None:
        """Compile and capture now what would otherwise hold up the first requests."""
        for index, shape in enumerate(self._shapes.usual()):
            step = self._step(shape)
            if not index and self._model.config.generates:
                step.capture_redraw(self._steering)

    def launch(self, batch: Batch) -> Flight:
        """Queue the model and a plain draw. The batch before may still be running."""
        if self._draining:
            self._synchronize()
            self._draining = False
        step, self._side = self._step(batch.shape), 1 - self._side
        step.launch(batch.rows, self._side, self.eager)
        telemetry.count(f"llm.{batch.shape.phase}_steps")
        return Flight(batch, step, self._side)

    def complete(self, flight: Flight) -> None:
        """Queue what had to wait until the batch before was collected."""
        rows = flight.batch.rows
        flight.step.finish(flight.side, self.eager)
        if any(row.draws and row.request.steered for row in rows):
            self._steering.prepare(rows)
            flight.step.redraw(self._steering, flight.side, self.eager)
        for index, (request, _, _, draws, *_) in enumerate(rows):
            if request.witness and draws and not request.outcome:
                request.witness(flight.step.logits[index].numpy())
        if flight.batch.shape.phase == "prefill":
            self._read_prompts(rows, flight.step.hidden)
        # The middle of a prompt gives the host nothing. Once the first stage has taken its packet,
        # the next chunk can follow, so that every stage has one to work on.
        awaited = self._stages if any(row.draws for row in rows) else self._stages[:1]
        flight.done = [stream.record() for stream in awaited]

    def collect(self, flight: Flight) -> None:
        """Wait for the batch, and give each request its token."""
        for event in flight.done:  # in order, as a stage that follows a lost device never ends
            event.synchronize()
        tokens, logprobs, best = flight.step.results(flight.side).values()
        accepted = 0
        for index, (row, token) in enumerate(zip(flight.batch.rows, tokens.tolist(), strict=False)):
            request = row.request
            if row.attempt != request.attempt:
                continue
            if row.draws and token < 0:
                self._fail(request, "logits")
            elif row.draws and not request.outcome:
                wanted = request.alternatives >= 0
                request.accept(token, _scored(logprobs[index], best[index]) if wanted else None)
                accepted += 1
            elif not request.job.limit and row.stop == request.prompt_length:
                self._end_without_answer(request)
        telemetry.count("llm.tokens_generated", accepted)

    def drain(self) -> None:
        """Give up on what is queued. The next launch waits until that has left the packets."""
        self._draining = True

    @cached_property
    def _steering(self) -> Steering:
        return Steering(self._model, self._rows, self._shapes.sequences)

    def _synchronize(self) -> None:
        for stream in self.streams:
            stream.synchronize()

    def _step(self, shape: StepShape) -> Step:
        if shape not in self._steps:
            try:
                self._steps[shape] = self._build(shape)
            except OutOfMemory:  # Each step holds its activations, and can be captured again.
                self._steps.clear()
        if shape not in self._steps:
            self._synchronize()
            self._steps[shape] = self._build(shape)
        return self._steps[shape]

    def _build(self, shape: StepShape) -> Step:
        step = Step(self._model, self._cache, self.streams, self._drawn, shape)
        if not self.eager:
            step.capture()
        return step

    def _read_prompts(self, rows: Sequence[Row], hidden: Tensor) -> None:
        states = None
        for index, row in enumerate(rows):
            request = row.request
            if request.read >= row.stop or request.outcome or row.attempt != request.attempt:
                continue
            if not request.job.embed:
                self._read_prompt(row, hidden[index])
                continue
            if states is None:
                with self._stages[-1]:
                    states = np.array(self._model.states(hidden[: len(rows)]).numpy())
            request.states.append(states[index, max(row.start, request.read) - row.stop :])
            request.read = row.stop

    def _end_without_answer(self, request: Request) -> None:
        pooling, embedding = self._model.config.pooling, None
        if request.job.embed and pooling and not request.outcome:
            embedding = pooling(np.concatenate(request.states))
            if not np.isfinite(embedding).all():
                return self._fail(request, "states")
        request.states = []
        request.end("length", embedding)

    def _read_prompt(self, row: Row, hidden: Tensor) -> None:
        """The logits of a row's tokens, or the scores that they give the tokens after them."""
        request, start = row.request, max(row.start, row.request.read)
        with self._stages[-1]:
            logits = self._model.logits(hidden[start - row.stop :], "prefill")
            if request.logits is not None:
                values = request.logits[start : row.stop] = logits.numpy()
                finite = bool(np.isfinite(values).all())
            else:
                scores = self._score(logits, request, request.job.prompt[start + 1 : row.stop + 1])
                finite = not any(np.isnan(score.logprob) for score in scores)
                if finite:
                    request.deliver(Update(prompt_scores=scores))
        request.read = row.stop
        if not finite:
            self._fail(request, "logits")

    def _fail(self, request: Request, what: str) -> None:
        if not request.outcome and not self._retry(request):
            cause = "its weights are damaged, or overflow their type"
            request.end(ModelError(f"the model's {what} are not finite; {cause}"))

    def _score(self, logits: Tensor, request: Request, tokens: Sequence[int]) -> list[Scored]:
        device, count = logits.device, request.job.sampling.top_logprobs
        rows, width = len(tokens), max(count, 1)
        intent = Score(
            vocabulary=logits.shape[1], alternatives=width, numerics=self._model.numerics
        )
        logprobs, best = plan(intent, device)(
            logits[:rows],
            device.tensor(tokens, "int32"),
            device.tensor([count] * rows, "int32"),
            out=(device.empty((rows, 1 + width)), device.empty((rows, width), "int32")),
        )
        return list(map(_scored, logprobs.numpy(), best.numpy()))


def _scored(logprobs: Array, best: Array) -> Scored:
    own, *others = logprobs.tolist()
    return Scored(own, {i: p for i, p in zip(best.tolist(), others, strict=True) if i >= 0})
