"""Decides when to draft, and which guesses are verified."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

from greta import telemetry
from greta.errors import OutOfMemory
from greta.llm.drafting import Drafting
from greta.llm.engine.request import Request
from greta.llm.engine.runner import Flight, Runner
from greta.llm.engine.scheduler import Drafts, Scheduler
from greta.llm.engine.speculation.costs import FixedCosts, MeasuredCosts
from greta.llm.engine.speculation.guesses import AcceptanceRates, Drafter, Guess, Quota
from greta.llm.engine.speculation.lookup import Lookup
from greta.llm.engine.speculation.model import ModelDrafter
from greta.llm.layers.state import DECODE_ROWS
from greta.llm.model import Model


class Speculator:
    def __init__(
        self, drafting: Drafting | None, model: Model, scheduler: Scheduler, runner: Runner
    ) -> None:
        self._scheduler, self._runner = scheduler, runner
        self.drafted = self.accepted = 0  # tokens
        self.drafter: Drafter | None = None
        if drafting and drafting.draft:
            stream = runner.streams[len(model.placement.devices) - 1]
            self.drafter = ModelDrafter(drafting.draft, model, stream)
        elif drafting:
            self.drafter = Lookup()
        self._backs_off = bool(drafting and drafting.backs_off)
        self.costs = MeasuredCosts() if self._backs_off else FixedCosts()
        self._rates: dict[Request, AcceptanceRates] = {}
        self._guessing: float | None = None  # seconds spent drafting, if this step drafted
        self._built = 0

    def would_draft(self) -> bool:
        """Whether to wait for the step that is running, so as to draft from its tokens."""
        if not self.drafter or not (quotas := self._quotas()):
            return False
        if self.drafter.uses_device:
            return True
        # Skip the guess at the token that the running step is sampling.
        chances = {
            r: self._rates[r].chances(guesses)[r.length - len(r.ids) :]
            for r, guesses in self._guess(self.drafter, quotas).items()
        }
        return bool(self._choose(chances))

    def drafts(self) -> Drafts:
        """The drafts for the next decode step. No step may be in flight."""
        if not self.drafter or not (quotas := self._quotas()):
            return {}
        started = time.perf_counter()
        guesses = self._guess(self.drafter, quotas)
        counts = self._choose({r: self._rates[r].chances(own) for r, own in guesses.items()})
        self._guessing = time.perf_counter() - started
        return {r: [guess.token for guess in guesses[r][:count]] for r, count in counts.items()}

    def watch(self) -> None:
        """Update the per-request state if the running requests have changed."""
        running = self._scheduler.running
        if not self.drafter or list(self._rates) == running:
            return
        self._rates = {
            r: self._rates.get(r) or AcceptanceRates(self.drafter.priors) for r in running
        }
        self.drafter.watch(running)
        self.costs.changed()

    def review(self, previous: Flight | None, flight: Flight | None, seconds: float) -> None:
        """Update the counters and the costs. `seconds` is the time taken to launch `flight` and to
        collect `previous`, or with drafts `flight` itself."""
        guessing, self._guessing = self._guessing, None
        if not self.drafter or not flight or flight.batch.shape.phase != "decode":
            return
        batch, built = flight.batch, self._runner.built + self.drafter.built
        is_usual, self._built = built == self._built, built
        if drafts := batch.drafts:
            self.drafted += drafts
            self.accepted += flight.confirmed
            telemetry.count("llm.draft_tokens", drafts)
            telemetry.count("llm.draft_tokens_accepted", flight.confirmed)
        if guessing is None:
            is_steady = is_usual and previous and previous.batch.shape == batch.shape
            self.costs.plain_step(seconds if is_steady else None)
        elif is_usual:
            requests = len(batch.rows) - drafts
            base, gained = self._scheduler.shapes.padded(requests), flight.confirmed / requests
            if drafts:
                self.costs.drafted(base, batch.shape.rows, gained, guessing, seconds)
            else:
                self.costs.drafted_in_vain(guessing)

    def warm_up(self) -> None:
        if self.drafter:
            self.drafter.warm_up()

    def reset(self) -> None:
        self._rates, self._guessing = {}, None
        if self.drafter:
            self.drafter.reset()

    @property
    def _margin(self) -> float:
        assert self.drafter
        return self.costs.margin(is_free=not self.drafter.uses_device)

    def _quotas(self) -> dict[Request, Quota]:
        """How many guesses each request may get. There are none while any request is in prefill or
        being recomputed, as its tokens fill the step."""
        assert self.drafter
        self.watch()
        running = self._scheduler.running
        if len(running) > self.drafter.sequences or self._margin == math.inf:
            return {}
        if any(r.cached < r.length - 1 or r.cached < r.prompt_length for r in running):
            return {}
        slots = self._scheduler.cache_manager.spare_slots(len(running))
        spare = min(DECODE_ROWS - len(running), slots)
        most = {r: int(min(spare, r.job.limit - r.drawn - 1)) for r in running if not r.outcome}
        return {r: Quota(count, self._rates[r]) for r, count in most.items() if count > 0}

    def _guess(self, drafter: Drafter, quotas: dict[Request, Quota]) -> dict[Request, list[Guess]]:
        for request, quota in quotas.items():
            quota.rates.learn(request.ids)
        try:
            guesses = drafter.guess(quotas)
        except OutOfMemory:
            if not self._backs_off:
                raise
            self.reset()
            self.drafter = Lookup()
            return {}
        for request, own in guesses.items():
            self._rates[request].note(request.ids, own)
        return guesses

    def _choose(self, chances: Mapping[Request, Sequence[float]]) -> Counter[Request]:
        """How many of each request's guesses to verify, for the most expected tokens a second."""
        running, padded = len(self._scheduler.running), self._scheduler.shapes.padded
        ranked = [(chance, request) for request, own in chances.items() for chance in own]
        ranked.sort(key=lambda pair: -pair[0])
        best, count = self._margin * running, 0
        expected = accumulate(chance for chance, _ in ranked[: DECODE_ROWS - running])
        for taken, tokens in enumerate(expected, 1):
            rate = (running + tokens) / self.costs.cost(padded(running), padded(running + taken))
            if rate > best:
                best, count = rate, taken
        return Counter(request for _, request in ranked[:count])
