"""The model runner: launches batches on the devices, each queued behind the previous one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from greta import telemetry
from greta.errors import ModelError, OutOfMemory
from greta.llm.engine.batch import Batch, Row, Shapes, StepShape
from greta.llm.engine.readback import Readback, scored
from greta.llm.engine.request import Request
from greta.llm.engine.steering import Steering
from greta.llm.engine.step import Drawn, Step
from greta.llm.model import Cache, Model
from greta.runtime.event import Event
from greta.runtime.stream import Stream


@dataclass
class Flight:
    """A batch in flight. It passes through `launch`, `complete` and `collect`, in that order."""

    batch: Batch
    step: Step
    side: int
    done: Sequence[Event] = ()
    confirmed: int = 0  # how many of its drafts were accepted


class Runner:
    def __init__(
        self,
        model: Model,
        cache: Cache,
        shapes: Shapes,
        retry: Callable[[Request], bool],
        streams: Sequence[Stream] = (),
        counters: str = "llm",
    ) -> None:
        """`retry` is called for a request with non-finite results, and returns whether the request
        will run again."""
        self._fail, self._counters = partial(_fail, retry), counters
        self.eager = False  # Launching op by op gives the same bits, and is easier to debug.
        self.built = 0  # counts the steps built; a step's first launch is far slower than the rest
        stages, experts = model.placement.devices, model.placement.experts
        self.streams = streams or [device.stream() for device in (*stages, experts) if device]
        self._stages = self.streams[: len(stages)]
        self._model, self._cache, self._shapes = model, cache, shapes
        self._rows = max(shapes.decode_rows, shapes.prefill_rows)
        self._drawn = Drawn(self._stages[0], self._stages[-1], self._rows)
        self._readback = Readback(model, self._stages[-1], self._fail)
        self._steps: dict[StepShape, Step] = {}
        self._side = 0
        self._draining = False

    @property
    def has_decoded(self) -> bool:
        return any(shape.phase == "decode" for shape in self._steps)

    def warm_up(self, steered: bool = True) -> None:
        for index, shape in enumerate(self._shapes.usual()):
            step = self._step(shape)
            if steered and not index and self._model.config.generates:
                step.capture_redraw(self._steering)

    def launch(self, batch: Batch) -> Flight:
        """Queue the forward pass and unsteered sampling. The previous batch may be running."""
        if self._draining:
            self._synchronize()
            self._draining = False
        step, self._side = self._step(batch.shape), 1 - self._side
        step.launch(batch.rows, self._side, self.eager)
        telemetry.count(f"{self._counters}.{batch.shape.phase}_steps")
        return Flight(batch, step, self._side)

    def complete(self, flight: Flight) -> None:
        """Queue the rest of the step, once the previous batch has been collected."""
        rows = flight.batch.rows
        flight.step.finish(flight.side, self.eager)
        self._steer(flight, [i for i, row in enumerate(rows) if row.draft is None])
        if flight.batch.shape.phase == "prefill":
            self._readback.keep_states(rows, flight.step.hidden)
            self._readback.read_prompts(rows, flight.step.hidden)
        else:
            self._readback.read_answers(rows, flight.step.logits)
        # A chunk in the middle of a prompt samples nothing, so only the first stage is awaited.
        # Once that stage has read its inputs, the next chunk can follow, which keeps every stage
        # busy.
        awaited = self._stages if any(row.draws for row in rows) else self._stages[:1]
        flight.done = [stream.record() for stream in awaited]

    def collect(self, flight: Flight) -> None:
        """Wait for the batch, and give each request its tokens.

        A draft's row is accepted only if the previous row sampled that same token. The row has then
        computed exactly what a separate step would have.
        """
        for event in flight.done:  # in order: a stage after a lost device never finishes
            event.synchronize()
        rows = flight.batch.rows
        due = [index for index, row in enumerate(rows) if row.draft is None]
        while due:
            self._hand_out(flight, due)
            due = [i + 1 for i in due if i + 1 < len(rows) and _is_confirmed(rows[i + 1])]
            if self._steer(flight, due):
                self._stages[-1].synchronize()
            flight.confirmed += len(due)

    def drain(self) -> None:
        """Abandon the queued work. The next launch waits for it, as it still uses the packets."""
        self._draining = True

    @cached_property
    def _steering(self) -> Steering:
        return Steering(self._model, self._rows, self._shapes.sequences)

    def _steer(self, flight: Flight, due: Sequence[int]) -> bool:
        """Sample these rows again if they are steered, and pass their logits to any witness.

        A request's penalties and mask depend on all its previous tokens, so its draft rows come
        here one at a time.
        """
        drawing = {i: row.request for i in due if (row := flight.batch.rows[i]).draws}
        if steered := {i: request for i, request in drawing.items() if request.steered}:
            self._steering.prepare(steered)
            flight.step.redraw(self._steering, flight.side, self.eager)
        for index, request in drawing.items():
            if request.witness and not request.outcome:
                request.witness(flight.step.logits[index].numpy())
        return bool(steered)

    def _hand_out(self, flight: Flight, due: Sequence[int]) -> None:
        drawn, logprobs, best, *states = flight.step.results(flight.side).values()
        tokens, accepted = drawn.tolist(), 0
        for index in due:
            row, token = flight.batch.rows[index], tokens[index]
            request = row.request
            if row.attempt != request.attempt:
                continue
            if states:
                request.keep_state(row.stop, states[0][index])
            if row.draws and token < 0:
                self._fail(request, "logits")
            elif row.draws and not request.outcome:
                wanted = request.alternatives >= 0
                request.accept(token, scored(logprobs[index], best[index]) if wanted else None)
                accepted += 1
            elif not request.job.limit and row.stop == request.last:
                self._readback.end(request)
        telemetry.count(f"{self._counters}.tokens_generated", accepted)

    def _synchronize(self) -> None:
        for stream in self.streams:
            stream.synchronize()

    def _step(self, shape: StepShape) -> Step:
        if shape not in self._steps:
            try:
                self._steps[shape] = self._build(shape)
            except OutOfMemory:  # Cached steps hold their activations, so drop them and retry.
                self._steps.clear()
        if shape not in self._steps:
            self._synchronize()
            self._steps[shape] = self._build(shape)
        return self._steps[shape]

    def _build(self, shape: StepShape) -> Step:
        step = Step(self._model, self._cache, self.streams, self._drawn, shape)
        self.built += 1
        if not self.eager:
            step.capture()
        return step


def _fail(retry: Callable[[Request], bool], request: Request, what: str) -> None:
    if not request.outcome and not retry(request):
        cause = "its weights are damaged, or overflow their type"
        request.end(ModelError(f"the model's {what} are not finite; {cause}"))


def _is_confirmed(row: Row) -> bool:
    request = row.request
    return not request.outcome and request.ids[row.start :] == [row.draft]
