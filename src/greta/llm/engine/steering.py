"""Logits processors on the device: penalties, logit bias and grammar masks."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from greta.errors import Error
from greta.intents import Steer
from greta.llm.engine.request import Request
from greta.llm.model import Model
from greta.ops.planner import plan
from greta.runtime.tensor import Tensor


@dataclass
class _Seat:
    """A request's row in the tables. `known` is how many of its tokens they account for."""

    slot: int
    known: int = 0
    uses: Counter[int] = field(default_factory=Counter)


class Steering:
    """The logits processors' tables, in pinned memory.

    Steered sampling is queued only after the previous token has arrived, so the host can update the
    tables in place, by one token per request and step.
    """

    def __init__(self, model: Model, rows: int, sequences: int) -> None:
        device, vocabulary = model.device, model.config.vocabulary
        self._plan = plan(Steer(vocabulary=vocabulary, numerics=model.numerics), device)
        words = -(-vocabulary // 32)
        self._tables = {
            "slots": device.empty(rows, "int32", "pinned"),
            "seen": device.empty((sequences, words), "int32", "pinned"),
            "factors": device.empty((sequences, 2), "float32", "pinned"),
            "bias": device.empty((sequences, vocabulary), "float32", "pinned"),
            "allowed": device.empty((sequences, words), "int32", "pinned"),
        }
        self._slots, self._seen, self._factors, self._bias, self._allowed = (
            table.numpy() for table in self._tables.values()
        )
        self._seats: OrderedDict[Request, _Seat] = OrderedDict()  # least recently used first

    def apply(self, logits: Tensor) -> Tensor:
        slots, *tables = self._tables.values()
        return self._plan(logits, slots[: len(logits)], *tables)

    def prepare(self, rows: Mapping[int, Request]) -> None:
        """Update the tables for these rows' next tokens. Other rows' logits stay unchanged."""
        self._slots[:] = -1
        for index, request in rows.items():
            if not request.outcome:
                seat = self._seats.get(request) or self._seat(request)
                self._seats.move_to_end(request)
                try:
                    self._catch_up(request, seat)
                except Error as error:
                    request.end(error)
                else:
                    self._slots[index] = seat.slot

    def _seat(self, request: Request) -> _Seat:
        full = len(self._seats) == len(self._bias)
        slot = self._seats.popitem(last=False)[1].slot if full else len(self._seats)
        sampling = request.job.sampling
        self._seen[slot], self._bias[slot] = 0, 0
        self._factors[slot] = 1 / sampling.repetition_penalty, sampling.repetition_penalty
        self._bias[slot, list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        seat = self._seats[request] = _Seat(slot)
        return seat

    def _catch_up(self, request: Request, seat: _Seat) -> None:
        sampling = request.job.sampling
        if sampling.repetition_penalty != 1:
            word, bit = np.divmod(np.array(request.ids[seat.known :], np.int32), 32)
            np.bitwise_or.at(self._seen[seat.slot], word, 1 << bit)
        for token in request.ids[max(seat.known, request.prompt_length) :]:
            seat.uses[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * seat.uses[token]
            self._bias[seat.slot, token] = sampling.logit_bias.get(token, 0) - penalty
        seat.known = len(request.ids)
        mask = request.allowed()
        self._allowed[seat.slot] = -1 if mask is None else mask[: self._allowed.shape[1]]
