"""Reads back results for input tokens: log probabilities, logits and hidden states."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from greta.dtypes import Array
from greta.intents import Score
from greta.llm.engine.batch import Row
from greta.llm.engine.job import MAX_ALTERNATIVES, Scored, Update
from greta.llm.engine.request import Request
from greta.llm.model import Model
from greta.ops.planner import plan
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor


class Readback:
    """Each method waits for the step, but only if a request in the batch needs its results."""

    def __init__(self, model: Model, stream: Stream, fail: Callable[[Request, str], None]) -> None:
        """`fail` is called for a request whose logits or hidden states are not finite."""
        self._model, self._stream, self._fail = model, stream, fail

    def read_prompts(self, rows: Sequence[Row], hidden: Tensor) -> None:
        states = None
        for index, row in enumerate(rows):
            if not _is_unread(row):
                continue
            request, start = row.request, max(row.start, row.request.read)
            if request.job.embed:
                states = self._states(hidden[: len(rows)]) if states is None else states
                request.states.append(states[index, start - row.stop :])
                request.read = row.stop
                continue
            with self._stream:
                logits = self._model.logits(hidden[index, start - row.stop :], "prefill")
            self._read(request, start, logits)

    def read_answers(self, rows: Sequence[Row], logits: Tensor) -> None:
        """Score teacher-forced answers, which run in decode steps with many rows each."""
        unread = [i for i, row in enumerate(rows) if row.request.job.answer and _is_unread(row)]
        for request, own in groupby(unread, key=lambda index: rows[index].request):
            first, *others = own
            self._read(request, rows[first].start, logits[first : first + 1 + len(others)])

    def keep_states(self, rows: Sequence[Row], hidden: Tensor) -> None:
        """Keep a prefill step's hidden states for an MTP head."""
        for index, (request, start, stop, *_) in enumerate(rows):
            if request.wants_state(stop):
                states = self._states(hidden[index, start - stop :])
                for position, state in enumerate(states, start + 1):
                    request.keep_state(position, state)

    def end(self, request: Request) -> None:
        """Finish a request that generates no tokens, and pool its embedding if it wants one."""
        pooling, embedding = self._model.config.pooling, None
        if request.job.embed and pooling and not request.outcome:
            embedding = pooling(np.concatenate(request.states))
            if not np.isfinite(embedding).all():
                return self._fail(request, "states")
        request.states = []
        request.end("length", embedding)

    def _states(self, hidden: Tensor) -> Array:
        with self._stream:
            return np.array(self._model.states(hidden).numpy())

    def _read(self, request: Request, start: int, logits: Tensor) -> None:
        """Store the logits of the tokens from `start` on, or score the next tokens with them."""
        stop = start + len(logits)
        with self._stream:
            if request.logits is not None:
                values = request.logits[start:stop] = logits.numpy()
                finite = bool(np.isfinite(values).all())
            else:
                given = request.prompt_length + len(request.job.answer)
                scores = self._score(logits, request, request.ids[start + 1 : min(stop + 1, given)])
                if finite := not any(np.isnan(score.logprob) for score in scores):
                    request.deliver(Update(prompt_scores=scores))
        if not finite:
            return self._fail(request, "logits")
        request.read = stop

    def _score(self, logits: Tensor, request: Request, tokens: Sequence[int]) -> list[Scored]:
        """Uses the kernel that scores sampled tokens, so that both give the same bits."""
        device, rows, width = logits.device, len(tokens), MAX_ALTERNATIVES
        intent = Score(
            vocabulary=logits.shape[1], alternatives=width, numerics=self._model.numerics
        )
        logprobs, best = plan(intent, device)(
            logits[:rows],
            device.tensor(tokens, "int32"),
            device.tensor([request.job.sampling.top_logprobs] * rows, "int32"),
            out=(device.empty((rows, 1 + width)), device.empty((rows, width), "int32")),
        )
        return list(map(scored, logprobs.numpy(), best.numpy()))


def scored(logprobs: Array, best: Array) -> Scored:
    own, *others = logprobs.tolist()
    return Scored(own, {i: p for i, p in zip(best.tolist(), others, strict=True) if i >= 0})


def _is_unread(row: Row) -> bool:
    request = row.request
    return request.read < row.stop and not request.outcome and row.attempt == request.attempt
