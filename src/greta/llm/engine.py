"""Which requests run in each step."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from greta import telemetry
from greta.dtypes import Array
from greta.errors import Error, ModelError
from greta.llm.llama import Llama
from greta.llm.pages import Pages
from greta.llm.request import Request, Sampling
from greta.llm.runner import Output, Runner, Step
from greta.ops.kv_cache import KVCache

_PAGE_SIZE = 16
_MAX_SEQUENCES = 64
_NOT_FINITE = "the model's logits are not finite; its weights are damaged, or overflow their type"


class Engine:
    """Requests share a cache of `context` tokens. One starts once all its pages can be had.

    There is no thread of its own: whoever waits for a request takes steps, for everybody.
    """

    def __init__(self, model: Llama, context: int, chunk: int, stop_tokens: frozenset[int]) -> None:
        c = model.config
        self.model = model
        self.cache = KVCache(
            model.device,
            layers=c.layers,
            kv_heads=c.kv_heads,
            head_dim=c.head_dim,
            pages=-(-context // _PAGE_SIZE),
            page_size=_PAGE_SIZE,
            dtype=model.dtype,
        )
        self.runner = Runner(model, self.cache)
        self.pages = Pages(self.cache.pages, _PAGE_SIZE)
        self._chunk, self._stop_tokens = chunk, stop_tokens
        self._lock = threading.Lock()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    @contextmanager
    def serving(self, requests: Sequence[Request]) -> Iterator[None]:
        """Queue requests, and cancel those that are unfinished when the block ends."""
        try:
            self._waiting.extend(requests)
            yield
        finally:
            for request in requests:  # No lock: the garbage collector may be what runs this.
                request.outcome = request.outcome or "cancelled"

    def tokens(self, request: Request) -> Iterator[int]:
        """A queued request's tokens, as they come."""
        sent = 0
        while True:
            with self._turn():
                if sent == len(request.tokens) and not request.outcome:
                    self._step()
                fresh, outcome = request.tokens[sent:], request.outcome
            yield from fresh
            sent += len(fresh)
            if isinstance(outcome, Error):
                raise outcome
            if outcome:
                return

    def logits(self, ids: list[int]) -> Array:
        request = Request(ids, Sampling(), limit=1)
        logits = np.empty((len(ids), self.model.config.vocabulary), np.float32)
        with self._turn():
            self._retire()
            while (grant := self.pages.acquire(len(ids), prefix=())) is None:
                self._step()
            request.pages, _ = grant
            for start in range(0, len(ids), self._chunk):
                rows = logits[start : start + self._chunk]
                rows[:] = self.runner.run("prefill", [request], len(rows), "logits").logits()[0]
            self.pages.release(request.pages)
        if not np.isfinite(logits).all():
            raise ModelError(_NOT_FINITE)
        return logits

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Ctrl-C can strike between any two lines, so after a failure no page is trusted."""
        with self._lock:
            try:
                yield
            except BaseException as cause:
                failure = (
                    cause
                    if isinstance(cause, Error)
                    else Error(f"the step was cut short by {cause!r}")
                )
                for request in self._running:
                    request.outcome = request.outcome or failure
                self._running, self.pages = [], Pages(self.cache.pages, _PAGE_SIZE)
                raise

    def _step(self) -> None:
        self._admit()
        prefilling = next((r for r in self._running if r.cached < len(r.prompt)), None)
        if prefilling:
            self._prefill(prefilling)
        elif self._running:
            self._accept(self._running, self.runner.run("decode", self._running, 1, "tokens"))
        self._retire()

    def _admit(self) -> None:
        self._retire()
        while self._waiting and len(self._running) < _MAX_SEQUENCES:
            request = self._waiting[0]
            if not request.outcome:
                # The last token is never fed back, and the prompt's last must run, for its logits.
                grant = self.pages.acquire(
                    len(request.prompt) + request.limit - 1, request.prompt[:-1]
                )
                if grant is None:
                    return
                self._running.append(request)
                request.pages, request.cached = grant
                telemetry.count("llm.prefix_tokens_reused", request.cached)
            self._waiting.popleft()

    def _prefill(self, request: Request) -> None:
        left = len(request.prompt) - request.cached
        output: Output = "tokens" if left <= self._chunk else "nothing"
        step = self.runner.run("prefill", [request], min(left, self._chunk), output)
        if output == "tokens":
            self.pages.remember(request.pages, request.prompt)
            self._accept([request], step)

    def _accept(self, requests: Sequence[Request], step: Step) -> None:
        telemetry.count("llm.tokens_generated", len(requests))
        for request, token, logprob in zip(
            requests, step.tokens.tolist(), step.logprobs.tolist(), strict=True
        ):
            if token < 0:
                request.outcome = ModelError(_NOT_FINITE)
                continue
            request.tokens.append(token)
            request.logprobs.append(logprob)
            if token in self._stop_tokens and not request.sampling.ignore_eos:
                request.outcome = "stop"
            elif len(request.tokens) == request.limit:
                request.outcome = "length"

    def _retire(self) -> None:
        for request in [r for r in self._running if r.outcome]:
            self._running.remove(request)
            self.pages.release(request.pages)
