"""The engine's step loop: schedule a batch, launch it, and collect the previous one."""

import itertools
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cached_property, partial

import numpy as np

from greta.dtypes import Array
from greta.errors import DeviceLost, Error
from greta.llm.engine.batch import Shapes
from greta.llm.engine.cache_manager import CacheManager
from greta.llm.engine.grammar import Grammar, Grammars
from greta.llm.engine.job import Job, Sampling, Update, follow
from greta.llm.engine.reasoning import ReasoningLimit
from greta.llm.engine.request import Request
from greta.llm.engine.runner import Flight, Runner
from greta.llm.engine.scheduler import Scheduler
from greta.llm.engine.speculation import Speculator
from greta.llm.engine.text import Text
from greta.llm.layers.state import GRID, pages_for
from greta.llm.loading import Loaded


class Engine:
    """Serves many requests at once, each with the bits that it would get alone.

    The engine has no thread of its own: any thread that waits for a request runs steps for all
    requests. Other threads may submit and cancel meanwhile.
    """

    def __init__(self, loaded: Loaded, sequences: int, chunk: int) -> None:
        self.model = loaded.model
        self._tokenizer, self._stop_tokens = loaded.tokenizer, loaded.stop_tokens
        self.cache = self.model.new_cache(loaded.capacity)
        config = self.model.config
        chunk = max(chunk, GRID) if config.recurrent else chunk
        shapes = Shapes(self.model, sequences, chunk, pages_for(loaded.context))
        cache_manager = CacheManager(loaded.capacity, config.window, config.recurrent, chunk)
        self.scheduler = Scheduler(cache_manager, shapes)
        self.runner = Runner(self.model, self.cache, shapes, self.scheduler.retry)
        self.speculator = Speculator(loaded.drafting, self.model, self.scheduler, self.runner)
        self._owners = itertools.count()
        self._flight: Flight | None = None
        self._lock = threading.RLock()

    @property
    def busy(self) -> bool:
        s = self.scheduler
        return bool(self._flight or s.running or s.waiting or s.arrivals)

    def warm_up(self) -> None:
        """Compile and capture now what would otherwise hold up the first requests."""
        self.runner.warm_up()
        self.speculator.warm_up()

    def requests(
        self, jobs: Sequence[Job], delivers: Iterable[Callable[[Update], object]]
    ) -> list[Request]:
        """Make a request for each job, compiling each distinct grammar once. `delivers` has a
        callback for each job, which receives its updates during steps."""
        compiled: dict[tuple[str, int], Grammar] = {}

        def grammar(job: Job) -> Grammar:
            if (key := (json.dumps(job.sampling.json_schema), id(job.format))) not in compiled:
                compiled[key] = self._grammars.start(job)
            return compiled[key].copy()

        pairs = zip(jobs, delivers, strict=True)
        return [
            self._request(job, to, grammar(job) if job.has_grammar else None) for job, to in pairs
        ]

    def submit(self, requests: Iterable[Request]) -> None:
        """Queue the requests under one new owner, the unit of the scheduler's fairness."""
        listed, owner = list(requests), next(self._owners)
        for request in listed:
            request.owner = owner
        self.scheduler.arrivals.extend(listed)

    def cancel(self, request: Request) -> None:
        """The request's pages are freed in the next step. Lock-free, so finalisers may call it."""
        self.scheduler.cancel(request)

    def step(self) -> None:
        """Launch a batch, then process the previous batch's results while the device runs."""
        with self._lock:
            try:
                self._step()
                self.scheduler.retire()
                self.speculator.watch()
            except DeviceLost as cause:
                self._abandon(named := self._with_name(cause))
                raise named from None
            except BaseException as cause:
                self._abandon(cause)
                raise

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Update], None, None]:
        """Each update, with the index of its job. Closing the generator cancels the rest."""
        inbox: deque[tuple[int, Update]] = deque()

        def deliver(index: int, update: Update) -> None:
            inbox.append((index, update))

        requests = self.requests(jobs, (partial(deliver, i) for i in range(len(jobs))))
        return self._drive(requests, inbox)

    def logits(self, ids: list[int]) -> Array:
        inbox: deque[tuple[int, Update]] = deque()
        job = Job(ids, Sampling(prompt_logprobs=True), limit=0)
        (request,) = self.requests([job], [lambda update: inbox.append((0, update))])
        request.logits = np.empty((len(ids), self.model.config.vocabulary), np.float32)
        for _ in self._drive([request], inbox):
            pass
        return request.logits

    def _step(self) -> None:
        """A step with drafts cannot overlap another step: drafting needs each request's last token,
        and the following step needs the last accepted one."""
        previous, runner, speculator = self._flight, self.runner, self.speculator
        started = time.perf_counter()
        if previous is None:
            batch = self.scheduler.plan(speculator.drafts)
        elif self._holds_first_token() or speculator.would_draft():
            batch = None
        else:
            batch = self.scheduler.plan()
        speculator.watch()
        flight = self._flight = runner.launch(batch) if batch else None
        if previous:
            runner.collect(previous)
        if flight:
            runner.complete(flight)
        if flight and flight.batch.drafts:
            runner.collect(flight)
            self.scheduler.settle()
            self._flight = None
        speculator.review(previous, flight, time.perf_counter() - started)

    def _request(
        self, job: Job, deliver: Callable[[Update], object], grammar: Grammar | None
    ) -> Request:
        tokenizer, format, limit = self._tokenizer, job.format, None
        text = Text(tokenizer, job) if tokenizer and job.limit else None
        if tokenizer and format and format.reasoning_limit is not None:
            limit = ReasoningLimit(format, tokenizer, self.model.config.vocabulary)
        request = Request(job, deliver, self._stop_tokens | job.ends, text, grammar, limit)
        if job.embed and (pooling := self.model.config.pooling):
            request.read = request.first_read = pooling.first(len(job.prompt))
        return request

    def _holds_first_token(self) -> bool:
        """Whether to deliver the last prompt's first token before launching the first decode step,
        whose graph has yet to be captured or even compiled."""
        rows = self._flight.batch.rows if self._flight and not self.runner.has_decoded else ()
        return any(row.draws for row in rows) and not self.scheduler.has_prompts

    @cached_property
    def _grammars(self) -> Grammars:
        assert self._tokenizer
        return Grammars(self._tokenizer, self.model.config.vocabulary, self._stop_tokens)

    def _drive(
        self, requests: Sequence[Request], inbox: deque[tuple[int, Update]]
    ) -> Generator[tuple[int, Update], None, None]:
        def take() -> tuple[int, Update]:
            while not inbox:
                self.model.device._dispatcher.check()  # In a forked child, the lock may be stuck.
                with self._lock:
                    if not inbox:  # Another thread's step may have filled it.
                        self.step()
            return inbox.popleft()

        try:
            self.submit(requests)
            yield from follow(len(requests), take)
        finally:
            for request in requests:
                self.cancel(request)

    def _with_name(self, cause: DeviceLost) -> DeviceLost:
        """Add the lost devices' ids to the error, since a driver does not know them."""
        lost = [device.id for device in self.model.placement.all_devices if not device.healthy]
        unnamed = " and ".join(id for id in lost if id not in str(cause))
        return DeviceLost(f"device {unnamed} was lost: {cause}") if unnamed else cause

    def _abandon(self, cause: BaseException) -> None:
        """Fail every request that has started, and reset the engine. Ctrl-C can arrive between any
        two lines, so no state of the interrupted step can be trusted."""
        failure = cause if isinstance(cause, Error) else Error(f"a step was cut short by {cause!r}")
        s = self.scheduler
        for request in [*s.running, *(request for request in s.waiting if request.drawn)]:
            if request.outcome != "cancelled":  # Any other outcome may not have been delivered.
                request.outcome = failure
                request.deliver(Update(outcome=failure))
        s.reset()
        self.speculator.reset()
        self._flight = None
        self.runner.drain()
