"""The scheduler: chooses the tokens of each step, and admits and preempts requests."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

from greta import telemetry
from greta.llm.engine.batch import Batch, Row, Shapes
from greta.llm.engine.cache_manager import CacheManager
from greta.llm.engine.request import Request
from greta.llm.engine.waiting import Waiting

Drafts: TypeAlias = Mapping[Request, Sequence[int]]  # each request's draft tokens


class Scheduler:
    """Schedules fairly among owners. An owner is one call or HTTP request, with all its sequences.

    A lone owner has all its prompts prefilled first, so that it takes fewer decode steps. Otherwise
    prefill and decode steps alternate.

    A request gets pages as it grows. When they run out, the newest request of the owner with the
    most sequences is preempted. It frees its pages and is recomputed later, its prompt by prefill
    and its answer by decode, which restores the same KV cache bit for bit. That owner is also
    preempted to admit an owner that runs at least two sequences fewer.

    Steps run in order on one stream, so a page can be reassigned while a step that uses it is still
    queued. Other threads may use only `arrivals` and `cancel`.
    """

    def __init__(self, cache_manager: CacheManager, shapes: Shapes, counters: str = "llm") -> None:
        self.cache_manager, self.shapes, self._counters = cache_manager, shapes, counters
        self.arrivals: deque[Request] = deque()
        self.waiting = Waiting()
        self.running: list[Request] = []  # the oldest first
        self._passed_over = False  # whether the last prefill held up another owner's decode
        self._overtaken_last = self._cancellations = False

    @property
    def has_prompts(self) -> bool:
        """Whether a request is waiting, or still has prompt tokens to prefill."""
        return bool(self.waiting) or any(r.cached < r.prompt_length for r in self.running)

    def cancel(self, request: Request) -> None:
        if not request.outcome:
            request.outcome, self._cancellations = "cancelled", True

    def plan(self, draft: Callable[[], Drafts] = dict) -> Batch | None:
        """Choose the next batch, and advance its requests as if it had run. `draft` is called only
        for a decode step.

        After a step with drafts, call `settle` before planning the next.
        """
        while self.arrivals:
            self.waiting.add(self.arrivals[0])
            self.arrivals.popleft()
        self.retire()
        if self._passed_over:
            batch = self._decode(draft) or self._prefill()
        else:
            batch = self._prefill() or self._decode(draft)
        self._passed_over = False
        if batch and batch.shape.phase == "prefill":
            served = {row.request.owner for row in batch.rows}
            self._passed_over = any(served != {request.owner} for request in self._decoding())
        self.cache_manager.end_step()
        return batch

    def settle(self) -> None:
        """Roll back the rejected drafts."""
        for request in self.running:
            if request.allocated.trail and not request.outcome:
                self.cache_manager.rewind(request, len(request.ids) - 1)
                request.drawn = len(request.ids) - request.prompt_length

    def retire(self) -> None:
        for request in [request for request in self.running if request.outcome]:
            self._release(request)
        if self._cancellations:
            self._cancellations = False
            self.waiting.drop_ended()

    def preempt(self, request: Request) -> None:
        self.waiting.add(request, first=True)
        self._release(request)
        telemetry.count(f"{self._counters}.preemptions")

    def retry(self, request: Request) -> bool:
        """Drop a request's non-finite pages from the prefix cache. Returns whether it runs again.

        If the request reused cached pages, another request may be at fault: an attention weight of
        zero does not hide an infinite value from the tokens before it. The request is then retried
        once, without the prefix cache.
        """
        self.cache_manager.forget(request)
        reached = request.read + 1 if request.job.answer else len(request.ids)
        # Output that has been delivered cannot be taken back.
        if not request.reused or reached > request.prompt_length:
            return False
        if request in self.running:
            self.preempt(request)
        request.trusts_cache, request.attempt = False, request.attempt + 1
        request.read, request.states = request.first_read, []
        request.drawn, request.reused = len(request.job.answer), 0
        return True

    def reset(self) -> None:
        """Drop the running requests, and empty the KV cache."""
        self.running = []
        self.cache_manager.reset()
        self._cancellations = True

    def _prefill(self) -> Batch | None:
        spans, width, rows = [], self.shapes.narrow, self.shapes.prefill_rows
        for request in [r for r in self.running if r.cached < r.prompt_length]:
            self._grow(request, min(request.prompt_length, request.cached + rows * width))
        first = self._overtaker()
        begun = (r for r in self.running if r.cached < r.prompt_length and r is not first)
        newcomers = iter(lambda: self._admit_next(rows * width), None)
        for request in chain(filter(None, [first]), list(begun), newcomers):
            start = request.cached
            if (stop := self.cache_manager.cut(request, rows * width)) == start:
                break
            spans.append(self._book(request, stop))
            if self.shapes.causal:  # An encoder's keys depend on the tokens after them.
                self.cache_manager.offer(request, start, stop)
            if not (rows := rows - -(-(stop - start) // width)):
                break
        return self.shapes.prefill(spans) if spans else None

    def _overtaker(self) -> Request | None:
        """Admit the request that is next in turn, if need be by preempting a larger owner.

        During another owner's chunked prefill, only a prompt that fits in one step may overtake it,
        and only on alternate steps.
        """
        heads = self.waiting.heads(self.running)
        room = self.shapes.prefill_rows * self.shapes.narrow
        prefilling = {r.owner for r in self.running if r.cached < r.prompt_length}
        if prefilling:
            heads = [r for r in heads if r.owner not in prefilling and r.prompt_length <= room]
            heads = [] if self._overtaken_last else heads
        self._overtaken_last = bool(prefilling and heads)
        if not heads or (request := heads[0]).outcome:
            return None
        while not self._admit(request):
            shares = Counter(other.owner for other in self.running)
            if not shares or max(shares.values()) < shares[request.owner] + 2:
                return None
            self.preempt(self._victim())
        return request

    def _decoding(self) -> list[Request]:
        return [r for r in self.running if r.prompt_length <= r.cached < r.last]

    def _decode(self, draft: Callable[[], Drafts]) -> Batch | None:
        ready = self._decoding()
        for request in ready:
            self._grow(request, min(request.length, request.cached + self.shapes.decode_rows))
        rows, spare, drafts = [], self.shapes.decode_rows - len(self.running), draft()
        for request in ready:
            if request.allocation:  # Otherwise it has been preempted.
                replayed = min(spare, min(request.length, request.last) - request.cached - 1)
                wanted = drafts.get(request, ())[: spare - replayed]
                guessed = self._allocate_drafts(request, wanted)
                rows += [self._book(request, request.cached + 1) for _ in range(1 + replayed)]
                rows += [self._book_draft(request, token) for token in guessed]
                spare -= replayed + len(guessed)
        # Attention starts with the last rows, and ends soonest if those are the longest.
        rows.sort(key=lambda row: row.request.cached)
        return self.shapes.decode(rows) if rows else None

    def _book(self, request: Request, stop: int) -> Row:
        draws = stop == request.length and request.job.limit > 0
        if stop > request.certain:
            slots = self.cache_manager.advance_tentatively(request)
        else:
            slots = self.cache_manager.advance(request, stop)
        row = Row(request, request.cached, stop, draws, request.attempt, slots)
        request.cached = stop
        request.drawn += draws
        return row

    def _allocate_drafts(self, request: Request, tokens: Sequence[int]) -> Sequence[int]:
        """The drafts that the cache has room for. No request is preempted for a draft."""
        count = max(0, int(min(len(tokens), self.cache_manager.spare_slots(len(self.running)))))
        while count and not self.cache_manager.grow(request, request.length + count):
            count -= 1
        return tokens[:count]

    def _book_draft(self, request: Request, token: int) -> Row:
        start, slots = request.cached, self.cache_manager.advance_tentatively(request)
        request.cached += 1
        return Row(request, start, start + 1, True, request.attempt, slots, token)

    def _admit_next(self, room: int) -> Request | None:
        """Admit the next waiting request. `room` is what is left of the step's token budget."""
        while heads := self.waiting.heads(self.running):
            if (request := heads[0]).outcome:
                self.waiting.take(request)
                continue
            fits = self.shapes.causal or request.length <= room
            return request if fits and self._admit(request) else None
        return None

    def _admit(self, request: Request) -> bool:
        if len(self.running) == self.shapes.sequences:
            return False
        # Leave a free page for each running request, or the new one would be preempted at once.
        if not self.cache_manager.admit(request, spare=len(self.running)):
            return False
        begun = request.drawn > len(request.job.answer)
        request.reused = request.reused if begun else request.cached
        self.running.append(request)
        self.waiting.take(request)
        telemetry.count(f"{self._counters}.prefix_tokens_reused", request.cached)
        return True

    def _grow(self, request: Request, stop: int) -> None:
        """Preempt until the request's tokens up to `stop` fit, or it is itself preempted."""
        while request.allocation and not self.cache_manager.grow(request, stop):
            self.preempt(self._victim())

    def _victim(self) -> Request:
        shares = Counter(request.owner for request in self.running)
        return max(reversed(self.running), key=lambda request: shares[request.owner])

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self.cache_manager.release(request)
