"""Drafts from a smaller model, or from a checkpoint's own MTP head."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from greta.llm import drafting
from greta.llm.engine.batch import Shapes
from greta.llm.engine.cache_manager import CacheManager
from greta.llm.engine.job import Job, Sampling, Update
from greta.llm.engine.request import Request
from greta.llm.engine.runner import Runner
from greta.llm.engine.scheduler import Scheduler
from greta.llm.engine.speculation.guesses import Drafter, Guess, Quota
from greta.llm.layers.state import pages_for
from greta.llm.model import Model
from greta.runtime.stream import Stream

_GREEDY = Sampling(logprobs=True)
_CONFIDENCES = 5  # A guess's kind is its probability, in five buckets.
_CATCH_UP = 64  # A shadow that lags by more tokens is prefilled afresh.
_GOES_ON_FROM = 0.4  # Drafting stops once the chance that all guesses are right is lower.


@dataclass
class _Shadow:
    """The draft model's own request, which mirrors a target request from its token `first` on."""

    request: Request
    first: int
    updates: list[Update]


class ModelDrafter(Drafter):
    """Has its own scheduler and runner. Its KV cache holds only each request's latest tokens."""

    priors = (0.25, 0.4, 0.55, 0.7, 0.9)
    uses_device = True

    def __init__(self, draft: drafting.Draft, target: Model, stream: Stream) -> None:
        model, capacity, self.sequences, self._context = draft
        config, self._vocabulary = model.config, target.config.vocabulary
        self._reads_states, self._own_vocabulary = bool(config.mtp_input), config.vocabulary
        shapes = Shapes(model, self.sequences, drafting.CHUNK, pages_for(self._context))
        cache_manager = CacheManager(capacity, config.window, config.recurrent, drafting.CHUNK)
        self._scheduler = Scheduler(cache_manager, shapes, counters="drafter")
        cache = model.new_cache(capacity)
        self._runner = Runner(model, cache, shapes, lambda _: False, [stream], counters="drafter")
        self._shadows: dict[Request, _Shadow] = {}

    def guess(self, quotas: Mapping[Request, Quota]) -> dict[Request, list[Guess]]:
        shadows = {request: shadow for request in quotas if (shadow := self._follow(request))}
        guesses: dict[Request, list[Guess]] = {request: [] for request in shadows}
        while batch := self._scheduler.plan():
            flight = self._runner.launch(batch)
            self._runner.complete(flight)
            self._runner.collect(flight)
            for request, shadow in shadows.items():
                own, (most, rates) = guesses[request], quotas[request]
                if not (guess := self._take(shadow)):
                    continue
                own.append(guess)
                if len(own) < min(most, drafting.MOST) and rates.chances(own)[-1] >= _GOES_ON_FROM:
                    shadow.request.last += 1
        self.built = self._runner.built
        return guesses

    def watch(self, running: Sequence[Request]) -> None:
        served = running if len(running) <= self.sequences else ()
        for request in self._shadows.keys() - served:
            self._scheduler.cancel(self._shadows.pop(request).request)
        for request in running if self._reads_states else ():
            request.preceding = (request.preceding or {}) if served else None

    def warm_up(self) -> None:
        self._runner.warm_up(steered=False)

    def reset(self) -> None:
        super().reset()
        self._scheduler.reset()
        self._runner.drain()

    def _take(self, shadow: _Shadow) -> Guess | None:
        """The token that the shadow sampled last, if it is in the target's vocabulary."""
        update = shadow.updates.pop() if shadow.updates else Update()
        if not update.tokens or update.tokens[0] >= self._vocabulary:
            return None
        confidence = int(_CONFIDENCES * math.exp(update.scores[0].logprob))
        return Guess(update.tokens[0], min(confidence, _CONFIDENCES - 1))

    def _follow(self, request: Request) -> _Shadow | None:
        """Bring the request's shadow up to date, ready to sample the next token."""
        shadow = self._shadows.get(request)
        if shadow and shadow.request.outcome:  # The draft model's numbers were not finite.
            return None
        if not shadow or not self._catch_up(shadow, request):
            if shadow:
                self._scheduler.cancel(self._shadows.pop(request).request)
            if not (shadow := self._start(request)):
                return None
        own = shadow.request
        own.certain = own.last = len(own.ids)
        own.drawn = len(own.ids) - own.prompt_length
        if self._reads_states:
            due = range(shadow.first + own.cached, len(request.ids))
            own.preceding = {at - shadow.first: (request.preceding or {})[at] for at in due}
        return shadow

    def _start(self, request: Request) -> _Shadow | None:
        """Start a shadow. It fills at most half of the draft model's context, so it can grow."""
        first = max(self._earliest(request), len(request.ids) - self._context // 2)
        if first == len(request.ids):
            return None
        updates: list[Update] = []
        job = Job(self._known(request.ids[first:]), _GREEDY, limit=self._context)
        own = Request(job, updates.append, frozenset(), None, None, None)
        own.trusts_cache = not self._reads_states  # An MTP head's keys also depend on the states.
        shadow = self._shadows[request] = _Shadow(own, first, updates)
        self._scheduler.arrivals.append(own)
        return shadow

    def _catch_up(self, shadow: _Shadow, request: Request) -> bool:
        """Roll back rejected guesses and append new tokens. False if the shadow must restart.

        An MTP head ran its guesses on its own hidden states, so it also reruns the accepted ones,
        on the target's.
        """
        own, length = shadow.request, len(request.ids) - shadow.first
        if not own.allocation or not own.certain < length <= own.certain + _CATCH_UP:
            return False
        start = shadow.first + own.certain
        if length + drafting.MOST > self._context or self._earliest(request) > start:
            return False
        news = self._known(request.ids[start:])
        ran = () if self._reads_states else own.ids[own.certain : own.cached]
        pairs = zip(ran, news[:-1], strict=False)
        right = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        self._scheduler.cache_manager.rewind(own, own.certain + right)
        own.ids[own.certain :] = news
        return True

    def _earliest(self, request: Request) -> int:
        """The first token from which all hidden states that an MTP head needs were kept."""
        if not self._reads_states:
            return 0
        known, first = request.preceding or {}, len(request.ids)
        while first - 1 in known:
            first -= 1
        return first

    def _known(self, ids: Sequence[int]) -> list[int]:
        """Clamp ids to the draft model's vocabulary, which may be padded to another size."""
        return [min(token, self._own_vocabulary - 1) for token in ids]
