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
class _Entry:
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
        self._entries: OrderedDict[Request, _Entry] = OrderedDict()  # least recently used first

    def apply(self, logits: Tensor) -> Tensor:
        slots, *tables = self._tables.values()
        return self._plan(logits, slots[: len(logits)], *tables)

    def prepare(self, rows: Mapping[int, Request]) -> None:
        """Update the tables for these rows' next tokens. Other rows' logits stay unchanged."""
        self._slots[:] = -1
        for index, request in rows.items():
            if not request.outcome:
                entry = self._entries.get(request) or self._enter(request)
                self._entries.move_to_end(request)
                try:
                    self._catch_up(request, entry)
                except Error as error:
                    request.end(error)
                else:
                    self._slots[index] = entry.slot

    def _enter(self, request: Request) -> _Entry:
        full = len(self._entries) == len(self._bias)
        slot = self._entries.popitem(last=False)[1].slot if full else len(self._entries)
        sampling = request.job.sampling
        self._seen[slot], self._bias[slot] = 0, 0
        self._factors[slot] = 1 / sampling.repetition_penalty, sampling.repetition_penalty
        self._bias[slot, list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        entry = self._entries[request] = _Entry(slot)
        return entry

    def _catch_up(self, request: Request, entry: _Entry) -> None:
        sampling = request.job.sampling
        if sampling.repetition_penalty != 1:
            word, bit = np.divmod(np.array(request.ids[entry.known :], np.int32), 32)
            np.bitwise_or.at(self._seen[entry.slot], word, 1 << bit)
        for token in request.ids[max(entry.known, request.prompt_length) :]:
            entry.uses[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * entry.uses[token]
            self._bias[entry.slot, token] = sampling.logit_bias.get(token, 0) - penalty
        entry.known = len(request.ids)
        mask = request.allowed()
        self._allowed[entry.slot] = -1 if mask is None else mask[: self._allowed.shape[1]]
