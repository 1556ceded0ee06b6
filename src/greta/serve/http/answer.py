"""Runs a task on a worker and sends the response, and cancels it if the client disconnects."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from itertools import chain, starmap

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from greta.errors import Error
from greta.llm.engine import Update
from greta.serve.http.errors import Refusal, json_response
from greta.serve.http.gate import route_of
from greta.serve.http.metrics import Metrics
from greta.serve.http.task import Task
from greta.serve.worker import Worker

_LAST_WORD = 0.5  # seconds allowed for sending an error at shutdown
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


class Courier:
    """Carries updates from the workers' threads to the event loop, with one wake-up for many."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._bag: deque[tuple[Answer, int, Update]] = deque()
        self._called = False

    def post(self, answer: "Answer", index: int, update: Update) -> None:
        self._bag.append((answer, index, update))
        if not self._called:
            self._called = True
            with suppress(RuntimeError):  # The server has stopped.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._called = False
        while self._bag:
            answer, index, update = self._bag.popleft()
            answer.receive(index, update)


class _Left(Exception):
    """The client has gone."""


class Answer(Response):
    """A task's HTTP response. The status line waits for the first token, so that an early failure
    gets its proper code.

    Updates that pile up are sent as one chunk, so a busy server falls no further behind.
    """

    def __init__(self, task: Task, worker: Worker, courier: Courier, metrics: Metrics) -> None:
        super().__init__()
        self._task, self._metrics = task, metrics
        self._inbox: dict[int, list[Update]] = {}
        self._news = asyncio.Event()
        self._streaming = self._left = False
        task.model, task.fingerprint = worker.name, worker._fingerprint(task.today)
        self._began = time.monotonic()
        self._cancel = worker._submit(task.jobs, lambda i, update: courier.post(self, i, update))

    def receive(self, index: int, update: Update) -> None:
        self._inbox.setdefault(index, []).append(update)
        self._news.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._task.stream:
                await self._stream(send)
            else:
                await (await self._gather())(scope, receive, send)
        except (_Left, OSError):
            self._metrics.disconnects.inc()
        except Error as error:
            self._cancel()
            await self._fail(Refusal.of(error), scope, receive, send)
        # Not re-raised: the task ends anyway, and uvicorn would log it.
        except asyncio.CancelledError:
            refusal = Refusal(503, "the server stopped before the answer ended", "shutting_down")
            # The client may have stopped reading, so the send needs a timeout. It is set on this
            # task, as a new one would not start before the loop ends.
            if task := asyncio.current_task():
                asyncio.get_running_loop().call_later(_LAST_WORD, task.cancel)
            with suppress(asyncio.CancelledError):
                await self._fail(refusal, scope, receive, send)
        finally:
            self._cancel()
            watcher.cancel()
            self._metrics.prompt_tokens.inc(self._task.prompt_tokens)

    async def _watch(self, receive: Receive) -> None:
        """Watch for a disconnect, since no framework cancels a handler that does not stream."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._cancel()
        self._news.set()

    async def _updates(self) -> AsyncIterator[dict[int, list[Update]]]:
        """What has arrived since the last time, by job."""
        task, unfinished = self._task, len(self._task.jobs)
        while unfinished:
            await self._news.wait()
            self._news.clear()
            if self._left:
                raise _Left
            news, self._inbox, before = self._inbox, {}, task.generated
            for update in chain.from_iterable(news.values()):
                if isinstance(update.outcome, Error):
                    raise update.outcome
                unfinished -= update.outcome is not None
                task.generated += len(update.tokens)
            if task.generated and not before:
                self._metrics.first_token.observe(time.monotonic() - self._began)
            yield news
        self._metrics.duration.observe(time.monotonic() - self._began)

    async def _gather(self) -> Response:
        parts: list[list[Update]] = [[] for _ in self._task.jobs]
        async for news in self._updates():
            for index, updates in news.items():
                parts[index] += updates
        # A long answer with log probabilities takes a while to serialise.
        return await asyncio.to_thread(lambda: json_response(self._task.whole(parts)))

    async def _stream(self, send: Send) -> None:
        async for news in self._updates():
            if not self._streaming:
                self._streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await _send(send, self._task.opening())
            await _send(send, chain.from_iterable(starmap(self._task.events, news.items())))
        await _send(send, self._task.closing(), more=False)

    async def _fail(self, refusal: Refusal, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streaming:
            await _send(send, self._task.failure(refusal), more=False)
        else:
            await refusal.response(route_of(scope))(scope, receive, send)


async def _send(send: Send, events: Iterable[bytes], more: bool = True) -> None:
    if (body := b"".join(events)) or not more:
        await send({"type": "http.response.body", "body": body, "more_body": more})
